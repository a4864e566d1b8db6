"""Times the indexer and the hyper-connections' product beside DeepGEMM's, and compares results.

python benchmarks/indexer.py --out results
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from contenders import deep_gemm
from printing import table
from suites import normal
from timing import Chain, race
from torch import Tensor

from dg_aot.compat import deep_gemm as stand_in

_DEPTH, _PAGE, _TOLERANCE = 128, 64, 2e-3
_Case = tuple[Callable[[Any], Callable[[], Tensor]], Callable[[Tensor], Tensor]]
"""What makes a library's call, and what picks the values that count from its result."""


def _fp8(*shape: int) -> Tensor:
    return normal(*shape).to(torch.float8_e4m3fn)


def prefill(queries: int, keys: int, heads: int) -> _Case:
    """Causal: the queries are the last of the keys."""
    q, k = (_fp8(queries, heads, _DEPTH), None), (_fp8(keys, _DEPTH), torch.rand(keys))
    ends = torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32)
    operands = q, k, torch.randn(queries, heads), torch.zeros_like(ends), ends
    return (
        lambda library: lambda: library.fp8_fp4_mqa_logits(*operands, clean_logits=False),
        lambda logits: logits.tril(keys - queries),
    )


def paged(batch: int, context: int, heads: int, queries: int = 1, shortest: int = 0) -> _Case:
    pages = batch * context // _PAGE
    parts = _fp8(pages, _PAGE * _DEPTH), torch.rand(pages, _PAGE)
    cache = torch.cat([part.view(torch.uint8) for part in parts], 1).view(pages, _PAGE, 1, -1)
    last = torch.randint(shortest or context, context + 1, (batch, 1))
    lengths = (last + torch.arange(1 - queries, 1)).int()
    q, weights = (_fp8(batch, queries, heads, _DEPTH), None), torch.randn(batch * queries, heads)
    operands = q, cache, weights, lengths, torch.randperm(pages).int().view(batch, -1)

    def call_of(library: Any) -> Callable[[], Tensor]:
        metadata = library.get_paged_mqa_logits_metadata(lengths, _PAGE, library.get_num_sms())
        return lambda: library.fp8_fp4_paged_mqa_logits(*operands, metadata, context, False)

    return call_of, lambda logits: logits[torch.arange(context) < lengths.view(-1, 1)]


def prenorm(m: int, k: int) -> _Case:
    """With the splits that the servers ask for."""
    a, b = normal(m, k), torch.randn(24, k)
    splits = max(min(stand_in.get_num_sms() // -(-m // 64), k // 256), 1)

    def call_of(library: Any) -> Callable[[], Tensor]:
        d, squares = torch.empty(splits, m, 24), torch.empty(splits, m)
        return lambda: library.tf32_hc_prenorm_gemm(a, b, d, squares, splits) or d

    return call_of, lambda d: d.sum(0)


ragged = partial(paged, shortest=9)
SUITES: dict[str, tuple[Callable[..., _Case], list[tuple[int, ...]]]] = {
    "prefill": (prefill, [(2048, 8192, 64), (4096, 65536, 64), (4096, 32768, 32)]),
    "short prefill": (prefill, [(777, 777, 64), (90, 20011, 64), (1500, 4500, 32)]),
    "paged": (paged, [(1, 32768, 64), (16, 32768, 64), (128, 8192, 64), (64, 65536, 32)]),
    "ragged paged": (
        ragged,
        [(5, 4096, 64), (48, 16384, 64, 2), (200, 2048, 32), (31, 32768, 32, 2)],
    ),
    "prenorm": (prenorm, [(1, 16384), (32, 28672), (300, 16384), (4096, 28672), (8192, 16384)]),
}


def measure(case: _Case) -> dict[str, float]:
    call_of, counted = case
    calls = {"dg_aot": call_of(stand_in), "DeepGEMM": call_of(deep_gemm())}
    ours, theirs = (counted(call()) for call in calls.values())
    if not (distance := float((ours - theirs).norm() / theirs.norm())) <= _TOLERANCE:
        raise SystemExit(f"the results are {distance:.1e} apart")
    chains = {
        name + way: Chain(lambda _, call=call: call(), 8, bare=bool(way))  # type: ignore[misc]
        for way in ("", " after itself")
        for name, call in calls.items()
    }
    return race(chains) | {"distance": distance}


def report(rows: list[dict[str, Any]]) -> str:
    names = list(rows[0]["found"])
    cells = ([r["suite"], r["sizes"], *(f"{v:.4g}" for v in r["found"].values())] for r in rows)
    lines = [table(["suite", "sizes", *names], cells), ""]
    for suite in SUITES:
        for way in "", " after itself":
            found = (row["found"] for row in rows if row["suite"] == suite)
            leads = [each["DeepGEMM" + way] / each["dg_aot" + way] for each in found]
            figures = f"{statistics.geometric_mean(leads):.3f}, at worst {min(leads):.3f}"
            lines.append(f"- {suite}{way}, over DeepGEMM: {figures}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    options = parser.parse_args()
    if not (torch.cuda.is_available() and deep_gemm()):
        parser.error("the benchmark needs a Hopper GPU and DeepGEMM")
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_default_device("cuda")
    rows = [
        {"suite": suite, "sizes": sizes, "found": measure(make(*sizes))}
        for suite, (make, all_sizes) in SUITES.items()
        for sizes in all_sizes
    ]
    (options.out / "indexer.json").write_text(json.dumps(rows))
    print(torch.cuda.get_device_name(), report(rows), sep="\n")


if __name__ == "__main__":
    main()
