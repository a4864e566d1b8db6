"""The run-time choices of a launch: its grid, its order of tiles, and its use of L2."""

from __future__ import annotations

from typing import NamedTuple

from dg_aot.plan.config import SCALE_BLOCK, Config, ceil_div
from dg_aot.plan.problem import Problem

_BAND_ROWS = 2048
_AFTER_ALL = 2**31 - 1


class LaunchPlan(NamedTuple):
    """`GemmParams` in kernels/gemm/params.cuh says what the fields after `ctas` mean."""

    ctas: int
    band: int
    prefetch_blocks: int
    admit_after: int
    weights_are_read_once: bool


def most_items(config: Config, problem: Problem) -> int:
    """How many spans, each one cluster's work, can be needed to cover the output."""
    spans_m = ceil_div(problem.m, config.span_m) * problem.row_groups
    if problem.op == "grouped":
        spans_m += problem.groups - 1
    return spans_m * ceil_div(problem.n, config.span_n)


def _prefetch_bytes(problem: Problem) -> int:
    """About what DRAM delivers between two kernels. More would delay the first loads."""
    if problem.is_routed:
        # With fewer rows some experts are likely to have none, and with more DRAM is no limit.
        return 4 << 20 if 8 <= problem.group_rows <= 512 else 0
    return 4 << 20 if problem.m <= 128 else 2 << 20


def plan_launch(config: Config, problem: Problem, max_clusters: int) -> LaunchPlan:
    clusters = min(most_items(config, problem), max_clusters)
    spans_m = ceil_div(problem.group_rows, config.span_m)
    band = max(1, _BAND_ROWS // config.span_m)
    if not problem.is_routed:
        band = ceil_div(spans_m, ceil_div(spans_m, band))
    prefetchers = clusters if problem.is_routed else ceil_div(clusters, band)
    block_bytes = prefetchers * config.split_k * config.span_n * SCALE_BLOCK
    return LaunchPlan(
        ctas=clusters * config.cluster_size,
        band=band,
        prefetch_blocks=ceil_div(_prefetch_bytes(problem), block_bytes),
        # Only a CTA that takes half an SM leaves room for the next kernel to start beside it.
        admit_after=config.stages if config.ctas_per_sm == 2 else _AFTER_ALL,
        weights_are_read_once=spans_m == 1,
    )
