"""The residual add, the norm and the quantising: one launch against separate kernels.

A call's time includes that of its launch. What the GEMM behind it gains shows only in a server.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import dg_aot
from benchmarks.operands import copies_to_rotate, normal
from benchmarks.records import Row, best, ratios
from benchmarks.suite import Case, Options, Suite, relative_error, require_close
from benchmarks.timing import Chain, race

_EPS, _CALLS, _TOLERANCE = 1e-6, 16, 0.04
_WIDTHS = (2048, 4096, 7168)

_Step = Callable[[Tensor, Tensor, Tensor], Any]
"""Takes x, the residual and the weight, and returns the quantised pair."""


def _add_and_normalize(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch.rms_norm(total, weight.shape, weight, _EPS), total


def _ours(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    return dg_aot.rms_norm_quantize(x, weight, _EPS, residual=residual).quantized


def _then_quantize(norm: _Step) -> _Step:
    return lambda *operands: dg_aot.quantize(norm(*operands)[0])


def _call(step: _Step, inputs: list[Tensor], weight: Tensor, place: int) -> Any:
    x, residual = inputs[place % len(inputs)]
    return step(x, residual, weight)


def _measure(case: Case, options: Options) -> Iterator[Row]:
    k, rows = case
    inputs = [normal(2, rows, k) for _ in range(min(copies_to_rotate(4 * rows * k), _CALLS))]
    weight, steps = normal(k), {"dg_aot": _ours, "torch": _then_quantize(_add_and_normalize)}
    if options.has_peer("triton"):
        torch.compiler.reset()
        steps["Inductor"] = _then_quantize(torch.compile(_add_and_normalize, dynamic=False))
    x, residual = inputs[0].double()
    exact = _add_and_normalize(x, residual, weight.double())[0]
    calls = {name: partial(_call, step, inputs, weight) for name, step in steps.items()}
    for name, call in calls.items():
        require_close(name, relative_error(dg_aot.dequantize(call(0)), exact), _TOLERANCE)
    times = race({name: Chain(call, _CALLS) for name, call in calls.items()})
    yield Row(case, times, ratios({"speed": (best(times, "torch", "Inductor"), times["dg_aot"])}))


def _suite(*rows: int) -> Suite:
    cases = [(k, count) for k in _WIDTHS for count in rows]
    return Suite(cases, _measure, lambda case: case[0] == 4096, ends_in_tokens=True)


SUITES = {"decode": _suite(1, 32), "prefill": _suite(4096)}
