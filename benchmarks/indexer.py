"""Times the indexer and the hyper-connections' product beside DeepGEMM's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.operands import DEVICE, normal
from benchmarks.records import Row, ratios
from benchmarks.suite import Case, Options, Suite, relative_error, require_close
from benchmarks.timing import Chain, race
from dg_aot.compat import deep_gemm as stand_in

_DEPTH, _PAGE, _TOLERANCE = 128, 64, 2e-3
_CHECKED_ROWS = 64


class _Problem(NamedTuple):
    call_of: Callable[[Any], Callable[[], Tensor]]
    """Takes DeepGEMM's module, or dg_aot's stand-in for it."""
    checked_part: Callable[[Tensor], Tensor]
    exact: Tensor
    """That part of the result, in FP64."""


def _exact_logits(query: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    return weights.double() @ (query.double() @ keys.double().T).relu() * scales


def _fp8(*shape: int) -> Tensor:
    return normal(*shape).to(torch.float8_e4m3fn)


def prefill(queries: int, keys: int, heads: int) -> _Problem:
    """Causal: the queries are the last of the keys."""
    q, k = (_fp8(queries, heads, _DEPTH), None), (_fp8(keys, _DEPTH), torch.rand(keys))
    ends = torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32)
    weights = torch.randn(queries, heads)
    operands = q, k, weights, torch.zeros_like(ends), ends
    return _Problem(
        lambda library: lambda: library.fp8_fp4_mqa_logits(*operands, clean_logits=False),
        lambda logits: logits[-1],
        _exact_logits(q[0][-1], weights[-1], *k),
    )


def paged(batch: int, context: int, heads: int, queries: int = 1, shortest: int = 0) -> _Problem:
    pages = batch * context // _PAGE
    parts = _fp8(pages, _PAGE * _DEPTH), torch.rand(pages, _PAGE)
    cache = torch.cat([part.view(torch.uint8) for part in parts], 1).view(pages, _PAGE, 1, -1)
    last = torch.randint(shortest or context, context + 1, (batch, 1))
    lengths = (last + torch.arange(1 - queries, 1)).int()
    q, weights = (_fp8(batch, queries, heads, _DEPTH), None), torch.randn(batch * queries, heads)
    block_table = torch.randperm(pages).int().view(batch, -1)
    operands = q, cache, weights, lengths, block_table

    def call_of(library: Any) -> Callable[[], Tensor]:
        metadata = library.get_paged_mqa_logits_metadata(lengths, _PAGE, library.get_num_sms())
        return lambda: library.fp8_fp4_paged_mqa_logits(*operands, metadata, context, False)

    seen, own = int(last[-1]), cache[block_table[-1]].flatten(1)
    keys = own[:, : _PAGE * _DEPTH].reshape(-1, _DEPTH).view(torch.float8_e4m3fn)
    scales = parts[1][block_table[-1]].flatten()
    exact = _exact_logits(q[0][-1, -1], weights[-1], keys[:seen], scales[:seen])
    return _Problem(call_of, lambda logits: logits[-1, :seen], exact)


def prenorm(m: int, k: int) -> _Problem:
    """With the splits that the servers ask for."""
    a, b = normal(m, k), torch.randn(24, k)
    sms = torch.cuda.get_device_properties().multi_processor_count
    splits = max(min(sms // -(-m // 64), k // 256), 1)

    def call_of(library: Any) -> Callable[[], Tensor]:
        d, squares = torch.empty(splits, m, 24), torch.empty(splits, m)
        return lambda: library.tf32_hc_prenorm_gemm(a, b, d, squares, splits) or d

    exact = a[-_CHECKED_ROWS:].double() @ b.double().T
    return _Problem(call_of, lambda d: d.sum(0)[-_CHECKED_ROWS:], exact)


def _measure(make: Callable[..., _Problem], case: Case, options: Options) -> Iterator[Row]:
    libraries = {"dg_aot": stand_in, "DeepGEMM": options.peer("deep_gemm")}
    with torch.device(DEVICE):
        call_of, checked_part, exact = make(*case)
        calls = {name: call_of(library) for name, library in libraries.items() if library}
    for name, call in calls.items():
        require_close(name, relative_error(checked_part(call()), exact), _TOLERANCE)
    chains = {
        name + way: Chain(lambda _, call=call: call(), 8, bare=bool(way))  # type: ignore[misc]
        for way in (("",) if options.quick else ("", " after itself"))
        for name, call in calls.items()
    }
    times = race(chains)
    pairs = {
        "speed": (times.get("DeepGEMM"), times["dg_aot"]),
        "after itself": (times.get("DeepGEMM after itself"), times.get("dg_aot after itself")),
    }
    yield Row(case, times, ratios(pairs))


def _suite(make: Callable[..., _Problem], *cases: Case) -> Suite:
    return Suite(cases, partial(_measure, make), lambda case: case in (cases[0], cases[-1]))


_ragged = partial(paged, shortest=9)
SUITES = {
    "prefill": _suite(prefill, (2048, 8192, 64), (4096, 65536, 64), (4096, 32768, 32)),
    "short-prefill": _suite(prefill, (777, 777, 64), (90, 20011, 64), (1500, 4500, 32)),
    "paged": _suite(paged, (1, 32768, 64), (16, 32768, 64), (128, 8192, 64), (64, 65536, 32)),
    "ragged-paged": _suite(
        _ragged, (5, 4096, 64), (48, 16384, 64, 2), (200, 2048, 32), (31, 32768, 32, 2)
    ),
    "prenorm": _suite(prenorm, (1, 16384), (32, 28672), (300, 16384), (4096, 28672), (8192, 16384)),
}
