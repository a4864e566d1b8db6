"""vLLM's linear layers and experts in MXFP4, INT4, NVFP4 and MXFP8.

Each format has an oracle and a repacking of its own, which change with each release. So vLLM's
method only loads the checkpoint, and we stand ahead of it for the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import import_module, util
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.platforms import current_platform

from dg_aot.compat.servers import rules
from dg_aot.compat.servers.held import HeldExperts, HeldLinear, adopt, held_by, leave
from dg_aot.compat.servers.startup import declared_by, device_obstacle
from dg_aot.compat.servers.stored import MXFP4, MXFP8, NVFP4, Stored, integers
from dg_aot.compat.servers.vllm_experts import DgAotExperts
from dg_aot.compat.servers.vllm_experts_base import gating_in
from dg_aot.compat.servers.vllm_norms import add_pass
from dg_aot.formats import NARROW_BLOCK
from dg_aot.sizes import ceil_div
from dg_aot.tables.models.tokens import QUANTISED_INT4

_LINEARS = {
    "CompressedTensorsW4A4Mxfp4": MXFP4, "CompressedTensorsW4A16Mxfp4": MXFP4,
    "CompressedTensorsW4A8Mxfp4": MXFP4, "CompressedTensorsW4A4Fp4": NVFP4,
    "CompressedTensorsW8A8Mxfp8": MXFP8, "ModelOptNvFp4LinearMethod": NVFP4,
    "ModelOptNvFp4W4A16LinearMethod": NVFP4, "ModelOptMxFp8LinearMethod": MXFP8,
}  # fmt: skip
_EXPERTS = {
    "GptOssMxfp4MoEMethod": MXFP4, "Mxfp4MoEMethod": MXFP4, "PackedMxfp4MoEMethod": MXFP4,
    "MarlinMxfp4MoEMethod": MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": MXFP4, "CompressedTensorsW4A8Mxfp4MoEMethod": MXFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": NVFP4, "ModelOptNvFp4FusedMoE": NVFP4,
    "CompressedTensorsW8A8Mxfp8MoEMethod": MXFP8, "ModelOptMxFp8FusedMoE": MXFP8,
}  # fmt: skip
"""The methods and schemes that we know, by their classes' names. A subclass is not known."""
_DIRECT_RELOAD = "vllm.model_executor.model_loader.reload.direct"

is_sharing_weights = False
"""Set in the daemon of vLLM's weight cache, whose clients expect vLLM's layouts."""


def register() -> None:
    RoutedExperts._get_quant_method = _offering_experts(RoutedExperts._get_quant_method)
    names = "ModelOptLinearMethod", *_LINEARS
    found = (getattr(modelopt, name, None) for name in names)
    for method in compressed_tensors.CompressedTensorsLinearMethod, *filter(None, found):
        method.create_weights = _offering_linear(method.create_weights)
    direct: Any = util.find_spec(_DIRECT_RELOAD) and import_module(_DIRECT_RELOAD)
    if theirs := getattr(direct, "_module_refusal", None):
        direct._module_refusal = lambda model: theirs(model) or _direct_refusal(model)


def _direct_refusal(model: Any) -> str | None:
    """vLLM then reloads layer by layer, and not into the memory of the checkpoint's tensors."""
    return "dg_aot's prepared weights" if any(map(held_by, model.modules())) else None


def _settings_obstacle(backend: str) -> str | None:
    config = get_current_vllm_config()
    if backend != "auto":
        return f"the settings ask for {backend}"
    if getattr(config.model_config, "quantization_config", None):
        return "the settings have a quantization_config"
    if getattr(envs, "VLLM_RELOAD_MODE", None) == "direct":
        return "the settings ask for direct reloads"
    return loading_obstacle(config) or device_obstacle(current_platform.device_type)


def loading_obstacle(config: Any) -> str | None:
    """Why the weights must stay in the memory that vLLM has given them."""
    offload = config.offload_config
    is_offloaded = offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
    load_format = "ipc_cache" if is_sharing_weights else config.load_config.load_format
    return rules.loading_obstacle(load_format, is_offloaded)


def _declared() -> list[str]:
    return declared_by(getattr(get_current_vllm_config().model_config, "hf_config", None))


def _stored_linear(layer: Any, method: Any) -> Stored | None:
    holder = getattr(layer, "scheme", None) or method
    name = type(holder).__name__
    if name == "CompressedTensorsWNA16":
        order = getattr(holder, "has_g_idx", False)
        return integers(holder.quant_type.size_bits, holder.symmetric, holder.group_size, order)
    if name == "ModelOptLinearMethod" and type(method.fmt).__name__ in (
        "FormatScheme",
        "_DropInputScale",
    ):
        known = {quant_utils.kNvfp4Static: NVFP4, quant_utils.kMxfp8Static: MXFP8}
        return known.get(method.spec.weight)
    return _LINEARS.get(name)


