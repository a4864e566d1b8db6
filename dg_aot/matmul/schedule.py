"""The run-time choices of a launch: its grid, its order of tiles, and its use of L2."""

from __future__ import annotations

from typing import NamedTuple

from dg_aot.formats import LINE_BYTES
from dg_aot.matmul.problem import Problem
from dg_aot.matmul.row_layouts import Fusion
from dg_aot.matmul.sm90.config import Config
from dg_aot.recent import Recent
from dg_aot.sizes import ceil_div

DRAM_BOUND_ROWS, DRAM_BOUND_BYTES = 128, 16 << 20
"""With more rows or fewer bytes of weights, a dense GEMM does not wait for DRAM."""

_BAND_ROWS, _LOW_BAND_ROWS, _TALL_WAVE_ROWS = 2048, 512, 1280
_NEVER = 2**32 - 1
_MOST_EARLY_ROWS = 64  # as in `load_tile`


class Schedule(NamedTuple):
    """A launch's run-time choices. `GemmParams` in kernels/gemm/params.cuh explains all but the
    last."""

    clusters: int
    first_subtile: int = _NEVER
    band: int = 1
    direct_work: int = 0
    early_blocks: int = 0
    prefetch_blocks: int = 0
    weights_are_read_once: bool = True
    keep_pace: bool = False
    routing_is_ready: bool = False
    needs_an_empty_gpu: bool = False
    """Whether the kernel is fast only while a GPC merges its CTAs' requests for shared weights. For
    that, neighbouring CTAs must land in one GPC, and a dependent launch would scatter them over
    whichever SMs come free first."""


class Planner:
    """Plans the launches of one kernel and one shape of weights. A dense GEMM's schedule is the
    same for all M with as many tiles, on either side of `DRAM_BOUND_ROWS`, so those are kept."""

    def __init__(self, config: Config, max_clusters: int, may_load_early: bool) -> None:
        self._config, self._options = config, (max_clusters, may_load_early)
        self._dense = Recent(256)

    def plan(self, problem: Problem) -> Schedule:
        if not problem.row_layout.is_dense:
            return plan_schedule(self._config, problem, *self._options)
        key = ceil_div(problem.m, self._config.tile_m), problem.m <= DRAM_BOUND_ROWS
        if (schedule := self._dense.get(key)) is None:
            schedule = plan_schedule(self._config, problem, *self._options)
            self._dense.remember(key, schedule)
        return schedule


def plan_schedule(
    config: Config, problem: Problem, max_clusters: int, may_load_early: bool = False
) -> Schedule:
    """This may run for each new M, so it is kept short. A tile here is a cluster's."""
    layout, group_rows = problem.row_layout, problem.group_rows
    is_routed, tiles_n = bool(layout.routing), ceil_div(problem.n, config.cluster_tile_n)
    tiles = layout.most_tiles_m(problem, config.cluster_tile_m) * tiles_n
    has_subtiles = not layout.is_ragged and config.last_wave_has_subtiles(tiles, max_clusters)
    may_have_subtiles = has_subtiles or (layout.is_ragged and config.has_subtiles)
    clusters = min(2 * tiles if may_have_subtiles else tiles, max_clusters)
    first_subtile = tiles - tiles % clusters if has_subtiles else _NEVER
    band = _band(config, ceil_div(group_rows, config.cluster_tile_m), tiles_n, clusters, is_routed)

    # About what DRAM delivers between two kernels. More would delay the first loads.
    block_bytes = config.split_k * config.cluster_n * config.weight_bytes
    gathers = config.fusion is Fusion.MOE
    routing_is_ready = layout.is_routed_early and config.is_packed
    if gathers:
        # DRAM has little to do while the pairs are sorted.
        prefetch_blocks = ceil_div(12 << 20, clusters * block_bytes) * (4 <= group_rows <= 128)
    elif routing_is_ready:
        prefetch_blocks = ceil_div(12 << 20, clusters * block_bytes)
    elif is_routed:
        # With fewer rows some experts are likely to have none, and with more DRAM is no limit.
        prefetch_blocks = ceil_div(4 << 20, clusters * block_bytes) * (8 <= group_rows <= 512)
    else:
        columns = min(ceil_div(clusters, band), tiles_n * problem.groups)
        most = 4 if problem.m <= DRAM_BOUND_ROWS else 2  # in MB, and in blocks of FP8 weights
        most_blocks = most * config.tile_n * LINE_BYTES // config.weight_bytes
        prefetch_blocks = min(ceil_div(most << 20, columns * block_bytes), most_blocks)
    is_small = problem.m <= config.tile_m <= _MOST_EARLY_ROWS and not config.is_packed
    early_quarters = 3 if config.tile_m <= 8 else 2  # of the ring
    early_blocks = config.stages * early_quarters // 4 if may_load_early and is_small else 0

    # The CTAs of a single wave all read their weights at the same time.
    is_one_wave = not is_routed and tiles <= clusters
    relies_on_merging = (
        config.cluster_size == config.ctas_per_sm == 1
        and layout.is_dense
        and problem.m > config.tile_m
        and tiles > 0.75 * max_clusters
        and problem.k_blocks >= 32
    )
    # To be merged, requests must also come at the same time. Narrow tiles suffer most.
    keep_pace = relies_on_merging and is_one_wave and config.tile_n < 128
    most_rows = group_rows
    if gathers:
        # Its CTAs find each other's operands in L2 only while they run side by side.
        keep_pace = config.cluster_size == 1 and group_rows > 1.5 * config.tile_m
        most_rows += group_rows // 2
    return Schedule(
        clusters,
        first_subtile,
        band,
        direct_work=0 if is_routed else min(band * tiles_n, clusters, first_subtile),
        early_blocks=early_blocks,
        prefetch_blocks=prefetch_blocks,
        weights_are_read_once=is_one_wave or most_rows <= config.cluster_tile_m,
        keep_pace=keep_pace,
        routing_is_ready=routing_is_ready,
        needs_an_empty_gpu=relies_on_merging,
    )


def _band(config: Config, tiles_m: int, tiles_n: int, clusters: int, is_routed: bool) -> int:
    if is_routed and config.even_step:
        return 1  # its tokens take more bytes than its weights, so neighbours share the tokens
    # Where a wave can cover all of N and still be tall, each row of `a` is read by one wave only.
    wave_rows = clusters * config.cluster_tile_m / tiles_n
    is_narrow = clusters < tiles_m * tiles_n and wave_rows >= _TALL_WAVE_ROWS
    band = max(1, (_LOW_BAND_ROWS if is_narrow else _BAND_ROWS) // config.cluster_tile_m)
    return band if is_routed else ceil_div(tiles_m, ceil_div(tiles_m, band))
