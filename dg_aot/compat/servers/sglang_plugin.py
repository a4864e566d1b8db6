"""Hooks around SGLang's FP8 functions, each of which hands back what dg_aot cannot serve.

SGLang decides on its fusions by which function a layer has. A hook keeps that identity, and works
though the scheduler imports every layer before it loads plug-ins.
"""

from __future__ import annotations

import functools
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec

from dg_aot import settings
from dg_aot.compat.servers import deep_gemm_calls, rules, sglang_calls, sglang_prepared, startup
from dg_aot.compat.servers.rules import weight_obstacle
from dg_aot.compat.servers.sglang_calls import SPECIAL_KERNEL, experts_obstacle
from dg_aot.compat.servers.sglang_models import method_of
from dg_aot.compat.servers.sglang_norms import take_norms
from dg_aot.compat.servers.sglang_routers import is_our_gate, take_router
from dg_aot.compat.servers.startup import Census
from dg_aot.formats import PER_ROW, WEIGHT_BLOCK
from dg_aot.tuning import lookup

_Function = Callable[..., Any]
_LINEARS = "deepgemm_w8a8_block_fp8_linear_with_fallback", "triton_w8a8_block_fp8_linear"
_ROW_METHODS = (
    "Fp8LinearMethod", "CompressedTensorsW8A8Fp8", "W8A8Fp8LinearMethod", "ModelOptFp8LinearMethod",
    "QuarkW8A8Fp8",
)  # fmt: skip
HOOKED: dict[str, tuple[_Function, str]] = {
    f"quantization.fp8_utils.{_LINEARS[0]}": (sglang_calls.blocks_of_128, "weight"),
    f"quantization.fp8_utils.{_LINEARS[1]}": (sglang_calls.blocks, "weight"),
    "quantization.fp8_utils.apply_fp8_linear": (sglang_calls.rows, "weight"),
    "moe.moe_runner.triton_utils.fused_moe.fused_experts": (sglang_calls.experts, "w2"),
    "deep_gemm_wrapper.grouped_gemm_nt_f8f8bf16_contig": (sglang_calls.contiguous, "rhs"),
    "deep_gemm_wrapper.grouped_gemm_nt_f8f8bf16_masked": (sglang_calls.masked, "rhs"),
}
"""For each function under `sglang.srt.layers`, ours and the argument that holds the weight."""
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"

_log = logging.getLogger("sglang.dg_aot")
_device_obstacle: str | None = None
"""Known once a model starts to load. A process has one device, whatever models it holds."""


def register() -> None:
    hooks: dict[str, _Function] = {
        f"{_RUNNER}.load_model": _load_model,
        f"{_RUNNER}.maybe_init_lora_manager": _count_layers,
        **sglang_prepared.hooks(),
    }
    settings.activations()  # so that a bad value keeps the plug-in off
    if hasattr(Fp8MoEMethod, "_tp_weight_block_sizes"):
        hooks[f"{Fp8MoEMethod.__module__}.Fp8MoEMethod._tp_weight_block_sizes"] = _refine_cut_blocks
    for target in hooks:
        pkgutil.resolve_name(target)
    for name, (ours, weight_name) in HOOKED.items():
        target = f"sglang.srt.layers.{name}"
        ask = functools.partial(_settings_obstacle, weight_name == "weight")
        hooks[target] = sglang_calls.hook_for(pkgutil.resolve_name(target), ours, weight_name, ask)
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    lookup.stop_tuning()


def _settings_obstacle(is_linear: bool) -> str | None:
    """For the model that is loading or running now."""
    choice = get_fp8_gemm_runner_backend() if is_linear else get_moe_runner_backend()
    return sglang_prepared.asked_for(choice) or _device_obstacle


def _refine_cut_blocks(refine: _Function, method: Any, *, layer: Any, **sizes: int) -> Any:
    """SGLang repeats the scales of blocks that a shard cuts, for the largest that fit."""
    blocks, config = refine(method, layer=layer, **sizes), layer.moe_runner_config
    shard = sizes["hidden_size"], sizes["intermediate_size_per_partition"]
    if not (blocks[1] and rules.takes_small_blocks(method.weight_block_size, *shard)):
        return blocks
    is_left = sglang_prepared.experts_settings_obstacle() or _settings_obstacle(False)
    is_left = is_left or sglang_calls.config_obstacle(config)
    if is_left or sglang_calls.has_alternating_rows(config):
        return blocks
    return list(rules.SMALL_BLOCK), list(rules.SMALL_BLOCK)