def _offering_linear(create_weights: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(create_weights)
    def create_and_offer(
        method: Any,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        k, parts = input_size_per_partition, output_partition_sizes
        create_weights(method, layer, k, parts, *args, **kwargs)
        is_plain = isinstance(layer, LinearBase) and layer.quant_method is method
        if is_plain and (stored := _stored_linear(layer, method)):
            _offer_linear(layer, method, stored, k, parts)

    return create_and_offer


def _offer_linear(layer: Any, method: Any, stored: Stored, k: int, parts: list[int]) -> None:
    kernels = get_current_vllm_config().kernel_config
    by_format = getattr(kernels, "linear_backend_per_quant", None) or {}
    backend = next(iter(by_format.values()), kernels.linear_backend)
    verdict = rules.judge_prepared(layer.prefix, stored.format, _declared(), layer.params_dtype, k)
    if obstacle := verdict.obstacle or _settings_obstacle(backend):
        return leave(layer, method, obstacle)
    held = HeldLinear(layer, stored, verdict, k, parts)
    if obstacle := held.obstacle():
        return leave(layer, method, obstacle)
    for name in "input_quant_key", "_input_quant_key":  # which ask for tokens in their format
        vars(layer).pop(name, None)
    add_pass()
    return adopt(layer, method, _Linear, held)


class _Method(QuantizeMethodBase):  # type: ignore[misc]
    supports_pre_processed_weights = property(lambda _: False, lambda *_: None)

    def process_weights_after_loading(self, layer: Any) -> None:
        """A reload calls this with new parameters, and copies ours into those that graphs read."""
        if obstacle := layer.dg_aot_held.obstacle():
            leave(layer, self, obstacle)
            self.process_weights_after_loading(layer)
        else:
            self._take(layer)

    def _take(self, layer: Any) -> None:
        layer.dg_aot_held.prepare()


class _Linear(_Method):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.dg_aot_held.product(x, bias)  # type: ignore[no-any-return]


def _stored_experts(method: Any) -> Stored | None:
    name = type(method).__name__
    if name in ("CompressedTensorsWNA16MoEMethod", "CompressedTensorsWNA16MarlinMoEMethod"):
        own = method.weight_quant
        if method.input_quant is not None:
            return Stored(QUANTISED_INT4, 0)
        return integers(own.num_bits, own.symmetric, own.group_size, own.actorder)
    return None if getattr(method, "csf_scales", False) else _EXPERTS.get(name)


def _offering_experts(get_method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_method)
    def get_and_offer(layer: Any, *args: Any, **kwargs: Any) -> Any:
        method = get_method(layer, *args, **kwargs)
        if stored := _stored_experts(method):
            _offer_experts(layer, method, stored)
        return method

    return get_and_offer


def _offer_experts(layer: Any, method: Any, stored: Stored) -> None:
    config = layer.moe_config
    hidden, inner = config.hidden_dim, config.intermediate_size_per_partition
    if type(method).__name__ == "GptOssMxfp4MoEMethod":  # its loader gives each rank whole groups
        inner = ceil_div(inner, NARROW_BLOCK) * NARROW_BLOCK
    # Only the all-to-all's padding, and none for the method's own kernels.
    sizes = hidden, inner, config.in_dtype, config.moe_parallel_config
    hidden, inner = FusedMoEMethodBase.maybe_roundup_sizes(method, *sizes)
    verdict = rules.judge_prepared(
        *(layer.layer_name, stored.format, _declared(), config.in_dtype, hidden, inner),
        experts=config.num_local_experts,
    )
    obstacle = verdict.obstacle or _settings_obstacle(config.moe_backend)
    if obstacle := obstacle or PreparedExperts.obstacle(config):
        return leave(layer, method, obstacle)
    gating: Any = gating_in(config)
    held = HeldExperts(
        *(layer, stored, verdict, (hidden, inner), gating),
        is_interleaved=config.activation.value == "swigluoai",
        has_bias=config.has_bias,
    )
    method.dg_aot_sizes = hidden, inner
    add_pass()
    return adopt(layer, method, _Experts, held)


class PreparedExperts(DgAotExperts):
    """vLLM's kernel around it does the all-to-all, in 16 bits, and overlaps the shared experts."""

    held: HeldExperts
    takes_alternating_rows = True

    @classmethod
    def quant_obstacle(cls, config: Any, quant: Any) -> str | None:
        return None

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> Any:
        return len(w1), len(a1), sum(self.held.matrices[0].parts), a1.shape[-1], topk_ids.shape[1]

    def _moe(
        self, tokens: Any, w1: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, out: Any
    ) -> Tensor:
        return self.held.mix(tokens[0], ids, weights, out, self._total_experts)


class _Experts(_Method):
    is_monolithic = skip_forward_padding = has_unpadded_output = accepts_quantized_input = False
    # A model asks this whether it may leave the sum over the experts to its all-reduce.
    experts_cls = property(lambda _: PreparedExperts, lambda *_: None)
    moe: Any
    moe_kernel: Any
    dg_aot_sizes: tuple[int, int]

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        return self.dg_aot_sizes

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        if obstacle := layer.dg_aot_held.obstacle():
            leave(layer, self, obstacle)
        else:
            layer.dg_aot_held.make_room()

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FusedMoEQuantConfig.make()

    def _take(self, layer: Any) -> None:
        held = layer.dg_aot_held
        held.prepare()
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = oracle.make_fp8_moe_kernel(
                *(self.moe_quant_config, self.moe, PreparedExperts, PreparedExperts.plain_backend),
                routing_tables=layer._expert_routing_tables(),
            )
            self.moe_kernel.fused_experts.held = held

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        return self.moe_kernel.apply(
            *(x, layer.dg_aot_w13_data, layer.dg_aot_w2_data, topk_weights, topk_ids),
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
