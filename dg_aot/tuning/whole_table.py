"""Tuning for a table: many signatures, each with more candidates than a first call can wait for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from dg_aot.activity import warn_once
from dg_aot.cuda.driver import Device
from dg_aot.errors import CompileError
from dg_aot.kernel.loading import jit
from dg_aot.matmul.gated_launch import Launcher
from dg_aot.matmul.problem import Signature
from dg_aot.matmul.sm90.config import Config
from dg_aot.tuning import scratch
from dg_aot.tuning.candidates import Budget, candidates_for
from dg_aot.tuning.measure import time_steps
from dg_aot.tuning.results import Request

_BUDGET = Budget(5_000, fewest=6, most=28, compiled=None)


def time_buckets(
    device: Device, buckets: Sequence[Signature], launcher: Launcher
) -> Iterator[tuple[Signature, dict[Signature, dict[Config, float]]]]:
    """Each bucket with its steps' times in µs. There are none if it is too large to time."""
    budget = _BUDGET if _can_compile() else _BUDGET._replace(compiled=0)
    for _, alike in itertools.groupby(buckets, lambda bucket: bucket.without_m):
        candidates: dict[Signature, list[Config]] = {}
        for bucket in alike:
            if scratch.fits(bucket.typical_problem()):
                candidates |= candidates_for(Request(device.gpu, bucket), budget)
            else:
                yield bucket, {}
        times_us = {}
        for step, times in time_steps(device, candidates, launcher) if candidates else ():
            times_us[step] = times
            if step == step.bucket:
                yield step, times_us if all(times_us.values()) else {}
                times_us = {}


def _can_compile() -> bool:
    try:
        jit()
    except CompileError as error:
        warn_once("no compiler", f"tuning among the embedded kernels only: {error}")
        return False
    return True
