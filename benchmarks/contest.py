"""One row of a suite in which a contender that is wrong, or raises, loses only its own cell."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from benchmarks.records import OURS, Row, ratios
from benchmarks.suite import Case, Options, UsageError, relative_error, require_close
from benchmarks.timing import Call, Chain, race

CHECKED = slice(-64, None)
"""The tokens whose results are compared with FP64."""

Contender = Callable[[], tuple[Call, int]]
"""Sets a call up, and returns it with the length of its chain."""


def compiling_threads(options: Options) -> int:
    """Humming compiles in processes of its own, which threads can wait for side by side."""
    return options.workers or 2 * len(os.sched_getaffinity(0))


def contest(
    case: Case, contenders: Mapping[str, Contender], exact: Tensor, tolerance: float, place: int = 0
) -> Iterator[Row]:
    """Checks each one's call at this place of its chain, and times those that pass."""
    if not contenders:
        raise UsageError("--peers-only leaves nothing to time, since no peer is installed")
    calls, chains, errors, failed = {}, {}, {}, []
    for name, set_up in contenders.items():
        try:
            calls[name], length = set_up()  # kept, since a graph does not hold its operands
            errors[name] = round(relative_error(calls[name](place)[CHECKED], exact), 5)
            require_close(name, errors[name], tolerance)
            chains[name] = Chain(calls[name], length)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc(-6)}", file=sys.stderr)
            failed.append(name)
    if chains:
        times = race(chains)
        ours = [name for name in times if name.startswith(OURS)]
        peer = min((time for name, time in times.items() if name not in ours), default=None)
        speed = ratios({name.replace(OURS, "speed"): (peer, times[name]) for name in ours})
        note = "; ".join(f"{name} failed" for name in failed)
        yield Row(case, times, speed, note=note, errors={name: errors[name] for name in times})
    if failed:
        raise RuntimeError(f"no time for {'; '.join(failed)}")
