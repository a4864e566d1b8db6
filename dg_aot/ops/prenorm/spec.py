"""The cubin of kernels/prenorm.cu, whose one function serves every shape."""

from __future__ import annotations

import ctypes

from dg_aot.kernel.operands import fields
from dg_aot.kernel.spec import Kernels, KernelSpec

TILE_ROWS, TILE_COLS, K_STEP, _WARPS = 64, 24, 32, 8
SYMBOL = "dg_aot_prenorm"


class PrenormParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_uint64, "a", "b", "out", "squares", "a_stride", "b_stride"),
        *fields(ctypes.c_int32, "m", "n", "k", "splits"),
    )


PRENORM_SPEC = KernelSpec(
    "prenorm",
    "prenorm.cu",
    {SYMBOL: PrenormParams},
    32 * _WARPS,
    4 * _WARPS * TILE_ROWS * (TILE_COLS + 1),
)
KERNELS = Kernels.fixed(lambda: [PRENORM_SPEC])
