"""SGLang's linear layers and experts in MXFP4, INT4, NVFP4 and MXFP8.

SGLang's method loads the checkpoint, and we stand ahead of it for the rest.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe import utils as moe_utils
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, QuantizeMethodBase
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend
from sglang.srt.runtime_context import get_exec, get_lora, get_server_args
from torch import Tensor

from dg_aot.compat.servers import rules
from dg_aot.compat.servers.held import HeldExperts, HeldLinear, Matrix, adopt, held_by, leave
from dg_aot.compat.servers.sglang_calls import (
    config_obstacle,
    gating_in,
    has_alternating_rows,
    scaled_routes,
)
from dg_aot.compat.servers.sglang_models import is_offloaded
from dg_aot.compat.servers.startup import declared_by, device_obstacle
from dg_aot.compat.servers.stored import MXFP4, MXFP8, NVFP4, Stored, integers
from dg_aot.formats import NARROW_BLOCK
from dg_aot.sizes import ceil_div

_Function = Callable[..., Any]
_KNOWN = {
    "ModelOptFp4LinearMethod": NVFP4, "ModelOptNvFp4A16LinearMethod": NVFP4,
    "CompressedTensorsW4A16Fp4": NVFP4, "CompressedTensorsW4A16Mxfp4": MXFP4,
    "Mxfp4MoEMethod": MXFP4, "ModelOptNvFp4FusedMoEMethod": NVFP4,
    "CompressedTensorsW4A16Nvfp4MoE": NVFP4, "CompressedTensorsW4A16Mxfp4MoE": MXFP4,
}  # fmt: skip
"""The methods and schemes that we know, by their classes' names. A subclass is not known."""
_WRAPPER = "Mxfp4FlashinferCutlassMoEMethod"
"""SGLang's choice for DeepSeek-V4. It has an `Fp8MoEMethod` make its parameters."""
_OWN_CHOICES = "marlin", "flashinfer_mxfp4", "triton"
_QUANTIZATION = "sglang.srt.layers.quantization"
_MOE_METHODS = (
    "fp8.Fp8MoEMethod", "mxfp4.Mxfp4MoEMethod", "modelopt_quant.ModelOptNvFp4FusedMoEMethod",
    "compressed_tensors.compressed_tensors.CompressedTensorsFusedMoEMethod",
)  # fmt: skip

_loading: tuple[list[str], object] | None = None
"""The formats that the model under construction declares, and its load format."""
_staging = threading.Lock()  # some models load in several threads


def hooks() -> dict[str, _Function]:
    found = {f"{_QUANTIZATION}.{name}.create_weights": _create_experts for name in _MOE_METHODS}
    return found | {
        "sglang.srt.model_loader.loader._initialize_model": _build_model,
        "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__": _build_experts,
    }


