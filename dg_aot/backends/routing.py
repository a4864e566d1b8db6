"""Reads an expert GEMM's routing on the host, which waits for the device, and checks it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from torch import Tensor

from dg_aot.errors import InputValueError
from dg_aot.plan.problem import CONTIGUOUS_ROWS, Problem


class Rows(NamedTuple):
    group: int
    start: int
    stop: int


def routed_rows(problem: Problem, routing: Tensor | None) -> list[Rows]:
    """The runs of rows that count. Raises at the first value that is out of range."""
    if routing is None:
        runs = [Rows(group, 0, problem.m) for group in range(problem.groups)]
    else:
        read = {"masked": _masked, "grouped": _grouped, "contiguous": _contiguous}[problem.op]
        runs = read(problem, routing.tolist())
    return [run for run in runs if run.stop > run.start]


def _masked(problem: Problem, counts: list[int]) -> list[Rows]:
    for group, count in enumerate(counts):
        if not 0 <= count <= problem.m:
            raise InputValueError(
                f"masked_m[{group}] is {count}, but must be from 0 to {problem.m}, the rows that "
                "`a` holds for each group"
            )
    return [Rows(group, 0, count) for group, count in enumerate(counts)]


def _grouped(problem: Problem, offsets: list[int]) -> list[Rows]:
    has_start = len(offsets) > problem.groups
    if has_start and offsets[0] != 0:
        raise InputValueError(f"offsets[0] is {offsets[0]}, but G + 1 bounds must start at 0")
    for index, (before, end) in enumerate(itertools.pairwise([0, *offsets])):
        if not before <= end <= problem.m:
            raise InputValueError(
                f"offsets[{index}] is {end}, but must be from {before} to {problem.m}: offsets "
                "never fall, and never pass the rows of `a`"
            )
    bounds = offsets if has_start else [0, *offsets]
    return [Rows(group, *pair) for group, pair in enumerate(itertools.pairwise(bounds))]


def _contiguous(problem: Problem, experts: list[int]) -> list[Rows]:
    runs: list[Rows] = []
    stop = 0
    for expert, rows in itertools.groupby(experts):
        start, stop = stop, stop + len(list(rows))
        if expert == -1:
            continue
        if not 0 <= expert < problem.groups:
            raise InputValueError(
                f"m_indices[{start}] is {expert}, but must be an expert from 0 to "
                f"{problem.groups - 1}, or -1 for padding"
            )
        shares_block = runs and (runs[-1].stop - 1) // CONTIGUOUS_ROWS == start // CONTIGUOUS_ROWS
        if shares_block and runs[-1].group != expert:
            raise InputValueError(
                f"m_indices[{start}] is {expert}, in a block of {CONTIGUOUS_ROWS} rows that has "
                f"expert {runs[-1].group}; pad each expert's rows to {CONTIGUOUS_ROWS} with -1, "
                "or use grouped_gemm"
            )
        runs.append(Rows(expert, start, stop))
    return runs
