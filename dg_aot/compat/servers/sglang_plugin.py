"""Hooks around SGLang's FP8 functions, each of which hands back what dg_aot cannot serve.

SGLang decides on its fusions by which function a layer has. A hook keeps that identity, and works
though the scheduler imports every layer before it loads plug-ins.
"""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from dg_aot.activity import warn_once
from dg_aot.compat import real_deep_gemm
from dg_aot.compat.deep_gemm import _indexer, _prenorm
from dg_aot.compat.servers import startup
from dg_aot.compat.servers.startup import (
    NOT_FP8,
    Census,
    as_rows,
    as_stack,
    is_fp8,
    weight_obstacle,
)
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.formats import ACTIVATIONS, PER_ROW, WEIGHT_BLOCK
from dg_aot.ops.gemm.op import contiguous_gemm, gemm, masked_gemm
from dg_aot.ops.linear.op import linear
from dg_aot.ops.moe.op import moe
from dg_aot.tuning import lookup

_Function = Callable[..., Any]
_LINEARS = "deepgemm_w8a8_block_fp8_linear_with_fallback", "triton_w8a8_block_fp8_linear"
_ROW_METHODS = (
    "Fp8LinearMethod", "CompressedTensorsW8A8Fp8", "W8A8Fp8LinearMethod", "ModelOptFp8LinearMethod",
    "QuarkW8A8Fp8",
)  # fmt: skip
# An option of `fused_experts` that is set, and is not among these, is one that `moe` lacks.
_MOE_OPTIONS = {
    "use_fp8_w8a8",
    "w1_scale",
    "w2_scale",
    "block_shape",
    "a1_q",
    "a1_scale",
    "a2_scale",
    "per_channel_quant",
}
_OTHER_MOE_SETTINGS = (
    "no_combine", "apply_router_weight_on_input", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit",
)  # fmt: skip

_log = logging.getLogger("sglang.dg_aot")
_obstacles: dict[str, str | None] = {"linear": None, "experts": None}
"""What keeps dg_aot from all layers of a kind. It is known once a model starts to load."""


def register() -> None:
    layers = "sglang.srt.layers"
    hooks: dict[str, _Function] = {
        f"{layers}.quantization.fp8_utils.{_LINEARS[0]}": _or_theirs(_linear_128),
        f"{layers}.quantization.fp8_utils.{_LINEARS[1]}": _or_theirs(_linear),
        f"{layers}.quantization.fp8_utils.apply_fp8_linear": _or_theirs(_rows),
        f"{layers}.moe.moe_runner.triton_utils.fused_moe.fused_experts": _or_theirs(_experts),
        f"{layers}.deep_gemm_wrapper.grouped_gemm_nt_f8f8bf16_contig": _or_theirs(_contiguous),
        f"{layers}.deep_gemm_wrapper.grouped_gemm_nt_f8f8bf16_masked": _or_theirs(_masked),
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model": _load_model,
    }
    for target in hooks:
        pkgutil.resolve_name(target)
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    lookup.stop_tuning()


def _or_theirs(ours: _Function) -> _Function:
    """`ours` returns None for a call that it leaves to SGLang."""

    def hook(theirs: _Function, *args: Any, **kwargs: Any) -> Any:
        try:
            result = ours(*args, **kwargs)
        except (InputTypeError, InputValueError) as error:  # raised before any launch
            name, result = theirs.__name__, None
            warn_once(name, f"dg_aot leaves a call of {name} to SGLang: {error}")
        return theirs(*args, **kwargs) if result is None else result

    return hook


def _is_set(value: Any) -> bool:
    return value is not None and value is not False


def _linear(
    input: Tensor,
    weight: Tensor,
    block_size: list[int],
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    act_scale_ue8m0: bool = False,
    weight_bf16: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor | None:
    if _obstacles["linear"] or weight_obstacle(block_size, weight.shape[-1]):
        return None
    if input_scale is None:
        result = linear(input, weight, weight_scale, bias, act_scale_ue8m0)
    else:
        tokens = input.flatten(0, -2), input_scale.flatten(0, -2)
        result = gemm(tokens, (weight, weight_scale), bias=bias).unflatten(0, input.shape[:-1])
    return result if output is None else output.copy_(result)


def _linear_128(
    input: Tensor, weight: Tensor, block_size: list[int], *more: Any, **options: Any
) -> Tensor | None:
    """DeepGEMM keeps its 32×32 blocks, on which we have not been timed beside it."""
    is_ours = tuple(block_size) == WEIGHT_BLOCK
    return _linear(input, weight, block_size, *more, **options) if is_ours else None


def _rows(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    input_scale_ub: Tensor | None = None,
    bias: Tensor | None = None,
    *hints: Any,
    pre_quant_output_dtype: torch.dtype | None = None,
    **more_hints: Any,
) -> Tensor | None:
    """`weight` is `[K, N]`. SGLang ignores the bound too."""
    if _obstacles["linear"] or weight_obstacle(PER_ROW, len(weight)):
        return None
    weights = weight.T, as_rows(weight_scale)
    if input_scale is None or not is_fp8(input):
        return linear(input, *weights, bias, False, input_scale)
    tokens, dtype = (input.flatten(0, -2), as_rows(input_scale)), pre_quant_output_dtype
    return gemm(tokens, weights, out_dtype=dtype, bias=bias).view(
        *input.shape[:-1], weight.shape[1]
    )


def _experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_output: Any,
    moe_runner_config: Any,
    *more: Any,
    **options: Any,
) -> Tensor | None:
    config, block = moe_runner_config, options.get("block_shape")
    if options.get("w2_block_shape") == block:
        options.pop("w2_block_shape", None)
    if more or any(_is_set(options[name]) for name in options if name not in _MOE_OPTIONS):
        return None
    if _experts_obstacle(config, w2, block) or not options.get("use_fp8_w8a8"):
        return None
    weights, ids = topk_output[:2]
    if config.routed_scaling_factor not in (None, 1):
        weights = weights * config.routed_scaling_factor
    return moe(
        hidden_states,
        *((w1, as_stack(options["w1_scale"])), (w2, as_stack(options["w2_scale"])), ids, weights),
        out=hidden_states if config.inplace else None,
        activation=config.activation,
        limit=config.swiglu_limit if config.activation == "silu" else None,
    )