def _load_model(load: _Function, runner: Any, *args: Any, **kwargs: Any) -> Any:
    global _device_obstacle
    _device_obstacle = startup.device_obstacle(torch.device(runner.device).type)
    if not _device_obstacle and runner.device != "cpu":
        deep_gemm_calls.take_over()
    if get_exec().deterministic.enable_deterministic_inference:
        startup.switch_batch_invariance_on()
    return load(runner, *args, **kwargs)


def _count_layers(add_lora: _Function, runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Every runner takes this step after loading, with or without LoRA."""
    result, line = add_lora(runner, *args, **kwargs), share_out(runner.model)
    if not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        _log.info("%s", line)
    return result


def share_out(model: Any) -> str:
    """Judges a loaded model's layers, takes its routers and norms, and returns the log's line."""
    census = Census("SGLang")
    layers = [(path.removesuffix(".base_layer"), layer) for path, layer in model.named_modules()]
    # Experts with LoRA get a runner of their own, which calls none of the hooked functions.
    adapted = {m.base_layer for m in model.modules() if isinstance(m, FusedMoEWithLoRA)}
    # Each pass depends on the verdicts of those before it.
    for name, layer in layers:
        if isinstance(layer, FusedMoE):
            _count_experts(census, name, layer, layer in adapted)
    for name, layer in layers:
        take_router(census, name, layer)
    for name, layer in layers:
        if isinstance(layer, LinearBase) and not is_our_gate(layer):
            _count_linear(census, name, layer)
    for name, layer in layers:
        take_norms(census, name, layer)
    return census.finish()


def _count_linear(census: Census, name: str, layer: Any) -> None:
    if census.count_unless_fp8(name, layer, getattr(layer, "weight", None)):
        return
    method, weight = method_of(layer), layer.weight
    function = getattr(method, "w8a8_block_fp8_linear", None)
    function = getattr(function, "func", function)
    block = getattr(method, "weight_block_size", None)
    names = _LINEARS if tuple(block or ()) == WEIGHT_BLOCK else _LINEARS[1:]
    is_hooked = getattr(function, "__name__", "") in names
    if not block and type(method).__name__ in _ROW_METHODS:
        block, weight, is_hooked = PER_ROW, weight.T, True
    obstacle = weight_obstacle(block, weight.shape[-1]) or _settings_obstacle(True)
    if not is_hooked or getattr(method, "use_marlin", False):
        obstacle = obstacle or SPECIAL_KERNEL
    startup.mark(not obstacle, layer.weight)
    if obstacle:
        census.leave(name, obstacle)
    else:
        census.take_linear(weight, block)


def _count_experts(census: Census, name: str, layer: Any, has_lora: bool) -> None:
    if census.count_unless_fp8(name, layer, getattr(layer, "w2_weight", None)):
        return
    method, down = method_of(layer), layer.w2_weight
    block = getattr(method, "weight_block_size", None)
    backend = getattr(getattr(method, "runner", None), "runner_backend", None)
    obstacle = "experts with LoRA" if has_lora else _settings_obstacle(False)
    if backend and backend.is_deep_gemm():
        obstacle = obstacle or weight_obstacle(block, *down.shape[1:], experts=len(down))
        if tuple(block or ()) != WEIGHT_BLOCK:
            obstacle = obstacle or SPECIAL_KERNEL
        if getattr(layer, "w2_weight_bias", None) is not None:
            obstacle = obstacle or "experts with a bias"
        ops = ["contiguous", "masked"]
    else:
        blocks, ops = (block, getattr(method, "w2_weight_block_size", None)), ["moe"]
        obstacle = obstacle or experts_obstacle(layer.moe_runner_config, down, *blocks)
        if not (backend and backend.is_triton() and get_moe_a2a_backend().is_none()):
            obstacle = obstacle or "neither SGLang's Triton runner nor its DeepGEMM runner has them"
    startup.mark(not obstacle, layer.w13_weight, down)
    if obstacle:
        census.leave(name, obstacle)
    else:
        census.take_experts(layer.w13_weight, down, block or PER_ROW, *ops)
