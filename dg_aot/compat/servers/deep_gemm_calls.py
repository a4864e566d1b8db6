"""Which of a server's own calls of DeepGEMM go to the stand-in.

The GEMMs never do: a layer that is left to a server's DeepGEMM kernel runs on the real library.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from dg_aot.compat import deep_gemm as stand_in
from dg_aot.compat import real_deep_gemm
from dg_aot.compat.deep_gemm import _indexer, _prenorm
from dg_aot.compat.servers.startup import is_served

NAMES = *_indexer.__all__, *_prenorm.__all__, "fp8_einsum"


@functools.cache
def take_over(names: tuple[str, ...] = NAMES, adds: bool = False) -> None:
    """Puts these inside the real DeepGEMM. Without one, the whole stand-in takes its name.

    `adds` also puts in those that it lacks, for a server that has no other path.
    """
    real_deep_gemm.put_stand_in_inside(names)
    if not (copy := real_deep_gemm.package()):
        return
    inside = vars(sys.modules[copy.__name__])
    if hasattr(copy, "fp8_einsum"):
        inside["fp8_einsum"] = _unless_left(copy.fp8_einsum)
    for name in names if adds else ():
        inside.setdefault(name, getattr(stand_in, name))


def _unless_left(real: Callable[..., Any]) -> Callable[..., Any]:
    """A model multiplies a linear layer's weight, or a view of it, with this."""

    def fp8_einsum(expr: str, a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
        weight = b[0] if isinstance(b, (tuple, list)) else b
        is_left = False in (is_served(weight), is_served(getattr(weight, "_base", None)))
        return (real if is_left else stand_in.fp8_einsum)(expr, a, b, *args, **kwargs)

    return fp8_einsum
