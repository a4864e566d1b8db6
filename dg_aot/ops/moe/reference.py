"""A mixture of experts on a backend's three methods, one expert at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.dispatch.backends import Backend
from dg_aot.dispatch.cpu import apply_gate, for_width, gemm_for, widen_to_bf16
from dg_aot.dispatch.operands import DTYPES, FP8, Quantized, Tokens
from dg_aot.formats import scale_shape
from dg_aot.ops.moe.layout import MoeLayout, tokens_at_once

_MOST_TOKENS = 4096  # in one pass, since FP32 copies take room too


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
    dtypes = DTYPES[layout.gate_type], DTYPES[layout.row_type]
    gemms = [gemm_for(backend, each) for each in layout.formats]
    widths = layout.gate.projections * layout.inner, layout.hidden

    def operand(floats: Tensor, turn: int) -> Tokens:
        if layout.formats[turn].has_float_tokens:
            return Tokens(floats, None)
        data, block = floats.new_empty(floats.shape, dtype=FP8), layout.blocks[turn]
        scale = floats.new_empty(scale_shape(floats.shape, block), dtype=torch.float32)
        pair = Quantized(data[None], scale[None])
        for_width(backend, block[1]).quantize(floats[None], pair, 1, layout.pow2_scales)
        return Tokens(data, scale)

    def project(rows: Tokens, turn: int, expert: int) -> Tensor:
        weight = Quantized(*(stack[expert] for stack in (gate_up, down)[turn]))
        result = out.new_empty(len(rows.data), widths[turn], dtype=dtypes[turn])
        bias = (gate_up_bias, down_bias)[turn]
        gemms[turn](rows, weight, result, None if bias is None else bias[expert], False)
        return result

    at_once = min(tokens_at_once(layout), _MOST_TOKENS)
    for part in (slice(first, first + at_once) for first in range(0, tokens, at_once)):
        if x_scale is None:
            given = operand(x[part], 0)
        elif layout.widens_x:
            given = Tokens(widen_to_bf16(x[part], x_scale.view(tokens, -1)[part]), None)
        else:
            given = Tokens(x[part], x_scale.view(tokens, -1)[part])
        choices = index[part]
        is_here = (choices >= 0) & (choices < experts)
        results = out.new_zeros(*choices.shape, layout.hidden, dtype=dtypes[1])
        for expert in choices[is_here].unique().tolist():
            token, choice = (choices == expert).nonzero(as_tuple=True)
            gated = apply_gate(project(given.rows(token), 0, expert), layout.gate)
            gated = gated if layout.formats[0].is_promoted else gated.bfloat16()
            results[token, choice] = project(operand(gated, 1), 1, expert)
        factors = torch.where(is_here, weights[part].float(), 0.0)
        total = factors.new_zeros(len(choices), layout.hidden)
        for choice in range(top_k):
            total += results[:, choice] * factors[:, choice, None]
        out[part] = total
