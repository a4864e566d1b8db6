"""Times the search space on random problems, and fits the cost model's constants."""

from __future__ import annotations

import random
from typing import Any

import numpy
from scipy.optimize import least_squares

from benchmarks.picks import search
from dg_aot.cuda.driver import current_device
from dg_aot.gpus import Gpu
from dg_aot.matmul.problem import M_BUCKETS, Problem, Signature
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.cost import Constants, Work, time_of, work_of

_WIDTHS = (256, 512, 768, 1024, 1536, 2048, 2560, 3584, 4096, 5120, 7168, 8192, 14336, 25600)


def fit(timings: dict[Problem, dict[Config, float]], gpu: Gpu) -> Constants:
    """Cares most for the order of a problem's fastest configs."""
    samples = [
        (number, time, time / min(times.values()), *work_of(config, problem, gpu))
        for number, (problem, times) in enumerate(timings.items())
        for config, time in times.items()
    ]
    numbers, measured, slowdown, *columns = numpy.array(samples, float).T
    numbers, weights, start = numbers.astype(int), slowdown**-4, numpy.array(Constants())

    def residuals(logs: Any) -> Any:
        errors = numpy.log(time_of(Work(*columns), Constants(*start * numpy.exp(logs))) / measured)
        shared = numpy.bincount(numbers, errors * weights) / numpy.bincount(numbers, weights)
        # The pull towards the present constants keeps those sane that the samples say little of.
        return numpy.concatenate([(errors - 0.7 * shared[numbers]) * weights**0.5, 0.15 * logs])

    logs = least_squares(residuals, numpy.zeros(len(start)), loss="soft_l1", f_scale=0.04).x
    return Constants(*(float(f"{value:.3g}") for value in start * numpy.exp(logs)))


def random_problems(count: int) -> list[Problem]:
    draw, problems = random.Random(0), list[Problem]()
    while len(problems) < count:
        op = draw.choice(["gemm"] * 12 + ["grouped", "contiguous", "masked"])
        signature = Signature(
            op, draw.choice(_WIDTHS), draw.choice(_WIDTHS), draw.choice(M_BUCKETS)
        )
        problem = signature.typical_problem()
        weights = problem.n * problem.k
        if weights < 2e8 and weights * problem.m * problem.row_groups < 2e11:
            problems.append(problem)
    return problems


def fit_this_gpu() -> Constants:
    return fit({problem: search(problem) for problem in random_problems(400)}, current_device().gpu)
