"""A mixture of experts on a backend's three methods, one expert at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.dispatch.backends import Backend
from dg_aot.dispatch.cpu import apply_gate, gemm_for
from dg_aot.dispatch.operands import FLOAT_TYPES, FP8, Quantized
from dg_aot.formats import TOKEN_BLOCK, scale_shape
from dg_aot.ops.moe.layout import MoeLayout, tokens_at_once

_MOST_TOKENS = 4096  # in one pass, since FP32 copies take room too
_DTYPES = {kind: dtype for dtype, kind in FLOAT_TYPES.items()}


def mix_experts(
    backend: Backend,
    layout: MoeLayout,
    x: Tensor,
    x_scale: Tensor | None,
    gate_up: tuple[Tensor, Tensor],
    down: tuple[Tensor, Tensor],
    index: Tensor,
    weights: Tensor,
    out: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> None:
    """Fills `out`. It rounds where the kernels do, and sums a token's experts in the order of its
    choices."""
    tokens, top_k, experts, *_ = layout.routing
    x, index, weights, out = (t.view(tokens, -1) for t in (x, index, weights, out))
    dtypes = _DTYPES[layout.gate_type], _DTYPES[layout.row_type]
    gemms = [gemm_for(backend, each) for each in layout.formats]
    widths = layout.gate.projections * layout.inner, layout.hidden

    def quantize(floats: Tensor) -> Quantized:
        data = floats.new_empty(floats.shape, dtype=FP8)
        scale = floats.new_empty(scale_shape(floats.shape, TOKEN_BLOCK), dtype=torch.float32)
        backend.quantize(floats[None], Quantized(data[None], scale[None]), 1, layout.pow2_scales)
        return Quantized(data, scale)

    def project(rows: Quantized, turn: int, expert: int) -> Tensor:
        weight = Quantized(*(stack[expert] for stack in (gate_up, down)[turn]))
        result = out.new_empty(len(rows.data), widths[turn], dtype=dtypes[turn])
        bias = (gate_up_bias, down_bias)[turn]
        gemms[turn](rows, weight, result, None if bias is None else bias[expert], False)
        return result

    at_once = min(tokens_at_once(layout), _MOST_TOKENS)
    for part in (slice(first, first + at_once) for first in range(0, tokens, at_once)):
        if x_scale is None:
            data, scale = quantize(x[part])
        else:
            data, scale = x[part], x_scale.view(tokens, -1)[part]
        choices = index[part]
        is_here = (choices >= 0) & (choices < experts)
        results = out.new_zeros(*choices.shape, layout.hidden, dtype=dtypes[1])
        for expert in choices[is_here].unique().tolist():
            token, choice = (choices == expert).nonzero(as_tuple=True)
            rows = Quantized(data.view(torch.uint8)[token].view(data.dtype), scale[token])
            gated = quantize(apply_gate(project(rows, 0, expert), layout.gate))
            results[token, choice] = project(gated, 1, expert)
        factors = torch.where(is_here, weights[part].float(), 0.0)
        total = factors.new_zeros(len(choices), layout.hidden)
        for choice in range(top_k):
            total += results[:, choice] * factors[:, choice, None]
        out[part] = total
