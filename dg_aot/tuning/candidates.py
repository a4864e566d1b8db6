"""The configs that are worth timing, as the cost model ranks them."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from dg_aot.kernel.loading import embedded_kernel
from dg_aot.matmul.problem import Signature
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.cost import rank
from dg_aot.matmul.sm90.space import search_space
from dg_aot.matmul.spec import gemm_spec
from dg_aot.tables.embedded import embedded_pick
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


def candidates_for(request: Request, budget: Budget) -> dict[Signature, list[Config]]:
    """The candidates for each step of a bucket, the most promising first."""
    gpu, steps = request.gpu, request.signature.steps()
    configs = dict.fromkeys((*embedded_configs(gpu.arch), *search_space()))
    embedded = {config for config in configs if embedded_kernel(gemm_spec(config), gpu.arch)}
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
            best += alike[: count // len(fusions)]
        plain = embedded_pick(step._replace(op=ROW_LAYOUTS[step.op].plain_op), gpu)
        best += [plain.config] if plain and plain.config in ranking else []
        shared = [config for config in ranking if config in embedded][:_ALWAYS_EMBEDDED]
        candidates[step] = list(dict.fromkeys(best + shared))
    return candidates
