"""A kernel as one device has loaded it."""

from __future__ import annotations

import itertools
import math
import threading
import time
from functools import cached_property

from dg_aot.activity import log
from dg_aot.errors import DriverError, InputValueError
from dg_aot.runtime.driver import Device, check, cuda, driver_version
from dg_aot.runtime.geometry import Geometry

_ATTRIBUTE = cuda.CUfunction_attribute


class Function:
    def __init__(self, device: Device, cubin: bytes, symbol: str) -> None:
        self.device = device
        self.symbol = symbol
        self._smem_limit_bytes = 0
        self._resident: dict[Geometry, int] = {}
        self._lock = threading.Lock()
        started = time.perf_counter()
        with device.current():
            result = cuda.cuModuleLoadData(cubin)
            if "CAPTURE" in result[0].name:
                raise DriverError(
                    "this driver (CUDA {}.{}) cannot load a kernel during graph capture; call "
                    "dg_aot.preload() before capturing".format(*driver_version())
                )
            self._module = check(result, f"load {symbol} on the {device.name}")
            found = cuda.cuModuleGetFunction(self._module, symbol.encode())
            if found[0]:
                cuda.cuModuleUnload(self._module)
            self.handle = check(found, f"find {symbol} in its cubin")
            self._max_threads = self._read(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
            self._static_smem_bytes = self._read(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        elapsed_ms = 1e3 * (time.perf_counter() - started)
        log.debug("loaded %s on cuda:%d in %.2f ms", symbol, device.index, elapsed_ms)

    def _read(self, attribute: object) -> int:
        return int(check(cuda.cuFuncGetAttribute(attribute, self.handle), "describe a kernel"))

    def admit(self, geometry: Geometry) -> None:
        """Checks the geometry against the kernel's limits, and grants its shared memory."""
        threads, smem_bytes = math.prod(geometry.block), geometry.smem_bytes
        if threads > self._max_threads:
            raise InputValueError(
                f"block has {threads} threads, but {self.symbol} takes at most {self._max_threads}"
            )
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

    def unload(self) -> None:
        """Waits for pending launches first. It is quiet once the driver has shut down."""
        try:
            with self.device.current():
                cuda.cuCtxSynchronize()
                check(cuda.cuModuleUnload(self._module), f"unload {self.symbol}")
        except DriverError as error:
            log.debug("%s", error)
