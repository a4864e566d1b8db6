"""A launch of the product ahead of a hyper-connection's norm, for any sizes and addresses."""

from __future__ import annotations

from typing import NamedTuple

from dg_aot.cuda.driver import Device
from dg_aot.cuda.launch import Dependent
from dg_aot.kernel.launch import KernelLaunch
from dg_aot.ops.prenorm.spec import PRENORM_SPEC, SYMBOL, TILE_COLS, TILE_ROWS
from dg_aot.sizes import ceil_div


class PrenormLayout(NamedTuple):
    m: int
    n: int
    k: int
    splits: int
    a_stride: int
    b_stride: int


class PrenormLaunch(KernelLaunch[PrenormLayout]):
    def __init__(self, device: Device) -> None:
        super().__init__(PRENORM_SPEC, SYMBOL, device, Dependent.BEHIND_OURS)

    def start(self, layout: PrenormLayout, stream: int, *addresses: int) -> None:
        """Takes a, b, out and the squares."""
        p = self._params
        with self._lock:
            if layout != self._layout:
                self._switch_to(layout)
            p.a, p.b, p.out, p.squares = addresses
            self._launch.start(stream)

    def _describe(self, layout: PrenormLayout) -> None:
        p, tiles = self._params, ceil_div(layout.m, TILE_ROWS) * ceil_div(layout.n, TILE_COLS)
        p.m, p.n, p.k, p.splits, p.a_stride, p.b_stride = layout
        self._launch.set_grid(tiles * layout.splits)
