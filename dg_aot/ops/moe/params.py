"""The argument structs of a mixture of experts' kernels."""

from __future__ import annotations

import ctypes

from dg_aot.kernel.operands import aligned, fields
from dg_aot.matmul.params import Gating, GemmParams, TokenSource
from dg_aot.ops.moe.layout import Routing
from dg_aot.ops.quantize.spec import QuantizeParams


class Choices(ctypes.Structure):
    """Mirrors kernels/moe/choices.cuh."""

    _fields_ = (
        *fields(ctypes.c_uint64, "index", "weights"),
        *fields(ctypes.c_int64 * 2, "index_strides", "weight_strides"),
        *fields(ctypes.c_int32, "tokens", "top_k", "experts", "index_bytes", "weight_type"),
        ("index_is_flat", ctypes.c_int32),
    )

    def describe(self, routing: Routing) -> None:
        self.tokens, self.top_k, self.experts, index, self.index_bytes, weights = routing[:6]
        self.index_strides, self.weight_strides = index[1:], weights[1:]
        self.weight_type = routing.weight_type
        is_dense = index.row == routing.top_k or routing.tokens == 1
        self.index_is_flat = is_dense and (index.col == 1 or routing.top_k == 1)


class Sorting(ctypes.Structure):
    """Mirrors kernels/moe/sort.cuh."""

    _fields_ = (
        *fields(ctypes.c_uint64, "ends", "token_of_row", "row_of_pair", "counts"),
        *fields(ctypes.c_int32, "ctas", "pairs_per_cta"),
    )


class RouteParams(ctypes.Structure):
    """Mirrors kernels/moe.cu."""

    _fields_ = (("choices", Choices), ("sorting", Sorting), ("quantize", QuantizeParams))


class SumParams(ctypes.Structure):
    """Mirrors kernels/moe/sum.cuh."""

    _fields_ = (
        ("choices", Choices),
        *fields(ctypes.c_uint64, "row_of_pair", "rows", "out"),
        ("out_row_bytes", ctypes.c_int64),
        *fields(ctypes.c_int32, "cols", "type", "out_aligned"),
    )


class NextWeights(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("group_bytes", ctypes.c_int64),
        *fields(ctypes.c_uint32, "bytes", "bytes_per_cta"),
    )


class DownBias(ctypes.Structure):
    """Mirrors kernels/moe/down_bias.cuh."""

    _fields_ = (*fields(ctypes.c_uint64, "data", "sums"), *fields(ctypes.c_int32, "cols", "type"))


class UpParams(GemmParams):
    """Mirrors kernels/moe_up.cu."""

    _fields_ = aligned(
        ("choices", Choices),
        ("tokens", TokenSource),
        ("gating", Gating),
        ("down", NextWeights),
        ("down_bias", DownBias),
    )


class DownParams(GemmParams):
    """Mirrors kernels/moe_down.cu."""

    _fields_ = aligned(("choices", Choices), ("bias_sums", ctypes.c_uint64))
