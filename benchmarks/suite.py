"""What an operation's module gives the runner: `SUITES`, a dict of `Suite`s by name."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from benchmarks.records import Row

Case = tuple[Any, ...]
"""The names and sizes that tell one case of a suite from the others."""


class UsageError(Exception):
    """The command line asks for something that does not exist."""


class WrongResultError(Exception):
    """A contender's result is too far from the reference for its time to count."""


@dataclass(frozen=True)
class Options:
    """The command line's options, which `--help` explains."""

    out: Path = Path("results")
    quick: bool = False
    only: str | None = None
    tokens: Sequence[int] = ()
    peers: bool = True
    ours: bool = True
    workers: int | None = None
    bare: bool = False
    layers: int | None = None
    kernels: Sequence[str] = ()
    at_once: int = 2
    rounds: int = 5
    start_limit: float | None = None

    def has_peer(self, module: str) -> bool:
        return self.peers and importlib.util.find_spec(module) is not None

    def peer(self, module: str) -> Any:
        """The peer's module, or None where it is not installed or not wanted."""
        return importlib.import_module(module) if self.has_peer(module) else None


@dataclass(frozen=True)
class Precompiler:
    """Fills a peer's cache on disk. The runner calls it for each case, in many processes."""

    module: str
    compile: Callable[[Case], None]
    workers: int


@dataclass(frozen=True)
class Suite:
    cases: Sequence[Case]
    measure: Callable[[Case, Options], Iterable[Row]]
    is_quick: Callable[[Case], bool] = lambda _: True
    """Whether `--quick` keeps the case."""
    precompiler: Precompiler | None = None
    prepare: Callable[[Sequence[Case], Options], None] | None = None
    """Runs in this process ahead of the cases, and gets all that were chosen."""
    ends_in_tokens: bool = False
    """Whether a case's last size is a number of tokens, which `--tokens` may replace."""


def figures(*parts: Callable[[Options], Iterable[Row]], is_quick: bool = True) -> Suite:
    """A suite whose cases are functions, each of which yields single figures."""
    by_name = {part.__name__.replace("_", " "): part for part in parts}
    cases = [(name,) for name in by_name]
    return Suite(cases, lambda case, options: by_name[case[0]](options), lambda _: is_quick)


def relative_error(result: Tensor, exact: Tensor) -> float:
    return float((result - exact).norm() / exact.norm())


def require_close(contender: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise WrongResultError(f"{contender} has a relative error of {error:.1e}")
