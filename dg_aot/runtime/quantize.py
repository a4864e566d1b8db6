"""Launches of the kernels in kernels/quantize.cu."""

from __future__ import annotations

import ctypes
import math
from enum import Enum
from typing import NamedTuple

from dg_aot.plan.sizes import ceil_div
from dg_aot.runtime.function import Function
from dg_aot.runtime.geometry import Geometry
from dg_aot.runtime.launch import Launch
from dg_aot.runtime.views import FloatType, Strided, Strides

_THREADS = 256
_FEW_VALUES = 2 << 20  # up to here, short threads save more than wide ones


class Conversion(Enum):
    """A kernel's name, and the rows and columns that one of its CTAs covers."""

    ROWS = ("dg_aot_quantize_rows", 32, 256)
    FEW_ROWS = ("dg_aot_quantize_few_rows", 16, 128)
    GATED = ("dg_aot_quantize_gated", 32, 128)
    FEW_GATED = ("dg_aot_quantize_few_gated", 16, 128)
    SQUARES = ("dg_aot_quantize_squares", 128, 128)
    DEQUANTIZE = ("dg_aot_dequantize", 32, 256)

    def __init__(self, symbol: str, rows: int, cols: int) -> None:
        self.symbol, self.rows, self.cols = symbol, rows, cols


class QuantizeParams(ctypes.Structure):
    """Mirrors kernels/quantize.cu."""

    _fields_ = (
        *((name, Strided) for name in ("wide", "narrow", "scale")),
        ("rows", ctypes.c_int64),
        *((n, ctypes.c_int32) for n in ("cols", "type", "aligned", "block_rows", "pow2_scales")),
    )


class QuantizeLayout(NamedTuple):
    conversion: Conversion
    shape: tuple[int, int, int]
    """The groups, rows and columns of the FP8 side."""
    wide: Strides
    narrow: Strides
    scale: Strides
    wide_type: FloatType
    block_rows: int
    pow2_scales: bool = False

    def fitted(self) -> QuantizeLayout:
        """The same work on the kernel that suits its size. The bits are the same."""
        if math.prod(self.shape) > _FEW_VALUES:
            return self
        few = {Conversion.ROWS: Conversion.FEW_ROWS, Conversion.GATED: Conversion.FEW_GATED}
        return self._replace(conversion=few.get(self.conversion, self.conversion))


class QuantizeLaunch:
    def __init__(self, function: Function, layout: QuantizeLayout) -> None:
        (groups, rows, cols), conversion = layout.shape, layout.conversion
        ctas = groups * ceil_div(rows, conversion.rows) * ceil_div(cols, conversion.cols)
        self._launch = Launch(function, QuantizeParams, Geometry((ctas, 1, 1), (_THREADS, 1, 1)))
        params = self._launch.params
        params.wide, params.narrow = Strided(0, *layout.wide), Strided(0, *layout.narrow)
        params.scale = Strided(0, *layout.scale)
        params.rows, params.cols, params.type = rows, cols, layout.wide_type
        params.block_rows, params.pow2_scales = layout.block_rows, layout.pow2_scales
        self._wide, self._narrow, self._scale = params.wide, params.narrow, params.scale
        sides = (layout.wide, layout.narrow)
        self._strides_aligned = cols % 8 == 0 and all(
            side.col == 1 and (side.group | side.row) % 8 == 0 for side in sides
        )

    def __call__(self, stream: int, wide: int, narrow: int, scale: int) -> None:
        launch = self._launch
        with launch.lock:
            self._wide.data, self._narrow.data, self._scale.data = wide, narrow, scale
            launch.params.aligned = self._strides_aligned and not (wide & 15 or narrow & 7)
            launch.start(stream)
