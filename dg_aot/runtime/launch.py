"""A launch of one of our own kernels, ready to repeat."""

from __future__ import annotations

import ctypes
import threading
from enum import Enum, auto
from typing import Any

from dg_aot.runtime.driver import Device, check, cuda, driver_version
from dg_aot.runtime.function import Function
from dg_aot.runtime.geometry import Geometry
from dg_aot.runtime.kernel import Kernel

_PARAMS_ALIGNMENT = 64  # of a tensor map
_GRAPHS_TAKE_DEPENDENT_LAUNCHES = (12, 3)

_early_functions: set[int] = set()  # ours, which let the next kernel start before they end


class Dependent(Enum):
    """When a kernel may start before the preceding one has ended."""

    NEVER = auto()
    ALWAYS = auto()
    BEHIND_OURS = auto()
    """In a graph only behind one of our kernels: behind an ordinary one it would cost time."""


class OwnKernel(Kernel):
    """Its cubin has passed a checksum and its name is its symbol, so neither is looked into."""

    function = Kernel._function

    def _symbol(self, device: Device | None) -> str:
        return self.name


class Launch:
    """The kernel's one argument is the struct `params`. The driver copies it at each launch, so
    callers patch it in between, holding `lock`."""

    def __init__(
        self,
        function: Function,
        params_type: type[ctypes.Structure],
        geometry: Geometry,
        dependent: Dependent = Dependent.ALWAYS,
    ) -> None:
        function.admit(geometry)
        self.lock = threading.Lock()
        memory = (ctypes.c_char * (ctypes.sizeof(params_type) + _PARAMS_ALIGNMENT))()
        self.params: Any = params_type.from_buffer(
            memory, -ctypes.addressof(memory) % _PARAMS_ALIGNMENT
        )
        self._function = function
        self._arguments = ctypes.c_void_p(ctypes.addressof(self.params))
        self._arguments_address = ctypes.addressof(self._arguments)
        if driver_version() < _GRAPHS_TAKE_DEPENDENT_LAUNCHES:
            dependent = Dependent.NEVER
        if dependent is not Dependent.NEVER:
            _early_functions.add(int(function.handle))
        self._geometry = geometry
        self._config = geometry.driver_config(dependent=dependent is not Dependent.NEVER)
        self._looks_ahead = dependent is Dependent.BEHIND_OURS
        self._stream = 0

    def start(self, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        function, config = self._function, self._config
        # The default stream is never captured.
        if stream and self._looks_ahead and _is_captured_behind_others(stream):
            config = self._geometry.driver_config()
            config.hStream = stream
        result = function.device.launch(config, function.handle, self._arguments_address, 0)
        if result[0]:
            check(result, f"launch {function.symbol}")


def _is_captured_behind_others(stream: int) -> bool:
    """Only speed hangs on the answer: either kind of launch is right behind any node."""
    if not cuda.cuStreamIsCapturing(stream)[1]:
        return False
    return not any(map(_is_ours, cuda.cuStreamGetCaptureInfo(stream)[4] or ()))


def _is_ours(node: Any) -> bool:
    if cuda.cuGraphNodeGetType(node)[1] != cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return False
    failed, params = cuda.cuGraphKernelNodeGetParams(node)
    return not failed and int(params.func) in _early_functions
