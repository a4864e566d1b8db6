"""The one launcher, of our kernels and of users'."""

from __future__ import annotations

import ctypes
from enum import Enum, auto
from typing import Any

from dg_aot.cuda import faults
from dg_aot.cuda.driver import check, cuda, driver_version
from dg_aot.cuda.geometry import Geometry
from dg_aot.cuda.module import Function

_STRUCT_ALIGNMENT = 64  # of a tensor map
_GRAPHS_TAKE_DEPENDENT_LAUNCHES = (12, 3)

_early_functions: set[int] = set()  # ours, which let the next kernel start before they end


class Dependent(Enum):
    """When a kernel may start before the preceding one has ended."""

    NEVER = auto()
    ALWAYS = auto()
    BEHIND_OURS = auto()
    """In a graph only behind one of our kernels: behind an ordinary one it would cost time."""


class StructArgument:
    """A kernel's one argument, as the structure `value`."""

    extra = 0

    def __init__(self, kind: type[ctypes.Structure]) -> None:
        memory = (ctypes.c_char * (ctypes.sizeof(kind) + _STRUCT_ALIGNMENT))()
        self.value: Any = kind.from_buffer(memory, -ctypes.addressof(memory) % _STRUCT_ALIGNMENT)
        self._pointer = ctypes.c_void_p(ctypes.addressof(self.value))
        self.pointers = ctypes.addressof(self._pointer)


class PackedArguments:
    """All of a kernel's arguments in one `buffer`, each at its own offset."""

    pointers = 0

    def __init__(self, size_bytes: int) -> None:
        self.buffer = ctypes.create_string_buffer(size_bytes)
        self._size = ctypes.c_size_t(size_bytes)
        # The driver's list of options: 1 names the buffer, 2 its size, and 0 ends the list.
        options = 1, ctypes.addressof(self.buffer), 2, ctypes.addressof(self._size), 0
        self._options = (ctypes.c_size_t * len(options))(*options)
        self.extra = ctypes.addressof(self._options) if size_bytes else 0


class Launch:
    """Ready to repeat. The driver copies the arguments at each start, so callers patch them in
    between. Only one thread may use it at a time."""

    def __init__(
        self,
        function: Function,
        geometry: Geometry,
        arguments: StructArgument | PackedArguments,
        dependent: Dependent = Dependent.NEVER,
    ) -> None:
        function.admit(geometry)
        self._function, self._arguments = function, arguments
        self._config = config = geometry.driver_config()
        self._plain_attributes = config.numAttrs
        self._call = config, function.handle, arguments.pointers, arguments.extra
        self._is_only_device = function.device.is_only
        self._stream, self._is_dependent = 0, False
        self._smem_bytes = [geometry.smem_bytes] * 2  # of a plain and of a dependent launch
        self.set_dependent(dependent)

    def set_grid(self, ctas: int) -> None:
        self._config.gridDimX = ctas

    def pad_when_dependent(self, smem_bytes: int) -> None:
        """A dependent launch takes at least so much shared memory, which must be granted."""
        self._smem_bytes[True] = max(self._smem_bytes[False], smem_bytes)
        self._config.sharedMemBytes = self._smem_bytes[self._is_dependent]

    def set_dependent(self, dependent: Dependent) -> None:
        self._may_depend = (
            dependent is not Dependent.NEVER and driver_version() >= _GRAPHS_TAKE_DEPENDENT_LAUNCHES
        )
        self._looks_back = self._may_depend and dependent is Dependent.BEHIND_OURS
        if self._may_depend:
            _early_functions.add(self._function.address)

    def start(self, stream: int) -> None:
        if faults.posted.code:
            faults.raise_posted()
        if stream != self._stream:
            self._config.hStream = stream
            self._stream = stream
        is_dependent = self._may_depend
        # The default stream is never captured.
        if stream and self._looks_back and is_captured_behind_others(stream):
            is_dependent = False
        if is_dependent is not self._is_dependent:
            self._config.numAttrs = self._plain_attributes + is_dependent
            self._config.sharedMemBytes = self._smem_bytes[is_dependent]
            self._is_dependent = is_dependent
        # With one GPU the context is nearly always right, so trying is faster than asking.
        if not self._is_only_device or cuda.cuLaunchKernelEx(*self._call)[0]:
            self._start_in_its_context()

    def _start_in_its_context(self) -> None:
        function = self._function
        result = function.device.call(cuda.cuLaunchKernelEx, *self._call)
        if result[0]:
            check(result, f"launch {function.symbol}")


def is_captured_behind_others(stream: int) -> bool:
    """Only speed depends on the answer: either kind of launch is right behind any node."""
    if not cuda.cuStreamIsCapturing(stream)[1]:
        return False
    return not any(map(_is_ours, cuda.cuStreamGetCaptureInfo(stream)[4] or ()))


def _is_ours(node: Any) -> bool:
    if cuda.cuGraphNodeGetType(node)[1] != cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return False
    failed, params = cuda.cuGraphKernelNodeGetParams(node)
    return not failed and int(params.func) in _early_functions
