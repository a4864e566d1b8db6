"""What dg_aot lacks of DeepGEMM goes to the real one, or without that gets an error."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, ParamSpec, TypeVar

from dg_aot.activity import warn_once
from dg_aot.compat import real_deep_gemm
from dg_aot.errors import Error, InputTypeError, InputValueError, RoutingError, UnsupportedError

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
        f"dg_aot's stand-in for deep_gemm has no {name!r}; it offers Hopper's dense, "
        "contiguous and masked GEMMs in FP8 and BF16, the indexer's logits and the product for "
        "hyper-connections. The real DeepGEMM does the rest, where it is installed and can be "
        "imported"
    )


def no_such_function(name: str) -> Any:
    if (found := real_deep_gemm.attribute(name)) is None:
        raise _MissingFunction(_lacks(name))
    return found


class _LastFinder:
    """Finds the real DeepGEMM's other modules, and explains a failed import from the stand-in.

    `from package import name` drops the error of `__getattr__`, but tries the name as a submodule.
    So each of the stand-in's modules has a `__path__`, which makes it a package.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if "deep_gemm" not in parent:
            return None
        if vars(sys.modules.get(parent, sys)).get("__getattr__") is not no_such_function:
            return None
        if parent.startswith("deep_gemm") and (real := real_deep_gemm.package()):
            inner = parent.split(".")[1:]
            folders = [os.path.join(folder, *inner) for folder in real.__path__]
            if name in sys.modules:  # the real package's import has just brought it
                return sys.modules[name].__spec__
            if spec := PathFinder.find_spec(name, folders):
                return spec
        # `importlib.util.find_spec` asks too, and must get None.
        if sys._getframe(2).f_code.co_name != "find_spec":
            # An error with no `name` is one that the import system passes on.
            raise _MissingImport(_lacks(last))
        return None


sys.meta_path.append(_LastFinder())


def checked_call(
    function: Callable[_Arguments, _Result], call_real: Callable[..., Any] | None = None
) -> Callable[_Arguments, _Result]:
    """Passes on or explains a call that is refused, which happens before anything is written.

    `call_real` takes the real function and then the arguments, where those need a change.
    """
    signature, name = inspect.signature(function), function.__name__

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        refusal: Error
        try:
            return function(*args, **kwargs)
        except RoutingError:  # the real DeepGEMM would take such routing, and give wrong rows
            raise
        except (UnsupportedError, InputTypeError, InputValueError) as error:
            refusal = error
        except TypeError:
            try:
                signature.bind_partial(*args, **kwargs)  # which names an unknown keyword first
                signature.bind(*args, **kwargs)
            except TypeError as error:
                refusal = _WrongArguments(
                    f"dg_aot's stand-in for deep_gemm.{name}: {error}; it takes "
                    f"{', '.join(signature.parameters)}"
                )
            else:
                raise
        if (real := real_deep_gemm.attribute(name)) is None:
            raise refusal
        try:
            real = functools.partial(call_real, real) if call_real else real
            result: _Result = real(*args, **kwargs)
        except Exception as error:
            raise refusal from error
        warn_once(name, f"the real DeepGEMM takes a call of {name}, since {refusal}")
        return result

    return call


def shared_setting(function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """A setting that the real DeepGEMM must follow too."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        function(*args, **kwargs)
        real_deep_gemm.pass_setting(function.__name__, args, kwargs)

    return checked_call(call)


def require_none(name: str, value: object) -> None:
    if value is not None:
        require(name, f"a {type(value).__name__}", None)


def require(name: str, value: object, *supported: object) -> None:
    if (tuple(value) if isinstance(value, list) else value) not in supported:
        raise UnsupportedError(
            f"dg_aot's stand-in for deep_gemm lacks {name}={value!r}; it supports "
            f"{' or '.join(map(repr, supported))}"
        )
