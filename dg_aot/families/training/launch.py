"""The launches between a backward pass's GEMMs, prepared once for any sizes and addresses."""

from __future__ import annotations

import threading
from typing import NamedTuple

from dg_aot.cuda.driver import Device
from dg_aot.families.gate import Gate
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


class BothWaysLaunch:
    def __init__(self, device: Device) -> None:
        self._launch, self._params = plain_launch(spec.TRAINING_SPEC, spec.BOTH_WAYS_SYMBOL, device)
        self._straight, self._lock = QuantizeArguments(self._params), threading.Lock()

    def start(self, layout: BothWaysLayout, stream: int, index: int, *addresses: int) -> None:
        """Takes the floats, and then the values and the scales of each result."""
        p = self._params
        with self._lock:
            self._launch.set_grid(self._straight.describe(layout.straight, Conversion.BLOCKS))
            self._straight.point_at(*addresses[:3])
            p.turned.set_strides(layout.turned)
            p.turned_scale.set_strides(layout.turned_scale)
            p.turned.data, p.turned_scale.data = addresses[3:]
            p.index, p.source_rows = index, layout.source_rows
            p.is_square = layout.straight.block == WEIGHT_BLOCK
            p.wants_straight = layout.wants_straight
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
