"""The run-time choices of a launch: its grid, its order of tiles, and its use of L2."""

from __future__ import annotations

from typing import NamedTuple

from dg_aot.plan.config import Config
from dg_aot.plan.problem import Problem
from dg_aot.plan.sizes import SCALE_BLOCK, ceil_div

_BAND_ROWS, _LOW_BAND_ROWS, _TALL_WAVE_ROWS = 2048, 512, 1280
_NEVER = 2**32 - 1
_RAGGED_OPS = ("masked", "grouped")  # only the kernel can count their items


class LaunchPlan(NamedTuple):
    """`GemmParams` in kernels/gemm/params.cuh says what the fields from `halved_from` on mean."""

    ctas: int
    needs_an_empty_gpu: bool
    halved_from: int
    band: int
    short_rows: int
    prefetch_blocks: int
    weights_are_read_once: bool
    keeps_step: bool


def most_items(config: Config, problem: Problem) -> int:
    """How many spans, each one cluster's work, can be needed to cover the output."""
    spans_m = ceil_div(problem.m, config.span_m) * problem.row_groups
    if problem.op == "grouped":
        spans_m += problem.groups - 1
    return spans_m * ceil_div(problem.n, config.span_n)


def halves_last_wave(config: Config, items: int, clusters: int) -> bool:
    return config.halves_tiles and 0 < 2 * (items % clusters) <= clusters


def _prefetch_bytes(problem: Problem) -> int:
    """About what DRAM delivers between two kernels. More would delay the first loads."""
    if problem.is_routed:
        # With fewer rows some experts are likely to have none, and with more DRAM is no limit.
        return 4 << 20 if 8 <= problem.group_rows <= 512 else 0
    return 4 << 20 if problem.m <= 128 else 2 << 20


def _lives_on_merging(config: Config, problem: Problem, items: int, clusters: int) -> bool:
    """Whether it is only fast while a GPC merges its CTAs' requests for the weights they share.

    For that, neighbouring CTAs must land in one GPC, as they do on an empty GPU. An early start
    scatters them over whichever SMs come free first.
    """
    is_plain = config.cluster_size == config.ctas_per_sm == 1 and problem.op == "gemm"
    is_long = items > 0.75 * clusters and problem.k_blocks >= 32
    return is_plain and is_long and problem.m > config.tile_m


def _band(config: Config, problem: Problem, clusters: int) -> int:
    spans_m = ceil_div(problem.group_rows, config.span_m)
    spans_n = ceil_div(problem.n, config.span_n)
    # Where a wave can span all of N and still be tall, each row of `a` is read by one wave only.
    wave_rows = clusters * config.span_m / spans_n
    is_narrow = clusters < spans_m * spans_n and wave_rows >= _TALL_WAVE_ROWS
    band = max(1, (_LOW_BAND_ROWS if is_narrow else _BAND_ROWS) // config.span_m)
    return band if problem.is_routed else ceil_div(spans_m, ceil_div(spans_m, band))


def _short_rows(box_rows: int, problem: Problem) -> int:
    """The height of the box that loads the last tokens, which the kernel takes if it is enough."""
    if problem.op == "grouped":
        # Its tiles start anywhere, so the tensor's last rows come in several boxes. Each must
        # start on a swizzle atom of 8 rows.
        return min(problem.m, max(8, box_rows // 32 * 8))
    return problem.m % box_rows or (box_rows // 2 if problem.is_routed else box_rows)


def plan_launch(config: Config, problem: Problem, max_clusters: int) -> LaunchPlan:
    items = most_items(config, problem)
    is_ragged = problem.op in _RAGGED_OPS
    is_halved = not is_ragged and halves_last_wave(config, items, max_clusters)
    may_halve = is_halved or (is_ragged and config.halves_tiles)
    clusters = min(2 * items if may_halve else items, max_clusters)
    band = _band(config, problem, clusters)
    columns = min(ceil_div(clusters, band), ceil_div(problem.n, config.span_n) * problem.groups)
    prefetchers = clusters if problem.is_routed else columns
    block_bytes = prefetchers * config.split_k * config.span_n * SCALE_BLOCK
    prefetch_blocks = ceil_div(_prefetch_bytes(problem), block_bytes)
    if not problem.is_routed:
        prefetch_blocks = min(prefetch_blocks, 4 if problem.m <= 128 else 2)
    # The CTAs of a single wave all read their weights at the same time.
    is_one_wave = not problem.is_routed and items <= clusters
    merges = _lives_on_merging(config, problem, items, max_clusters)
    return LaunchPlan(
        ctas=clusters * config.cluster_size,
        needs_an_empty_gpu=merges,
        halved_from=items - items % clusters if is_halved else _NEVER,
        band=band,
        short_rows=_short_rows(config.box_m, problem),
        prefetch_blocks=prefetch_blocks,
        weights_are_read_once=is_one_wave or problem.group_rows <= config.span_m,
        # Requests must also come at the same time, which matters most to narrow tiles.
        keeps_step=merges and is_one_wave and config.tile_n < 128,
    )
