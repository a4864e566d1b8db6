"""How near the picks come to an exhaustive search, on shapes that no table or fit has seen."""

from __future__ import annotations

import os
import statistics
import tempfile
from collections.abc import Iterator
from unittest.mock import patch

from benchmarks.records import Row, figure
from dg_aot.cuda.driver import current_device
from dg_aot.kernel.loading import compile_usable
from dg_aot.matmul.problem import Problem
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.cost import rank
from dg_aot.matmul.sm90.space import search_space
from dg_aot.matmul.spec import gemm_spec
from dg_aot.tuning.lookup import find_config
from dg_aot.tuning.measure import time_kernels
from dg_aot.tuning.results import Request
from dg_aot.tuning.scratch import Scratch
from dg_aot.tuning.selection import embedded_ranking

_SHAPES = ((5376, 4096), (3840, 15360), (11008, 2304), (1664, 6656), (6912, 1152))
_ROWS = (5, 77, 700, 5000)


def search(problem: Problem) -> dict[Config, float]:
    """The time of every config that can serve."""
    device = current_device()
    configs = rank(search_space(), problem, device.gpu)
    usable = compile_usable(map(gemm_spec, configs), device.gpu.arch)
    with device.current(), Scratch(device, [problem]) as memory:
        return time_kernels(device, memory, problem, [c for c in configs if c.name in usable])


def pick_quality() -> Iterator[Row]:
    device = current_device()
    ratios: dict[str, list[float]] = {}
    for problem in (Problem("gemm", m, n, k) for n, k in _SHAPES for m in _ROWS):
        request = Request(device.gpu, problem.signature)
        with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, DG_AOT_CACHE_DIR=empty):
            tuned = find_config(device, problem.signature, device.sms, 0)[0]
        times = search(problem)
        picks = {
            "the tuned pick": tuned,
            "the cost model's pick": next(
                iter(rank(times, request.signature.typical_problem(), device.gpu))
            ),
            "the generic pick": embedded_ranking(request)[0],
        }
        for name, config in picks.items():
            ratios.setdefault(name, []).append(times[config] / min(times.values()))
    for name, values in ratios.items():
        label = f"Unseen shapes at M = 5, 77, 700 and 5000: time of {name} over the best"
        yield figure(label, statistics.geometric_mean(values), "×")
