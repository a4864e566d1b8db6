"""Errors for the parts of DeepGEMM that dg_aot lacks."""

from __future__ import annotations

from typing import NoReturn

from dg_aot.errors import UnsupportedError


class _MissingFunction(UnsupportedError, AttributeError):
    """Servers probe for optional functions with `hasattr`, which must say no."""


def no_such_function(name: str) -> NoReturn:
    raise _MissingFunction(
        f"dg_aot's stand-in for deep_gemm has no {name!r}; it offers Hopper's FP8 dense, "
        "contiguous and masked GEMMs, with K innermost. Use the real DeepGEMM for the rest"
    )


def require(name: str, value: object, *supported: object) -> None:
    if (tuple(value) if isinstance(value, list) else value) not in supported:
        raise UnsupportedError(
            f"dg_aot's stand-in for deep_gemm lacks {name}={value!r}; it supports "
            f"{' or '.join(map(repr, supported))}"
        )
