"""Turns a checked call into a function of its tensors, which is kept for calls like it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dg_aot.backends.protocol import Backend, Quantized
from dg_aot.backends.registry import get_backend
from dg_aot.backends.routing import routed_rows
from dg_aot.plan.problem import Problem
from dg_aot.runtime.gemm_launch import GemmLayout
from dg_aot.runtime.quantize import Conversion, QuantizeLayout

GemmRun = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None], None]
"""Takes a, a's scale, b, b's scale, out, bias and routing."""

ConversionRun = Callable[[Tensor, Tensor, Tensor], None]
"""Takes the wide values, the FP8 values and their scale."""


class Runner:
    """Runs every operation on a backend's three methods. A backend may be its own runner."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def check_routing(self, problem: Problem, routing: Tensor) -> None:
        routed_rows(problem, routing)

    def prepare_gemm(self, layout: GemmLayout, device: torch.device) -> tuple[GemmRun, bool]:
        """Also returns whether later calls may reuse the function."""
        problem, backend = layout.problem, self._backend
        groups, row_groups, m = problem.groups, problem.row_groups, problem.m

        @torch.no_grad()
        def run(
            a: Tensor,
            a_scale: Tensor,
            b: Tensor,
            b_scale: Tensor,
            out: Tensor,
            bias: Tensor | None,
            routing: Tensor | None,
        ) -> None:
            a, a_scale, out = (t.view(row_groups, m, t.shape[-1]) for t in (a, a_scale, out))
            b, b_scale = (t.view(groups, *t.shape[-2:]) for t in (b, b_scale))
            runs = routed_rows(problem, routing)
            if problem.op == "contiguous":
                out.zero_()  # for the padding
            for group, start, stop in runs:
                rows = (group % row_groups, slice(start, stop))
                left, right = Quantized(a[rows], a_scale[rows]), Quantized(b[group], b_scale[group])
                backend.gemm(left, right, out[rows], bias, layout.accumulate)

        return run, True

    def prepare_conversion(self, layout: QuantizeLayout, device: torch.device) -> ConversionRun:
        (groups, rows, cols), backend = layout.shape, self._backend

        @torch.no_grad()
        def run(wide: Tensor, narrow: Tensor, scale: Tensor) -> None:
            wide = wide.view(groups, rows, -1)
            q = Quantized(narrow.view(layout.shape), scale.view(groups, -1, scale.shape[-1]))
            if layout.conversion is Conversion.DEQUANTIZE:
                backend.dequantize(q, wide, layout.block_rows)
                return
            if layout.conversion is Conversion.GATED:
                gate, up = wide.float().split(cols, -1)
                wide = torch.nn.functional.silu(gate) * up
            backend.quantize(wide, q, layout.block_rows, layout.pow2_scales)

        return run


def runner_for(device: torch.device) -> Runner:
    backend = get_backend(device.type)
    return backend if isinstance(backend, Runner) else Runner(backend)
