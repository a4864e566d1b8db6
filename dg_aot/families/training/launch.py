"""The launches between a backward pass's GEMMs, prepared once for any addresses."""

from __future__ import annotations

import threading
from typing import NamedTuple

from dg_aot.cuda.driver import Device
from dg_aot.families.gate import Gate
from dg_aot.families.training import spec
from dg_aot.formats import WEIGHT_BLOCK
from dg_aot.kernel.loading import plain_launch
from dg_aot.kernel.operands import Strides
from dg_aot.ops.quantize.launch import QuantizeArguments, QuantizeLayout
from dg_aot.ops.quantize.spec import Conversion
from dg_aot.sizes import ceil_div


class BothWaysLayout(NamedTuple):
    straight: QuantizeLayout
    turned: Strides
    turned_scale: Strides
    source_rows: int
    wants_straight: bool


class BothWaysLaunch:
    """It serves one layout."""

    def __init__(self, device: Device, layout: BothWaysLayout) -> None:
        self._launch, p = plain_launch(spec.TRAINING_SPEC, spec.BOTH_WAYS_SYMBOL, device)
        self._params, self._straight, self._lock = p, QuantizeArguments(p), threading.Lock()
        self._launch.set_grid(self._straight.describe(layout.straight, Conversion.BLOCKS))
        p.turned.set_strides(layout.turned)
        p.turned_scale.set_strides(layout.turned_scale)
        p.source_rows, p.wants_straight = layout.source_rows, layout.wants_straight
        p.is_square = layout.straight.block == WEIGHT_BLOCK

    def start(self, stream: int, index: int, *addresses: int) -> None:
        """Takes the floats, and then the values and the scales of each result."""
        p = self._params
        with self._lock:
            self._straight.point_at(*addresses[:3])
            p.index, p.turned.data, p.turned_scale.data = index, *addresses[3:]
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
