"""A cubin, and its functions as each GPU has loaded them."""

from __future__ import annotations

import itertools
import math
import os
import threading
import time
from functools import cached_property
from typing import Any

from dg_aot.activity import log
from dg_aot.cuda.driver import Device, check, cuda, driver_version
from dg_aot.cuda.geometry import Geometry
from dg_aot.errors import DriverError, InputValueError

_ATTRIBUTE = cuda.CUfunction_attribute


class Module:
    """It loads onto each GPU at its first use there."""

    def __init__(self, cubin: bytes) -> None:
        self.cubin = cubin
        self._forget()

    def _forget(self) -> None:
        self._handles: dict[Device, Any] = {}
        self._functions: dict[tuple[Device, str], Function] = {}
        self._process, self._lock = os.getpid(), threading.Lock()

    def _locked(self) -> threading.Lock:
        if self._process != os.getpid():
            self._forget()  # a forked child has the parent's handles, but no right to them
        return self._lock

    def function(self, device: Device, symbol: str) -> Function:
        with self._locked():
            if (device, symbol) not in self._functions:
                with device.current():
                    if device not in self._handles:
                        self._handles[device] = self._load(device, symbol)
                    found = cuda.cuModuleGetFunction(self._handles[device], symbol.encode())
                    handle = check(found, f"find {symbol} in its cubin")
                    self._functions[device, symbol] = Function(device, handle, symbol)
            return self._functions[device, symbol]

    def _load(self, device: Device, symbol: str) -> Any:
        started = time.perf_counter()
        result = cuda.cuModuleLoadData(self.cubin)
        if "CAPTURE" in result[0].name:
            raise DriverError(
                "this driver (CUDA {}.{}) cannot load a kernel during graph capture; call "
                "dg_aot.preload() before capturing".format(*driver_version())
            )
        handle = check(result, f"load {symbol} on the {device.name}")
        elapsed_ms = 1e3 * (time.perf_counter() - started)
        log.debug("loaded %s on cuda:%d in %.2f ms", symbol, device.index, elapsed_ms)
        return handle

    def unload(self) -> None:
        """Waits for pending launches first. It is quiet once the driver has shut down."""
        with self._locked():
            self._functions.clear()
            while self._handles:
                device, handle = self._handles.popitem()
                try:
                    with device.current():
                        cuda.cuCtxSynchronize()
                        check(cuda.cuModuleUnload(handle), "unload a cubin")
                except DriverError as error:
                    log.debug("%s", error)


class Function:
    def __init__(self, device: Device, handle: Any, symbol: str) -> None:
        """The context must be current."""
        self.device, self.handle, self.address, self.symbol = device, handle, int(handle), symbol
        self._max_threads = self._read(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        self._static_smem_bytes = self._read(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        self._smem_limit_bytes = 0
        self._resident: dict[Geometry, int] = {}
        self._lock = threading.Lock()

    def _read(self, attribute: object) -> int:
        return int(check(cuda.cuFuncGetAttribute(attribute, self.handle), "describe a kernel"))

    def admit(self, geometry: Geometry) -> None:
        """Checks the geometry against the kernel's limits, and grants its shared memory."""
        if (threads := math.prod(geometry.block)) > self._max_threads:
            raise InputValueError(
                f"block has {threads} threads, but {self.symbol} takes at most {self._max_threads}"
            )
        self.grant_smem(geometry.smem_bytes)

    def grant_smem(self, smem_bytes: int) -> None:
        room = self.device.max_smem_bytes - self._static_smem_bytes
        if smem_bytes > room:
            raise InputValueError(
                f"smem_bytes is {smem_bytes}, but the {self.device.name} has at most {room} bytes "
                f"of dynamic shared memory for {self.symbol}"
            )
        with self._lock:
            if smem_bytes > self._smem_limit_bytes:
                limit = _ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                with self.device.current():
                    granted = cuda.cuFuncSetAttribute(self.handle, limit, smem_bytes)
                check(granted, f"give {self.symbol} {smem_bytes} bytes of shared memory")
                self._smem_limit_bytes = smem_bytes

    def resident_clusters(self, one_cluster: Geometry) -> int:
        """How many clusters fit on the GPU at once. A cluster cannot span two of its GPCs."""
        if one_cluster not in self._resident:
            self.admit(one_cluster)
            with self.device.current():
                fitting = cuda.cuOccupancyMaxActiveClusters(
                    self.handle, one_cluster.driver_config()
                )
            self._resident[one_cluster] = check(fitting, "place a kernel's clusters")
        return self._resident[one_cluster]

    @cached_property
    def parameters(self) -> list[tuple[int, int]] | None:
        """Each parameter's offset and size, if the driver can tell."""
        if driver_version() < (12, 4):
            return None
        with self.device.current():
            results = (cuda.cuFuncGetParamInfo(self.handle, i) for i in itertools.count())
            return [result[1:] for result in itertools.takewhile(lambda r: not r[0], results)]
