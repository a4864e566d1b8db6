"""Finds a signature's config: in memory, in the bundle, in the disk cache, or by tuning."""

from __future__ import annotations

import threading
import time

from dg_aot import settings
from dg_aot.activity import count, log, warn_once
from dg_aot.cuda.driver import Device, check, cuda
from dg_aot.errors import CompileError, DriverError
from dg_aot.formats import Scaling
from dg_aot.gpus import Gpu
from dg_aot.kernel import loading
from dg_aot.matmul.gated_launch import Launcher, launch_for
from dg_aot.matmul.problem import Signature
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.spec import gemm_spec
from dg_aot.store.cache import Cache
from dg_aot.store.cubins import usable_cores
from dg_aot.tables.embedded import is_tuned
from dg_aot.tuning import scratch
from dg_aot.tuning.candidates import Budget, candidates_for
from dg_aot.tuning.measure import time_steps
from dg_aot.tuning.results import Request, Result, store_result, stored_configs
from dg_aot.tuning.selection import (
    Choice,
    embedded_choice,
    for_groups,
    generic_choice,
    miss_error,
)

_MAX_COMPILED = 8  # and at most one for each core, so that all compile side by side

_choices: dict[Request, Choice] = {}
_captured: set[Request] = set()
_settling = threading.Lock()
_tuning = threading.Lock()
_is_serving = False


def stop_tuning() -> None:
    """From now on only `settle` may tune. A server's requests must never wait for that."""
    global _is_serving
    _is_serving = True


def request_for(gpu: Gpu, signature: Signature, sms: int) -> Request:
    return Request(gpu._replace(sms=sms), signature.bucket, settings.batch_invariant())


def known_choice(request: Request, limited: bool, may_tune: bool = False) -> Choice | None:
    """The choice if it takes no tuning. `limited` says that some SMs are kept for other work."""
    if choice := embedded_choice(request):
        if limited or is_tuned(request.signature, request.gpu) or settings.on_miss() != "tune":
            return choice
        return _untuned_entry(request, choice, may_tune)
    mode = settings.on_miss()
    if mode == "error":
        raise miss_error(request.signature)
    if request in _choices:
        return _choices[request]
    # Per-row scales over one block of K are also those of a weight gradient, at any K.
    own = request.signature.format
    is_short = own.scaling is Scaling.ROWS and request.signature.k <= own.tile_k
    if mode == "generic" or limited or is_short:
        return generic_choice(request)
    if configs := stored_configs(Cache(), request):
        return Choice(configs, "cached", True)
    return generic_choice(request) if _is_serving and not may_tune else None


def _untuned_entry(request: Request, estimated: Choice, may_tune: bool) -> Choice | None:
    """No first call tunes a shape of the tables, but a server that is asked to does."""
    if request in _choices:
        return _choices[request]
    if configs := stored_configs(Cache(), request):
        return Choice(configs, "cached", True)
    return None if may_tune else estimated


def find_config(
    device: Device,
    signature: Signature,
    sms: int,
    stream: int,
    groups: int | None = None,
    launcher: Launcher = launch_for,
) -> tuple[Config, bool]:
    """The signature's config, and whether it stays the choice. One made during a capture does
    not."""
    request = request_for(device.gpu, signature, sms)
    config = settle(device, signature, sms, stream, launcher=launcher).configs[signature]
    if request not in _choices:
        return config, False
    config = _choices[request].configs[signature]
    if groups and not ROW_LAYOUTS[signature.op].is_dense:
        config = for_groups(config, request, groups)
    return config, True


def settle(
    device: Device,
    signature: Signature,
    sms: int,
    stream: int,
    may_tune: bool = False,
    launcher: Launcher = launch_for,
) -> Choice:
    """Chooses for the signature's bucket, once, and has its kernels ready."""
    loading.require_support(device)
    request = request_for(device.gpu, signature, sms)
    if request not in _choices:
        try:
            choice = known_choice(request, sms < device.sms, may_tune)
            if choice is None and device.is_capturing(stream):
                return _during_capture(request)
            choice = choice or _tune_once(device, request, stream, launcher)
            for config in choice.configs.values():
                loading.module_of(gemm_spec(config), device.gpu.arch)
        except (CompileError, DriverError) as error:
            warn_once("untuned", f"{request.signature} runs untuned, on a generic kernel: {error}")
            choice = generic_choice(request)
        _keep(device, request, choice)
    return _choices[request]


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


def _keep(device: Device, request: Request, choice: Choice) -> None:
    """Records a choice. The first one stands, so that a signature's bits never change within a
    process."""
    with _settling:
        if request in _choices:
            return
        _choices[request] = choice
    count(choice.origin)
    log.info("%s: %s, %s", request.signature, _names(choice), choice.origin)
    if choice.origin == "generic":
        store_result(Cache(), Result(request._replace(gpu=device.gpu)))


def _tune_once(device: Device, request: Request, stream: int, launcher: Launcher) -> Choice:
    if not scratch.fits(request.signature.typical_problem()):
        raise DriverError("timing it would take over 512 MB of GPU memory")
    cache = Cache()
    loading.jit()  # fails if there is no compiler
    with device.current():
        # Other work would disturb the timing. It may wait for ranks that wait for the lock.
        check(cuda.cuStreamSynchronize(stream), "finish the stream's work")
    with _tuning, cache.lock("tuning", request.key):
        if request in _choices:
            return _choices[request]
        if configs := stored_configs(cache, request):
            return Choice(configs, "cached", True)
        budget = Budget(30_000, fewest=4, most=32, compiled=min(_MAX_COMPILED, usable_cores()))
        started, configs = time.perf_counter(), {}
        # The bucket's own result comes last, so whoever finds it finds its steps' too.
        for step, times in list(time_steps(device, candidates_for(request, budget), launcher)):
            if not times:
                raise DriverError("none of its candidates could be compiled and launched")
            configs[step], time_us = next(iter(times.items()))
            result = Result(request._replace(signature=step), configs[step], round(time_us, 2))
            store_result(cache, result)
        choice, elapsed = Choice(configs, "tuned", True), time.perf_counter() - started
        log.info("tuned %s in %.2f s: %s", request.signature, elapsed, _names(choice))
        _keep(device, request, choice)
        return choice


def _names(choice: Choice) -> str:
    return " and ".join(dict.fromkeys(config.name for config in choice.configs.values()))
