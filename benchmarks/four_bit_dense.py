"""Qwen3-8B's linear layers: INT4 with BF16 tokens beside the peers, and MXFP8 beside 128×128."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import dg_aot
from benchmarks import humming_moe, vllm_four_bit
from benchmarks.contest import CHECKED, compiling_threads, contest
from benchmarks.four_bit_models import Stack, random_stack
from benchmarks.operands import copies_to_rotate, exact_product, normal
from benchmarks.records import OURS, Row, ratios
from benchmarks.suite import Case, Options, Suite, relative_error, require_close
from benchmarks.timing import Call, Chain, race

_TOLERANCE = 0.01
_SHAPES = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))


@cache
def _int4_stack(n: int, k: int) -> Stack:
    return random_stack(1, n, k, "int4", 128)


@lru_cache(3)
def _copies(contender: str, n: int, k: int) -> list[Any]:
    """So many that none is still in L2 when its turn comes again."""
    stack, copies = _int4_stack(n, k), range(copies_to_rotate(n * k // 2))
    if contender == OURS:
        weights = stack.prepared("float")[0]
        return [partial(dg_aot.gemm, b=copy.deepcopy(weights)) for _ in copies]
    make = humming_moe.linear if contender == "Humming" else vllm_four_bit.machete_linear
    return [make(stack) for _ in copies]


def _length(copies: Sequence[object], m: int) -> int:
    return max(len(copies), 24) if m <= 128 else 8


def _int4_call(contender: str, x: Tensor, n: int) -> tuple[Call, int]:
    layers = _copies(contender, n, x.shape[1])
    options = (
        humming_moe.picked(layers[0], len(x), gemm_type="dense") if contender == "Humming" else {}
    )
    return lambda place: layers[place % len(layers)](x, **options), _length(layers, len(x))


def _compile_humming(cases: Sequence[Case], options: Options) -> None:
    if not options.has_peer("humming") or options.workers == 0:
        return

    def compile_one(layer: Future[Any], m: int) -> None:
        humming_moe.compile_pick(layer.result(), m, gemm_type="dense")

    stacks = {(n, k): _int4_stack(n, k) for n, k, _ in cases}
    with ThreadPoolExecutor(compiling_threads(options)) as pool:
        layers = {shape: pool.submit(humming_moe.linear, stack) for shape, stack in stacks.items()}
        for n, k, m in cases:
            pool.submit(compile_one, layers[n, k], m)


def _measure_int4(case: Case, options: Options) -> Iterator[Row]:
    n, k, m = case
    x = normal(m, k)
    takes_part = {
        OURS: options.ours,
        "Humming": options.has_peer("humming"),
        "Machete": vllm_four_bit.is_installed(options),
    }
    calls = {name: partial(_int4_call, name, x, n) for name, does in takes_part.items() if does}
    yield from contest(case, calls, _int4_stack(n, k).multiply(x[CHECKED].double(), 0), _TOLERANCE)


@lru_cache(1)
def _fp8_weights(n: int, k: int) -> dict[str, tuple[tuple[Tensor, Tensor], list[Any]]]:
    """For each contender: its values and FP32 scales, and the copies that it rotates through."""
    weight, copies = normal(n, k), range(copies_to_rotate(n * k))
    narrow = dg_aot.quantize(weight, (1, 32), pow2_scales=True)
    exponents = (narrow.scale.contiguous().view(torch.int32) >> 23).byte()
    prepare: Callable[..., Any] = partial(dg_aot.prepare_weights, activations="fp8")
    square = dg_aot.quantize(weight, (128, 128))
    return {
        OURS: (narrow, [prepare(narrow.data.clone(), exponents.clone(), "mxfp8") for _ in copies]),
        f"{OURS} 128×128": (square, [(square.data.clone(), square.scale.clone()) for _ in copies]),
    }


def _fp8_call(x: Tensor, copies: list[Any], place: int) -> Tensor:
    return dg_aot.gemm(dg_aot.quantize(x), copies[place % len(copies)])


def _measure_mxfp8(case: Case, options: Options) -> Iterator[Row]:
    if not options.ours:
        return
    n, k, m = case
    x, chains, errors = normal(m, k), {}, {}
    for name, (values, copies) in _fp8_weights(n, k).items():
        call, exact = (
            partial(_fp8_call, x, copies),
            exact_product(dg_aot.quantize(x[CHECKED]), values),
        )
        errors[name] = round(relative_error(call(0)[CHECKED], exact), 5)
        require_close(name, errors[name], _TOLERANCE)
        chains[name] = Chain(call, max(len(copies), 24 if m <= 128 else 8))
    times = race(chains)
    speed = ratios({"speed": (times[f"{OURS} 128×128"], times[OURS])})
    yield Row(case, times, speed, errors=errors)


_suite = partial(
    Suite,
    [(n, k, m) for n, k in _SHAPES for m in (1, 16, 128, 1024, 4096)],
    is_quick=lambda case: case[2] in (16, 4096),
    ends_in_tokens=True,
)
SUITES = {"int4": _suite(_measure_int4, prepare=_compile_humming), "mxfp8": _suite(_measure_mxfp8)}
