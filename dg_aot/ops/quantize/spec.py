"""The conversions' cubins, which serve any shape: quantize, quantize_recipes and training.cu."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from enum import Enum

from dg_aot.formats import NARROW_BLOCK, PER_ROW, TOKEN_BLOCK, WEIGHT_BLOCK, Block
from dg_aot.kernel.operands import GateParams, Reporter, Strided, fields
from dg_aot.kernel.ordinary import ORDINARY_SPEC
from dg_aot.kernel.spec import Kernels, KernelSpec
from dg_aot.sizes import ceil_div, round_up

_THREADS = ORDINARY_SPEC.threads


class Conversion(Enum):
    """A function's symbol, and the rows and columns that one of its CTAs covers; 0 is all."""

    ROWS = ("dg_aot_quantize_rows", 32, 256)
    FEW_ROWS = ("dg_aot_quantize_few_rows", 16, 128)
    GATED = ("dg_aot_quantize_gated", 32, 128)
    FEW_GATED = ("dg_aot_quantize_few_gated", 16, 128)
    BLOCKS = ("dg_aot_quantize_blocks", 128, 128)
    DEQUANTIZE = ("dg_aot_dequantize", 32, 256)
    NARROW = ("dg_aot_quantize_narrow", 32, 256)
    FEW_NARROW = ("dg_aot_quantize_few_narrow", 16, 128)
    NARROW_GATED = ("dg_aot_quantize_narrow_gated", 32, 128)
    NARROW_BLOCKS = ("dg_aot_quantize_narrow_blocks", 32, 256)
    WHOLE = ("dg_aot_quantize_whole", 1, 0)
    WHOLE_GATED = ("dg_aot_quantize_whole_gated", 1, 0)
    GIVEN = ("dg_aot_quantize_given", 16, 512)
    FEW_GIVEN = ("dg_aot_quantize_few_given", 16, 128)
    GATE_ALONE = ("dg_aot_quantize_nothing_gated", 16, 128)
    WIDEN = ("dg_aot_widen", 1, 0)

    def __init__(self, symbol: str, rows: int, cols: int) -> None:
        self.symbol, self.rows, self.cols = symbol, rows, cols
        self.is_gated = symbol.endswith("gated")

    def threads(self, cols: int) -> int:
        """The threads of a CTA. A whole row takes as many as hold it in their registers, up to
        1024."""
        if self.cols:
            return _THREADS
        return min(round_up(ceil_div(cols, 16 if self.is_gated else 32), 32), 1024)


_FOR_BLOCK: dict[Block, tuple[Conversion, ...]] = {
    TOKEN_BLOCK: (Conversion.ROWS, Conversion.GATED),
    (1, NARROW_BLOCK): (Conversion.NARROW, Conversion.NARROW_GATED),
    PER_ROW: (Conversion.WHOLE, Conversion.WHOLE_GATED),
    WEIGHT_BLOCK: (Conversion.BLOCKS,),
    (NARROW_BLOCK, NARROW_BLOCK): (Conversion.NARROW_BLOCKS,),
}


def conversion_for(block: Block, gated: bool = False) -> Conversion:
    return _FOR_BLOCK[block][gated]


class PrefetchParams(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("stride", ctypes.c_int64),
        *fields(ctypes.c_uint32, "first_cta", "rows", "row_bytes"),
    )


class QuantizeParams(ctypes.Structure):
    """Mirrors kernels/quantize/params.cuh."""

    _fields_ = (
        *fields(Strided, "floats", "fp8", "scale"),
        ("rows", ctypes.c_int64),
        *fields(ctypes.c_int32, "cols", "type", "aligned"),
        *fields(ctypes.c_uint8, "row_shift", "col_shift"),
        ("scales_are_e8m0", ctypes.c_uint16),
        ("pow2_scales", ctypes.c_int32),
        ("gate", GateParams),
        ("result_type", ctypes.c_int32),
        ("weights", PrefetchParams),
        ("row_count", ctypes.c_uint64),
        *fields(ctypes.c_uint32, "count_stride", "row_step"),
        ("row_scales", ctypes.c_uint64),
    )


_SYMBOLS = [kind.symbol for kind in Conversion]
_FIRST = _SYMBOLS.index(Conversion.NARROW.symbol)
QUANTIZE_SPEC = replace(
    ORDINARY_SPEC,
    entry_points={**dict.fromkeys(_SYMBOLS[:_FIRST], QuantizeParams), **ORDINARY_SPEC.entry_points},
)
_RECIPES_SPEC = KernelSpec(
    "quantize-recipes",
    "quantize_recipes.cu",
    dict.fromkeys(_SYMBOLS[_FIRST:], QuantizeParams),
    _THREADS,
)


def spec_of(conversion: Conversion) -> KernelSpec:
    return QUANTIZE_SPEC if conversion.symbol in QUANTIZE_SPEC.entry_points else _RECIPES_SPEC


BOTH_WAYS_SYMBOL, GATE_GRADIENT_SYMBOL = "dg_aot_quantize_both", "dg_aot_gate_gradient"
BY_GROUPS_SYMBOL, TRANSPOSE_SYMBOL = "dg_aot_quantize_both_by_groups", "dg_aot_transpose"
GRADIENT_WARPS = 8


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


class TransposeParams(ctypes.Structure):
    """Mirrors kernels/quantize/transpose.cuh."""

    _fields_ = (
        *fields(ctypes.c_uint64, "data", "out"),
        *fields(ctypes.c_int64, "group_stride", "row_stride"),
        *fields(ctypes.c_int32, "rows", "cols"),
    )


TRAINING_SPEC = KernelSpec(
    "training",
    "training.cu",
    {
        BOTH_WAYS_SYMBOL: BothWaysParams,
        BY_GROUPS_SYMBOL: BothWaysParams,
        GATE_GRADIENT_SYMBOL: GateGradientParams,
        TRANSPOSE_SYMBOL: TransposeParams,
    },
    32 * GRADIENT_WARPS,
)


KERNELS = Kernels.fixed(lambda: (QUANTIZE_SPEC, _RECIPES_SPEC, TRAINING_SPEC))
