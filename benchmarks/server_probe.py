"""What a server's benchmark does in the process that runs the model: its weights, and its times."""

from __future__ import annotations

import math
import statistics
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

import dg_aot

_REPLAYS = 10


def fill_weights(model: torch.nn.Module) -> None:
    """In place of a server's dummy weights, which are zero in FP8 and in four bits. That saves
    power, and sends all tokens to the same experts. Each choice of kernels then repacks these."""
    for name, parameter in model.named_parameters():
        weight = parameter.data
        torch.manual_seed(zlib.crc32(name.encode()))
        if "_scale" in name and weight.dim() > 1:
            # Small terms keep the tokens apart in the residual stream.
            is_term = any(part in name for part in ("o_proj", "down_proj", "w2_"))
            power = (-8 if is_term else -6) - 2 * (weight.dtype != torch.float32)  # four bits
            weight.fill_(127 + power if weight.dtype == torch.uint8 else 2.0**power)
        elif "norm" in name:
            weight.fill_(1)
        elif "bias" in name or "sinks" in name:
            weight.zero_()
        elif weight.dim() > 1 and not weight.is_floating_point():
            # Neither kind of nibble has a mean, once INT4's -8 is left out.
            for part in weight.view(torch.uint8).chunk(16):
                low, high = (torch.randint_like(part, int(weight.itemsize > 1), 16) for _ in "lh")
                part.copy_(low + 16 * high)
        elif weight.dim() > 1:
            spread = 1 if weight.itemsize == 1 or "embed" in name else 2.0**-6
            for part in weight.chunk(16):  # engines that share a GPU leave little of it free
                part.copy_(torch.randn_like(part, dtype=torch.bfloat16).mul_(spread))


class Probe:
    """Its methods take no arguments, so that another process can call them by name."""

    def __init__(self) -> None:
        self._watching = ExitStack()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._profile: Any = None

    def __call__(self, name: str) -> Any:
        return getattr(self, name)()

    def has_ours(self) -> bool:
        """Whether this process has picked any GEMM of dg_aot's."""
        return any(dg_aot.stats().values())

    def watch_graphs(self) -> None:
        self._graphs, replay = [], torch.cuda.CUDAGraph.replay

        def record(graph: torch.cuda.CUDAGraph) -> None:
            self._graphs.append(graph)
            replay(graph)

        self._watching.enter_context(patch.object(torch.cuda.CUDAGraph, "replay", record))

    def graph_us(self) -> float:
        """The replay of the last graph that ran since `watch_graphs`."""
        self._watching.close()
        if len(self._graphs) < 2 or (graph := self._graphs[-1]) is not self._graphs[-2]:
            raise RuntimeError("a decoding step is not one graph")
        torch.cuda.synchronize()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for event in events:  # the replays ahead of the first keep the host's delay out
            for _ in range(_REPLAYS):
                graph.replay()
            event.record()
        torch.cuda.synchronize()
        times_ms = map(torch.cuda.Event.elapsed_time, events, events[1:])
        return 1e3 * float(statistics.median(times_ms)) / _REPLAYS

    def watch_kernels(self) -> None:
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profile = self._watching.enter_context(profile)

    def _spans(self) -> list[tuple[float, float, str]]:
        torch.cuda.synchronize()
        self._watching.close()
        on_gpu = (each for each in self._profile.events() if each.device_type.name == "CUDA")
        return sorted((each.time_range.start, each.time_range.end, each.name) for each in on_gpu)

    def busy_us(self) -> float:
        """The time in which some kernel ran since `watch_kernels`."""
        if not (spans := self._spans()):
            raise RuntimeError("the profiler saw no kernel")
        return covered((start, end) for start, end, _ in spans)

    def list_kernels(self) -> int:
        """Prints the start and the length in µs of each kernel of that graph, and counts them."""
        self.watch_kernels()
        self._graphs[-1].replay()
        spans = self._spans()
        lines = (f"{at - spans[0][0]:8.1f} {end - at:7.1f} {name[:100]}" for at, end, name in spans)
        print("The graph's kernels:", *lines, sep="\n", flush=True)
        return len(spans)


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union. Kernels overlap on several streams, and where one starts early."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total
