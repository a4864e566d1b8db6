"""The cubin of kernels/norm.cu, whose two functions serve every recipe."""

from __future__ import annotations

import ctypes
from enum import IntEnum

from dg_aot.kernel.operands import fields
from dg_aot.kernel.spec import Kernels, KernelSpec
from dg_aot.ops.quantize.spec import PrefetchParams

VECTOR, MOST_THREADS = 8, 1024
SYMBOLS = {1: "dg_aot_norm_few_rows", 2: "dg_aot_norm_rows"}
"""Each function, by the vectors that one of its threads holds."""
MOST_COLS = VECTOR * MOST_THREADS * max(SYMBOLS)


class Scales(IntEnum):
    """Which values share a scale."""

    NONE = 0
    BLOCKS = 1
    NARROW_BLOCKS = 2
    ROWS = 3
    GIVEN = 4


class NormParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_uint64, "x", "residual", "weight", "sum", "floats", "fp8", "scale"),
        *fields(ctypes.c_int64, "x_stride", "residual_stride"),
        *fields(ctypes.c_int64, "scale_row_stride", "scale_col_stride"),
        *fields(ctypes.c_int32, "cols", "type", "weight_type", "scales", "pow2_scales"),
        ("slice_shift", ctypes.c_int32),
        *fields(ctypes.c_float, "eps", "weight_offset", "inverse_cols"),
        ("next", PrefetchParams),
    )


NORM_SPEC = KernelSpec("norm", "norm.cu", dict.fromkeys(SYMBOLS.values(), NormParams), MOST_THREADS)
KERNELS = Kernels.fixed(lambda: [NORM_SPEC])
