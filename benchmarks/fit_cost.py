"""Times the search space on random problems, and fits the cost model's constants."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy
from scipy.optimize import least_squares

from benchmarks.picks import search
from dg_aot.cuda.driver import current_device
from dg_aot.formats import DEFAULT, FORMATS
from dg_aot.matmul.problem import M_BUCKETS, Problem, Signature
from dg_aot.matmul.sm90 import cost, widening_cost

_WIDTHS = (256, 512, 768, 1024, 1536, 2048, 2560, 3584, 4096, 5120, 7168, 8192, 14336, 25600)


def fit(model: Any, timings: Iterable[Sequence[tuple[Any, float]]]) -> Any:
    """The constants of a model's module, from each problem's pairs of work and time. It cares most
    for the order of a problem's fastest configs."""
    samples = [
        (number, time, time / min(each for _, each in pairs), *work)
        for number, pairs in enumerate(timings)
        for work, time in pairs
    ]
    numbers, measured, slowdown, *columns = numpy.array(samples, float).T
    numbers, weights, start = numbers.astype(int), slowdown**-4, numpy.array(model.Constants())

    def residuals(logs: Any) -> Any:
        constants = model.Constants(*start * numpy.exp(logs))
        errors = numpy.log(model.time_of(model.Work(*columns), constants) / measured)
        shared = numpy.bincount(numbers, errors * weights) / numpy.bincount(numbers, weights)
        # The pull towards the present constants keeps those sane that the samples say little of.
        return numpy.concatenate([(errors - 0.7 * shared[numbers]) * weights**0.5, 0.15 * logs])

    logs = least_squares(residuals, numpy.zeros(len(start)), loss="soft_l1", f_scale=0.04).x
    return model.Constants(*(float(f"{value:.3g}") for value in start * numpy.exp(logs)))


def random_problems(count: int, recipes: Sequence[str]) -> list[Problem]:
    draw, problems = random.Random(0), list[Problem]()
    while len(problems) < count:
        op = draw.choice(["gemm"] * 12 + ["grouped", "contiguous", "masked"])
        sizes = draw.choice(_WIDTHS), draw.choice(_WIDTHS), draw.choice(M_BUCKETS)
        signature = Signature(op, *sizes, recipes[len(problems) % len(recipes)])
        problem = signature.typical_problem()
        weights = problem.n * problem.k
        if weights < 2e8 and weights * problem.m * problem.row_groups < 2e11:
            problems.append(problem)
    return problems


def fit_this_gpu() -> tuple[cost.Constants, widening_cost.Constants]:
    gpu = current_device().gpu

    def timed(work_of: Callable[..., Any], *recipes: str) -> list[list[tuple[Any, float]]]:
        return [
            [(work_of(config, problem, gpu), time) for config, time in search(problem).items()]
            for problem in random_problems(400, recipes)
        ]

    packed = [name for name, each in FORMATS.items() if each.widening]
    return fit(cost, timed(cost.work_of, DEFAULT)), fit(
        widening_cost, timed(cost.widening_work, *packed)
    )
