"""Times `moe` beside vLLM's layers, and `gated_gemm` beside the two calls that it replaces."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import dg_aot
from benchmarks.moe_layers import (
    COPIES,
    MODELS,
    OTHER_RECIPES,
    TOKENS,
    Layer,
    Model,
    exact_layer,
    layers,
    routing,
)
from benchmarks.operands import normal, weight_copies
from benchmarks.records import Row, best, ratios
from benchmarks.suite import Case, Options, Precompiler, Suite, relative_error, require_close
from benchmarks.timing import Chain, race

_TOLERANCE = 0.07  # the activations are quantised twice
_CHECKED_TOKENS = 64
_MLP = (24576, 4096)  # of Qwen3-8B
_GATED_MS = (1, 8, 16, 32, 64, 100, 128, 200, 256, 300, 512, 700, 1024, 1500, 2048, 4096, 8192)
_BY_NAME = {model.name: model for model in (*MODELS, *OTHER_RECIPES)}


def _measure_layer(skewed: bool, case: Case, options: Options) -> Iterator[Row]:
    model, tokens = _BY_NAME[case[0]], case[1]
    length = 8 if tokens > 1 else 24
    # Drawn ahead of the weights, which may be cached, so that every run has the same routings.
    routings = [routing(model.experts, model.top_k, tokens, skewed) for _ in range(length)]
    x = normal(tokens, model.hidden)
    exact = exact_layer(model, *(tensor[-_CHECKED_TOKENS:] for tensor in (x, *routings[0])))

    def call(layer: Layer, place: int) -> torch.Tensor:
        return layer(x, place % COPIES, *routings[place])

    calls = {name: partial(call, layer) for name, layer in layers(model, options).items()}
    for name, each in calls.items():
        require_close(name, relative_error(each(0)[-_CHECKED_TOKENS:], exact), _TOLERANCE)
    times = race({name: Chain(each, length) for name, each in calls.items()})
    yield Row(case, times, ratios({"speed": (best(times, "Triton", "DeepGEMM"), times["dg_aot"])}))


def _measure_gated(case: Case, _: Options) -> Iterator[Row]:
    a, copies = dg_aot.quantize(normal(case[0], _MLP[1])), weight_copies(*_MLP)
    calls: dict[str, Callable[[int], Any]] = {
        "dg_aot": lambda place: dg_aot.gated_gemm(a, copies[place % len(copies)]),
        "two calls": lambda i: dg_aot.silu_mul_quantize(dg_aot.gemm(a, copies[i % len(copies)])),
    }
    fused, apart = (dg_aot.dequantize(call(0)) for call in calls.values())
    require_close("gated_gemm", relative_error(fused, apart), 0.01)
    times = race({name: Chain(call, 9) for name, call in calls.items()})
    yield Row(case, times, ratios({"speed": (times["two calls"], times["dg_aot"])}))


def _compile_vllm(case: Case) -> None:
    model, tokens = _BY_NAME[case[0]], case[1]
    for layer in layers(model, Options()).values():
        layer(normal(tokens, model.hidden), 0, *routing(model.experts, model.top_k, tokens, False))
    torch.cuda.empty_cache()


def _layers(models: Sequence[Model], skewed: bool, is_quick: Callable[[Case], bool]) -> Suite:
    cases = [(model.name, tokens) for model in models for tokens in TOKENS]
    precompiler = Precompiler("vllm", _compile_vllm, 5)
    return Suite(cases, partial(_measure_layer, skewed), is_quick, precompiler, ends_in_tokens=True)


SUITES = {
    "even": _layers(MODELS, False, lambda case: case[0] != MODELS[2].name),
    "skewed": _layers(MODELS, True, lambda case: case == (MODELS[1].name, 1024)),
    "recipes": _layers(OTHER_RECIPES, False, lambda case: case[1] in (16, 1024)),
    "gated": Suite([(m,) for m in _GATED_MS], _measure_gated, lambda case: case[0] in (16, 4096)),
}
