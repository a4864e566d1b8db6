"""A kernel in a cubin, and a launch of it that is ready to repeat."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from dg_aot.errors import DriverError
from dg_aot.runtime.driver import Device, check, cuda, driver_version

_LAUNCH = cuda.CUlaunchAttributeID
_PARAMS_ALIGNMENT = 64  # of a tensor map


class Kernel:
    """Loads from memory onto each device at its first use there."""

    def __init__(self, cubin: bytes, name: str, smem_bytes: int = 0) -> None:
        self.cubin = cubin
        self.name = name
        self.smem_bytes = smem_bytes
        self._loaded: dict[Device, tuple[Any, Any]] = {}
        self._lock = threading.Lock()

    def function(self, device: Device) -> Any:
        with self._lock:
            if device not in self._loaded:
                with device.current():
                    self._loaded[device] = self._load()
            return self._loaded[device][1]

    def _load(self) -> tuple[Any, Any]:
        result = cuda.cuModuleLoadData(self.cubin)
        if "CAPTURE" in result[0].name:
            major, minor = driver_version()
            raise DriverError(
                f"this driver (CUDA {major}.{minor}) cannot load a kernel during graph capture; "
                "call dg_aot.preload() before capturing"
            )
        module = check(result, f"load {self.name}")
        try:
            found = cuda.cuModuleGetFunction(module, self.name.encode())
            function = check(found, f"find {self.name} in its cubin")
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(
                cuda.cuFuncSetAttribute(function, limit, self.smem_bytes),
                f"give {self.name} {self.smem_bytes} bytes of shared memory",
            )
        except DriverError:
            cuda.cuModuleUnload(module)
            raise
        return module, function

    def resident_clusters(self, device: Device, threads: int, cluster: int) -> int:
        """How many clusters fit on the GPU at once. A cluster cannot span two of its GPCs."""
        function = self.function(device)
        config = _launch_config(cluster, threads, self.smem_bytes, [_cluster_attribute(cluster)])
        with device.current():
            fitting = cuda.cuOccupancyMaxActiveClusters(function, config)
        return int(check(fitting, f"place clusters of {cluster} CTAs"))

    def unload(self) -> None:
        """Frees the kernel on every device. No launch of it may be pending or captured."""
        with self._lock:
            while self._loaded:
                device, (module, _) = self._loaded.popitem()
                with device.current():
                    check(cuda.cuModuleUnload(module), f"unload {self.name}")


class Launch:
    """A dependent launch of a kernel whose one argument is the struct `params`.

    The driver copies the arguments at each launch, so the caller patches `params` in between,
    inside `with launch:`, which holds off other threads and makes the device current.
    """

    def __init__(
        self,
        kernel: Kernel,
        device: Device,
        params_type: type[ctypes.Structure],
        ctas: int,
        threads: int,
        cluster: int = 1,
    ) -> None:
        self._name = kernel.name
        self._function = kernel.function(device)
        self._context = device.context
        self._lock = threading.Lock()
        memory = (ctypes.c_char * (ctypes.sizeof(params_type) + _PARAMS_ALIGNMENT))()
        self.params: Any = params_type.from_buffer(
            memory, -ctypes.addressof(memory) % _PARAMS_ALIGNMENT
        )
        self._arguments = ctypes.c_void_p(ctypes.addressof(self.params))
        self._arguments_address = ctypes.addressof(self._arguments)
        attributes = [_dependent_attribute()]
        if cluster > 1:
            attributes.append(_cluster_attribute(cluster))
        self._config = _launch_config(ctas, threads, kernel.smem_bytes, attributes)
        self._stream = 0

    def __enter__(self) -> Any:
        (status,) = result = cuda.cuCtxPushCurrent(self._context)
        if status:
            check(result, "enter its context")
        self._lock.acquire()
        return self.params

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        cuda.cuCtxPopCurrent()

    def start(self, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        result = cuda.cuLaunchKernelEx(self._config, self._function, self._arguments_address, 0)
        if result[0]:
            check(result, f"launch {self._name}")


def _launch_config(ctas: int, threads: int, smem_bytes: int, attributes: list[Any]) -> Any:
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = ctas, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = smem_bytes
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


def _cluster_attribute(size: int) -> Any:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = _LAUNCH.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sizes = attribute.value.clusterDim
    sizes.x, sizes.y, sizes.z = size, 1, 1
    return attribute


def _dependent_attribute() -> Any:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = _LAUNCH.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute
