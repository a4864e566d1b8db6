"""The configs that are worth timing, as the cost model ranks them."""

from __future__ import annotations

import itertools
import math
from functools import cache
from typing import NamedTuple

from dg_aot.kernel.loading import embedded_kernel
from dg_aot.matmul.problem import Signature
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.cost import rank
from dg_aot.matmul.sm90.space import search_space
from dg_aot.matmul.spec import gemm_spec
from dg_aot.tables.embedded import embedded_pick, picks_for
from dg_aot.tuning.results import Request
from dg_aot.tuning.selection import embedded_configs

_ALWAYS_EMBEDDED = 2  # so that signatures can share the kernels that the wheel has anyway


class Budget(NamedTuple):
    time_us: int
    """The time for one call of each of a step's candidates. Tuning makes about ten such calls."""
    fewest: int
    most: int
    compiled: int | None
    """How many of a bucket's candidates may need compiling, if there is a limit."""
    reach: float = math.inf
    """Past the fewest, a candidate's estimate is at most so many times the best."""


@cache
def _embedded(arch: str) -> frozenset[Config]:
    return frozenset(c for c in embedded_configs(arch) if embedded_kernel(gemm_spec(c), arch))


@cache
def _configs(arch: str, recipe: str) -> tuple[Config, ...]:
    every = dict.fromkeys((*embedded_configs(arch), *search_space()))
    return tuple(config for config in every if config.format.name == recipe)


def candidates_for(request: Request, budget: Budget) -> dict[Signature, list[Config]]:
    """The candidates for each step of a bucket, the most promising first."""
    gpu, steps = request.gpu, request.signature.steps()
    configs, embedded = _configs(gpu.arch, request.signature.recipe), _embedded(gpu.arch)
    rankings = [rank(configs, s.typical_problem(), gpu, whole_k=request.whole_k) for s in steps]
    call_us = min(rankings[-1].values())
    count = max(budget.fewest, min(budget.most, int(budget.time_us / call_us)))

    by_rank = dict.fromkeys(itertools.chain(*zip(*rankings[::-1], strict=True)))
    missing = [config for config in by_rank if config not in embedded]
    allowed = embedded.union(missing[: budget.compiled])
    candidates = {}
    for step, ranking in zip(steps, rankings, strict=True):
        # Where fusions compete, the model cannot be trusted to tell which wins.
        best = []
        for fusion in (fusions := ROW_LAYOUTS[step.op].fusions):
            alike = [c for c in ranking if c in allowed and c.fusion is fusion]
            near = sum(ranking[c] <= budget.reach * ranking[alike[0]] for c in alike)
            best += alike[: min(count // len(fusions), max(near, budget.fewest))]
        plain = embedded_pick(step._replace(op=ROW_LAYOUTS[step.op].plain_op), gpu)
        known = filter(None, [plain, *picks_for(step)])  # what has won on another GPU, too
        best += [pick.config for pick in known if pick.config in ranking]
        shared = [config for config in ranking if config in embedded][:_ALWAYS_EMBEDDED]
        candidates[step] = list(dict.fromkeys(best + shared))
    return candidates
