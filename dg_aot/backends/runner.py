"""Turns a checked call into a function of its tensors, which is kept for calls like it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dg_aot.backends import training
from dg_aot.backends.cpu import divide, for_width, warn_unless_reference
from dg_aot.backends.gated import apply_gate, mix_experts
from dg_aot.backends.logits import write_logits
from dg_aot.backends.protocol import Backend, Quantized
from dg_aot.backends.registry import get_backend
from dg_aot.backends.strides import as_fp32
from dg_aot.families.gate import Gate
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.gemm.problem import Problem
from dg_aot.families.indexer.launch import IndexerLayout
from dg_aot.families.moe.params import MoeLayout
from dg_aot.families.prenorm.launch import PrenormLayout
from dg_aot.families.prenorm.spec import K_STEP
from dg_aot.families.quantize.launch import QuantizeLayout
from dg_aot.families.quantize.spec import Conversion
from dg_aot.families.recipe import RECIPES
from dg_aot.families.training.launch import BothWaysLayout

Run = Callable[..., None]

GemmRun = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None], None]
"""Takes a, a's scale, b, b's scale, out, bias and routing."""

ConversionRun = Callable[[Tensor, Tensor, Tensor], None]
"""Takes the floats, the FP8 values and their scale."""

LinearRun = Callable[
    [torch.Size, Tensor, Tensor, Tensor, Tensor | None, Tensor | None], Tensor | None
]
"""Takes x's shape, x, the weight, its scale, the bias and x's static scale. None leaves them to two
calls."""

GatedRun = Callable[[Tensor, Tensor, Tensor, Tensor, Quantized], None]
"""Takes a, a's scale, gate_up, its scale and out."""

_Pair = tuple[Tensor, Tensor]
MoeRun = Callable[[Tensor, Tensor | None, _Pair, _Pair, Tensor, Tensor, Tensor], None]
"""Takes x, its scale if it has one, gate_up, down, the index, the weights and out."""

LogitsRun = Callable[[Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor, Tensor], None]
"""Takes q, the keys or the cache, the keys' scales, the weights, the starts or the block table,
the ends and out."""

PrenormRun = Callable[[Tensor, Tensor, Tensor, Tensor], None]
"""Takes a, b, out and the squares."""


class Runner:
    """Runs every operation on a backend's three methods. A backend may be its own runner.

    An operation that is added here is built from those three too, so that no backend needs more.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def check_routing(self, problem: Problem, routing: Tensor) -> None:
        problem.row_layout.read(problem, routing.tolist())

    def prepare_gemm(self, layout: GemmLayout, device: torch.device) -> tuple[GemmRun, bool]:
        """Also returns whether later calls may reuse the function."""
        problem = layout.problem
        backend = for_width(self._backend, RECIPES[problem.recipe].token_blocks[0][1])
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
            runs = problem.row_layout.read(problem, [] if routing is None else routing.tolist())
            if problem.row_layout.row_multiple > 1 or layout.clears_unowned:
                out.zero_()  # for the rows of no group
            for group, start, stop in (run for run in runs if run.stop > run.start):
                rows = (group % row_groups, slice(start, stop))
                left, right = Quantized(a[rows], a_scale[rows]), Quantized(b[group], b_scale[group])
                backend.gemm(left, right, out[rows], bias, layout.accumulate)

        return run, True

    def prepare_conversion(self, layout: QuantizeLayout, device: torch.device) -> ConversionRun:
        (groups, rows, _), (block_rows, width) = layout.shape, layout.block
        assert block_rows is not None
        backend = for_width(self._backend, width)
        if layout.conversion is Conversion.GIVEN:
            warn_unless_reference(backend)

        @torch.no_grad()
        def run(floats: Tensor, fp8: Tensor, scale: Tensor) -> None:
            floats = floats.view(groups, rows, -1)
            scale = as_fp32(scale.view(groups, -1, scale.shape[-1]))
            q = Quantized(fp8.view(layout.shape), scale)
            if layout.conversion is Conversion.DEQUANTIZE:
                backend.dequantize(q, floats, block_rows)
            elif layout.conversion is Conversion.GIVEN:
                divide(floats, q, layout.block)
            else:
                floats = apply_gate(floats, layout.gate) if layout.conversion.is_gated else floats
                backend.quantize(floats, q, block_rows, layout.pow2_scales)

        return run

    def prepare_gated(
        self, layout: GemmLayout, gate: Gate, pow2_scales: bool, device: torch.device
    ) -> tuple[GatedRun, bool]:
        (_, m, n, *_), backend = layout.problem, self._backend

        @torch.no_grad()
        def run(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out: Quantized) -> None:
            wide = a.new_empty((m, n), dtype=torch.bfloat16)
            tokens = Quantized(a.view(m, -1), a_scale.view(m, -1))
            backend.gemm(tokens, Quantized(b, b_scale), wide, None, False)
            rows = Quantized(out.data.view(1, m, -1), out.scale.view(1, m, -1))
            backend.quantize(apply_gate(wide, gate)[None], rows, 1, pow2_scales)

        return run, True

    def prepare_moe(self, layout: MoeLayout, device: torch.device) -> tuple[MoeRun, bool]:
        return torch.no_grad()(partial(mix_experts, self._backend, layout)), True

    def prepare_logits(self, layout: IndexerLayout, device: torch.device) -> LogitsRun:
        return torch.no_grad()(partial(write_logits, self._backend, layout))

    def prepare_prenorm(self, layout: PrenormLayout, device: torch.device) -> PrenormRun:
        """It has no FP8 in it, so torch serves, in FP64, which autocast leaves alone."""

        @torch.no_grad()
        def run(a: Tensor, b: Tensor, out: Tensor, squares: Tensor) -> None:
            out, squares = out.view(layout.splits, layout.m, -1), squares.view(layout.splits, -1)
            splits = (t.unflatten(1, (-1, K_STEP)).tensor_split(layout.splits, 1) for t in (a, b))
            for split, parts in enumerate(zip(*splits, strict=True)):
                rows, cols = (part.flatten(1).double() for part in parts)
                out[split], squares[split] = rows @ cols.T, rows.square().sum(1)

        return run

    def prepare_wgrad(self, layout: GemmLayout, device: torch.device) -> GemmRun:
        return torch.no_grad()(partial(training.sum_over_tokens, self._backend, layout))

    def prepare_both_ways(self, layout: BothWaysLayout, device: torch.device) -> Run:
        """It takes the floats, the index, the groups' ends, and each result's values and scales."""
        return torch.no_grad()(partial(training.quantize_both_ways, self._backend, layout))

    def prepare_gate_gradient(self, gate: Gate, device: torch.device) -> Run:
        """It takes the four inputs and the three results of `gate_gradient`."""
        return torch.no_grad()(partial(training.gate_gradient, gate))

    def prepare_linear(
        self,
        layout: GemmLayout,
        dtypes: tuple[torch.dtype, torch.dtype],
        pow2_scales: bool,
        is_static: bool,
        device: torch.device,
    ) -> LinearRun | None:
        """`quantize` and a GEMM like `layout` at any M, from the first dtype to the second.

        None leaves them to be two calls.
        """
        return None


def runner_for(device: torch.device) -> Runner:
    backend = get_backend(device.type)
    return backend if isinstance(backend, Runner) else Runner(backend)
