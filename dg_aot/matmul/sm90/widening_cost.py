"""The cost model of the kernels that widen 4-bit weights.

A unit of weights takes a warp as long as the slower of its instructions' issue and the tensor
cores, both of which grow with the instruction's width. A wave of tiles takes at least what DRAM
needs for it. `python -m benchmarks fit-cost` fits the constants.
"""

from __future__ import annotations

import bisect
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from dg_aot.formats import E2M1, UNIT_K
from dg_aot.matmul.problem import M_BUCKETS, Problem
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.matmul.sm90.config import Config
from dg_aot.sizes import ceil_div, round_up


class Constants(NamedTuple):
    """In µs, or in ns for what a unit or a column takes. They were fitted on an H100."""

    tensor_col: float = 0.554
    issue: float = 34.8
    issue_floats: float = 14
    issue_e2m1_floats: float = 8.38
    issue_col: float = 0.514
    issue_promoted_col: float = 0.244
    issue_in_turn: float = 10.2
    issue_gathered_col: float = 0.0562
    one_warpgroup: float = 1.35
    three_warpgroups: float = 0.923
    block: float = 36.6
    tile: float = 0.591
    tile_col: float = 2.55
    tile_gated_col: float = 2.18
    tile_idle_col: float = 0.29
    split: float = 0.914
    split_col: float = 1.88
    start: float = 2.4
    start_whole_sm: float = 0.0842
    dram_bytes: float = 2.91e6
    out_byte: float = 0.977


class Work(NamedTuple):
    """What a config's time on a problem depends on. Sizes are those of one CTA's mean tile."""

    blocks: float
    units: float
    """Of a block, for each of an SM's four schedulers."""
    cols: float
    idle_cols: float
    warp_blocks: float
    """The blocks of 16 rows that the warps of one scheduler hold."""
    warpgroups: float
    floats: float
    e2m1_floats: float
    promotes: float
    in_turn: float
    """Whether a product's widening waits for the product before it."""
    gated: float
    sent_share: float
    half_sm: float
    full_waves: float
    last_wave: float
    last_share: float
    """The last wave's part of all the work."""
    in_bytes: float
    out_bytes: float


@lru_cache(4096)
def _tiles(rows: tuple[int, ...], widths: tuple[int, ...], step: int) -> tuple[int, float]:
    """The rows of tiles that cover groups of these sizes, and their instructions' mean width."""
    tiles = columns = 0
    for size, groups in Counter(filter(None, rows)).items():
        count = ceil_div(size, widths[-1])
        each = min(round_up(ceil_div(size, count), step), widths[-1]) if step else widths[-1]
        whole, last = (widths[bisect.bisect_left(widths, n)] for n in (each, (size - 1) % each + 1))
        tiles, columns = tiles + groups * count, columns + groups * ((count - 1) * whole + last)
    return tiles, columns / tiles


@lru_cache(256)
def typical_rows(problem: Problem) -> tuple[int, ...]:
    return tuple(problem.row_layout.typical_rows(problem))


def work_of(c: Config, problem: Problem, clusters: int, rows: tuple[int, ...]) -> Work:
    layout, floats = problem.row_layout, c.format.has_float_tokens
    evens_out = layout.code == ROW_LAYOUTS["grouped"].code
    tiles_m, cols = _tiles(rows, c.widths, c.even_step * evens_out)
    tiles = tiles_m * ceil_div(problem.n, c.cluster_tile_n)
    waves: tuple[float, float] = divmod(tiles, clusters)
    if layout.is_ragged and problem.group_rows <= M_BUCKETS[0] and tiles > clusters:
        waves = tiles / clusters - 0.2, clusters / 5  # many groups may be empty: expect bad luck
    weights = c.format.weight_bytes(sum(map(bool, rows)) * problem.n * problem.k)
    return Work(
        blocks=ceil_div(problem.k_blocks, c.split_k),
        units=c.tile_n // 64 * c.format.tile_k // UNIT_K,
        cols=cols,
        idle_cols=c.tile_m - cols,
        warp_blocks=c.tile_n // 64,
        warpgroups=c.warpgroups,
        floats=floats,
        e2m1_floats=floats and c.format.value_type is E2M1,
        promotes=c.promotes,
        in_turn=not (c.overlap if c.promotes else c.widens_ahead),
        gated=c.is_gated,
        sent_share=1 - 1 / c.split_k,
        half_sm=c.ctas_per_sm - 1,
        full_waves=waves[0],
        last_wave=waves[1] > 0,
        last_share=waves[1] / tiles,
        in_bytes=weights + c.format.token_bytes(sum(rows) * problem.k),
        out_bytes=(1 if c.is_gated else 2) * sum(rows) * problem.n,
    )


def time_of(w: Work, c: Constants) -> float:
    """The estimated time in µs. It is plain arithmetic, so that the fit can pass arrays."""
    per_col = c.issue_col + c.issue_promoted_col * w.promotes + c.issue_gathered_col * w.gated
    issue = c.issue + c.issue_floats * w.floats + c.issue_e2m1_floats * w.e2m1_floats
    issue += per_col * w.cols + c.issue_in_turn * w.in_turn
    issue *= c.one_warpgroup ** (w.warpgroups == 1) * c.three_warpgroups ** (w.warpgroups == 3)
    unit = (issue**8 + (c.tensor_col * (1 + w.floats) * w.cols) ** 8) ** (1 / 8)
    stores = (c.tile_col + c.tile_gated_col * w.gated) * w.cols + c.tile_idle_col * w.idle_cols
    sends = c.split_col * w.sent_share * (w.cols + w.idle_cols)
    tile = (w.blocks * (w.units * unit + c.block) + w.warp_blocks * (stores + sends)) / 1000
    tile += c.tile + c.split * w.sent_share
    dram = (w.in_bytes + c.out_byte * w.out_bytes) / c.dram_bytes

    def waves(count: float, share: float) -> float:
        time_us: float = ((count * tile) ** 8 + (share * dram) ** 8) ** (1 / 8)
        return time_us

    body = waves(w.full_waves, 1 - w.last_share) + waves(w.last_wave, w.last_share)
    return c.start + c.start_whole_sm * (1 - w.half_sm) + body
