"""Finds a signature's kernel: in memory, in the bundle, in the disk cache, or by tuning."""

from __future__ import annotations

import itertools
import threading
import time

from dg_aot import settings
from dg_aot.activity import count, log, warn_once
from dg_aot.errors import CompileError, DriverError
from dg_aot.plan.config import Config
from dg_aot.plan.cost import estimate_us
from dg_aot.plan.problem import Gpu, Signature
from dg_aot.runtime import library, scratch
from dg_aot.runtime.driver import Device, check, cuda
from dg_aot.runtime.gemm_launch import GemmKernel
from dg_aot.runtime.selection import (
    Choice,
    embedded_choice,
    embedded_ranking,
    for_groups,
    full_ranking,
    generic_choice,
    miss_error,
)
from dg_aot.runtime.tuner import time_steps
from dg_aot.store.cache import Cache
from dg_aot.store.cubins import usable_cores
from dg_aot.store.results import Request, Result, store_result, stored_configs

_MAX_CANDIDATES = 32
_MAX_COMPILED = 8  # and one for each core, so that they take the time of one
_TIMING_BUDGET_US = 30_000  # for one call of each candidate; tuning makes about ten

_choices: dict[Request, Choice] = {}
_captured: set[Request] = set()
_settling = threading.Lock()
_tuning = threading.Lock()


def request_for(gpu: Gpu, signature: Signature, sms: int) -> Request:
    return Request(gpu._replace(sms=sms), signature.bucket, settings.batch_invariant())


def known_choice(request: Request, limited: bool) -> Choice | None:
    """The choice if it takes no tuning. `limited` says that some SMs are kept for other work."""
    if choice := embedded_choice(request):
        return choice
    mode = settings.on_miss()
    if mode == "error":
        raise miss_error(request.signature)
    if request in _choices:
        return _choices[request]
    if mode == "generic" or limited:
        return generic_choice(request)
    configs = stored_configs(Cache(), request)
    return Choice(configs, "cached", True) if configs else None


def find_kernel(
    device: Device, signature: Signature, sms: int, stream: int, groups: int | None = None
) -> tuple[GemmKernel, bool]:
    """Returns the kernel, and whether it stays the choice: one made during a capture does not."""
    library.require_support(device)
    request = request_for(device.gpu, signature, sms)
    choice = _choices.get(request)
    if choice is None:
        try:
            choice = known_choice(request, limited=sms < device.sms)
            if choice is None and device.is_capturing(stream):
                return library.gemm_kernel(_during_capture(request).configs[signature]), False
            choice = choice or _tune_once(device, request, stream)
            for config in choice.configs.values():
                library.gemm_kernel(config)
        except (CompileError, DriverError) as error:
            warn_once("untuned", f"{request.signature} runs untuned, on a generic kernel: {error}")
            choice = generic_choice(request)
        _settle(device, request, choice)
    config = _choices[request].configs[signature]
    if groups and signature.op != "gemm":
        config = for_groups(config, request, groups)
    return library.gemm_kernel(config), True


def _during_capture(request: Request) -> Choice:
    if request not in _captured:
        _captured.add(request)
        count("generic")
        warn_once(
            "capture",
            f"{request.signature} is first seen during graph capture, so the graph gets a generic "
            "kernel; run it once before capturing, or add it to the shape table",
        )
        store_result(Cache(), Result(request))
    return generic_choice(request)


def _settle(device: Device, request: Request, choice: Choice) -> None:
    """The first choice stands, so that a signature's bits never change within a process."""
    with _settling:
        if request in _choices:
            return
        _choices[request] = choice
    count(choice.source)
    log.info("%s: %s, %s", request.signature, _names(choice), choice.source)
    if choice.source == "generic":
        store_result(Cache(), Result(request._replace(gpu=device.gpu)))


def _tune_once(device: Device, request: Request, stream: int) -> Choice:
    if not scratch.fits(request.signature.typical_problem()):
        raise DriverError("timing it would take over 512 MB of GPU memory")
    cache = Cache()
    library.jit()  # fails if there is no compiler
    with device.current():
        # Other work would disturb the timing. It may wait for ranks that wait for the lock.
        check(cuda.cuStreamSynchronize(stream), "finish the stream's work")
    with _tuning, cache.lock("tuning", request.key):
        if request in _choices:
            return _choices[request]
        if configs := stored_configs(cache, request):
            return Choice(configs, "cached", True)
        started, configs = time.perf_counter(), {}
        # The bucket's own result comes last, so whoever finds it finds its steps' too.
        for step, times in list(time_steps(device, _candidates(request))):
            if not times:
                raise DriverError("none of its candidates could be compiled and launched")
            configs[step], time_us = next(iter(times.items()))
            result = Result(request._replace(signature=step), configs[step], round(time_us, 2))
            store_result(cache, result)
        choice, elapsed = Choice(configs, "tuned", True), time.perf_counter() - started
        log.info("tuned %s in %.2f s: %s", request.signature, elapsed, _names(choice))
        _settle(device, request, choice)
        return choice


def _names(choice: Choice) -> str:
    return " and ".join(dict.fromkeys(config.name for config in choice.configs.values()))


def _candidates(request: Request) -> dict[Signature, list[Config]]:
    """Each step times its own best embedded kernels, and all that are compiled for the bucket."""
    steps = request.steps()
    problem = request.signature.typical_problem()
    call_us = estimate_us(embedded_ranking(request)[0], problem, request.gpu)
    total = max(4, min(_MAX_CANDIDATES, int(_TIMING_BUDGET_US / call_us)))
    by_rank = dict.fromkeys(itertools.chain(*zip(*map(full_ranking, steps[::-1]), strict=True)))
    fresh = [config for config in by_rank if not library.is_embedded(config)]
    fresh = fresh[: min(_MAX_COMPILED, usable_cores(), total // 2)]
    return {
        step.signature: [
            *list(filter(library.is_embedded, embedded_ranking(step)))[: total - len(fresh)],
            *fresh,
        ]
        for step in steps
    }
