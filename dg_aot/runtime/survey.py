"""Tuning for a table: many signatures, each with more candidates than a first call can wait for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from dg_aot.activity import warn_once
from dg_aot.errors import CompileError
from dg_aot.plan.config import Config
from dg_aot.plan.cost import estimate_us
from dg_aot.plan.problem import Signature
from dg_aot.runtime import library, scratch
from dg_aot.runtime.driver import Device
from dg_aot.runtime.selection import embedded_ranking, full_ranking
from dg_aot.runtime.tuner import time_steps
from dg_aot.store.results import Request

_FEWEST, _MOST = 6, 28
_TIMING_BUDGET_US = 5_000  # for one call of each candidate
_EMBEDDED = 2  # so that signatures can share the kernels that every wheel has


def survey(
    device: Device, buckets: Sequence[Signature]
) -> Iterator[tuple[Signature, dict[Signature, dict[Config, float]]]]:
    """Each bucket with its steps' times in µs. There are none if it is too large to time."""
    can_compile = _can_compile()
    for _, alike in itertools.groupby(buckets, lambda bucket: bucket[:3]):
        candidates: dict[Signature, list[Config]] = {}
        for bucket in alike:
            if scratch.fits(bucket.typical_problem()):
                steps = Request(device.gpu, bucket).steps()
                candidates |= {step.signature: _candidates(step, can_compile) for step in steps}
            else:
                yield bucket, {}
        times_us = {}
        for step, times in time_steps(device, candidates) if candidates else ():
            times_us[step] = times
            if step == step.bucket:
                yield step, times_us if all(times_us.values()) else {}
                times_us = {}


def _can_compile() -> bool:
    try:
        library.jit()
    except CompileError as error:
        warn_once("survey", f"tuning among the embedded kernels only: {error}")
        return False
    return True


def _candidates(request: Request, can_compile: bool) -> list[Config]:
    embedded = embedded_ranking(request)
    ranking = full_ranking(request) if can_compile else embedded
    call_us = estimate_us(ranking[0], request.signature.typical_problem(), request.gpu)
    count = max(_FEWEST, min(_MOST, int(_TIMING_BUDGET_US / call_us)))
    return list(dict.fromkeys(ranking[:count] + embedded[:_EMBEDDED]))
