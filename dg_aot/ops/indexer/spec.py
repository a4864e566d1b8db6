"""The cubins of kernels/indexer.cu. Each serves up to so many heads. No table tunes them."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import NamedTuple

from dg_aot.kernel.operands import aligned, fields
from dg_aot.kernel.spec import Kernels, KernelSpec, wgmma_prelude

HEADS = (16, 32, 64)
MOST_DEPTH = 128
PAGE_KEYS = (32, 64)
STAGE_KEYS = 128
SYMBOL = "dg_aot_indexer"


class Indices(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        *fields(ctypes.c_int64, "row_stride", "col_stride", "bytes"),
    )


class IndexerParams(ctypes.Structure):
    """Mirrors kernels/indexer/params.cuh."""

    _fields_ = aligned(
        ("key_map", ctypes.c_uint64 * 16),
        *fields(ctypes.c_uint64, "q", "q_row_bytes", "q_head_bytes"),
        *fields(ctypes.c_uint64, "weights", "weight_row_stride", "weight_head_stride"),
        *fields(ctypes.c_uint64, "scales", "scale_stride"),
        *fields(Indices, "starts", "ends", "table"),
        *fields(ctypes.c_uint64, "out", "out_row_bytes"),
        *fields(ctypes.c_int32, "out_type", "sequences", "queries", "groups", "keys", "depth"),
        *fields(ctypes.c_int32, "pages", "page_keys", "width", "end_step", "cleans", "shifts"),
        ("heads", ctypes.c_uint32),
    )


class IndexerConfig(NamedTuple):
    heads: int
    queries: int
    """The queries of one warpgroup."""
    is_paged: bool
    warpgroups: int
    stages: int
    ctas_per_sm: int

    @property
    def name(self) -> str:
        return f"indexer-h{self.heads}-q{self.queries}{'-paged' * self.is_paged}"

    @property
    def group_queries(self) -> int:
        return self.warpgroups * self.queries


def config_for(heads: int, queries: int, is_paged: bool) -> IndexerConfig:
    """The config for so many heads, and queries of one sequence. A product is 64 or 128 wide."""
    heads = next(enough for enough in HEADS if enough >= heads)
    most = min(128 // heads, 4)
    if not is_paged:  # the warpgroups share the keys, which saves L2 traffic
        return IndexerConfig(heads, most, False, 3, 4, 1)
    fewest = 64 // heads
    return IndexerConfig(heads, fewest if queries <= fewest else most, True, 1, 4, 2)


CONFIGS = {
    config.name: config
    for heads in HEADS
    for config in (config_for(heads, *case) for case in ((1, False), (1, True), (4, True)))
}


@cache
def indexer_spec(config: IndexerConfig) -> KernelSpec:
    lines = config.stages * STAGE_KEYS + 2 * config.group_queries * config.heads
    smem_bytes = lines * (MOST_DEPTH + 4) + 512  # each line has a scale or a weight
    constants = {
        "kHeads": config.heads,
        "kQueries": config.queries,
        "kPaged": config.is_paged,
        "kWarpgroups": config.warpgroups,
        "kStageKeys": STAGE_KEYS,
        "kStages": config.stages,
        "kCtasPerSm": config.ctas_per_sm,
        "kSmemBytes": smem_bytes,
    }
    prelude = wgmma_prelude([config.queries * config.heads], constants)
    threads = 128 * config.warpgroups + 64
    return KernelSpec(
        config.name, "indexer.cu", {SYMBOL: IndexerParams}, threads, smem_bytes, prelude
    )


KERNELS = Kernels.fixed(lambda: map(indexer_spec, CONFIGS.values()))
