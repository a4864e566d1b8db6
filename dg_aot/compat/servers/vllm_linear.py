"""dg_aot as one of vLLM's block-FP8 linear kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from dg_aot.checkpoints.scales import fitted_scale
from dg_aot.compat.servers.norms import Reader, pair_of
from dg_aot.compat.servers.rules import OTHER_BLOCKS, weight_obstacle
from dg_aot.compat.servers.startup import Census, mark
from dg_aot.compat.servers.vllm_kernel import BlockKernel, OurKernel
from dg_aot.compat.servers.vllm_norms import add_pass
from dg_aot.compat.servers.vllm_options import linear_obstacle
from dg_aot.compat.servers.vllm_rows import DgAotRowKernel
from dg_aot.dispatch.operands import E8M0_TYPES
from dg_aot.errors import UnsupportedError
from dg_aot.formats import SCALE_BLOCK, WEIGHT_BLOCK
from dg_aot.ops.gemm.op import gemm
from dg_aot.ops.linear.op import linear

OWN_KEY = object()
"""The `quant_key` of tokens that we have quantised, which any other kernel refuses."""
_pow2_answers: dict[int, tuple[Any, bool]] = {}
"""By the id of a layer's config, which has neither a hash nor room for an attribute."""


class DgAotLinearKernel(OurKernel, BlockKernel):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.block = tuple(config.weight_quant_key.scale.group_shape)
        compilation = get_current_vllm_config().compilation_config
        self._pow2_scales = wants_pow2_scales(config)
        self._pow2_scales |= getattr(config, "activation_scale_ue8m0", False)
        self.fuses_gates = add_pass()
        tokens = config.activation_quant_key.scale.group_shape
        self.quant_fp8 = QuantFP8(False, tokens, None, True, use_ue8m0=self._pow2_scales)
        # All is settled here: vLLM asks for the key before loading, and a cache of weights
        # skips `process_weights_after_loading`. Where our pass runs, it joins the norm and the
        # quantising by itself.
        is_whole = self.block == WEIGHT_BLOCK and not config.weight_shape[1] % SCALE_BLOCK
        is_plain = current_platform.is_cuda() and is_whole and not self._pow2_scales
        self._input_key = config.activation_quant_key if is_plain and not self.fuses_gates else None
        self._vllm_quantizes = self._input_key is not None and bool(compilation.mode)

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        tokens, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
        obstacle = weight_obstacle(weights.group_shape, config.weight_shape[1])
        obstacle = obstacle or linear_obstacle(config)
        if not obstacle and (
            tokens.static or tuple(tokens.group_shape) != (1, weights.group_shape[1])
        ):
            obstacle = "activations not scaled dynamically, in blocks as wide as the weights'"
        return not obstacle, obstacle

    def input_quant_key(self) -> Any:
        """Lets a model that is not compiled fuse its activation with quantising by itself."""
        return self._input_key

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        name, weight = scale_name(layer), self._get_layer_params(layer).weight
        scale = getattr(layer, name)
        if scale.dtype in E8M0_TYPES:
            self._pow2_scales, self._vllm_quantizes = True, False
        scale = fitted_scale(name, scale, weight.shape, self.block)
        # DeepSeek-V4 marks `wo_a` so, and passes it to `fp8_einsum` as a matrix for each group.
        if getattr(layer, "is_bmm", False) and weight.dim() == 2:
            groups: Any = layer.bmm_batch_size
            if len(weight) % (groups * self.block[0]):
                raise UnsupportedError(
                    f"the {groups} groups of a layer of {len(weight)} rows end inside its blocks "
                    f"of {self.block[0]}, which have one scale each; load that layer in BF16"
                )
            replace_parameter(layer, "weight", weight.data.unflatten(0, (groups, -1)))
            scale = scale.unflatten(0, (groups, -1))
        replace_parameter(layer, name, scale)

    def apply_weights(
        self, layer: torch.nn.Module, x: Any, bias: Tensor | None = None, **options: Any
    ) -> Tensor:
        (weight, scale), out_dtype = _weights_of(layer), self.config.out_dtype
        if not isinstance(x, Tensor) and x.quant_key is OWN_KEY:
            return gemm((x.data, x.scale), (weight, scale), out_dtype=out_dtype, bias=bias)
        if options or not isinstance(x, Tensor):
            return super().apply_weights(layer, x, bias, **options)  # type: ignore[no-any-return]
        if tokens := pair_of(x, (1, self.block[1]), self._pow2_scales):
            return gemm(tokens, (weight, scale), out_dtype=out_dtype, bias=bias)
        if not self._vllm_quantizes:
            return linear(x, weight, scale, bias, self._pow2_scales).to(out_dtype)
        tokens = self.quant_fp8(x.reshape(-1, x.shape[-1]), None, None)
        out = gemm(tokens, (weight, scale), out_dtype=out_dtype, bias=bias)
        return out if x.dim() == 2 else out.unflatten(0, x.shape[:-1])

    def reader(self, layer: torch.nn.Module) -> Reader:
        return Reader(lambda: _weights_of(layer), (1, self.block[1]), self._pow2_scales)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return gemm((A, As), (B, Bs), out_dtype=self.config.out_dtype)


