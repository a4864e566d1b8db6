"""Times the MXFP4 MoE layer beside Humming's, and dense MXFP8 beside dg_aot's 128×128 blocks."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import dg_aot
from benchmarks import humming_moe
from benchmarks.four_bit_models import (
    MODELS,
    Layer,
    Model,
    Routing,
    distinct_weights,
    exact_layer,
    routings,
)
from benchmarks.moe_layers import TOKENS
from benchmarks.operands import copies_to_rotate, exact_product, normal
from benchmarks.records import OURS, Row, best, ratios
from benchmarks.suite import Case, Options, Suite, UsageError, relative_error, require_close
from benchmarks.timing import Call, Chain, race

_TOLERANCE = 0.07  # the activations are quantised twice
_DENSE_TOLERANCE = 0.01
_CHECKED_TOKENS = 64
_DENSE = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))  # of Qwen3-8B
_BY_NAME = {model.name: model for model in MODELS}


@cache
def _our_weights(model: Model) -> tuple[list[Any], dict[str, Any]]:
    """The two prepared stacks, and `moe`'s options."""
    stacks = [stack.repeated(model.own_experts) for stack in distinct_weights(model)]
    options: dict[str, Any] = {"limit": model.limit}
    if model.is_gpt_oss:
        options |= {"gate_up_bias": stacks[0].bias, "down_bias": stacks[1].bias}
        options["activation"] = "swiglu_oai"
    prepare = partial(dg_aot.prepare_weights, activations="fp8")
    return [prepare(data, scale, "mxfp4") for data, scale, _ in stacks], options


def _ours(model: Model, x: Tensor, chain: Sequence[Routing]) -> Call:
    (gate_up, down), options = _our_weights(model)
    return lambda place: dg_aot.moe(x, gate_up, down, *chain[place], **options)


_humming_weights = cache(humming_moe.HummingMoe)


def _humming(model: Model, group: int, layout: str, x: Tensor, chain: Sequence[Routing]) -> Call:
    layer: Layer = getattr(_humming_weights(model, group), layout)
    return layer(x, chain)


def _peers(model: Model, tokens: int) -> dict[str, Layer]:
    return {
        f"Humming {layout}, scales {scales}": partial(_humming, model, group, layout)
        for scales, group in humming_moe.SCALES.items()
        for layout in humming_moe.layouts(model, tokens)
    }


def _compile_humming(cases: Sequence[Case], options: Options) -> None:
    """Makes every variant's first call, in threads: Humming compiles in processes of its own.

    Whatever fails here fails again when it is timed, and is reported then.
    """
    if not options.has_peer("humming") or options.workers == 0:
        return

    def first_call(weights: Future[Any], layout: str, model: Model, tokens: int) -> None:
        layer: Layer = getattr(weights.result(), layout)
        layer(normal(tokens, model.hidden), routings(model, tokens, False))(0)

    sizes = [(_BY_NAME[name], tokens) for name, tokens in cases]
    for model in dict(sizes):
        distinct_weights(model)
    with ThreadPoolExecutor(options.workers or 2 * len(os.sched_getaffinity(0))) as pool:
        packed = {
            (model, group): pool.submit(_humming_weights, model, group)
            for model in dict(sizes)
            for group in humming_moe.SCALES.values()
        }
        for model, tokens in sizes:
            for group in humming_moe.SCALES.values():
                for layout in humming_moe.layouts(model, tokens):
                    pool.submit(first_call, packed[model, group], layout, model, tokens)


@contextmanager
def _outliving(contender: str, failed: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception:
        print(f"{contender} failed:\n{traceback.format_exc(-6)}", file=sys.stderr)
        failed.append(contender)


def _measure_layer(skewed: bool, case: Case, options: Options) -> Iterator[Row]:
    model, tokens = _BY_NAME[case[0]], case[1]
    layers: dict[str, Layer] = {OURS: partial(_ours, model)} if options.ours else {}
    layers |= _peers(model, tokens) if options.has_peer("humming") else {}
    if not layers:
        raise UsageError("--peers-only leaves nothing to time without Humming")
    x, chain = normal(tokens, model.hidden), routings(model, tokens, skewed)
    # A few tokens may have no expert on this rank, so the checked call is the one with the most.
    last = slice(-_CHECKED_TOKENS, None)
    own = [int((index[last] < model.own_experts).sum()) for index, _ in chain]
    checked = own.index(max(own))
    exact = exact_layer(model, x[last], *(tensor[last] for tensor in chain[checked]))

    calls, chains, errors, failed = {}, {}, {}, list[str]()
    for name, layer in layers.items():
        with _outliving(name, failed):
            calls[name] = layer(x, chain)  # kept, since a graph does not hold its operands
            errors[name] = relative_error(calls[name](checked)[last], exact)
            require_close(name, errors[name], _TOLERANCE)
            chains[name] = Chain(calls[name], len(chain))
    if chains:
        times = race(chains)
        note = "relative errors " + ", ".join(f"{errors[name]:.4f}" for name in times)
        speed = ratios({"speed": (best(times, "Humming"), times.get(OURS))})
        yield Row(case, times, speed, note=note + "".join(f"; {name} failed" for name in failed))
    if failed:
        raise RuntimeError(f"no time for {'; '.join(failed)}")


@lru_cache(1)
def _dense_weights(n: int, k: int) -> dict[str, tuple[tuple[Tensor, Tensor], list[Any]]]:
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


def _dense_call(x: Tensor, copies: list[Any], place: int) -> Tensor:
    return dg_aot.gemm(dg_aot.quantize(x), copies[place % len(copies)])


def _measure_dense(case: Case, options: Options) -> Iterator[Row]:
    if not options.ours:
        return
    n, k, m = case
    x, chains, last = normal(m, k), {}, slice(-_CHECKED_TOKENS, None)
    for name, (values, copies) in _dense_weights(n, k).items():
        call, exact = (
            partial(_dense_call, x, copies),
            exact_product(dg_aot.quantize(x[last]), values),
        )
        require_close(name, relative_error(call(0)[last], exact), _DENSE_TOLERANCE)
        chains[name] = Chain(call, max(len(copies), 24 if m <= 128 else 8))
    times = race(chains)
    yield Row(case, times, ratios({"speed": (times[f"{OURS} 128×128"], times[OURS])}))


def _layers(skewed: bool, quick_tokens: Sequence[int]) -> Suite:
    return Suite(
        [(model.name, tokens) for model in MODELS for tokens in TOKENS],
        partial(_measure_layer, skewed),
        lambda case: case[1] in quick_tokens,
        prepare=_compile_humming,
        ends_in_tokens=True,
    )


SUITES = {
    "even": _layers(False, (1, 128, 8192)),
    "skewed": _layers(True, (128,)),
    "mxfp8": Suite(
        [(n, k, m) for n, k in _DENSE for m in (1, 16, 128, 1024, 4096)],
        _measure_dense,
        lambda case: case[2] in (16, 4096),
        ends_in_tokens=True,
    ),
}
