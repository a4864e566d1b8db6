"""Times calls as a server sees them. docs/performance.md states the method."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

Call = Callable[[int], Any]
"""Takes its place in the chain, which picks its copy of the weights."""

_ROUNDS = 7
_PAUSE_S = 0.02


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@cache
def _larger_than_l2() -> Tensor:
    return torch.zeros(32 << 20, device="cuda")


class Chain:
    """Calls in a CUDA graph. Its events are in the graph too, which leaves the host's delay out."""

    def __init__(self, call: Call, length: int, *, flush_l2: bool = False) -> None:
        self._length = length
        self._start, self._stop = (
            torch.cuda.Event(enable_timing=True, external=True) for _ in range(2)
        )
        self._graph = torch.cuda.CUDAGraph()
        filler = _larger_than_l2()
        torch.cuda.synchronize()
        with torch.cuda.stream(_stream()):
            call(0)
            self._graph.capture_begin()
            try:
                if flush_l2:
                    filler.sum()
                self._start.record()
                for place in range(length):
                    call(place)
                self._stop.record()
            finally:
                self._graph.capture_end()
        torch.cuda.synchronize()
        self.time_us()

    def time_us(self) -> float:
        self._graph.replay()
        torch.cuda.synchronize()
        return 1e3 * float(self._start.elapsed_time(self._stop)) / self._length


def race(chains: Mapping[str, Chain], pause_s: float = _PAUSE_S) -> dict[str, float]:
    """Median µs a call. Turns are random and paused, so that none inherits a throttled clock."""
    samples: dict[str, list[float]] = {name: [] for name in chains}
    for _ in range(_ROUNDS):
        for name in random.sample(list(chains), len(chains)):
            time.sleep(pause_s)
            samples[name].append(chains[name].time_us())
    return {name: round(statistics.median(times), 2) for name, times in samples.items()}


def host_us(call: Callable[[], Any]) -> float:
    """The host's time for an eager call, in bursts too short to fill the launch queue."""
    bursts = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        bursts.append((time.perf_counter() - start) / 200 * 1e6)
    return round(statistics.median(bursts), 2)
