"""Estimates a kernel's time, to pick one without a GPU and to shortlist the ones worth timing.

A block of K takes as long as the slowest of the tensor cores, shared memory, a warpgroup's chain
of product and promotion, and the loads. A wave of tiles takes at least what DRAM needs for it.
`python -m benchmarks fit-cost` fits the constants. 4-bit weights have widening_cost.py.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from dg_aot.gpus import Gpu
from dg_aot.matmul.problem import TILE_K, Problem
from dg_aot.matmul.sm90 import widening_cost
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.space import suits
from dg_aot.sizes import ceil_div

_CYCLES_PER_US = 1750
_GATED_TILE_US = 1.7  # what a gated epilogue takes over a plain one
_GATE_US, _GATE_BYTES_PER_US = 1.5, 2.8e6  # of a launch that only gates and quantises
_GPCS_OF_132_SMS = [18, 18, 16, 16, 16, 16, 16, 8]  # as the driver's counts of clusters imply


class Constants(NamedTuple):
    """The cost model's constants, in cycles unless named otherwise. They were fitted on an H100."""

    tensor: float = 0.919
    smem_read: float = 0.0207
    smem_write: float = 1.89
    product_col: float = 2.18
    chain: float = 54.2
    chain_col: float = 0.0228
    chain_swapped_col: float = 2.87
    chain_granule: float = 18.9
    load_beside_multicast: float = 1.24
    load_tokens: float = 1.3
    load_weights: float = 2.22
    load_unmerged: float = 2.25
    load_latency: float = 1520
    tile: float = 640
    tile_value: float = 0.049
    tile_value_without_store_warp: float = 0.018
    tile_value_swapped: float = 0.0325
    split: float = 690
    split_value: float = 0.142
    last_value: float = 0.0542
    start: float = 5510
    start_whole_sm: float = 319
    start_cluster: float = 26.8
    dram_bytes_per_cycle: float = 1800
    out_byte: float = 1.36
    power: float = 0.245
    half_sm: float = 0.0609
    multicast: float = 0.00892
    subtile_wave: float = 0.618


class Work(NamedTuple):
    """What a config's time on a problem depends on. Sizes are those of one CTA."""

    blocks: float
    full_waves: float
    has_last_wave: float
    has_subtiles: float
    busy: float
    last_busy: float
    last_share: float
    """The last wave's part of all the work."""
    values: float
    read_rows: float
    written_rows: float
    token_rows: float
    weight_rows: float
    unshared_rows: float
    unmerged_rows: float
    stages: float
    steps: float
    cols: float
    granules: float
    slices: float
    """The products in a block of K, each with its scales; 0 if the main loop has no scales."""
    promotion: float
    """The cycles of a block's promotions, where those are the bottleneck."""
    swap: float
    overlap: float
    splits: float
    sent_share: float
    lacks_store_warp: float
    half_sm: float
    multicast: float
    cluster: float
    in_bytes: float
    out_bytes: float


