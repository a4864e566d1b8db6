"""Bad input that only a kernel can see. It writes a record into the host's memory, and the next
launch raises. Nothing waits, and a graph's replay reports as a call does.

Mirrors kernels/common/fault.cuh.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import NamedTuple

from dg_aot.cuda.driver import Device, check, cuda
from dg_aot.errors import RoutingError


class Fault(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int32), ("entry", ctypes.c_int32 * 4))


class _Reporting(NamedTuple):
    operation: str
    explain: Callable[[int, int, int, int], str]


posted = Fault()
"""The one record of this process. It moves to memory that GPUs can write when one first has to."""

_reporting: list[_Reporting] = []
_lock = threading.Lock()


def reporter(
    device: Device, operation: str, explain: Callable[[int, int, int, int], str]
) -> tuple[int, int]:
    """The fields of a kernel's `Reporter`. `explain` words a bad entry's index, value and range."""
    global posted
    with _lock:
        if not _reporting:
            flags = cuda.CU_MEMHOSTALLOC_PORTABLE | cuda.CU_MEMHOSTALLOC_DEVICEMAP
            with device.current():
                memory = cuda.cuMemHostAlloc(ctypes.sizeof(Fault), flags)
            address = int(check(memory, "map the memory in which kernels report bad routing"))
            ctypes.memset(address, 0, ctypes.sizeof(Fault))
            posted = Fault.from_address(address)
        if (entry := _Reporting(operation, explain)) not in _reporting:
            _reporting.append(entry)
        return ctypes.addressof(posted), _reporting.index(entry) + 1


def raise_posted() -> None:
    """Raises each fault once, in the thread that finds it first."""
    with _lock:
        if not (code := posted.code):
            return
        entry, posted.code = list(posted.entry), 0
    operation, explain = _reporting[code - 1]
    raise RoutingError(
        f"an earlier {operation} met bad routing on the GPU, so its result is not valid: "
        f"{explain(*entry)}. This call has not run. DG_AOT_CHECK=1 raises at the faulty call itself"
    )
