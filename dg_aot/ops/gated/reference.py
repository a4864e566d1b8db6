"""The gated GEMM on a backend's three methods, and the gate's gradient in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.dispatch.backends import Backend
from dg_aot.dispatch.cpu import apply_gate, for_width, gemm_for
from dg_aot.dispatch.operands import DTYPES, Quantized, Tokens
from dg_aot.formats import Gate
from dg_aot.matmul.params import GemmLayout


def multiply_and_gate(
    backend: Backend,
    layout: GemmLayout,
    gate: Gate,
    pow2_scales: bool,
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    out: Tensor,
    out_scale: Tensor | None,
) -> None:
    (_, m, n, *_), format = layout.problem, layout.problem.format
    wide = a.new_empty((m, n), dtype=DTYPES[layout.out_type])
    tokens = Tokens(a.view(m, -1), None if a_scale is None else a_scale.view(m, -1))
    gemm_for(backend, format)(tokens, Quantized(b, b_scale), wide, None, False)
    gated, out = apply_gate(wide, gate)[None], out.view(1, m, -1)
    if out_scale is None:
        out.copy_(gated)
    else:
        rows = Quantized(out, out_scale.view(1, m, -1))
        width = format.as_quantized.token_block[1]
        for_width(backend, width).quantize(gated, rows, 1, pow2_scales)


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