def _build_model(
    build: _Function, model_config: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    global _loading
    _loading = declared_by(model_config.hf_config), load_config.load_format
    try:
        model = build(model_config, load_config, *args, **kwargs)
        for name, layer in model.named_modules():
            if isinstance(layer, LinearBase) and (stored := _stored_linear(layer)):
                _offer_linear(name, layer, stored)
    finally:
        _loading = None
    if layers := list(filter(held_by, model.modules())):
        model.load_weights = _repacking(model.load_weights, layers)
    return model


def _build_experts(build: _Function, layer: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang takes it that ModelOpt's NVFP4 experts leave the routed factor to the router."""
    build(layer, *args, **kwargs)
    if held_by(layer):
        layer.should_fuse_routed_scaling_factor_in_topk = False


def _repacking(load_weights: _Function, layers: list[Any]) -> _Function:
    """Some of SGLang's updates load weights, and never process them."""

    @functools.wraps(load_weights)
    def load_and_repack(*args: Any, **kwargs: Any) -> Any:
        result = load_weights(*args, **kwargs)
        for held in filter(None, map(held_by, layers)):
            if held.is_prepared:
                held.prepare()
        return result

    return load_and_repack


def _staged(matrix: Matrix, load: _Function) -> _Function:
    """An update may bring any part of a weight, so the rest is first unpacked, to the host."""

    @functools.wraps(load)
    def stage_and_load(param: Tensor, *args: Any, **kwargs: Any) -> Any:
        with _staging:
            matrix.unpack()
        if kwargs.get("expert_id", 0) is None:  # gpt-oss's whole stack, but for its padding
            param.data.zero_()
        return load(param, *args, **kwargs)

    return stage_and_load


def _stored(layer: Any, method: Any) -> Stored | None:
    holder = getattr(layer, "scheme", None) or method
    name = type(holder).__name__
    if name == "CompressedTensorsWNA16":
        bits = 32 // holder.pack_factor
        return integers(bits, holder.symmetric, holder.group_size, holder.has_g_idx)
    if name in ("CompressedTensorsWNA16MoE", "CompressedTensorsWNA16TritonMoE"):
        return integers(holder.num_bits, holder.sym, holder.group_size, holder.actorder)
    if name in ("Fp8LinearMethod", "Fp8MoEMethod"):
        if getattr(method, "is_fp4_expert", False):
            return None if method.dequant_fp4_to_fp8 else MXFP4
        is_stored = method.use_mxfp8 and method.quant_config.is_checkpoint_fp8_serialized
        return MXFP8 if is_stored and not method.convert_mxfp8_to_block else None
    return _KNOWN.get(name)


def _judge(layer: Any, name: str, stored: Stored, *widths: int, experts: int = 1) -> rules.Verdict:
    declared, load_format = _loading or ([], "of no model")
    dtype = layer.params_dtype
    verdict = rules.judge_prepared(name, stored.format, declared, dtype, *widths, experts=experts)
    obstacle = verdict.obstacle or rules.loading_obstacle(load_format, is_offloaded())
    return verdict._replace(obstacle=obstacle or device_obstacle(torch.get_default_device().type))


def asked_for(choice: Any) -> str | None:
    """SGLang sets `deep_gemm` for some models."""
    is_free = choice.is_auto() or choice.value == "deep_gemm"
    return None if is_free else f"the settings ask for {choice.value}"


def _stored_linear(layer: Any) -> Stored | None:
    """A scheme counts only under its usual method."""
    is_wrapped = type(layer.quant_method).__name__ != "CompressedTensorsLinearMethod"
    has_scheme = getattr(layer, "scheme", None) is not None
    return None if has_scheme and is_wrapped else _stored(layer, layer.quant_method)


def _offer_linear(name: str, layer: Any, stored: Stored) -> None:
    method, k = layer.quant_method, getattr(layer, "input_size_per_partition", layer.input_size)
    verdict = _judge(layer, name, stored, k)
    obstacle = verdict.obstacle
    if stored is MXFP8:
        obstacle = obstacle or asked_for(get_fp8_gemm_runner_backend())
    elif (choice := get_server_args().fp4_gemm_runner_backend) != "auto":
        obstacle = obstacle or f"the settings ask for {choice}"
    if obstacle:
        return leave(layer, method, obstacle)
    held = HeldLinear(layer, stored, verdict, k, getattr(layer, "logical_widths", ()))
    if obstacle := held.obstacle():
        return leave(layer, method, obstacle)
    vars(method).pop("apply", None)  # which SGLang binds when it logs kernels' calls
    return adopt(layer, method, _Linear, held)


class _Method(QuantizeMethodBase):  # type: ignore[misc]
    def restore_weights_before_loading(self, layer: Any) -> None:
        """Each weight is unpacked when an update first reaches it."""

    def process_weights_after_loading(self, layer: Any) -> None:
        held = layer.dg_aot_held
        if held.is_prepared:
            return held.prepare()  # type: ignore[no-any-return]
        if obstacle := held.obstacle():
            leave(layer, self, obstacle)
            return self.process_weights_after_loading(layer)
        held.prepare()
        for matrix in held.matrices:
            if "blockscale_swizzled" in matrix.sources:
                setattr(layer, f"{matrix.prefix}blockscale_swizzled", None)
            for param in matrix.sources.values():
                name = "_weight_loader" if hasattr(param, "_weight_loader") else "weight_loader"
                if hasattr(param, name):
                    setattr(param, name, _staged(matrix, getattr(param, name)))
        return None


class _Linear(_Method):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        if held := held_by(layer):
            return held.product(x, bias)
        return super().apply(layer, x, bias)  # a model's own fused layer

    def apply_into(self, layer: Any, x: Tensor, output: Tensor, bias: Any = None) -> Tensor:
        return output.copy_(self.apply(layer, x, bias))


def experts_settings_obstacle() -> str | None:
    if get_lora().enable_lora:
        return "experts with LoRA"
    if get_exec().moe.enable_eplb:
        return "experts that are moved between ranks"
    if not (all_to_all := moe_utils.get_moe_a2a_backend()).is_none():
        return f"the all-to-all {all_to_all.value}"
    choice = moe_utils.get_moe_runner_backend()
    # Only in later releases does a layer tell the router and the dispatcher which runner it has.
    may_differ = hasattr(FusedMoEMethodBase, "get_moe_runner_backend")
    is_default = may_differ and not moe_utils.is_moe_runner_backend_explicit(choice)
    if is_default and choice.value in _OWN_CHOICES:
        return None
    return asked_for(choice)


def _create_experts(
    create: _Function,
    method: Any,
    layer: Any,
    num_experts: int,
    hidden_size: int,
    intermediate_size_per_partition: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    def create_with(inner: int) -> None:
        create(method, layer, num_experts, hidden_size, inner, *args, **kwargs)

    outer, inner = layer.quant_method, intermediate_size_per_partition
    is_plain = outer is method or type(outer).__name__ == _WRAPPER
    if not (is_plain and (stored := _stored(layer, method))):
        return create_with(inner)
    config, own = layer.moe_runner_config, inner
    gating = gating_in(config)
    is_interleaved = has_alternating_rows(config)
    is_padded = type(method).__name__ == "Mxfp4MoEMethod"
    if is_padded and is_interleaved:  # gpt-oss's loader gives each rank whole groups
        own = ceil_div(inner, NARROW_BLOCK) * NARROW_BLOCK
    verdict = _judge(layer, layer.layer_name, stored, hidden_size, own, experts=num_experts)
    obstacle = verdict.obstacle or experts_settings_obstacle() or config_obstacle(config)
    if obstacle or not gating:
        leave(layer, method, str(obstacle))
        return create_with(inner)
    if is_padded:  # it pads for any other runner
        method.use_marlin, method.use_deep_gemm = False, True
    create_with(own)
    held = HeldExperts(
        *(layer, stored, verdict, (hidden_size, own), gating),
        is_interleaved=is_interleaved,
        has_bias=kwargs.get("with_bias", False),
    )
    if obstacle := held.obstacle():
        return leave(layer, method, obstacle)
    held.make_room()
    layer.quant_method = method
    return adopt(layer, method, _Experts, held)


class _Experts(_Method):
    """To the router, the dispatcher and the model, it is like the Triton runner."""

    load_up_proj_weight_first = fuse_routed_scaling_factor_in_topk = False
    runner = None

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config

    def get_moe_runner_backend(self, layer: Any) -> Any:
        return moe_utils.MoeRunnerBackend.TRITON

    def get_moe_routing_method_type(self, layer: Any, requested_method: Any) -> Any:
        return requested_method

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        config, x = layer.moe_runner_config, dispatch_output.hidden_states
        routes = scaled_routes(dispatch_output.topk_output, config)
        result = layer.dg_aot_held.mix(x, *routes, total_experts=config.num_experts)
        return StandardCombineInput(hidden_states=result)
