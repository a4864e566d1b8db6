"""The gated GEMM on a backend's three methods, and the gate's gradient in plain torch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dg_aot.dispatch.backends import Backend
from dg_aot.dispatch.cpu import apply_gate, for_width, gemm_for
from dg_aot.dispatch.operands import Quantized
from dg_aot.formats import Format, Gate


def multiply_and_gate(
    backend: Backend,
    format: Format,
    gate: Gate,
    pow2_scales: bool,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    out: Quantized,
) -> None:
    m = math.prod(a.shape[:-1])
    wide = a.new_empty((m, out.data.shape[-1] * gate.projections), dtype=torch.bfloat16)
    tokens = Quantized(a.view(m, -1), a_scale.view(m, -1))
    gemm_for(backend, format)(tokens, Quantized(b, b_scale), wide, None, False)
    rows = Quantized(out.data.view(1, m, -1), out.scale.view(1, m, -1))
    backend = for_width(backend, format.token_block[1])
    backend.quantize(apply_gate(wide, gate)[None], rows, 1, pow2_scales)


def differentiate_gate(
    _: Backend,
    gate: Gate,
    wide: Tensor,
    of_gated: Tensor,
    shares: Tensor,
    count: Tensor,
    *results: Tensor,
) -> None:
    (first, second), limit, of_gated = wide.float().chunk(2, -1), gate.limit, of_gated.float()
    x, up = first.clamp(max=limit), second.clamp(-limit, limit)
    linear, cubic = gate.terms.linear, gate.terms.cubic
    sigmoid = torch.sigmoid(x * (linear + cubic * x * x))
    active, given = x * sigmoid, of_gated * shares[:, None]
    slope = sigmoid + active * (1 - sigmoid) * (linear + 3 * cubic * x * x)
    of_wide = torch.cat([slope * up * given * (x == first), active * given * (up == second)], 1)
    found = of_wide, active * up * shares[:, None], (of_gated * active * up).sum(1, keepdim=True)
    counts = (torch.arange(len(wide), device=wide.device) < count)[:, None]
    for result, values in zip(results, found, strict=True):
        result.copy_(values.where(counts, 0).view(result.shape))
