"""A kernel that lets nothing start early, as other libraries' kernels do.

Tuning times each GEMM behind it. It has no cubin of its own, and ships in that of quantize.cu.
"""

from __future__ import annotations

import ctypes

from dg_aot.kernel.spec import KernelSpec

ORDINARY_SYMBOL = "dg_aot_ordinary"


class OrdinaryParams(ctypes.Structure):
    """Mirrors kernels/common/ordinary.cuh."""

    _fields_ = (("values", ctypes.c_uint64),)


ORDINARY_SPEC = KernelSpec("quantize", "quantize.cu", {ORDINARY_SYMBOL: OrdinaryParams}, 256)
