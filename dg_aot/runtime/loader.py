"""Finds a signature's kernel: in memory, in the bundle, in the disk cache, or by tuning."""

from __future__ import annotations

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
from dg_aot.runtime.tuner import time_kernels
from dg_aot.store.cache import Cache
from dg_aot.store.cubins import usable_cores
from dg_aot.store.results import Request, Result, store_result, stored_config

_MAX_CANDIDATES = 32
_MAX_COMPILED = 8  # and one for each core, so that they take the time of one
_TIMING_BUDGET_US = 30_000  # for one call of each candidate; tuning makes about ten

_choices: dict[Request, Choice] = {}
_captured: set[Request] = set()
_settling = threading.Lock()
_tuning = threading.Lock()


def request_for(gpu: Gpu, signature: Signature, sms: int) -> Request:
    return Request(gpu._replace(sms=sms), signature, settings.batch_invariant())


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
    config = stored_config(Cache(), request)
    return Choice(config, "cached", True) if config else None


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
                return _during_capture(request), False
            choice = choice or _tune_once(device, request, stream)
            library.gemm_kernel(choice.config)
        except (CompileError, DriverError) as error:
            warn_once("untuned", f"{signature} runs untuned, on a generic kernel: {error}")
            choice = generic_choice(request)
        _settle(device, request, choice)
    config = _choices[request].config
    return library.gemm_kernel(for_groups(config, request, groups) if groups else config), True


def _during_capture(request: Request) -> GemmKernel:
    choice = generic_choice(request)
    if request not in _captured:
        _captured.add(request)
        count("generic")
        warn_once(
            "capture",
            f"{request.signature} is first seen during graph capture, so the graph gets a generic "
            "kernel; run it once before capturing, or add it to the shape table",
        )
        store_result(Cache(), Result(request))
    return library.gemm_kernel(choice.config)


def _settle(device: Device, request: Request, choice: Choice) -> None:
    """The first choice stands, so that a signature's bits never change within a process."""
    with _settling:
        if request in _choices:
            return
        _choices[request] = choice
    count(choice.source)
    log.info("%s: %s, %s", request.signature, choice.config, choice.source)
    if choice.source == "generic":
        store_result(Cache(), Result(request._replace(gpu=device.gpu)))


def _tune_once(device: Device, request: Request, stream: int) -> Choice:
    problem = request.signature.typical_problem()
    if not scratch.fits(problem):
        raise DriverError("timing it would take over 512 MB of GPU memory")
    cache = Cache()
    library.jit()  # fails if there is no compiler
    with device.current():
        # Other work would disturb the timing. It may wait for ranks that wait for the lock.
        check(cuda.cuStreamSynchronize(stream), "finish the stream's work")
    with _tuning, cache.lock("tuning", request.key):
        if request in _choices:
            return _choices[request]
        if config := stored_config(cache, request):
            return Choice(config, "cached", True)
        started = time.perf_counter()
        with device.current(), scratch.Scratch(device, [problem]) as memory:
            kernels = list(library.gemm_kernels(_candidates(request)))
            times = time_kernels(device, memory, problem, kernels) if kernels else {}
        if not times:
            raise DriverError("none of its candidates could be compiled and launched")
        for config, time_us in times.items():
            log.debug("%s: %s takes %.2f us", request.signature, config, time_us)
        config, time_us = next(iter(times.items()))
        elapsed = time.perf_counter() - started
        log.info("tuned %s in %.2f s: %s, %.2f us", request.signature, elapsed, config, time_us)
        store_result(cache, Result(request, config, round(time_us, 2)))
        choice = Choice(config, "tuned", True)
        _settle(device, request, choice)
        return choice


def _candidates(request: Request) -> list[Config]:
    embedded = [config for config in embedded_ranking(request) if library.is_embedded(config)]
    fresh = [config for config in full_ranking(request) if not library.is_embedded(config)]
    problem = request.signature.typical_problem()
    call_us = estimate_us((embedded or fresh)[0], problem, request.gpu)
    total = max(4, min(_MAX_CANDIDATES, int(_TIMING_BUDGET_US / call_us)))
    compiled = min(_MAX_COMPILED, usable_cores(), total // 2)
    return embedded[: total - compiled] + fresh[:compiled]
