"""The launches that take as many tokens through a mixture of experts as its scratch holds."""

from __future__ import annotations

from dg_aot.backends.cuda_launches import gemm_launch, quantize_launch, shared_launch
from dg_aot.cuda.driver import Device
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.gemm.problem import Problem
from dg_aot.families.moe.launch import RouteLaunch, SpreadLaunch, SumLaunch
from dg_aot.families.moe.params import MoeLayout
from dg_aot.families.moe.scratch import Scratch, plan_scratch
from dg_aot.families.moe.spec import ROUTE_SYMBOLS
from dg_aot.families.operands import Strides
from dg_aot.families.quantize.launch import QuantizeLayout
from dg_aot.families.quantize.spec import Conversion, conversion_for
from dg_aot.families.recipe import scale_shape, token_scales

_Pair = tuple[int, int]


class FusedPass:
    """Four or five launches: the first GEMM gathers the tokens, and applies the gate."""

    _ops = "moe", "moe_down"

    def __init__(self, layout: MoeLayout, gpu: Device, stream: int) -> None:
        routing, hidden, inner = layout.routing, layout.hidden, layout.inner
        self._layout, self.scratch, (first, second) = layout, plan_scratch(layout), layout.blocks
        tokens, scales, quantizing = layout.x, layout.x_scale, None
        conversion = Conversion.FEW_ROWS
        if layout.x_type is not None:
            # A token's scales lie together, since they are gathered.
            tokens, scales = Strides(0, hidden, 1), Strides(0, scale_shape((hidden,), first)[0], 1)
            shape, strides = (1, routing.tokens, hidden), (layout.x, tokens, scales)
            conversion, options = conversion_for(first), (layout.x_type, first, layout.pow2_scales)
            quantizing = QuantizeLayout(conversion, shape, *strides, *options)
            if quantizing.fastest_conversion in ROUTE_SYMBOLS:
                conversion = quantizing.fastest_conversion
        self._route_layouts = routing, quantizing

        between = Strides(0, inner, 1), token_scales(routing.pairs, inner, second)
        up = self._first_operands(gpu, (tokens, scales), between)
        self._up_layout = self._gemm(0, 2 * inner, hidden, *up, *layout.gate_up)
        results = Strides(0, hidden, 1)
        self._down_layout = self._gemm(1, hidden, inner, *between, results, *layout.down)
        self._up, up_lasts = gemm_launch(gpu, self._up_layout, stream)
        self._down, down_lasts = gemm_launch(gpu, self._down_layout, stream)
        self.lasting = up_lasts and down_lasts
        self._route = shared_launch(RouteLaunch, conversion, gpu)
        self._sum = shared_launch(SumLaunch, gpu)

    def _gemm(self, turn: int, n: int, k: int, *strides: Strides) -> GemmLayout:
        layout, routing = self._layout, self._layout.routing
        recipe, e8m0 = layout.recipes[turn], (False, layout.e8m0[turn])
        problem = Problem(self._ops[turn], routing.pairs, n, k, routing.experts, 0, recipe)
        a, a_scale, out, b, b_scale = strides
        return GemmLayout(problem, a, a_scale, out, b, b_scale, layout.row_type, e8m0=e8m0)

    def _first_operands(
        self, gpu: Device, tokens: tuple[Strides, Strides], between: tuple[Strides, Strides]
    ) -> tuple[Strides, ...]:
        """The first GEMM's `a`, its scale and `out`."""
        return *tokens, between[0]

    def start(
        self,
        stream: int,
        scratch: int,
        gate_up: _Pair,
        down: _Pair,
        x: int,
        x_scale: int,
        index: int,
        weights: int,
        out: int,
    ) -> None:
        layout, at = self._layout, Scratch._make([scratch + start for start in self.scratch])
        tokens = (x, x_scale) if layout.x_type is None else (scratch, at.x_scale)
        sorted_into = at.ends, at.token_of_row, at.row_of_pair, at.counts
        self._route.start(self._route_layouts, stream, index, sorted_into, (x, *tokens))
        self._start_first(stream, scratch, at, tokens, gate_up)
        between = at.values, at.scales
        self._down.start(self._down_layout, stream, *between, *down, scratch, 0, at.ends)
        self._sum.start(layout, stream, weights, at.row_of_pair, scratch, out)

    def _start_first(
        self, stream: int, scratch: int, at: Scratch, tokens: _Pair, gate_up: _Pair
    ) -> None:
        how = self._up_layout, self._layout.gate, self._layout.pow2_scales, stream
        results = at.values, at.scales
        self._up.start_gated(*how, *tokens, *gate_up, *results, at.token_of_row, at.ends)


class PlainPass(FusedPass):
    """Two launches more, for the other recipes: one gathers, and one applies the gate."""

    _ops = "grouped", "grouped"

    def _first_operands(
        self, gpu: Device, tokens: tuple[Strides, Strides], between: tuple[Strides, Strides]
    ) -> tuple[Strides, ...]:
        layout, pairs = self._layout, self._layout.routing.pairs
        first, second = layout.blocks
        rows = Strides(0, layout.hidden, 1), token_scales(pairs, layout.hidden, first)
        self._spread, self._spread_strides = shared_launch(SpreadLaunch, gpu), (*tokens, *rows)
        wide, shape = Strides(0, 2 * layout.inner, 1), (1, pairs, layout.inner)
        kind, (values, scales) = conversion_for(second, True), between
        options = layout.row_type, second, layout.pow2_scales, layout.gate
        self._gating = QuantizeLayout(kind, shape, wide, values, scales, *options)
        self._gate = quantize_launch(gpu, self._gating)
        return *rows, wide

    def _start_first(
        self, stream: int, scratch: int, at: Scratch, tokens: _Pair, gate_up: _Pair
    ) -> None:
        layout = self._layout
        rows = scratch + layout.routing.tokens * layout.hidden, at.row_scales
        self._spread.start(layout, self._spread_strides, stream, at.row_of_pair, *tokens, *rows)
        self._up.start(self._up_layout, stream, *rows, *gate_up, at.wide, 0, at.ends)
        self._gate.start(self._gating, stream, at.wide, at.values, at.scales)
