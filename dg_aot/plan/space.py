"""The configs that are worth considering at all."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from dg_aot.plan.config import Config
from dg_aot.plan.problem import CONTIGUOUS_ROWS

_MAX_USEFUL_STAGES = 16

# (swap, rows of wgmma's side, warpgroups) -> the sizes of the other side.
_TILES = {
    (False, 64, 1): range(16, 129, 16),
    (False, 128, 2): range(32, 257, 16),
    (False, 192, 3): (64, 96, 128),
    (False, 256, 2): range(64, 129, 16),
    (True, 64, 1): (8, 16, 32, 48, 64, 80, 96, 128),
    (True, 128, 2): (8, 16, 32, 48, 64, 80, 96, 128, 160, 192),
    (True, 192, 3): (8, 16, 32, 48, 64, 80, 96),
    (True, 256, 2): (8, 16, 32, 48, 64, 80, 96),
}
# (cluster_m, cluster_n, split_k)
_CLUSTERS = (
    *((1, 1, split) for split in (1, 2, 3, 4, 6, 8)),
    *((2, 1, 1), (1, 2, 1), (2, 1, 2), (1, 2, 2)),
)


# Every wheel holds these, so that any shape can run without compiling.
_GENERIC = """
    m16n64-w1-s10-swap-overlap-half m16n64-w1-s9-k2-swap-overlap-half
    m128n128-w2-s6 m128n128-w2-s6-c1x2
"""


def suits(config: Config, op: str) -> bool:
    # A cluster works for one expert, so it must not straddle two runs of padded rows.
    return op != "contiguous" or CONTIGUOUS_ROWS % config.span_m == 0


@cache
def generic_configs() -> tuple[Config, ...]:
    return tuple(map(Config.parse, _GENERIC.split()))


@cache
def search_space() -> tuple[Config, ...]:
    return tuple(c for c in filter(None, map(_with_most_stages, _outlines())) if c.tile_m * c.tile_n <= 128 * 128 or c.name in ("m256n128-w2-s4-c1x2", "m128n256-w2-s4"))


def _outlines() -> Iterator[Config]:
    for (swap, rows, warpgroups), sizes in _TILES.items():
        for cols, cluster, overlap, ctas_per_sm in itertools.product(
            sizes, _CLUSTERS, (False, True), (1, 2)
        ):
            tile_m, tile_n = (cols, rows) if swap else (rows, cols)
            if cluster[0] * cluster[1] > 1 and tile_m < 64:
                continue
            config = Config(tile_m, tile_n, warpgroups, 3, *cluster, swap, overlap, ctas_per_sm)
            if (
                (tile_m, tile_n) in ((256, 96), (128, 192), (256, 64), (256, 80))
                and overlap
                or tile_m == 256
                and cluster[2] > 1
            ):
                continue
            if warpgroups == 3 or (not swap and cols % 32 and (overlap or cluster[2] > 1)):
                continue
            # Halving the width only pays for the widest tiles.
            if config.flaw() is None and (config.wgmma_cols == cols or config.wgmma_cols >= 96):
                yield config


def _with_most_stages(outline: Config) -> Config | None:
    most = min(_MAX_USEFUL_STAGES, outline.smem_limit_bytes // outline.stage_bytes)
    deepest_first = (replace(outline, stages=stages) for stages in range(most, 2, -1))
    return next((config for config in deepest_first if config.flaw() is None), None)
