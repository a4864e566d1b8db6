"""A stand-in for the CUDA driver, to test loading and tuning with no GPU. It runs no kernel."""

import ctypes
import itertools
import threading
import zlib
from types import SimpleNamespace
from typing import NamedTuple

from cuda.bindings import driver as cuda

from dg_aot.catalog import generic_specs
from dg_aot.cuda import driver, faults
from dg_aot.cuda_backend import CudaBackend
from dg_aot.dispatch import prepared
from dg_aot.kernel import loading
from dg_aot.kernel.launch import launches
from dg_aot.matmul.launch import GemmLaunch
from dg_aot.ops.quantize.spec import QuantizeParams
from dg_aot.tuning import lookup
from dg_aot.tuning.scratch import layout_of

OK = cuda.CUresult.CUDA_SUCCESS
ATTRIBUTE = cuda.CUdevice_attribute
H100 = ("NVIDIA H100 80GB HBM3", 132, 9)
H20 = ("NVIDIA H20", 78, 9)
A100 = ("NVIDIA A100", 108, 8)
FIRST_GPU = SimpleNamespace(index=0)

_ARGUMENTS = {name: kind for spec in generic_specs() for name, kind in spec.entry_points.items()}
_HOST_MEMORY = []
_JUST_SUCCEED = """
    cuInit cuFuncSetAttribute cuMemsetD32Async cuMemcpyHtoDAsync cuMemcpyDtoDAsync cuCtxSynchronize
    cuStreamSynchronize cuStreamDestroy cuEventDestroy cuEventRecordWithFlags cuGraphDestroy
    cuGraphExecDestroy cuGraphUpload cuModuleUnload
"""


class Launched(NamedTuple):
    context: int
    cubin: bytes
    ctas: int
    params: ctypes.Structure
    is_dependent: bool
    smem_bytes: int


class Handle(NamedTuple):
    context: int
    cubin: bytes
    name: str

    def __int__(self):
        return hash(self)


def time_of(cubin):
    """Each kernel takes a time of its own."""
    return 0.1 + zlib.crc32(cubin) / 2**36


class OnTheCpu(CudaBackend):
    """Sends CPU tensors the way of those on the first GPU, for the fake driver to take."""

    def __init__(self):
        self._stream = lambda index: 0

    def open(self, device):
        return super().open(FIRST_GPU)


def launch_gemm(config, problem, index=0, sms=None, stream=0):
    device, layout = driver.device_at(index), layout_of(problem)
    GemmLaunch(config, device, layout, sms or device.sms).start(layout, stream, 16, 32, 48, 64, 80)


