"""The cache of prepared calls, which lets a repeated call skip its checks and find its launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from dg_aot import settings
from dg_aot.dispatch.operands import is_constant, unwrapped
from dg_aot.kernel import sm_limit
from dg_aot.recent import Recent
from dg_aot.weights.prepared import PreparedWeights

calls = Recent(2048)
"""Calls that have passed their checks, by their operands' shapes, strides, types and devices. One
takes about 2 kB."""


def form_of(value: Any) -> object:
    """An operand's form: all that the checks read of a tensor or a pair, except addresses."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, (tuple, list)) and len(value) == 2:
        data, scale = value
        return form_of(data), form_of(scale), isinstance(data, Tensor) and is_constant(data)
    if type(value) is PreparedWeights:
        return form_of((value.data, value.scale)), value.codec, value.k
    return type(value)


def prepared_call(kind: Callable[..., Any], options: tuple[Hashable, ...], *operands: Any) -> Any:
    """Returns `kind(*options, *operands).run(*operands)`, and mostly finds that `Call` prepared.

    The key holds all that the checks read except addresses, so a hit has passed them. The
    conversions, `gemm` and `linear` spell their keys out, which saves the host about 1 µs.
    """
    key: Hashable
    try:
        key = kind, options, settings.batch_invariant(), sm_limit.limit, *map(form_of, operands)
        call = calls.get(key)
    except (RuntimeError, TypeError):  # such as for a sparse tensor, which the checks then name
        key = call = None
    if call:
        return call.run(*operands)
    if any(unwrapped(each) is not each for each in operands):
        return prepared_call(kind, options, *map(unwrapped, operands))
    return first_run(key, kind(*options, *operands), *operands)


def first_run(key: Hashable, call: Any, *operands: Any) -> Any:
    """Runs a new `Call`, and keeps it under `key` if it succeeds and may be reused."""
    result = call.run(*operands)
    if key is not None and call.lasting:
        calls.remember(key, call)
    return result
