"""The cubins of kernels/route.cu and route_product.cu, whose functions serve every router."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from dg_aot.kernel.operands import aligned, fields
from dg_aot.kernel.spec import Kernels, KernelSpec, wgmma_prelude
from dg_aot.sizes import ceil_div

THREADS, LOGIT_WARPS = 256, 4
TILE_EXPERTS, TILE_TOKENS, K_STEP, PACKET_BYTES = 16, 16, 32, 16
MOST_TOP_K = MOST_GROUPS = MOST_SHARED = 32
SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
"""In the order of `Scoring` in kernels/route/params.cuh."""


class Size(NamedTuple):
    """What two functions are compiled for: one in which teams of warps choose, behind the product
    or from given logits, and one for many tokens' logits."""

    places: int
    """The most experts."""
    splits: int
    """The parts of K."""
    teams: int
    """The tokens that a CTA of teams chooses for."""

    def symbol(self, for_many: bool) -> str:
        return f"dg_aot_route_{'many_' * for_many}{self.places}"


SIZES = (Size(128, 4, 3), Size(256, 8, 1), Size(512, 8, 1), Size(1024, 8, 1))
MOST_EXPERTS = SIZES[-1].places


class FloatRows(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint64), ("stride", ctypes.c_int64), ("type", ctypes.c_int32))


class Divisor(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_uint32, "value", "inverse"),)

    def set(self, value: int) -> None:
        self.value, self.inverse = value, ceil_div(1 << 20, value)


class RouteParams(ctypes.Structure):
    """Mirrors kernels/route/params.cuh."""

    _fields_ = (
        *fields(FloatRows, "x", "weight", "bias", "choice_bias", "shared_gate"),
        *fields(ctypes.c_uint64, "padding", "index", "weights", "packets", "sums", "tag"),
        *fields(ctypes.c_int32, "sum_splits", "sum_stride"),
        *fields(ctypes.c_int32, "tokens", "experts", "k", "top_k", "columns", "first_shared_cta"),
        ("expert_tiles", Divisor),
        *fields(ctypes.c_int32, "split_steps", "product_ctas", "weight_is_constant"),
        *fields(ctypes.c_int32, "logit_type", "scoring", "is_product", "renormalizes"),
        *fields(ctypes.c_int32, "groups", "top_groups"),
        ("group_size", Divisor),
        ("group_lane_shift", ctypes.c_int32),
        ("scale", ctypes.c_float),
    )


_SYMBOLS = [size.symbol(for_many) for size in SIZES for for_many in (False, True)]
ROUTE_SPEC = KernelSpec("route", "route.cu", dict.fromkeys(_SYMBOLS, RouteParams), THREADS)

PRODUCT_SYMBOL = "dg_aot_route_product"
PRODUCT_ROWS, PRODUCT_BLOCK, _STAGES = 128, 64, 6
"""A tile's most tokens and most experts, and the values of K in one of the stages."""
LINE_BYTES = 2 * PRODUCT_BLOCK


class RouteProductParams(ctypes.Structure):
    """Mirrors kernels/route_product.cu."""

    _fields_ = aligned(
        ("token_map", ctypes.c_uint64 * 16),
        ("expert_map", ctypes.c_uint64 * 16),
        ("sums", ctypes.c_uint64),
        *fields(ctypes.c_int32, "tokens", "sum_stride", "tile_tokens", "tile_experts"),
        *fields(ctypes.c_uint32, "token_tiles", "expert_tiles"),
        *fields(ctypes.c_int32, "blocks", "splits", "stage_bytes", "type"),
    )


_SMEM_BYTES = _STAGES * 2 * PRODUCT_ROWS * LINE_BYTES + 128  # the barriers come last
_CONSTANTS = {
    "kTileRows": PRODUCT_ROWS,
    "kBlock": PRODUCT_BLOCK,
    "kStages": _STAGES,
    "kSmemBytes": _SMEM_BYTES,
}
PRODUCT_SPEC = KernelSpec(
    "route-product",
    "route_product.cu",
    {PRODUCT_SYMBOL: RouteProductParams},
    32 * (PRODUCT_ROWS // 16 + 1),  # a warp for every 16 tokens, and one that loads
    _SMEM_BYTES,
    wgmma_prelude([PRODUCT_ROWS], _CONSTANTS),
)
KERNELS = Kernels.fixed(lambda: [ROUTE_SPEC, PRODUCT_SPEC])
