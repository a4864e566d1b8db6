"""Times MoE layers with 4-bit weights beside the peers'. four_bit_dense.py has the dense suites."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from torch import Tensor

import dg_aot
from benchmarks import four_bit_dense, humming_moe, vllm_four_bit
from benchmarks.contest import CHECKED, compiling_threads, contest
from benchmarks.four_bit_models import (
    FLOAT_MODELS,
    MODELS,
    W4A8_MODELS,
    Layer,
    Model,
    Routing,
    distinct_weights,
    exact_layer,
    routings,
)
from benchmarks.moe_layers import TOKENS
from benchmarks.operands import normal
from benchmarks.records import OURS, Row
from benchmarks.suite import Case, Options, Suite
from benchmarks.timing import Call

_TOLERANCES = {"fp8": 0.07, "float": 0.02}  # FP8 activations are quantised twice
_BY_NAME = {model.name: model for model in (*MODELS, *FLOAT_MODELS, *W4A8_MODELS)}


@cache
def _our_weights(model: Model) -> tuple[list[Any], dict[str, Any]]:
    """The two prepared stacks, and `moe`'s options."""
    options: dict[str, Any] = {"limit": model.limit, "total_experts": model.experts}
    stacks = []
    for name, stack in zip(("gate_up", "down"), distinct_weights(model), strict=True):
        # Repeating what is prepared takes far less time than preparing what is repeated.
        weights, places = stack.prepared(model.activations), stack.places(model.own_experts)
        weights.data, weights.scale = weights.data[places], weights.scale[places]
        stacks.append(weights)
        if stack.bias is not None:
            options |= {f"{name}_bias": stack.bias[places], "activation": "swiglu_oai"}
    return stacks, options


def _ours(model: Model, x: Tensor | dg_aot.Quantized, chain: Sequence[Routing]) -> Call:
    (gate_up, down), options = _our_weights(model)
    return lambda place: dg_aot.moe(x, gate_up, down, *chain[place], **options)


_humming_weights, _triton_weights = cache(humming_moe.HummingMoe), cache(vllm_four_bit.TritonMoe)


def _method(weights: Any, name: str, x: Tensor, chain: Sequence[Routing]) -> Call:
    layer: Layer = getattr(weights(), name)
    return layer(x, chain)


def _peers(model: Model, tokens: int, options: Options) -> dict[str, Layer]:
    peers: dict[str, Layer] = {}
    for scales, group in humming_moe.scales(model).items() if options.has_peer("humming") else ():
        for layout in humming_moe.layouts(model, tokens):
            weights = partial(_humming_weights, model, group)
            peers[f"Humming {layout}{scales}"] = partial(_method, weights, layout)
    if model.is_gpt_oss and model.activations == "float" and vllm_four_bit.is_installed(options):
        for start in "choices", "logits":
            layer = partial(_method, partial(_triton_weights, model), f"from_{start}")
            peers[f"triton_kernels from {start}"] = layer
    return peers


def _compile_humming(cases: Sequence[Case], options: Options) -> None:
    """Makes every variant's first call, and compiles its second GEMM meanwhile.

    Whatever fails here fails again when it is timed, and is reported then.
    """
    if not options.has_peer("humming") or options.workers == 0:
        return

    def first_call(weights: Future[Any], layout: str, model: Model, tokens: int) -> None:
        x, chain = normal(tokens, model.hidden), routings(model, tokens, False)
        _method(weights.result, layout, x, chain)(0)

    def compile_down(weights: Future[Any], layout: str, tokens: int) -> None:
        weights.result().compile_down(layout, tokens)

    sizes = [(_BY_NAME[name], tokens) for name, tokens in cases]
    for model in dict(sizes):
        distinct_weights(model)
    with ThreadPoolExecutor(compiling_threads(options)) as pool:
        packed = {
            (model, group): pool.submit(_humming_weights, model, group)
            for model in dict(sizes)
            for group in humming_moe.scales(model).values()
        }
        for model, tokens in sizes:
            for group in humming_moe.scales(model).values():
                for layout in humming_moe.layouts(model, tokens):
                    pool.submit(first_call, packed[model, group], layout, model, tokens)
                    pool.submit(compile_down, packed[model, group], layout, tokens)


def _measure_layer(skewed: bool, case: Case, options: Options) -> Iterator[Row]:
    model, tokens = _BY_NAME[case[0]], case[1]
    layers: dict[str, Layer] = {OURS: partial(_ours, model)} if options.ours else {}
    if options.ours and (model.format, model.activations) == ("int4", "fp8"):
        layers[f"{OURS} from FP8"] = lambda x, chain: _ours(model, dg_aot.quantize(x), chain)
    layers |= _peers(model, tokens, options)
    x, chain = normal(tokens, model.hidden), routings(model, tokens, skewed)
    # A few tokens may have no expert on this rank, so the checked call is the one with the most.
    own = [int((index[CHECKED] < model.own_experts).sum()) for index, _ in chain]
    checked = own.index(max(own))
    exact = exact_layer(model, x[CHECKED], *(tensor[CHECKED] for tensor in chain[checked]))

    def set_up(layer: Layer) -> tuple[Call, int]:
        return layer(x, chain), len(chain)

    contenders = {name: partial(set_up, layer) for name, layer in layers.items()}
    yield from contest(case, contenders, exact, _TOLERANCES[model.activations], checked)


def _layers(models: Sequence[Model], skewed: bool) -> Suite:
    return Suite(
        [(model.name, tokens) for model in models for tokens in TOKENS],
        partial(_measure_layer, skewed),
        lambda case: case[1] in ((128,) if skewed else (1, 128, 8192)),
        prepare=_compile_humming,
        ends_in_tokens=True,
    )


SUITES = {
    "even": _layers(MODELS, False),
    "skewed": _layers(MODELS, True),
    "bf16": _layers(FLOAT_MODELS, False),
    "bf16-skewed": _layers(FLOAT_MODELS, True),
    "w4a8": _layers(W4A8_MODELS, False),
    **four_bit_dense.SUITES,
}
