"""The gated operations, built from a backend's three methods."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from dg_aot.backends.cpu import for_width
from dg_aot.backends.protocol import Backend, Quantized
from dg_aot.backends.strides import FLOAT_TYPES
from dg_aot.families.gate import Gate
from dg_aot.families.moe.params import MoeLayout
from dg_aot.families.moe.scratch import tokens_at_once
from dg_aot.families.recipe import scale_shape

_MOST_TOKENS = 4096  # in one pass, since FP32 copies take room too


def apply_gate(wide: Tensor, gate: Gate) -> Tensor:
    """`wide[..., 2 I]` is the gate and then the up projection. The result is FP32."""
    first, up = wide.float().chunk(2, -1)
    first, up = first.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
    return (silu(first) if gate.activation == "silu" else gelu(first, approximate="tanh")) * up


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
) -> None:
    """It rounds where the kernels do, and sums a token's experts in the order of its choices."""
    tokens, top_k, experts, *_ = layout.routing
    x, index, weights, out = (t.view(tokens, -1) for t in (x, index, weights, out))
    row_dtype = next(dtype for dtype, kind in FLOAT_TYPES.items() if kind is layout.row_type)
    backends = [for_width(backend, width) for _, width in layout.blocks]

    def quantize(floats: Tensor, turn: int) -> Quantized:
        data = floats.new_empty(floats.shape, dtype=gate_up[0].dtype)
        shape = scale_shape(floats.shape, layout.blocks[turn])
        scale = floats.new_empty(shape, dtype=torch.float32)
        into = Quantized(data[None], scale[None])
        backends[turn].quantize(floats[None], into, 1, layout.pow2_scales)
        return Quantized(data, scale)

    def project(rows: Quantized, turn: int, expert: int) -> Tensor:
        weight = Quantized(*(stack[expert] for stack in (gate_up, down)[turn]))
        result = out.new_empty(len(rows.data), len(weight.data), dtype=row_dtype)
        backends[turn].gemm(rows, weight, result, None, False)
        return result

    at_once = min(tokens_at_once(layout), _MOST_TOKENS)
    for part in (slice(first, first + at_once) for first in range(0, tokens, at_once)):
        if x_scale is None:
            data, scale = quantize(x[part], 0)
        else:
            data, scale = x[part], x_scale.view(tokens, -1)[part]
        choices = index[part]
        is_here = (choices >= 0) & (choices < experts)
        results = out.new_zeros(*choices.shape, layout.hidden, dtype=row_dtype)
        for expert in choices[is_here].unique().tolist():
            token, choice = (choices == expert).nonzero(as_tuple=True)
            rows = Quantized(data.view(torch.uint8)[token].view(data.dtype), scale[token])
            gated = quantize(apply_gate(project(rows, 0, expert), layout.gate), 1)
            results[token, choice] = project(gated, 1, expert)
        factors = torch.where(is_here, weights[part].float(), 0.0)
        total = factors.new_zeros(len(choices), layout.hidden)
        for choice in range(top_k):
            total += results[:, choice] * factors[:, choice, None]
        out[part] = total
