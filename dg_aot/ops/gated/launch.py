"""The gate as a launch of its own: behind a plain GEMM, and in a backward pass."""

from __future__ import annotations

from typing import Any, NamedTuple

from dg_aot.cuda.driver import Device
from dg_aot.formats import Format, Gate
from dg_aot.kernel.launch import KernelLaunch
from dg_aot.kernel.operands import Strides, token_scales
from dg_aot.matmul.gated_launch import launch_for
from dg_aot.matmul.launch import GemmLaunch
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.sm90.config import Config
from dg_aot.ops.quantize.launch import QuantizeLaunch, QuantizeLayout
from dg_aot.ops.quantize.spec import (
    GATE_GRADIENT_SYMBOL,
    GRADIENT_WARPS,
    TRAINING_SPEC,
    Conversion,
    conversion_for,
)
from dg_aot.sizes import ceil_div


class UnfusedLaunch:
    """A plain GEMM into `extra`, which has room for its results, and then the gate.

    The result is the tokens of the kernel's format, unless `result` names another.
    """

    def __init__(self, gemm: GemmLaunch, device: Device, result: Format | None = None) -> None:
        self.config, self._device, self._gemm = gemm.config, device, gemm
        self._result = result or gemm.config.format
        self._gates: dict[Conversion, QuantizeLaunch] = {}

    def start_gated(
        self,
        layout: GemmLayout,
        gate: Gate,
        pow2_scales: bool,
        stream: int,
        a: int,
        a_scale: int,
        b: int,
        b_scale: int,
        out: int,
        out_scale: int,
        extra: int = 0,
        routing: int = 0,
    ) -> None:
        _, m, n, *_ = layout.problem
        wide, width, block = Strides(0, n, 1), n // gate.projections, self._result.token_block
        values, scales = layout.out._replace(group=0), token_scales(m, width, block)
        kind, options = conversion_for(block, True), (layout.out_type, block, pow2_scales, gate)
        kind = kind if self._result.is_promoted else Conversion.GATE_ALONE
        gating = QuantizeLayout(
            kind, (1, m, width), wide, values, scales, *options, result_type=layout.result_type
        )
        if (conversion := gating.fastest_conversion) not in self._gates:
            self._gates[conversion] = QuantizeLaunch(conversion, self._device, width)
        self._gemm.start(layout._replace(out=wide), stream, a, a_scale, b, b_scale, extra)
        self._gates[conversion].start(gating, stream, extra, out, out_scale)


def gated_launch_for(config: Config, device: Device, layout: GemmLayout, sms: int) -> Any:
    """A `Launcher` for any operation. Behind a plain config, a gated one takes a second launch."""
    if layout.problem.row_layout.is_gated and not config.is_gated:
        return UnfusedLaunch(GemmLaunch(config, device, layout, sms), device)
    return launch_for(config, device, layout, sms)


class GateGradientLayout(NamedTuple):
    rows: int
    cols: int
    gate: Gate


class GateGradientLaunch(KernelLaunch[GateGradientLayout]):
    def __init__(self, device: Device) -> None:
        super().__init__(TRAINING_SPEC, GATE_GRADIENT_SYMBOL, device)

    def start(self, layout: GateGradientLayout, stream: int, *addresses: int) -> None:
        """Takes the four inputs and the three results of `gate_gradient`."""
        p = self._params
        with self._lock:
            if layout != self._layout:
                self._switch_to(layout)
            p.wide, p.of_gated, p.shares, p.count = addresses[:4]
            p.of_wide, p.shared_gated, p.of_shares = addresses[4:]
            self._launch.start(stream)

    def _describe(self, layout: GateGradientLayout) -> None:
        self._params.rows, self._params.cols = layout.rows, layout.cols
        self._params.gate.set(layout.gate)
        self._launch.set_grid(ceil_div(layout.rows, GRADIENT_WARPS))
