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


def plan_launch(config: Config, problem: Problem, max_clusters: int) -> LaunchPlan:
    clusters = min(most_items(config, problem), max_clusters)
    spans_m = ceil_div(problem.group_rows, config.span_m)
    band = max(1, _BAND_ROWS // config.span_m)
    if not problem.is_routed:
        band = ceil_div(spans_m, ceil_div(spans_m, band))
    block_bytes = ceil_div(clusters, band) * config.split_k * config.span_n * SCALE_BLOCK
    # About what DRAM delivers between two kernels. More would delay the first loads.
    prefetch_bytes = 0 if problem.is_routed else 4 << 20 if problem.m <= 128 else 2 << 20
    return LaunchPlan(
        ctas=clusters * config.cluster_size,
        band=band,
        prefetch_blocks=ceil_div(prefetch_bytes, block_bytes),
        # Only a CTA that takes half an SM leaves room for the next kernel to start beside it.
        admit_after=config.stages if config.ctas_per_sm == 2 else _AFTER_ALL,
        weights_are_read_once=spans_m == 1,
    )
