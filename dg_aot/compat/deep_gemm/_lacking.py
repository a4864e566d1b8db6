"""Errors for the parts of DeepGEMM that dg_aot lacks."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import NoReturn, ParamSpec, TypeVar

from dg_aot.errors import InputTypeError, UnsupportedError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _MissingFunction(UnsupportedError, AttributeError):
    """Servers probe for optional functions with `hasattr`, which must say no."""


class _MissingImport(UnsupportedError, ModuleNotFoundError):
    """They also probe with `except ImportError`."""


class _WrongArguments(UnsupportedError, InputTypeError):
    """And for optional arguments with `except TypeError`."""


def _lacks(name: str) -> str:
    return (
        f"dg_aot's stand-in for deep_gemm has no {name!r}; it offers Hopper's FP8 dense, "
        "contiguous and masked GEMMs, with K innermost. Use the real DeepGEMM for the rest"
    )


def no_such_function(name: str) -> NoReturn:
    raise _MissingFunction(_lacks(name))


class _LastFinder:
    """Explains a failed import from the stand-in.

    `from package import name` drops the error of `__getattr__`, but tries the name as a submodule.
    So each of the stand-in's modules has a `__path__`, which makes it a package.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        parent, _, last = name.rpartition(".")
        if "deep_gemm" not in parent:
            return
        is_ours = vars(sys.modules.get(parent, sys)).get("__getattr__") is no_such_function
        # `importlib.util.find_spec` asks too, and must get None.
        if is_ours and sys._getframe(2).f_code.co_name != "find_spec":
            # An error with no `name` is one that the import system passes on.
            raise _MissingImport(_lacks(last))


sys.meta_path.append(_LastFinder())


def checked_call(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Explains a call with arguments that only another release of DeepGEMM takes."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except TypeError:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise _WrongArguments(
                    f"dg_aot's stand-in for deep_gemm.{function.__name__}: {error}; it takes "
                    f"{', '.join(signature.parameters)}"
                ) from None
            raise

    return call


def require(name: str, value: object, *supported: object) -> None:
    if (tuple(value) if isinstance(value, list) else value) not in supported:
        raise UnsupportedError(
            f"dg_aot's stand-in for deep_gemm lacks {name}={value!r}; it supports "
            f"{' or '.join(map(repr, supported))}"
        )
