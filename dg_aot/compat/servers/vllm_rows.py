"""dg_aot as one of vLLM's FP8 linear kernels with a scale for each row or tensor.

vLLM quantises, since it fuses that into the norm or the activation ahead.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.platforms import current_platform

from dg_aot.compat.servers.rules import weight_obstacle
from dg_aot.compat.servers.startup import as_rows
from dg_aot.compat.servers.vllm_kernel import OurKernel, RowKernel, replace_everywhere
from dg_aot.compat.servers.vllm_options import linear_obstacle
from dg_aot.formats import PER_ROW
from dg_aot.ops.gemm.op import gemm


class DgAotRowKernel(OurKernel, RowKernel):  # type: ignore[misc]
    block = PER_ROW

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        obstacle = linear_obstacle(config) or weight_obstacle(PER_ROW, config.weight_shape[1])
        if config.weight_quant_key.scale.group_shape.is_per_group():
            obstacle = "weights in blocks, with activations that are not"
        tokens = config.activation_quant_key.scale
        if envs.VLLM_BATCH_INVARIANT and not tokens.static and tokens.group_shape.is_per_tensor():
            obstacle = "one dynamic scale for all tokens, which is not batch-invariant"
        return not obstacle, obstacle

    def input_quant_key(self) -> Any:
        is_static = self.config.activation_quant_key == kFp8StaticTensorSym
        return kFp8StaticTensorSym if is_static else None

    def apply_scaled_mm(
        self,
        *,
        A: Tensor,
        B: Tensor,
        out_dtype: torch.dtype,
        As: Tensor,
        Bs: Tensor,
        bias: Tensor | None,
        output_shape: list[int],
    ) -> Tensor:
        out = gemm((A, as_rows(As)), (B.T, as_rows(Bs)), out_dtype=out_dtype, bias=bias)
        return out.view(*output_shape)


def vouch_for_invariance() -> None:
    """In batch-invariant mode, vLLM bypasses any kernel that it does not know, and uses BF16."""
    name = "fp8_scaled_mm_is_batch_invariant"
    if theirs := getattr(kernels, name, None):
        replace_everywhere(name, theirs, lambda it: isinstance(it, DgAotRowKernel) or theirs(it))
    else:  # older releases ask whether it is their CUTLASS kernel, and ask that nowhere else
        kernels.CutlassFP8ScaledMMLinearKernel.register(DgAotRowKernel)


def row_kernel_list() -> list[type]:
    return kernels._POSSIBLE_FP8_KERNELS.get(current_platform._enum, [])  # type: ignore[no-any-return]
