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
from dg_aot.runtime.tuner import time_kernels
from dg_aot.store.results import Request

_FEWEST, _MOST = 6, 28
_TIMING_BUDGET_US = 5_000  # for one call of each candidate
_EMBEDDED = 2  # so that signatures can share the kernels that every wheel has


def survey(
    device: Device, signatures: Sequence[Signature]
) -> Iterator[tuple[Signature, dict[Config, float]]]:
    """Each signature's times in µs. They are empty for one that is too large to time."""
    can_compile = _can_compile()
    for _, alike in itertools.groupby(signatures, lambda signature: signature[:3]):
        candidates = {s: _candidates(Request(device.gpu, s), can_compile) for s in alike}
        problems = {s: p for s in candidates if scratch.fits(p := s.typical_problem())}
        yield from ((signature, {}) for signature in candidates if signature not in problems)
        if not problems:
            continue
        wanted = {config for signature in problems for config in candidates[signature]}
        kernels = {kernel.config: kernel for kernel in library.gemm_kernels(sorted(wanted))}
        with device.current(), scratch.Scratch(device, problems.values()) as memory:
            for signature, problem in problems.items():
                usable = [kernels[c] for c in candidates[signature] if c in kernels]
                yield signature, time_kernels(device, memory, problem, usable) if usable else {}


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
