"""The launches of a gated operation, whose result is quantised as `quantize` would lay it out.
Where the format is not promoted, the result is floats of the layout's `result_type`.

Its layout's `out` is that of the result's values, and its `out_type` what gate and up are
rounded to.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dg_aot.cuda.driver import Device
from dg_aot.cuda.module import Module
from dg_aot.formats import PER_ROW, Format, Gate
from dg_aot.kernel.operands import Strides, token_scales
from dg_aot.matmul.launch import AddressSlot, GemmLaunch, TokenPointer
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.row_layouts import Fusion
from dg_aot.matmul.sm90.config import Config


def gated_scales(format: Format, m: int, n: int) -> Strides:
    """The strides of a gated kernel's `out_scale`. Beside floats, it has one entry for each row."""
    if format.is_promoted:
        return token_scales(m, n // 2)
    return token_scales(m, n // 2, PER_ROW)._replace(col=0)


class GatedLaunch(GemmLaunch):
    """A kernel with the gate in its epilogue."""

    def __init__(
        self,
        config: Config,
        device: Device,
        layout: GemmLayout,
        sms: int,
        module: Module | None = None,
    ) -> None:
        super().__init__(config, device, layout, sms, module)
        self._gating = self._params.gating
        self._out_scale, self._gating.result_type = self._gating.out_scale, layout.result_type
        self._gate: Gate | None = None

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
        bias: int = 0,
    ) -> None:
        """Starts the kernel. `extra` is a further address, whose meaning each subclass gives."""
        with self._lock:
            if gate != self._gate:
                self._gate = None
                self._gating.gate.set(gate)
                self._gate = gate
            self._gating.pow2_scales, self._out_scale.data = pow2_scales, out_scale
            self._point_extra_at(extra)
            self.start(layout, stream, a, a_scale, b, b_scale, out, bias, routing)

    def _point_extra_at(self, address: int) -> None:
        pass

    def _patch_rows(self, layout: GemmLayout) -> None:
        self._layout = None
        self._out_scale.set_strides(gated_scales(self.config.format, *layout.problem[1:3]))
        super()._patch_rows(layout)


class GatherLaunch(GatedLaunch):
    """A gated kernel that gathers its rows. `a` holds tokens, and `extra` each row's token, as
    int32."""

    def _point_extra_at(self, address: int) -> None:
        self._params.token_of_row = address

    def _patch_tokens(self, layout: GemmLayout) -> Sequence[AddressSlot]:
        self._a_scale.set_strides(layout.a_scale)
        self._params.tokens.row_bytes = self.config.format.token_bytes(layout.a.row)
        return [TokenPointer(self._params.tokens, layout.problem.k)]


_BY_FUSION = {Fusion.PLAIN: GemmLaunch, Fusion.GATED: GatedLaunch, Fusion.MOE: GatherLaunch}

Launcher = Callable[[Config, Device, GemmLayout, int], Any]
"""Builds an operation's launch on a config, for at most so many SMs."""


def launch_for(config: Config, device: Device, layout: GemmLayout, sms: int) -> GemmLaunch:
    """The `Launcher` of operations that are one kernel."""
    assert config.is_gated == layout.problem.row_layout.is_gated, "it needs the gate's launch too"
    return _BY_FUSION[config.fusion](config, device, layout, sms)
