"""The launches that take as many tokens through a mixture of experts as its scratch holds."""

from __future__ import annotations

from dg_aot.cuda.driver import Device
from dg_aot.formats import TOKEN_BLOCK, scale_shape
from dg_aot.kernel.launch import shared_launch
from dg_aot.kernel.operands import Strides, token_scales
from dg_aot.ops.gemm.launch import gemm_launch
from dg_aot.ops.moe.launch import RouteLaunch, SumLaunch
from dg_aot.ops.moe.layout import MoeLayout, Scratch, Stack, plan_scratch
from dg_aot.ops.quantize.launch import QuantizeLayout
from dg_aot.ops.quantize.spec import Conversion


class Pass:
    """Four or five launches: the first GEMM gathers the tokens, and applies the gate."""

    def __init__(self, layout: MoeLayout, gpu: Device, stream: int) -> None:
        routing, hidden, inner = layout.routing, layout.hidden, layout.inner
        self._layout, self.scratch = layout, plan_scratch(layout)
        tokens, scales, quantizing = layout.x, layout.x_scale, None
        conversion = Conversion.FEW_ROWS
        if layout.x_type is not None:
            # A token's scales lie together, since they are gathered.
            (blocks,) = scale_shape((hidden,), TOKEN_BLOCK)
            tokens, scales = Strides(0, hidden, 1), Strides(0, blocks, 1)
            shape, strides = (1, routing.tokens, hidden), (layout.x, tokens, scales)
            options = layout.x_type, TOKEN_BLOCK, layout.pow2_scales
            quantizing = QuantizeLayout(Conversion.ROWS, shape, *strides, *options)
            conversion = quantizing.fastest_conversion
        self._route_layouts = routing, quantizing

        between = Strides(0, inner, 1), token_scales(routing.pairs, inner)
        results = Strides(0, hidden, 1)
        self._up_layout = layout.gemm(0, "moe", routing.pairs, tokens, scales, between[0])
        self._down_layout = layout.gemm(1, "moe_down", routing.pairs, *between, results)
        self._up, up_lasts = gemm_launch(gpu, self._up_layout, stream)
        self._down, down_lasts = gemm_launch(gpu, self._down_layout, stream)
        self.lasting = up_lasts and down_lasts
        self._route = shared_launch(RouteLaunch, conversion, gpu)
        self._sum = shared_launch(SumLaunch, gpu)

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
        tokens = (x, x_scale) if layout.x_type is None else (scratch, at.x_scale)
        sorted_into = at.ends, at.token_of_row, at.row_of_pair, at.counts
        self._route.start(self._route_layouts, stream, index, sorted_into, (x, *tokens))
        how, between = (self._up_layout, layout.gate, layout.pow2_scales), (at.values, at.scales)
        rows = at.token_of_row, at.ends
        self._up.start_gated(*how, stream, *tokens, *gate_up[:2], *between, *rows, gate_up[2])
        self._down.start(self._down_layout, stream, *between, *down[:2], scratch, down[2], at.ends)
        self._sum.start(layout, stream, weights, at.row_of_pair, scratch, out)
