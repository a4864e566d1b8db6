"""What a GEMM's launch is given: the operands' layout, and the struct that the kernel reads."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from dg_aot.kernel.operands import (
    FloatType,
    GateParams,
    Reporter,
    Strided,
    Strides,
    aligned,
    fields,
)
from dg_aot.matmul.problem import Problem

_TensorMap = ctypes.c_uint64 * 16


class GemmLayout(NamedTuple):
    """All that a launch must know of a GEMM's operands, except their addresses."""

    problem: Problem
    a: Strides
    a_scale: Strides
    out: Strides
    b: Strides
    b_scale: Strides
    out_type: FloatType = FloatType.BF16
    bias_type: FloatType = FloatType.FP32
    accumulate: bool = False
    routing_bytes: int = 4
    e8m0: tuple[bool, bool] = (False, False)
    """Whether the scales of `a` and of `b` have that type."""
    has_first_bound: bool = False
    """Whether the routing starts with the first group's start, which must be 0."""
    clears_unowned: bool = False
    """Whether the rows of `out` that belong to no group become zeros."""
    has_gate: bool = True
    """If not, a gated kernel's `b` has only `n / 2` rows, which serve as gate and as up."""
    has_wide_blocks: bool = False
    """Whether `a` has 1×128 scales, although the format's tokens have 1×32."""
    bias_group: int = 0
    """The bias's stride from one group of `b` to the next."""
    result_type: FloatType = FloatType.BF16
    """What a gated operation writes, if its format is not promoted."""
    may_load_early: bool = False
    """Whether `b` may be loaded while the preceding kernels run, since none of them writes it."""

    @property
    def without_rows(self) -> tuple[object, ...]:
        """What stays the same from batch to batch, and so what a `GemmLaunch` is prepared for."""
        op, _, n, k, groups, _, recipe = self.problem
        return (op, n, k, groups, recipe, *self.weights_and_types)

    @property
    def weights_and_types(self) -> tuple[object, ...]:
        """The fields from `b` on."""
        return self[4:]


class OperandMaps(ctypes.Structure):
    _fields_ = fields(_TensorMap, "full_box", "short_box")


class PackedWeights(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("group_bytes", ctypes.c_int64),
        *fields(ctypes.c_uint32, "slab_bytes", "last_slab", "unit_bytes"),
    )

    def point_at(self, address: int) -> None:
        self.data = address


class GemmParams(ctypes.Structure):
    """Mirrors kernels/gemm/params.cuh."""

    _fields_ = (
        ("routing", ctypes.c_uint64),
        *fields(ctypes.c_int32, "layout", "first_subtile", "groups", "m", "n", "k_blocks"),
        *fields(ctypes.c_int32, "clusters", "band", "band_inverse", "direct_work"),
        ("short_rows", ctypes.c_int32),
        *fields(ctypes.c_uint16, "early_blocks", "prefetch_blocks"),
        *fields(ctypes.c_uint8, "routing_bytes", "weights_are_read_once"),
        *fields(ctypes.c_uint8, "a_scale_is_packed", "keep_pace"),
        *fields(ctypes.c_uint8, "a_axes", "b_axes", "has_bounds", "has_gate"),
        ("bias", ctypes.c_uint64),
        *fields(Strided, "a_scale", "b_scale"),
        ("out", ctypes.c_uint64),
        *fields(ctypes.c_int64, "out_group_bytes", "out_row_bytes"),
        *fields(ctypes.c_int32, "out_type", "bias_type", "accumulate"),
        *fields(ctypes.c_int32, "out_aligned", "out_is_packed", "scale_cols"),
        *fields(ctypes.c_uint8, "a_scale_is_e8m0", "b_scale_is_e8m0", "b_scale_is_packed"),
        *fields(ctypes.c_uint8, "has_first_bound", "clears_unowned", "a_slice_shift"),
        *fields(ctypes.c_uint8, "routing_is_ready", "out_axes"),
        ("reporter", Reporter),
        ("bias_group_bytes", ctypes.c_int64),
        ("packed", PackedWeights),
        ("_padding", ctypes.c_char * 8),  # to a multiple of the tensor maps' alignment
        *fields(OperandMaps, "a_maps", "b_maps"),
        ("out_map", _TensorMap),
    )


class TokenSource(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        *fields(ctypes.c_int32, "row_bytes", "k", "type", "pow2_scales"),
    )


class Gating(ctypes.Structure):
    """Mirrors kernels/gemm/epilogue/gating.cuh."""

    _fields_ = (
        ("out_scale", Strided),
        ("gate", GateParams),
        *fields(ctypes.c_int32, "pow2_scales", "result_type"),
    )


class GatedParams(GemmParams):
    """Mirrors kernels/gemm.cu."""

    _fields_ = aligned(("gating", Gating))


class GatedExpertsParams(GemmParams):
    """Mirrors kernels/gemm.cu."""

    _fields_ = aligned(
        ("gating", Gating), ("tokens", TokenSource), ("token_of_row", ctypes.c_uint64)
    )
