"""The launches that take as many tokens through a mixture of experts as its scratch holds."""

from __future__ import annotations

from dg_aot.cuda.driver import Device
from dg_aot.formats import Block, scale_shape
from dg_aot.kernel.launch import shared_launch
from dg_aot.kernel.operands import FloatType, Strides, token_scales
from dg_aot.ops.gemm.launch import gemm_launch
from dg_aot.ops.moe.launch import RouteLaunch, SumLaunch
from dg_aot.ops.moe.layout import MoeLayout, Scratch, Stack, plan_scratch
from dg_aot.ops.quantize.launch import QuantizeLayout, quantize_launch
from dg_aot.ops.quantize.spec import Conversion, conversion_for


class Pass:
    """A sort, a GEMM that gathers the tokens and applies the gate, a second GEMM, and a sum.

    For FP8 tokens, the sort and the first GEMM also quantise. Where tokens have one scale each,
    a launch between the GEMMs does that for the first.
    """

    def __init__(self, layout: MoeLayout, gpu: Device, stream: int) -> None:
        routing, hidden, inner = layout.routing, layout.hidden, layout.inner
        self._layout, self.scratch = layout, plan_scratch(layout)
        (first, second), (x_block, gated_block) = layout.formats, layout.blocks
        tokens, scales, of_x = layout.x, layout.x_scale, None
        if layout.x_type is not None and not first.has_float_tokens:
            # A token's scales lie together, since they are gathered.
            (blocks,) = scale_shape((hidden,), x_block)
            tokens, scales = Strides(0, hidden, 1), Strides(0, blocks, 1)
            shape = routing.tokens, hidden
            of_x = self._quantizing(shape, layout.x, scales, layout.x_type, x_block)
        self._is_x_quantized = of_x is not None
        self._route_layouts = routing, of_x
        conversion = of_x.fastest_conversion if of_x else Conversion.FEW_ROWS

        between = Strides(0, inner, 1), token_scales(routing.pairs, inner, gated_block)
        self._of_gated = None
        if not first.is_promoted and not second.has_float_tokens:
            shape = routing.pairs, inner
            of_gated = self._quantizing(shape, *between, FloatType.BF16, gated_block)
            likely = 1 if routing.may_be_a_share else routing.expected_rows * routing.experts
            of_gated = of_gated._replace(likely_rows=likely)
            self._of_gated = quantize_launch(gpu, of_gated), of_gated
        results = Strides(0, hidden, 1)
        self._up_layout = layout.gemm(0, "moe", routing.pairs, tokens, scales, between[0])
        self._down_layout = layout.gemm(1, "moe_down", routing.pairs, *between, results)
        self._up, up_lasts = gemm_launch(gpu, self._up_layout, stream)
        self._down, down_lasts = gemm_launch(gpu, self._down_layout, stream)
        self.lasting = up_lasts and down_lasts
        self._route = shared_launch(RouteLaunch, conversion, gpu)
        self._sum = shared_launch(SumLaunch, gpu)

    def _quantizing(
        self,
        shape: tuple[int, int],
        floats: Strides,
        scales: Strides,
        kind: FloatType,
        block: Block,
    ) -> QuantizeLayout:
        strides, options = (
            (floats, Strides(0, shape[1], 1), scales),
            (kind, block, self._layout.pow2_scales),
        )
        return QuantizeLayout(conversion_for(block), (1, *shape), *strides, *options)

    def start(
        self,
        stream: int,
        scratch: int,
        gate_up: Stack,
        down: Stack,
        x: int,
        x_scale: int,
        index: int,
        weights: int,
        out: int,
    ) -> None:
        layout, at = self._layout, Scratch._make([scratch + start for start in self.scratch])
        tokens = (scratch, at.x_scale) if self._is_x_quantized else (x, x_scale)
        sorted_into = at.ends, at.token_of_row, at.row_of_pair, at.counts
        self._route.start(self._route_layouts, stream, index, sorted_into, (x, *tokens))
        how, rows = (self._up_layout, layout.gate, layout.pow2_scales), (at.token_of_row, at.ends)
        between = (at.values, at.scales) if layout.formats[0].is_promoted else (at.floats, 0)
        self._up.start_gated(*how, stream, *tokens, *gate_up[:2], *between, *rows, gate_up[2])
        if self._of_gated:
            (launch, of_gated), between = self._of_gated, (at.values, at.scales)
            last_end = at.ends + 4 * (layout.routing.experts - 1)
            launch.start(of_gated, stream, at.floats, *between, 0, last_end)
        self._down.start(self._down_layout, stream, *between, *down[:2], scratch, down[2], at.ends)
        self._sum.start(layout, stream, weights, at.row_of_pair, scratch, out)
