"""The run-time choices of a launch: its grid, its order of tiles, and its use of L2."""

from __future__ import annotations

from typing import NamedTuple

from dg_aot.plan.config import SCALE_BLOCK, Config, ceil_div
from dg_aot.plan.problem import Problem

_BAND_ROWS = 2048
_PREFETCH_BYTES = 12 << 20


class LaunchPlan(NamedTuple):
    """`GemmParams` in kernels/gemm/params.cuh says what the fields after `ctas` mean."""

    ctas: int
    band: int
    prefetch_blocks: int
    admit_after: int
    weights_are_read_once: bool
    out_by_tma: bool


def work_items(config: Config, problem: Problem) -> int:
    """How many spans, each one cluster's work, cover the output."""
    spans = ceil_div(problem.m, config.span_m) * ceil_div(problem.n, config.span_n)
    return spans * problem.groups


def plan_launch(config: Config, problem: Problem, max_clusters: int) -> LaunchPlan:
    items = work_items(config, problem)
    clusters = min(items, max_clusters)
    spans_m = ceil_div(problem.m, config.span_m)
    bands = ceil_div(spans_m, max(1, _BAND_ROWS // config.span_m))
    band = ceil_div(spans_m, bands)
    block_bytes = ceil_div(clusters, band) * config.split_k * config.span_n * SCALE_BLOCK
    return LaunchPlan(
        ctas=clusters * config.cluster_size,
        band=band,
        prefetch_blocks=ceil_div(_PREFETCH_BYTES, block_bytes),
        admit_after=0,
        weights_are_read_once=spans_m == 1,
        out_by_tma=True,
    )
