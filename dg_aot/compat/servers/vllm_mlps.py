"""An MLP's first GEMM, its SiLU and the quantising as one `gated_gemm`, with no compiler."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation

from dg_aot.compat.servers.held import put_ahead
from dg_aot.compat.servers.norms import pair_of
from dg_aot.compat.servers.options import has_hooks
from dg_aot.compat.servers.vllm_kernel import name_of
from dg_aot.compat.servers.vllm_linear import OWN_KEY, DgAotLinearKernel, kernel_of
from dg_aot.formats import TOKEN_BLOCK, WEIGHT_BLOCK
from dg_aot.ops.gated.op import gated_gemm
from dg_aot.ops.quantize.op import quantize

_MLPS = (
    "LlamaMLP", "Qwen2MLP", "Qwen3MLP", "Qwen2MoeMLP", "Qwen3MoeMLP", "DeepseekV2MLP", "Glm4MoeMLP",
)  # fmt: skip
"""These are `down_proj(act_fn(gate_up_proj(x)))`, times the sigmoid of any `expert_gate`."""


def block_of_plain(mlp: Any) -> Any:
    """The weights' block, for a SiLU MLP with no bias whose two layers are ours in blocks."""
    if name_of(mlp) not in _MLPS or name_of(mlp.act_fn) != "SiluAndMul":
        return None
    layers = mlp.gate_up_proj, mlp.down_proj
    first, second = kernels = [kernel_of(layer) for layer in layers]
    is_plain = (
        all(isinstance(kernel, DgAotLinearKernel) for kernel in kernels)
        and all(layer.bias is None for layer in layers)
        and first.block == second.block
        and first.config.out_dtype == torch.bfloat16  # in FP16, vLLM scales shared experts down
        and mlp.down_proj.input_is_parallel
        and not mlp.gate_up_proj.gather_output
    )
    return first.block if is_plain else None


def take_mlp(mlp: Any) -> None:
    """Any other module stays as it is."""
    if block_of_plain(mlp) == WEIGHT_BLOCK and not getattr(mlp, "expert_gate", None):
        kernel = kernel_of(mlp.gate_up_proj)
        kernel.fuses_gates, mlp.dg_aot_reader = True, kernel.reader(mlp.gate_up_proj)
        put_ahead(_Mlp, mlp)


class _Mlp:
    gate_up_proj: Any
    act_fn: Any
    down_proj: Any
    dg_aot_reader: Any

    def forward(self, x: Any) -> Any:
        is_usual = isinstance(x, Tensor) and x.dim() == 2
        if not is_usual or has_hooks(self.gate_up_proj, self.act_fn, self.down_proj):
            return super().forward(x)  # type: ignore[misc]
        weights, _, pow2, *_ = self.dg_aot_reader
        tokens = pair_of(x, TOKEN_BLOCK, pow2) or quantize(x, pow2_scales=pow2)
        data, scale = gated_gemm(tokens, weights(), pow2_scales=pow2)
        return self.down_proj(QuantizedActivation(data, scale, x.dtype, data.shape, OWN_KEY))[0]
