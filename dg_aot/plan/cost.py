"""Estimates a kernel's time, to pick one without a GPU and to shortlist the ones worth timing."""

from __future__ import annotations

from collections.abc import Iterable

from dg_aot.plan.config import Config, ceil_div
from dg_aot.plan.problem import Gpu, Problem
from dg_aot.plan.space import suits


def resident_clusters(config: Config, gpu: Gpu) -> int:
    size = config.cluster_size
    if size <= 2:
        return gpu.sms // size
    return min(gpu.sms // size, int(gpu.sms * config.ctas_per_sm * 0.925) // size)


def estimate_us(config: Config, problem: Problem, gpu: Gpu) -> float:
    c = config
    items = sum(ceil_div(r, c.span_m) for r in problem.spread()) * ceil_div(problem.n, c.span_n)
    clusters = resident_clusters(c, gpu)
    waves = ceil_div(items, clusters)
    blocks = ceil_div(problem.k_blocks, c.split_k)
    parts = c.cols // c.wgmma_cols
    steps = c.row_blocks * parts
    tensor = c.rows * c.cols / 32
    smem = c.rows * parts + c.cols * c.rows // 64 + c.tile_m + c.tile_n
    one = max(2 * c.wgmma_cols, 64 + c.wgmma_cols)
    promote = c.wgmma_cols * (1.2 if c.swap else 0.7) + 40
    chain = steps * (max(one, promote) + 50 if c.overlap else one + promote + 100)
    busy = min(items, clusters) * c.cluster_size / gpu.sms
    l2 = (
        (min(c.tile_m, problem.m) / c.cluster_n + c.tile_n / c.cluster_m) * 128 / min(60, 55 / busy)
    )
    block = (tensor**8 + smem**8 + chain**8 + l2**8) ** 0.125
    tail = 300 + c.rows * c.cols / 24 + (c.split_k > 1) * (500 + c.rows * c.cols / 8)
    compute = waves * (blocks * block + tail) / 1700
    dram = problem.groups * problem.n * problem.k / 3e6
    return float((compute**4 + dram**4) ** 0.25 + (1.2 if c.ctas_per_sm == 2 else 1.8))


def rank(
    configs: Iterable[Config], problem: Problem, gpu: Gpu, *, whole_k: bool = False
) -> dict[Config, float]:
    """The estimates of the configs that can serve, fastest first. `whole_k` bars a split K."""
    usable = (
        config
        for config in configs
        if suits(config, problem.op)
        and config.split_k <= (1 if whole_k else problem.k_blocks)
        and config.cluster_size <= gpu.sms
    )
    estimates = {config: estimate_us(config, problem, gpu) for config in usable}
    return dict(sorted(estimates.items(), key=lambda item: item[1]))
