"""The launches between a backward pass's GEMMs, prepared once for any addresses."""

from __future__ import annotations

import threading
from typing import NamedTuple

from dg_aot.cuda import faults
from dg_aot.cuda.driver import Device
from dg_aot.families.gate import Gate
from dg_aot.families.gemm.problem import Problem
from dg_aot.families.modules import plain_launch
from dg_aot.families.operands import Strides
from dg_aot.families.quantize.launch import QuantizeArguments, QuantizeLayout
from dg_aot.families.quantize.spec import Conversion
from dg_aot.families.recipe import WEIGHT_BLOCK
from dg_aot.families.training import spec
from dg_aot.sizes import ceil_div


class BothWaysLayout(NamedTuple):
    straight: QuantizeLayout
    turned: Strides
    turned_scale: Strides
    source_rows: int
    wants_straight: bool
    entries: int = 0
    """Of the groups' ends, where the rows are shared out among groups."""
    end_bytes: int = 4

    @property
    def as_rows(self) -> Problem:
        """A problem whose row layout reads those ends."""
        _, rows, cols = self.straight.shape
        return Problem("grouped", rows, cols, cols, self.entries)


class BothWaysLaunch:
    """It serves one layout."""

    def __init__(self, device: Device, layout: BothWaysLayout) -> None:
        symbol = spec.BY_GROUPS_SYMBOL if layout.entries else spec.BOTH_WAYS_SYMBOL
        self._launch, p = plain_launch(spec.TRAINING_SPEC, symbol, device)
        self._params, self._straight, self._lock = p, QuantizeArguments(p), threading.Lock()
        self._launch.set_grid(self._straight.describe(layout.straight, Conversion.BLOCKS))
        p.turned.set_strides(layout.turned)
        p.turned_scale.set_strides(layout.turned_scale)
        p.source_rows, p.wants_straight = layout.source_rows, layout.wants_straight
        p.is_square = layout.straight.block == WEIGHT_BLOCK
        if layout.entries:
            p.entries, p.end_bytes = layout.entries, layout.end_bytes
            p.reporter = faults.reporter(device, "quantize_both", layout.as_rows.row_layout.refusal)

    def start(self, stream: int, index: int, ends: int, *addresses: int) -> None:
        """Takes the floats, and then the values and the scales of each result."""
        p = self._params
        with self._lock:
            self._straight.point_at(*addresses[:3])
            p.index, p.ends, p.turned.data, p.turned_scale.data = index, ends, *addresses[3:]
            self._launch.start(stream)


class GateGradientLaunch:
    def __init__(self, device: Device) -> None:
        launch = plain_launch(spec.TRAINING_SPEC, spec.GATE_GRADIENT_SYMBOL, device)
        self._launch, self._params = launch
        self._lock = threading.Lock()

    def start(self, gate: Gate, rows: int, cols: int, stream: int, *addresses: int) -> None:
        p = self._params
        with self._lock:
            p.wide, p.of_gated, p.shares, p.count, p.of_wide, p.shared_gated, p.of_shares = (
                addresses
            )
            p.rows, p.cols = rows, cols
            p.gate.set(gate)
            self._launch.set_grid(ceil_div(rows, spec.WARPS))
            self._launch.start(stream)
