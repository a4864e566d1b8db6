"""The dense, batched and expert GEMMs on a backend's `gemm`, one group at a time."""

from __future__ import annotations

from torch import Tensor

from dg_aot.dispatch.backends import Backend
from dg_aot.dispatch.cpu import gemm_for
from dg_aot.dispatch.operands import Quantized, Tokens
from dg_aot.matmul.params import GemmLayout


def multiply_groups(
    backend: Backend,
    layout: GemmLayout,
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    out: Tensor,
    bias: Tensor | None,
    routing: Tensor | None,
) -> None:
    problem, row_groups = layout.problem, layout.problem.row_groups
    gemm = gemm_for(backend, problem.format)
    a, out = (t.view(row_groups, problem.m, t.shape[-1]) for t in (a, out))
    if a_scale is not None:
        a_scale = a_scale.view(row_groups, problem.m, a_scale.shape[-1])
    if problem.row_layout.is_dense:
        b, b_scale = b[None], b_scale[None]
    runs = problem.row_layout.read(problem, [] if routing is None else routing.tolist())
    if problem.row_layout.row_multiple > 1 or layout.clears_unowned:
        out.zero_()  # for the rows of no group
    for group, start, stop in (run for run in runs if run.stop > run.start):
        rows = (group % row_groups, slice(start, stop))
        left = Tokens(a[rows], None if a_scale is None else a_scale[rows])
        gemm(left, Quantized(b[group], b_scale[group]), out[rows], bias, layout.accumulate)
