"""DeepGEMM's several names for one GEMM, and its releases' names for one argument."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from dg_aot.compat.deep_gemm._lacking import checked_call
from dg_aot.errors import InputValueError

_Result = TypeVar("_Result")


def also_named(**ours: str) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Lets a function take other releases' keywords, each given here with the name that it has."""

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> _Result:
            for other, name in ours.items():
                if other in kwargs:
                    if name in kwargs:
                        raise InputValueError(f"pass one of {name} and {other}, its other name")
                    kwargs[name] = kwargs.pop(other)
            return function(*args, **kwargs)

        return call

    return decorate


def spelled(name: str, function: Any, transposed: str = "") -> Any:
    """Under its own name, since the real DeepGEMM's function of that name may take more.

    `transposed` names those of the operands `a` and `b` that `function` gets as transposed views.
    """
    plain = function.__wrapped__

    def on_views(a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
        a, b = _view(a) if "a" in transposed else a, _view(b) if "b" in transposed else b
        return plain(a, b, *args, **kwargs)

    call = functools.wraps(plain)(on_views if transposed else functools.partial(plain))
    call.__name__ = call.__qualname__ = name
    return checked_call(call)


def _view(operand: Any) -> Any:
    """What is no matrix is left for the GEMM to refuse."""
    if isinstance(operand, (tuple, list)):
        return tuple(map(_view, operand))
    return operand.mT if isinstance(operand, Tensor) and operand.dim() > 1 else operand
