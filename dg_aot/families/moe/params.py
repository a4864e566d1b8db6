"""What a mixture of experts is given: its operands' layout, and the structs that kernels read."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from dg_aot.families.gate import Gate
from dg_aot.families.gemm.params import Gating, GemmParams, TokenSource
from dg_aot.families.operands import FloatType, Strided, Strides, aligned, fields
from dg_aot.families.quantize.spec import QuantizeParams
from dg_aot.families.recipe import DEFAULT, RECIPES, Block


class Routing(NamedTuple):
    """How the router's choices lie in memory."""

    tokens: int
    top_k: int
    experts: int
    index_strides: Strides
    index_bytes: int
    weight_strides: Strides
    weight_type: FloatType

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k


class MoeLayout(NamedTuple):
    """All that the launches must know of the operands, but for their addresses."""

    routing: Routing
    hidden: int
    inner: int
    x: Strides
    x_type: FloatType | None
    """None if it is quantised, and only then is `x_scale` valid."""
    x_scale: Strides
    gate_up: tuple[Strides, Strides]
    """Of the values and of their scales."""
    down: tuple[Strides, Strides]
    out: Strides
    out_type: FloatType
    gate: Gate
    pow2_scales: bool
    recipes: tuple[str, str] = (DEFAULT, DEFAULT)
    """Of gate_up and of down."""
    e8m0: tuple[bool, bool] = (False, False)
    """Whether their scales have that type."""

    @property
    def row_type(self) -> FloatType:
        """What the gate, the up projection and each expert's result are rounded to. In FP16 they
        could overflow where their weighted sum does not."""
        return FloatType.BF16 if self.out_type is FloatType.FP16 else self.out_type

    @property
    def is_fused(self) -> bool:
        """Whether the first GEMM gathers and gates."""
        return self.recipes == (DEFAULT, DEFAULT)

    @property
    def blocks(self) -> tuple[Block, Block]:
        """Of the two GEMMs' inputs."""
        return RECIPES[self.recipes[0]].token_blocks[0], RECIPES[self.recipes[1]].token_blocks[0]

    def with_tokens(self, tokens: int) -> MoeLayout:
        return self._replace(routing=self.routing._replace(tokens=tokens))


class Choices(ctypes.Structure):
    """Mirrors kernels/moe/choices.cuh."""

    _fields_ = (
        *fields(ctypes.c_uint64, "index", "weights"),
        *fields(ctypes.c_int64 * 2, "index_strides", "weight_strides"),
        *fields(ctypes.c_int32, "tokens", "top_k", "experts", "index_bytes", "weight_type"),
        ("index_is_flat", ctypes.c_int32),
    )

    def describe(self, routing: Routing) -> None:
        self.tokens, self.top_k, self.experts, index, self.index_bytes, weights, _ = routing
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


class SpreadParams(ctypes.Structure):
    """Mirrors kernels/moe/spread.cuh."""

    _fields_ = (
        *fields(Strided, "tokens", "token_scales", "rows", "row_scales"),
        ("row_of_pair", ctypes.c_uint64),
        *fields(ctypes.c_int32, "pairs", "top_k", "cols", "scale_cols"),
    )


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


class UpParams(GemmParams):
    """Mirrors kernels/moe_up.cu."""

    _fields_ = aligned(
        ("choices", Choices), ("tokens", TokenSource), ("gating", Gating), ("down", NextWeights)
    )


class DownParams(GemmParams):
    """Mirrors kernels/moe_down.cu."""

    _fields_ = aligned(("choices", Choices))
