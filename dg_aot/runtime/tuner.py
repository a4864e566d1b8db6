"""Times kernels on scratch memory, with the weights cold and behind an ordinary kernel."""

from __future__ import annotations

import operator
import statistics
import time
from collections.abc import Sequence
from typing import Any

from dg_aot.activity import log
from dg_aot.errors import DriverError
from dg_aot.plan.config import Config
from dg_aot.plan.cost import estimate_us
from dg_aot.plan.problem import Problem
from dg_aot.runtime.driver import Device
from dg_aot.runtime.gemm_launch import GemmKernel, GemmLaunch
from dg_aot.runtime.scratch import Scratch, layout_of
from dg_aot.runtime.timing import Stopwatch

_CHAIN_US = 300.0  # long enough to drown the cost of starting a graph
_MAX_CALLS = 32
_RESTLESS_US = 15.0  # shorter calls draw too little power to need a rest
_WARM_UPS = 2
_FINALISTS = 4
_FINAL_ROUNDS = 4


def time_kernels(
    device: Device, scratch: Scratch, problem: Problem, kernels: Sequence[GemmKernel]
) -> dict[Config, float]:
    """Microseconds per call, fastest first, without the kernels that fail to launch.

    The context must be current.
    """
    estimate = min(estimate_us(kernel.config, problem, device.gpu) for kernel in kernels)
    calls = max(1, min(_MAX_CALLS, round(_CHAIN_US / estimate)))
    scratch.route(problem)
    with Stopwatch() as stopwatch:
        replays: dict[Config, Any] = {}
        for kernel in kernels:
            try:
                launch = GemmLaunch(kernel, device, layout_of(problem), device.sms)
                replays[kernel.config] = stopwatch.record(scratch.chain(launch, problem, calls))
            except DriverError as error:
                log.info("dropping %s: %s", kernel.config, error)

        ordinary = stopwatch.record(scratch.ordinary_chain(calls))
        ordinary_us = min(stopwatch.time_us(ordinary) for _ in range(3))
        samples: dict[Config, list[float]] = {config: [] for config in replays}

        def replay_us(config: Config) -> float:
            time_us = stopwatch.time_us(replays[config])
            # Working without rest would hit the power limit, which moves the clock by up to 20%.
            if estimate > _RESTLESS_US:
                time.sleep(time_us / 1e6)
            return (time_us - ordinary_us) / calls

        def take_turns(configs: list[Config]) -> list[Config]:
            times = [replay_us(config) for config in configs]
            # What still drifts between rounds must not count against those who take part.
            before = [statistics.median(samples[config]) for config in configs if samples[config]]
            drift = statistics.median(map(operator.truediv, times, before)) if before else 1.0
            for config, time_us in zip(configs, times, strict=True):
                samples[config].append(time_us / drift)
            return sorted(samples, key=lambda config: statistics.median(samples[config]))

        for config in list(replays)[:_WARM_UPS]:
            replay_us(config)
        take_turns(list(replays))
        order = take_turns(list(reversed(replays)))
        for turn in range(_FINAL_ROUNDS):
            order = take_turns(order[:_FINALISTS][:: 1 if turn % 2 else -1])
    return {config: statistics.median(samples[config]) for config in order}
