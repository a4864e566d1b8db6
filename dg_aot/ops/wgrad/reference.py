"""Weight gradients on the CPU's backend, since no other knows 1×128 scales on both operands."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.dispatch.backends import Backend
from dg_aot.dispatch.cpu import CpuBackend, warn_unless_reference
from dg_aot.dispatch.operands import Quantized
from dg_aot.formats import SCALE_BLOCK
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.problem import Problem
from dg_aot.sizes import ceil_div


def tokens_as_rows(problem: Problem) -> Problem:
    """A grouped problem whose row layout divides M as the weight gradient's groups divide K."""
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