def resident_clusters(config: Config, gpu: Gpu) -> int:
    """How many clusters run at once. A cluster cannot span two GPCs, which leaves some SMs
    unused."""
    size = config.cluster_size
    if size <= 2:
        return gpu.sms // size
    whole, rest = divmod(int(0.91 * gpu.sms), 16)
    gpcs = _GPCS_OF_132_SMS if gpu.sms == 132 else [16] * whole + [rest]
    return max(1, min(gpu.sms // size, sum(sms * config.ctas_per_sm // size for sms in gpcs)))


@lru_cache(4096)
def _tiles_m(problem: Problem, rows: int) -> int:
    return sum(ceil_div(count, rows) for count in problem.row_layout.typical_rows(problem))


def _step_cycles(c: Config) -> float:
    """The cycles of one product of each warpgroup, with 32-wide scales. Fitted apart, on an
    H100."""
    per_col = 1.16 if c.granule == 1 else 0.83 if c.swap else 0.49
    return (per_col * c.wgmma_cols + 31) * (c.warpgroups + (0.5 if c.overlap else 1))


def work_of(c: Config, problem: Problem, gpu: Gpu) -> Work:
    tiles_m = _tiles_m(problem, c.cluster_tile_m)
    tiles = tiles_m * ceil_div(problem.n, c.cluster_tile_n)
    clusters = resident_clusters(c, gpu)
    full_waves, last_tiles = divmod(tiles, clusters)
    has_subtiles = c.last_wave_has_subtiles(tiles, clusters)
    parts, tokens = c.cols // c.wgmma_cols, _tiles_m(problem, 1)
    depth, cols = problem.k_blocks * TILE_K, c.wgmma_cols
    a_rows, b_rows = min(c.tile_m, problem.m), c.tile_n / c.cluster_m
    slices = 0 if (width := c.format.token_block[1]) is None else TILE_K // width
    promotion = slices * c.row_blocks * parts * _step_cycles(c) if c.is_narrow else 0.0
    return Work(
        blocks=ceil_div(problem.k_blocks, c.split_k),
        full_waves=full_waves,
        has_last_wave=last_tiles > 0,
        has_subtiles=has_subtiles,
        busy=clusters * c.cluster_size / gpu.sms,
        last_busy=last_tiles * (1 + has_subtiles) * c.cluster_size / gpu.sms,
        last_share=last_tiles / tiles,
        values=c.rows * parts * cols,
        read_rows=c.rows * parts + parts * cols * c.rows // 64,
        written_rows=a_rows + c.tile_n,
        token_rows=a_rows / c.cluster_n,
        weight_rows=b_rows,
        unshared_rows=b_rows * (c.cluster_n > 1) * (1 - problem.groups / tiles_m),
        unmerged_rows=b_rows * problem.groups / tiles_m,
        stages=c.stages,
        steps=c.row_blocks * parts,
        cols=cols,
        granules=0 if c.swap or c.granule == 1 else c.granules / parts,
        slices=slices,
        promotion=promotion,
        swap=c.swap,
        overlap=c.overlap,
        splits=c.split_k > 1,
        sent_share=1 - 1 / c.split_k,
        lacks_store_warp=not c.storage.has_store_warp,
        half_sm=c.ctas_per_sm - 1,
        multicast=c.cluster_m * c.cluster_n > 1,
        cluster=c.cluster_size - 1,
        in_bytes=(problem.groups * problem.n + tokens) * depth,
        out_bytes=2 * tokens * problem.n,
    )


def time_of(w: Work, c: Constants) -> float:
    """The estimated time in µs. It is plain arithmetic, so that the fit can pass arrays."""
    tensor = c.tensor * w.values / 32
    smem = c.smem_read * w.read_rows + c.smem_write * w.written_rows
    serial = c.chain + c.chain_col * w.cols
    scaling = c.chain_swapped_col * w.swap * w.cols + c.chain_granule * w.granules
    waits = (1 - w.overlap) * serial * (w.slices + (w.slices == 0))
    chain = w.steps * (c.product_col * w.cols + scaling * (w.slices > 0) + waits)
    core = tensor**8 + smem**8 + chain**8 + (c.load_latency / w.stages) ** 8 + w.promotion**8
    stores = (
        c.tile_value
        + c.tile_value_without_store_warp * w.lacks_store_warp
        + c.tile_value_swapped * w.swap
    )
    tile = c.tile + c.split * w.splits + w.values * (stores + c.split_value * w.sent_share)
    dram = (w.in_bytes + c.out_byte * w.out_bytes) / c.dram_bytes_per_cycle

    def waves(count: float, busy: float, share: float) -> float:
        loads = c.load_weights * busy * w.weight_rows + c.load_tokens * busy * w.token_rows
        loads += c.load_unmerged * w.unmerged_rows + c.load_beside_multicast * w.unshared_rows
        # The clock falls as the tensor cores draw power.
        block = (core + loads**8) ** (1 / 8) + c.power * tensor * busy
        cycles: float = ((count * (w.blocks * block + tile)) ** 8 + (share * dram) ** 8) ** (1 / 8)
        return cycles

    body = waves(w.full_waves, w.busy, 1 - w.last_share)
    body += waves(
        w.has_last_wave - (1 - c.subtile_wave) * w.has_subtiles, w.last_busy, w.last_share
    )
    body *= 1 + c.half_sm * w.half_sm + c.multicast * w.multicast
    start = c.start + c.start_whole_sm * (1 - w.half_sm) + c.start_cluster * w.cluster
    return (start + body + c.last_value * w.values) / _CYCLES_PER_US


def widening_work(config: Config, problem: Problem, gpu: Gpu) -> widening_cost.Work:
    rows = widening_cost.typical_rows(problem)
    return widening_cost.work_of(config, problem, resident_clusters(config, gpu), rows)


def estimate_us(config: Config, problem: Problem, gpu: Gpu) -> float:
    if config.is_packed:
        time_us = widening_cost.time_of(
            widening_work(config, problem, gpu), widening_cost.Constants()
        )
    else:
        work = work_of(config, problem, gpu)
        time_us = time_of(work, Constants())
        time_us += config.is_gated * _GATED_TILE_US * (work.full_waves + work.has_last_wave)
    if problem.row_layout.is_gated and not config.is_gated:
        time_us += _GATE_US + 2.5 * problem.m * problem.n / _GATE_BYTES_PER_US
    return time_us


def rank(
    configs: Iterable[Config], problem: Problem, gpu: Gpu, *, whole_k: bool = False
) -> dict[Config, float]:
    """The estimates of the configs that can serve, fastest first. `whole_k` bars a split K."""
    usable = (
        config
        for config in configs
        if suits(config, problem)
        and config.suits_depth(1 if whole_k else problem.k_blocks)
        and config.cluster_size <= gpu.sms
    )
    estimates = {config: estimate_us(config, problem, gpu) for config in usable}
    return dict(sorted(estimates.items(), key=lambda item: item[1]))
