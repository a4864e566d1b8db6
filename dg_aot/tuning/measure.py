"""Times kernels on scratch memory, with the weights cold and behind an ordinary kernel."""

from __future__ import annotations

import math
import operator
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dg_aot.activity import log
from dg_aot.cuda.driver import Device
from dg_aot.cuda.timing import Stopwatch
from dg_aot.errors import DriverError
from dg_aot.kernel.loading import compile_usable
from dg_aot.matmul.gated_launch import Launcher, launch_for
from dg_aot.matmul.problem import Problem, Signature
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.cost import estimate_us
from dg_aot.matmul.spec import gemm_spec
from dg_aot.tuning.scratch import Scratch, layout_of

_CHAIN_US = 300.0  # long enough to drown the cost of starting a graph
_MAX_CALLS = 32
_RESTLESS_US = 15.0  # shorter calls draw too little power to need a rest
_WARM_UPS = 2
_FINALISTS = 4
_FINAL_ROUNDS = 4
_HOPELESS = 1.12, 1.04
"""In a quick run, so many times the best time end a kernel's turns: after one, and after more."""


def time_steps(
    device: Device,
    candidates: Mapping[Signature, Sequence[Config]],
    launcher: Launcher,
    is_quick: bool = False,
) -> Iterator[tuple[Signature, dict[Config, float]]]:
    """Compiles the candidates, and gives each step's times as `time_kernels` does."""
    problems = {step: step.typical_problem() for step in candidates}
    with device.current(), Scratch(device, problems.values()) as scratch:
        wanted = sorted({config for configs in candidates.values() for config in configs})
        compiled = compile_usable(map(gemm_spec, wanted), device.gpu.arch)
        for step, configs in candidates.items():
            usable = [config for config in configs if config.name in compiled]
            arguments = device, scratch, problems[step], usable, launcher, is_quick
            times = time_kernels(*arguments) if usable else {}
            for config, time_us in times.items():
                log.debug("%s: %s takes %.2f us", step, config, time_us)
            yield step, times


def time_kernels(
    device: Device,
    scratch: Scratch,
    problem: Problem,
    configs: Sequence[Config],
    launcher: Launcher = launch_for,
    is_quick: bool = False,
) -> dict[Config, float]:
    """Microseconds per call, fastest first, without the kernels that fail to launch.

    The context must be current.
    """
    estimate = min(estimate_us(config, problem, device.gpu) for config in configs)
    calls = max(1, min(_MAX_CALLS, round(_CHAIN_US / estimate)))
    layout = layout_of(problem)
    scratch.route(problem)
    with Stopwatch() as stopwatch:
        replays: dict[Config, Any] = {}
        for config in configs:
            try:
                launch = launcher(config, device, layout, device.sms)
                replays[config] = stopwatch.record(scratch.chain(launch, layout, calls))
            except DriverError as error:
                log.info("dropping %s: %s", config, error)

        ordinary = stopwatch.record(scratch.ordinary_chain(calls))
        ordinary_us = min(stopwatch.time_us(ordinary) for _ in range(3))
        samples: dict[Config, list[float]] = {config: [] for config in replays}

        def replay_us(config: Config) -> float:
            time_us = stopwatch.time_us(replays[config])
            # Working without rest would hit the power limit, which moves the clock by up to 20%.
            if estimate > _RESTLESS_US:
                time.sleep(time_us / 1e6)
            # Other work on the GPU may have held up every replay of the ordinary chain.
            return max(time_us - ordinary_us, time_us / 100) / calls

        def take_turns(timed: list[Config]) -> list[Config]:
            times = [replay_us(config) for config in timed]
            # What still drifts between rounds must not count against those who take part.
            before = [statistics.median(samples[config]) for config in timed if samples[config]]
            drift = statistics.median(map(operator.truediv, times, before)) if before else 1.0
            for config, time_us in zip(timed, times, strict=True):
                samples[config].append(time_us / drift)
            return sorted(samples, key=lambda config: statistics.median(samples[config]))

        def hopeful(timed: Iterable[Config], ratio: float) -> list[Config]:
            medians = {config: statistics.median(samples[config]) for config in timed}
            limit = ratio * min(medians.values()) if is_quick and medians else math.inf
            return [config for config, time_us in medians.items() if time_us <= limit]

        for config in list(replays)[:_WARM_UPS]:
            replay_us(config)
        take_turns(list(replays))
        order = take_turns(hopeful(reversed(replays), _HOPELESS[0]))
        for turn in range(_FINAL_ROUNDS):
            finalists = hopeful(order[:_FINALISTS], _HOPELESS[1])
            if is_quick and len(finalists) < 2:
                break
            order = take_turns(finalists[:: 1 if turn % 2 else -1])
    return {config: statistics.median(samples[config]) for config in order}
