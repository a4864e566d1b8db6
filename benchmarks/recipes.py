"""Times `nn.Linear` in each scale recipe, BF16 in and out, beside BF16 and the servers' kernels."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import dg_aot
from benchmarks.operands import DEVICE, copies_to_rotate, normal
from benchmarks.records import Row, ratios
from benchmarks.suite import Case, Options, Suite, relative_error, require_close
from benchmarks.timing import Chain, race

SHAPES = ((6144, 4096), (24576, 4096), (4096, 12288))  # of Qwen3-8B
_TOLERANCE = 0.06  # both operands are quantised
_STATIC_SCALE = 6 / 448
# The weights' blocks. The tensor's tokens have a static scale, and 32-wide scales are powers of 2.
RECIPES: dict[str, Any] = {
    "128×128": (128, 128),
    "row": (1, None),
    "tensor": (None, None),
    "32×32": (32, 32),
    "1×32": (1, 32),
}
# One of dg_aot's columns, and what it is compared with.
_PAIRS = (
    ("row", "CUTLASS row"),
    ("tensor", "CUTLASS tensor"),
    ("row, two calls", "CUTLASS row"),
    ("tensor, two calls", "CUTLASS tensor"),
    ("row", "SGLang row"),
    ("32×32", "Triton 32×32"),
    ("32×32", "dg_aot 128×128"),
    ("32×32", "BF16"),
    ("1×32", "dg_aot 128×128"),
    ("1×32", "BF16"),
)

_Layer = Callable[[Tensor, int], Tensor]


@lru_cache(1)
def _layers(n: int, k: int, has_vllm: bool, has_sglang: bool) -> tuple[Tensor, dict[str, _Layer]]:
    """The float weight, and each contender's layer of it."""
    weight, count = normal(n, k), copies_to_rotate(n * k)
    static = torch.full((1, 1), _STATIC_SCALE, device=DEVICE)

    def copies(block: Any) -> list[tuple[Tensor, Tensor]]:
        data, scale = dg_aot.quantize(weight, block)
        return [(data.clone(), scale.contiguous().clone()) for _ in range(count)]

    def ours(block: Any) -> _Layer:
        plain = torch.nn.Linear(weight.shape[1], len(weight), False, "meta")
        plain.weight = torch.nn.Parameter(weight)
        layer = dg_aot.nn.Linear.from_float(plain, pow2_scales=block[1] == 32, block=block)
        layer.input_scale = None if block[0] else torch.nn.Parameter(static[0], False)
        modules = [copy.deepcopy(layer) for _ in range(count)]
        return lambda x, i: modules[i % count](x)

    def two_calls(block: Any) -> _Layer:
        weights, scale = copies(block), None if block[0] else static
        return lambda x, i: dg_aot.gemm(dg_aot.quantize(x, block, scale=scale), weights[i % count])

    def cutlass(block: Any) -> _Layer:
        from vllm import _custom_ops as ops

        weights, given = copies(block), None if block[0] else static

        def call(x: Tensor, i: int) -> Tensor:
            a, a_scale = ops.scaled_fp8_quant(x, given, use_per_token_if_dynamic=True)
            b, b_scale = weights[i % count]
            return ops.cutlass_scaled_mm(a, b.T, a_scale, b_scale, x.dtype)  # type: ignore[no-any-return]

        return call

    def triton() -> _Layer:
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        weights = copies((32, 32))

        def call(x: Tensor, i: int) -> Any:
            (a, a_scale), (b, b_scale) = dg_aot.quantize(x, (1, 32)), weights[i % count]
            return fp8_utils.w8a8_triton_block_scaled_mm(a, b, a_scale, b_scale, [32, 32], x.dtype)

        return call

    def sglang() -> _Layer:
        from sglang.srt.layers.quantization.fp8_utils import apply_fp8_linear

        weights = [(data.T, scale) for data, scale in copies((1, None))]
        return lambda x, i: apply_fp8_linear(x, *weights[i % count], use_per_token_if_dynamic=True)

    floats = [weight.clone() for _ in range(count)]
    found = {f"dg_aot {name}": ours(block) for name, block in RECIPES.items()}
    found |= {f"dg_aot {name}, two calls": two_calls(RECIPES[name]) for name in ("row", "tensor")}
    found["BF16"] = lambda x, i: x @ floats[i % count].T
    if has_vllm:
        found |= {f"CUTLASS {name}": cutlass(RECIPES[name]) for name in ("row", "tensor")}
        found["Triton 32×32"] = triton()
    if has_sglang:
        found["SGLang row"] = sglang()
    return weight, found


def _call(layer: _Layer, x: Tensor, place: int) -> Tensor:
    return layer(x, place)


def _measure(case: Case, options: Options) -> Iterator[Row]:
    m, n, k = case
    x, length = normal(m, k), max(8, copies_to_rotate(n * k))
    weight, layers = _layers(n, k, options.has_peer("vllm"), options.has_peer("sglang"))
    calls = {
        name: partial(_call, layer, x)
        for name, layer in layers.items()
        if options.peers or name != "BF16"
    }
    exact = x[-64:].double() @ weight.double().T
    for name, call in calls.items():
        require_close(name, relative_error(call(0)[-64:], exact), _TOLERANCE)
    times = race({name: Chain(call, length, bare=options.bare) for name, call in calls.items()})
    pairs = {f"{a} over {b}": (times.get(b), times[f"dg_aot {a}"]) for a, b in _PAIRS}
    yield Row(case, times, ratios(pairs))


def _suite(*ms: int) -> Suite:
    cases = [(m, n, k) for n, k in SHAPES for m in ms]
    return Suite(cases, _measure, lambda case: case[1:] == SHAPES[0])


SUITES = {"decode": _suite(1, 16, 128), "prefill": _suite(4096)}
