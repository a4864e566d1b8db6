"""The operations of a backward pass, built from a backend's three methods and from torch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from dg_aot.backends.cpu import CpuBackend, warn_unless_reference
from dg_aot.backends.protocol import Backend, Quantized
from dg_aot.families.gate import ACTIVATIONS, Gate
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.gemm.problem import Problem
from dg_aot.families.recipe import SCALE_BLOCK
from dg_aot.families.training.launch import BothWaysLayout
from dg_aot.sizes import ceil_div


def tokens_as_rows(problem: Problem) -> Problem:
    """The groups of a weight gradient share K out as those of this problem do M."""
    return problem._replace(op="grouped", m=problem.k)


def sum_over_tokens(
    backend: Backend,
    layout: GemmLayout,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    out: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
) -> None:
    warn_unless_reference(backend)
    problem, rows = layout.problem, tokens_as_rows(layout.problem)
    ends = [problem.k] if offsets is None else offsets.tolist()
    a, a_scale = a.view(problem.m, -1), a_scale.view(problem.m, -1)
    out = out.view(problem.groups, problem.m, problem.n)
    for group, start, stop in rows.row_layout.read(rows, ends):
        if stop > start:
            blocks = slice(start // SCALE_BLOCK, ceil_div(stop, SCALE_BLOCK))
            tokens = slice(blocks.start * SCALE_BLOCK, stop)
            pairs = []
            for data, scale, strides in (a, a_scale, layout.a_scale), (b, b_scale, layout.b_scale):
                own = data[:, tokens].clone()
                own.view(torch.uint8)[:, : start % SCALE_BLOCK] = 0
                pairs.append(Quantized(own, scale[:, group * bool(strides.group) :][:, blocks]))
            CpuBackend().gemm(pairs[0], pairs[1], out[group], bias, layout.accumulate)
        elif not layout.accumulate:
            out[group] = 0


def quantize_both_ways(
    backend: Backend,
    layout: BothWaysLayout,
    x: Tensor,
    index: Tensor | None,
    ends: Tensor | None,
    *results: Tensor,
) -> None:
    (groups, _, cols), (block_rows, _) = layout.straight.shape, layout.straight.block
    x = x.reshape(groups, -1, cols)
    if index is not None:
        exists = (index >= 0) & (index < layout.source_rows)
        x = x[:, index * exists].masked_fill_(~exists[:, None], 0)
    ways = [(x.mT, results[2:]), (x, results[:2])][: 1 + layout.wants_straight]
    if ends is not None:
        _quantize_by_groups(backend, layout, x[0], ends, Quantized(*ways.pop(0)[1]))
    for floats, pair in ways:
        out = Quantized(*(part if part.dim() == 3 else part[None] for part in pair))
        backend.quantize(floats, out, block_rows or 1, layout.straight.pow2_scales)


def _quantize_by_groups(
    backend: Backend, layout: BothWaysLayout, x: Tensor, ends: Tensor, out: Quantized
) -> None:
    runs = layout.as_rows.row_layout.read(layout.as_rows, ends.tolist())
    out.data.view(torch.uint8).zero_()
    out.scale.fill_(1)
    for group, start, stop in (run for run in runs if run.stop > run.start):
        ahead = start % SCALE_BLOCK
        floats = pad(x[start:stop].T, (ahead, 0))[None]
        columns = slice(start // SCALE_BLOCK + group, ceil_div(stop, SCALE_BLOCK) + group)
        own = Quantized(out.data.new_empty(floats.shape), out.scale[None, :, columns, 0])
        backend.quantize(floats, own, 1, layout.straight.pow2_scales)
        out.data[:, start:stop] = own.data[0, :, ahead:]


def gate_gradient(
    gate: Gate, wide: Tensor, of_gated: Tensor, shares: Tensor, count: Tensor, *results: Tensor
) -> None:
    (first, second), limit, of_gated = wide.float().chunk(2, -1), gate.limit, of_gated.float()
    x, up = first.clamp(max=limit), second.clamp(-limit, limit)
    linear, cubic = ACTIVATIONS[gate.activation]
    sigmoid = torch.sigmoid(x * (linear + cubic * x * x))
    active, given = x * sigmoid, of_gated * shares[:, None]
    slope = sigmoid + active * (1 - sigmoid) * (linear + 3 * cubic * x * x)
    of_wide = torch.cat([slope * up * given * (x == first), active * given * (up == second)], 1)
    found = of_wide, active * up * shares[:, None], (of_gated * active * up).sum(1, keepdim=True)
    counts = (torch.arange(len(wide), device=wide.device) < count)[:, None]
    for result, values in zip(results, found, strict=True):
        result.copy_(values.where(counts, 0).view(result.shape))