def kernel_list() -> list[type]:
    """`register_linear_kernel` appends to it, behind kernels that take every layer."""
    return kernels._POSSIBLE_FP8_BLOCK_KERNELS.get(current_platform._enum, [])  # type: ignore[no-any-return]


def wants_pow2_scales(layer_config: Any) -> bool:
    """Whether the model was trained with activation scales that are powers of two.

    A reload rebuilds kernels with no current vLLM config, so the answer is kept.
    """
    if id(layer_config) not in _pow2_answers:
        current = get_current_vllm_config()
        answer = bool(getattr(current.quant_config, "is_scale_e8m0", False))
        for name in "hf_config", "hf_text_config":
            hf_config = getattr(current.model_config, name, None)
            quantization = getattr(hf_config, "quantization_config", None) or {}
            answer |= quantization.get("scale_fmt") == "ue8m0"
        _pow2_answers[id(layer_config)] = layer_config, answer
    return _pow2_answers[id(layer_config)][1]


def count_linear(census: Census, name: str, layer: Any) -> None:
    if census.count_unless_fp8(name, layer, getattr(layer, "weight", None)):
        return
    kernel = kernel_of(layer)
    mark(isinstance(kernel, OurKernel), layer.weight)
    if isinstance(kernel, DgAotLinearKernel):
        is_gated = kernel.fuses_gates and name.endswith("gate_up_proj")
        census.take_linear(layer.weight, kernel.block, is_gated)
    elif isinstance(kernel, DgAotRowKernel):
        census.take_linear(layer.weight.T, kernel.block)
    elif kernel is None:
        census.leave(name, OTHER_BLOCKS)
    else:
        has_blocks = kernel.config.activation_quant_key.scale.group_shape.is_per_group()
        ours = DgAotLinearKernel if has_blocks else DgAotRowKernel
        obstacle = ours.is_supported()[1] or ours.can_implement(kernel.config)[1]
        census.leave(name, obstacle or f"vLLM picks {type(kernel).__name__}")


def kernel_of(layer: Any) -> Any:
    """Each quantisation method keeps its kernel under a name of its own."""
    for holder in filter(None, (layer.quant_method, getattr(layer, "scheme", None))):
        for value in vars(holder).values():
            if hasattr(getattr(value, "config", None), "weight_quant_key"):
                return value
    return None


def _weights_of(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.weight, getattr(layer, scale_name(layer))


def scale_name(layer: torch.nn.Module) -> str:
    """compressed-tensors' layers have the second."""
    return (
        "weight_scale" if getattr(layer, "weight_scale_inv", None) is None else "weight_scale_inv"
    )
