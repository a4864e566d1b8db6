"""Times calls as a server sees them. docs/performance.md states the method."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

Call = Callable[[int], Any]
"""Takes its place in the chain, which picks its copy of the weights."""

_Name = TypeVar("_Name")

_ROUNDS = 7
_PAUSE_S = 0.02
_BURSTS, _BURST_CALLS = 21, 200


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@cache
def _larger_than_l2() -> Tensor:
    return torch.zeros(32 << 20, device="cuda")


@cache
def _activations() -> Tensor:
    return torch.randn(16, 7168, device="cuda", dtype=torch.bfloat16)


class Chain:
    """Calls in a CUDA graph. Its events are in the graph too, which leaves the host's delay out.

    Each call follows an ordinary kernel, as in a model. A chain that is `alone` instead finds L2
    flushed, and in one that is `bare` each call follows itself.
    """

    def __init__(self, call: Call, length: int, *, alone: bool = False, bare: bool = False) -> None:
        self.length, self.alone = length, alone or bare
        self._start, self._stop = (
            torch.cuda.Event(enable_timing=True, external=True) for _ in range(2)
        )
        self._graph = torch.cuda.CUDAGraph()
        filler, activations = _larger_than_l2(), _activations()
        torch.cuda.synchronize()
        with torch.cuda.stream(_stream()):
            call(0)
            self._graph.capture_begin()
            try:
                if alone:
                    filler.sum()
                self._start.record()
                for place in range(length):
                    if not self.alone:
                        activations.mul_(-1)
                    call(place)
                self._stop.record()
            finally:
                self._graph.capture_end()
        torch.cuda.synchronize()
        self.time_us()

    def time_us(self) -> float:
        self._graph.replay()
        torch.cuda.synchronize()
        return 1e3 * float(self._start.elapsed_time(self._stop)) / self.length


@cache
def _ordinary_kernels(length: int) -> Chain:
    return Chain(lambda _: None, length)


def race(chains: Mapping[_Name, Chain], pause_s: float = _PAUSE_S) -> dict[_Name, float]:
    """Median µs a call, less those of the ordinary kernel ahead of it.

    Turns are random and paused, so that none inherits a throttled clock.
    """
    bases = {chain: _ordinary_kernels(chain.length) for chain in chains.values() if not chain.alone}
    samples: dict[Chain, list[float]] = {chain: [] for chain in (*chains.values(), *bases.values())}
    for _ in range(_ROUNDS):
        for chain in random.sample(list(samples), len(samples)):
            time.sleep(pause_s)
            samples[chain].append(chain.time_us())
    medians = {chain: statistics.median(times) for chain, times in samples.items()}
    return {
        name: round(medians[chain] - (0 if chain.alone else medians[bases[chain]]), 2)
        for name, chain in chains.items()
    }


def host_us(calls: Mapping[_Name, Callable[[], Any]]) -> dict[_Name, float]:
    """The host's time for each eager call. They take turns, in bursts too short to fill the launch
    queue."""
    bursts: dict[_Name, list[float]] = {name: [] for name in calls}
    for _ in range(_BURSTS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_BURST_CALLS):
                call()
            bursts[name].append((time.perf_counter() - start) / _BURST_CALLS * 1e6)
    return {name: round(statistics.median(times), 2) for name, times in bursts.items()}
