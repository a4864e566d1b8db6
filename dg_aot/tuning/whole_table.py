"""Tuning for a table: many signatures, each with more candidates than a first call can wait for."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from dg_aot.activity import warn_once
from dg_aot.cuda.driver import Device
from dg_aot.errors import CompileError
from dg_aot.gpus import Gpu
from dg_aot.kernel.loading import jit
from dg_aot.matmul.gated_launch import Launcher
from dg_aot.matmul.problem import Signature
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.matmul.sm90.config import Config
from dg_aot.tables.embedded import is_tuned
from dg_aot.tables.shapes import MOE_OPS
from dg_aot.tuning import scratch
from dg_aot.tuning.candidates import Budget, candidates_for
from dg_aot.tuning.measure import time_steps
from dg_aot.tuning.results import Request

_BUDGET = Budget(5_000, fewest=6, most=28, compiled=None)
_QUICK_BUDGET = Budget(2_500, fewest=4, most=12, compiled=None, reach=1.1)

_DECODING_TOKENS, _PREFILL_TOKENS = 512, 8192  # the most that servers usually put in a step
_TOKENS_PER_EXPERT_ROW = 8  # hardly any router gives an expert more than an eighth of the tokens
_OPS_OF_A_STEP = ("gemm", "gated", "batched", *MOE_OPS)


def by_value(buckets: Iterable[Signature], gpu: Gpu) -> list[Signature]:
    """The order of tuning: decoding, prefill, the experts' separate GEMMs, and last the Ms that
    hardly occur and take longest. In each, what has never been timed comes first."""

    def place(bucket: Signature) -> tuple[bool, ...]:
        has_experts = not ROW_LAYOUTS[bucket.op].is_dense and bucket.op != "batched"
        tokens = bucket.m_bucket * (_TOKENS_PER_EXPERT_ROW if has_experts else 1)
        is_rare, is_apart = tokens > _PREFILL_TOKENS, bucket.op not in _OPS_OF_A_STEP
        return is_rare, is_apart, tokens > _DECODING_TOKENS, is_tuned(bucket, gpu)

    return sorted(buckets, key=place)


def time_buckets(
    device: Device,
    buckets: Sequence[Signature],
    launcher: Launcher,
    *,
    is_quick: bool = False,
    may_compile: bool = True,
) -> Iterator[tuple[Signature, dict[Signature, dict[Config, float]]]]:
    """Each bucket with its steps' times in µs. There are none if it is too large to time."""
    budget = _QUICK_BUDGET if is_quick else _BUDGET
    if not (may_compile and _can_compile()):
        budget = budget._replace(compiled=0)
    for _, alike in itertools.groupby(buckets, lambda bucket: bucket.without_m):
        candidates: dict[Signature, list[Config]] = {}
        for bucket in alike:
            if scratch.fits(bucket.typical_problem()):
                candidates |= candidates_for(Request(device.gpu, bucket), budget)
            else:
                yield bucket, {}
        times_us = {}
        for step, times in time_steps(device, candidates, launcher, is_quick) if candidates else ():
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
