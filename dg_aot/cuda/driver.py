"""The CUDA driver: its statuses as exceptions, and its devices."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver

from dg_aot.errors import DriverError
from dg_aot.gpus import Gpu

cuda: Any = driver

_ATTRIBUTE = cuda.CUdevice_attribute
_OLDEST_DRIVER = 12000


def check(result: tuple[Any, ...], action: str) -> Any:
    """Returns a driver call's value, or raises. `action` completes "could not ..."."""
    if result[0]:
        _, text = cuda.cuGetErrorString(result[0])
        detail = f" ({text.decode()})" if text else ""
        raise DriverError(f"CUDA could not {action}: {result[0].name}{detail}")
    return result[-1]


@cache
def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs, once it is known to suit the bindings."""
    try:
        version = check(cuda.cuDriverGetVersion(), "tell its version")
    except DriverError:
        raise
    except (OSError, RuntimeError) as error:
        raise DriverError(
            f"the NVIDIA driver cannot be loaded ({error}); dg_aot needs driver 525 or later, and "
            "below 580 it needs the CUDA 12 bindings: pip install 'dg_aot[cu12]'"
        ) from error
    major, minor = version // 1000, version % 1000 // 10
    if version < _OLDEST_DRIVER:
        raise DriverError(
            f"the NVIDIA driver supports CUDA {major}.{minor}, but dg_aot needs CUDA 12.0; "
            "update the driver to 525 or later"
        )
    if major < cuda.CUDA_VERSION // 1000:
        raise DriverError(
            f"the NVIDIA driver supports CUDA {major}.{minor}, but the installed cuda-bindings "
            f"need CUDA {cuda.CUDA_VERSION // 1000}; pip install 'dg_aot[cu{major}]', or update "
            "the driver to 580 or later"
        )
    return major, minor


def driver_major() -> int | None:
    """The newest CUDA whose cubins load here, if there is a driver."""
    try:
        return driver_version()[0]
    except DriverError:
        return None


class Device:
    """One GPU and its primary context, which is the one that torch uses."""

    def __init__(self, index: int) -> None:
        driver_version()
        check(cuda.cuInit(0), "start")
        self.index = index
        self._handle = check(cuda.cuDeviceGet(index), f"find GPU {index}")
        name = check(cuda.cuDeviceGetName(256, self._handle), "name the GPU")
        self.name: str = name.split(b"\0")[0].decode()
        self.sms = self._attribute(_ATTRIBUTE.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self.max_smem_bytes = self._attribute(
            _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        )
        major = self._attribute(_ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = self._attribute(_ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.capability = major, minor
        # The "a" admits the instructions that only this architecture has.
        self.gpu = Gpu(self.name, self.sms, f"sm_{major}{minor}{'a' if major >= 9 else ''}")
        self.context = check(cuda.cuDevicePrimaryCtxRetain(self._handle), "open its context")
        self.is_only: bool = check(cuda.cuDeviceGetCount(), "count the GPUs") == 1
        _by_context[int(self.context)] = self

    def _attribute(self, attribute: Any) -> int:
        return int(check(cuda.cuDeviceGetAttribute(attribute, self._handle), "describe the GPU"))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current in this thread, for work that belongs to no graph.

        The relaxed mode keeps such work from breaking a capture, in this thread or another.
        """
        check(cuda.cuCtxPushCurrent(self.context), "enter its context")
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _, mode = cuda.cuThreadExchangeStreamCaptureMode(relaxed)
        try:
            yield
        finally:
            cuda.cuThreadExchangeStreamCaptureMode(mode)
            cuda.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls the driver in this device's context. The thread keeps the one that it had."""
        if active_device() is self:
            return function(*arguments)
        with self.current():
            return function(*arguments)

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            failed, status = cuda.cuStreamIsCapturing(stream)
        # The query fails on the legacy stream while another stream captures.
        return bool(failed or status)


_by_context: dict[int, Device] = {}
_by_index: dict[int, Device] = {}
_lock = threading.Lock()


def device_at(index: int) -> Device:
    with _lock:
        if index not in _by_index:
            _by_index[index] = Device(index)
        return _by_index[index]


def active_device() -> Device | None:
    """The device whose context the thread is in, if it is a known one."""
    return _by_context.get(int(cuda.cuCtxGetCurrent()[1] or 0)) if _by_context else None


def current_device() -> Device:
    """That of the thread's context, or else torch's current one, or else the first."""
    if device := active_device():
        return device
    driver_version()
    failed, handle = cuda.cuCtxGetDevice()
    if not failed:
        return device_at(int(handle))
    torch = sys.modules.get("torch")
    return device_at(torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0)