def _experts_obstacle(config: Any, down: Tensor, block: list[int] | None) -> str | None:
    if not is_fp8(down):
        return NOT_FP8
    if config.activation not in ACTIVATIONS or not config.is_gated:
        return f"the activation {config.activation}"
    for name in _OTHER_MOE_SETTINGS:
        if _is_set(getattr(config, name, None)):
            return f"experts with {name}"
    return _obstacles["experts"] or weight_obstacle(
        block or PER_ROW, *down.shape[1:], experts=len(down)
    )


def _is_plain(weight: Tensor, *options: Any) -> bool:
    return is_fp8(weight) and not _obstacles["experts"] and not any(map(_is_set, options))


def _contiguous(
    lhs: Any, rhs: Any, out: Tensor, m_indices: Tensor, recipe_a: Any = None, recipe_b: Any = None
) -> Tensor | None:
    is_plain = _is_plain(rhs[0], recipe_a, recipe_b)
    return contiguous_gemm(lhs, rhs, m_indices, out=out) if is_plain else None


def _masked(
    lhs: Any,
    rhs: Any,
    out: Tensor,
    masked_m: Tensor,
    expected_m: int,
    overlap_args: Any = None,
    max_block_n: int = 256,
    recipe_a: Any = None,
    recipe_b: Any = None,
) -> Tensor | None:
    is_plain = _is_plain(rhs[0], overlap_args, recipe_a, recipe_b)
    return masked_gemm(lhs, rhs, masked_m, expected_m, out=out) if is_plain else None


def _load_model(load: _Function, runner: Any, *args: Any, **kwargs: Any) -> Any:
    choices = {"linear": get_fp8_gemm_runner_backend(), "experts": get_moe_runner_backend()}
    obstacle = startup.device_obstacle(torch.device(runner.device).type)
    for kind, choice in choices.items():
        is_free = choice.is_auto() or choice.is_deep_gemm()  # which SGLang sets for some models
        asked = None if is_free else f"the settings ask for {choice.value}"
        _obstacles[kind] = asked or obstacle
    if not obstacle and runner.device != "cpu":
        real_deep_gemm.put_stand_in_inside((*_indexer.__all__, *_prenorm.__all__, "fp8_einsum"))
    if get_exec().deterministic.enable_deterministic_inference:
        startup.switch_batch_invariance_on()
    result, census = load(runner, *args, **kwargs), Census("SGLang")
    for name, layer in runner.model.named_modules():
        if isinstance(layer, LinearBase):
            _count_linear(census, name, layer)
        elif isinstance(layer, FusedMoE):
            _count_experts(census, name, layer)
    line = census.finish()
    if not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        _log.info("%s", line)
    return result


def _method_of(layer: Any) -> Any:
    """compressed-tensors' layers have a scheme."""
    return getattr(layer, "scheme", None) or layer.quant_method


def _count_linear(census: Census, name: str, layer: Any) -> None:
    method, weight = _method_of(layer), getattr(layer, "weight", None)
    if weight is None or not is_fp8(weight):
        census.leave(name, NOT_FP8)
        return
    function = getattr(method, "w8a8_block_fp8_linear", None)
    function = getattr(function, "func", function)
    block = getattr(method, "weight_block_size", None)
    names = _LINEARS if tuple(block or ()) == WEIGHT_BLOCK else _LINEARS[1:]
    is_hooked = getattr(function, "__name__", "") in names
    if not block and type(method).__name__ in _ROW_METHODS:
        block, weight, is_hooked = PER_ROW, weight.T, True
    obstacle = weight_obstacle(block, weight.shape[-1]) or _obstacles["linear"]
    if not is_hooked or getattr(method, "use_marlin", False):
        obstacle = obstacle or "SGLang has a special kernel for them"
    if obstacle:
        census.leave(name, obstacle)
    else:
        census.take_linear(weight, block)


def _count_experts(census: Census, name: str, layer: Any) -> None:
    method, down = _method_of(layer), getattr(layer, "w2_weight", None)
    if down is None or not is_fp8(down):
        census.leave(name, NOT_FP8)
        return
    block = getattr(method, "weight_block_size", None)
    backend = getattr(getattr(method, "runner", None), "runner_backend", None)
    if backend and backend.is_deep_gemm():
        obstacle = _obstacles["experts"] or weight_obstacle(block, *down.shape[1:])
        if tuple(block or ()) != WEIGHT_BLOCK:
            obstacle = obstacle or "SGLang has a special kernel for them"
        ops = ["contiguous", "masked"]
    else:
        obstacle, ops = _experts_obstacle(layer.moe_runner_config, down, block), ["moe"]
        if getattr(layer, "w2_weight_bias", None) is not None:
            obstacle = "experts with a bias"
        if not (backend and backend.is_triton() and get_moe_a2a_backend().is_none()):
            obstacle = obstacle or "neither SGLang's Triton runner nor its DeepGEMM runner has them"
    if obstacle:
        census.leave(name, obstacle)
    else:
        census.take_experts(layer.w13_weight, down, block or PER_ROW, *ops)
