"""Engines in processes of their own. They start side by side, and are timed in turns."""

from __future__ import annotations

import multiprocessing
import os
import random
import signal
import statistics
import time
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_TURN_LIMIT_S = 90

Start = Callable[[], Callable[[str], float]]
"""Runs in the engine's process, and returns the function that takes a measure by its name."""


def answer_calls(pipe: Connection, call: Callable[[str], Any]) -> None:
    """The far end of `reply_from`, until the pipe closes. An error goes back as its traceback."""
    with suppress(EOFError, ConnectionError):
        while name := pipe.recv():
            try:
                pipe.send(call(name))
            except Exception:
                pipe.send(RuntimeError(traceback.format_exc()))


def reply_from(pipe: Connection, limit_s: float | None = _TURN_LIMIT_S) -> Any:
    if not pipe.poll(limit_s):
        raise TimeoutError("it did not answer in time")
    if isinstance(reply := pipe.recv(), Exception):
        raise reply
    return reply


def _run_engine(pipe: Connection, start: Start, log: Path) -> None:
    os.setpgid(0, 0)  # so that its compilers and workers end with it
    with log.open("w") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    try:
        measure = start()
        pipe.send(None)
        answer_calls(pipe, measure)
    except Exception:
        traceback.print_exc()
        pipe.send(RuntimeError(traceback.format_exc()))
    finally:
        os.killpg(0, signal.SIGKILL)


class _Entrant:
    def __init__(self, start: Start, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.log, (self._pipe, theirs) = log, context.Pipe()
        self._process = context.Process(target=_run_engine, args=(theirs, start, log))
        self._process.start()
        theirs.close()

    def ask(self, name: str) -> _Entrant:
        with suppress(OSError):  # `reply` reports it
            self._pipe.send(name)
        return self

    def reply(self, what: str, limit_s: float | None = _TURN_LIMIT_S) -> tuple[bool, Any]:
        """Whether it answered, and the answer. One that is late is ended, to disturb no other."""
        try:
            return True, reply_from(self._pipe, limit_s)
        except (RuntimeError, EOFError, OSError) as error:
            why = "\n".join(str(error).strip().splitlines()[-3:]) or "its process ended"
            print(f"{self.log}: {what} failed: {why[-500:]}", flush=True)
            if not isinstance(error, RuntimeError):
                self.end()
            return False, None

    def end(self) -> None:
        if self._process.pid and not self._pipe.closed:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self._pipe.close()


def race(
    starts: Mapping[_Key, tuple[Start, Path]],
    measures: Sequence[str],
    rounds: int,
    start_limit_s: float | None = None,
) -> dict[_Key, dict[str, float]]:
    """Each engine's medians, without those that failed. An engine's output goes to its path.

    The measures are taken in their order. For each, all engines first warm up together.
    """
    with ExitStack() as stack:
        began, entrants = time.monotonic(), {}
        for key, (start, log) in starts.items():
            entrants[key] = _Entrant(start, log)
            stack.callback(entrants[key].end)
        for key in starts:
            left_s = start_limit_s and max(began + start_limit_s - time.monotonic(), 0)
            if not entrants[key].reply("the start", left_s)[0]:
                entrants.pop(key).end()
        print(f"{len(entrants)} engines started in {time.monotonic() - began:.0f} s", flush=True)
        found: dict[_Key, dict[str, float]] = {key: {} for key in entrants}
        for name in measures:
            for entrant in entrants.values():
                entrant.ask(name)
            times: dict[_Key, list[float]] = {k: [] for k in found if entrants[k].reply(name)[0]}
            for _ in range(rounds):
                for key in random.sample(list(times), len(times)):
                    has_answered, value = entrants[key].ask(name).reply(name)
                    times[key].append(value)
                    if not has_answered:
                        del times[key]
            for key, values in times.items():
                found[key][name] = statistics.median(values)
        return found
