"""The family of kernels/training.cu, whose functions serve every shape."""

from __future__ import annotations

import ctypes

from dg_aot.families.gate import GateParams
from dg_aot.families.operands import Reporter, Strided, fields
from dg_aot.families.quantize.spec import QuantizeParams
from dg_aot.families.spec import Family, KernelSpec

BOTH_WAYS_SYMBOL, GATE_GRADIENT_SYMBOL = "dg_aot_quantize_both", "dg_aot_gate_gradient"
BY_GROUPS_SYMBOL = "dg_aot_quantize_both_by_groups"
WARPS = 8


class BothWaysParams(QuantizeParams):
    """Mirrors kernels/quantize/both_ways.cuh."""

    _fields_ = (
        *fields(Strided, "turned", "turned_scale"),
        *fields(ctypes.c_uint64, "index", "source_rows"),
        *fields(ctypes.c_int32, "is_square", "wants_straight"),
        ("ends", ctypes.c_uint64),
        *fields(ctypes.c_int32, "end_bytes", "entries"),
        ("reporter", Reporter),
    )


class GateGradientParams(ctypes.Structure):
    """Mirrors kernels/quantize/gate_gradient.cuh."""

    _fields_ = (
        *fields(ctypes.c_uint64, "wide", "of_gated", "shares", "count"),
        *fields(ctypes.c_uint64, "of_wide", "shared_gated", "of_shares"),
        *fields(ctypes.c_int32, "rows", "cols"),
        ("gate", GateParams),
    )


TRAINING_SPEC = KernelSpec(
    "training",
    "training.cu",
    {
        BOTH_WAYS_SYMBOL: BothWaysParams,
        BY_GROUPS_SYMBOL: BothWaysParams,
        GATE_GRADIENT_SYMBOL: GateGradientParams,
    },
    32 * WARPS,
)
TRAINING = Family("training", lambda: [TRAINING_SPEC], {TRAINING_SPEC.name: TRAINING_SPEC}.get)