class FakeDriver:
    def __init__(self, patch=setattr, gpus=(H100, H20, A100), version=13000):
        self.gpus, self.version = gpus, version
        self.launches, self.conversions, self.loads, self.allocations = [], [], [], {}
        self.boxes, self._capturing, self._last_node = [], set(), None
        self.graphs, self._captured = [], []  # each kernel's name, and whether it is dependent
        self.peak_bytes, self.free_bytes, self.is_capturing = 0, 80 << 30, False
        self._thread, self._handles = threading.local(), itertools.count(1 << 20, 1 << 36)
        for name in _JUST_SUCCEED.split():
            patch(cuda, name, lambda *_: (OK,))
        for name in ("cuStreamCreate", "cuEventCreate"):
            patch(cuda, name, lambda *_: (OK, next(self._handles)))
        for name in dir(self):
            if name.startswith("cu"):
                patch(cuda, name, getattr(self, name))
        for module, name in (driver, "_by_index"), (driver, "_by_context"), (lookup, "_choices"):
            patch(module, name, {})
        patch(loading, "_modules", {})
        patch(faults, "posted", faults.Fault())
        patch(faults, "_reporting", [])
        patch(lookup, "_captured", set())
        self.forget()

    @staticmethod
    def forget():
        driver.driver_version.cache_clear()
        prepared.calls.forget_all()
        launches.forget_all()

    def forget_launches(self):
        for log in self.launches, self.conversions, self.boxes, self._captured:
            log.clear()

    @property
    def contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuGetErrorString(self, status):
        return OK, None

    def cuDeviceGetCount(self):
        return OK, len(self.gpus)

    def cuDeviceGet(self, index):
        return OK, index

    def cuDeviceGetName(self, size, index):
        return OK, self.gpus[index][0].encode()

    def cuDeviceGetAttribute(self, attribute, index):
        _, sms, major = self.gpus[index]
        return OK, {
            ATTRIBUTE.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: sms,
            ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: major,
            ATTRIBUTE.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: 227 * 1024,
        }.get(attribute, 0)

    def cuDevicePrimaryCtxRetain(self, index):
        return OK, index + 1

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuCtxGetCurrent(self):
        return OK, self.contexts[-1] if self.contexts else 0

    def cuCtxGetDevice(self):
        return (OK, self.contexts[-1] - 1) if self.contexts else (1, None)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return OK, mode

    def cuStreamIsCapturing(self, stream):
        return OK, self.is_capturing or stream in self._capturing

    def cuStreamGetCaptureInfo(self, stream):
        return OK, 1, 1, None, [self._last_node] if self._captured else None

    def cuGraphNodeGetType(self, node):
        return OK, cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL

    def cuGraphKernelNodeGetParams(self, node):
        return OK, node

    def cuModuleLoadData(self, cubin):
        if self.is_capturing and self.version < 12040:
            return cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, None
        self.loads.append((self.contexts[-1], cubin))
        return OK, self.loads[-1]

    def cuModuleGetFunction(self, module, name):
        return OK, Handle(*module, name.decode())

    def cuFuncGetAttribute(self, attribute, function):
        return OK, 1024 if "THREADS" in attribute.name else 0

    def cuOccupancyMaxActiveClusters(self, function, config):
        return OK, self.gpus[function[0] - 1][1] // config.gridDimX

    def cuTensorMapEncodeTiled(self, kind, rank, address, shape, strides, box, *rest):
        if not self.contexts:
            return cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        assert address % 16 == 0
        assert all(int(stride) % 16 == 0 for stride in strides)
        assert all(0 < int(side) <= 256 for side in box)
        spans = [int(shape[0]) * (1 + ("16" in kind.name) + 3 * ("32" in kind.name))]
        spans.append(int(strides[0]) * int(shape[1]))
        assert all(int(stride) >= span for stride, span in zip(strides, spans, strict=True))
        self.boxes.append([int(side) for side in box])
        words = address, kind, *shape, *strides, *box, *rest[1:]
        encoded = (ctypes.c_uint64 * 16)(*map(int, words))
        return OK, SimpleNamespace(getPtr=lambda: ctypes.addressof(encoded))

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        ctypes.c_uint64.from_address(tensor_map.getPtr()).value = address
        return (OK,)

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        if self.contexts[-1:] != [function[0]]:
            assert len(self.gpus) == 1
            return (cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        context, cubin, name = function
        attributes = config.attrs[: config.numAttrs]
        is_dependent = any("PROGRAMMATIC" in attribute.id.name for attribute in attributes)
        self._captured.append((name, is_dependent))
        self._last_node = SimpleNamespace(func=function)
        if name != "dg_aot_ordinary":
            kind = _ARGUMENTS[name]
            log = self.conversions if kind is QuantizeParams else self.launches
            address = ctypes.c_void_p.from_address(arguments)
            params = kind.from_buffer_copy(kind.from_address(address.value))
            size = config.sharedMemBytes
            launched = Launched(context, cubin, config.gridDimX, params, is_dependent, size)
            log.append(launched)
        return (OK,)

    def cuMemAlloc(self, size):
        if sum(self.allocations.values()) + size > self.free_bytes:
            return cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self.allocations[address := next(self._handles)] = size
        self.peak_bytes = max(self.peak_bytes, sum(self.allocations.values()))
        return OK, address

    def cuMemHostAlloc(self, size, flags):
        _HOST_MEMORY.append(ctypes.create_string_buffer(b"\xff" * size))
        return OK, ctypes.addressof(_HOST_MEMORY[-1])

    def cuMemFree(self, address):
        del self.allocations[address]
        return (OK,)

    def cuStreamBeginCapture(self, stream, mode):
        self._captured = []
        self._capturing.add(stream)
        return (OK,)

    def cuStreamEndCapture(self, stream):
        self._capturing.remove(stream)
        self.graphs.append(self._captured)
        has_gemm = any(name != "dg_aot_ordinary" for name, _ in self._captured)
        return OK, self.launches[-1].cubin if has_gemm else None

    def cuGraphInstantiate(self, graph, flags):
        return OK, graph

    def cuGraphLaunch(self, replay, stream):
        self._replayed = replay
        return (OK,)

    def cuEventElapsedTime(self, start, stop):
        return OK, time_of(self._replayed) if self._replayed else 0.01
