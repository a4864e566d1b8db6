"""Puts dg_aot first among vLLM's block-FP8 linear kernels, and behind its DeepGEMM experts."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum, current_platform
from vllm.utils import deep_gemm

from dg_aot import settings
from dg_aot.families.gemm.problem import K_MULTIPLE
from dg_aot.families.recipe import SCALE_BLOCK
from dg_aot.nn.weights import E8M0_TYPES, WEIGHT_BLOCK, float_scale
from dg_aot.ops.gemm import gemm
from dg_aot.ops.quantize import quantize

_HOPPER = 90


class DgAotLinearKernel(Fp8BlockScaledMMLinearKernel):  # type: ignore[misc]
    _pow2_scales = False

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        if current_platform.is_cuda() and not current_platform.is_device_capability(_HOPPER):
            return False, "dg_aot needs a Hopper GPU"
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        activations, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
        blocks = tuple(activations.group_shape), tuple(weights.group_shape)
        if activations.static or blocks != ((1, SCALE_BLOCK), WEIGHT_BLOCK):
            return False, "dg_aot needs dynamic 1×128 activation blocks and 128×128 weight blocks"
        if config.weight_shape[1] % K_MULTIPLE:
            return False, f"dg_aot needs a K that is a multiple of {K_MULTIPLE}"
        return True, None

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        name = _scale_name(layer)
        scale = getattr(layer, name)
        self._pow2_scales = scale.dtype in E8M0_TYPES
        replace_parameter(
            layer, name, float_scale(name, scale, self._get_layer_params(layer).weight.shape)
        )

    def apply_weights(
        self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None, **unused: Any
    ) -> Tensor:
        tokens = quantize(x, pow2_scales=self._pow2_scales)
        weight = (self._get_layer_params(layer).weight, getattr(layer, _scale_name(layer)))
        return gemm(tokens, weight, out_dtype=self.config.out_dtype, bias=bias)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return gemm((A, As), (B, Bs), out_dtype=self.config.out_dtype)


def _scale_name(layer: torch.nn.Module) -> str:
    """compressed-tensors' layers have the second."""
    return (
        "weight_scale" if getattr(layer, "weight_scale_inv", None) is None else "weight_scale_inv"
    )


def register() -> None:
    """It reads all that it needs of vLLM first, so that a failure leaves vLLM as it was."""
    lists = [linear._POSSIBLE_FP8_BLOCK_KERNELS[p] for p in (PlatformEnum.CUDA, PlatformEnum.CPU)]
    variables, is_invariant = envs.environment_variables, envs.VLLM_BATCH_INVARIANT
    if is_invariant:
        os.environ["DG_AOT_BATCH_INVARIANT"] = "1"
    # `register_linear_kernel` would put it last, behind kernels that take every shape.
    for kernels in lists:
        if DgAotLinearKernel not in kernels:
            kernels.insert(0, DgAotLinearKernel)
    # Experts have no registry. They call `deep_gemm`, but only if vLLM finds an nvcc for it.
    deep_gemm._deep_gemm_nvcc_path = lambda: "not needed"
    deep_gemm._nvcc_version = lambda path: None
    # vLLM keys its cache of compiled graphs by these variables.
    variables["DG_AOT_PLUGIN"] = settings.plugin
