"""A launch of one of our own kernels, ready to repeat."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from dg_aot.runtime.driver import Device, check, cuda, driver_version
from dg_aot.runtime.function import Function
from dg_aot.runtime.geometry import Geometry
from dg_aot.runtime.kernel import Kernel

_PARAMS_ALIGNMENT = 64  # of a tensor map
_GRAPHS_TAKE_DEPENDENT_LAUNCHES = (12, 3)
_DEPENDENT = cuda.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

_early_functions: set[int] = set()  # ours, which let the next kernel start before they end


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
        *,
        dependent: bool = True,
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
        self._geometry = geometry
        self._is_dependent = dependent and driver_version() >= _GRAPHS_TAKE_DEPENDENT_LAUNCHES
        self._config = geometry.driver_config(dependent=self._is_dependent)
        self._stream = 0
        if self._is_dependent:
            _early_functions.add(int(function.handle))

    def start(self, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        function, config = self._function, self._config
        # The default stream is never captured.
        if stream and self._is_dependent and _follows_ordinary_node(stream):
            config = self._geometry.driver_config()
            config.hStream = stream
        result = function.device.launch(config, function.handle, self._arguments_address, 0)
        if result[0]:
            check(result, f"launch {function.symbol}")


def _follows_ordinary_node(stream: int) -> bool:
    """Whether a graph is being captured, and no node ahead lets the next kernel start early.

    A dependent launch then only costs time. Either kind of launch is right behind any node.
    """
    if not cuda.cuStreamIsCapturing(stream)[1]:
        return False
    nodes = cuda.cuStreamGetCaptureInfo(stream)[4]
    return not any(map(_admits_early, nodes or ()))


def _admits_early(node: Any) -> bool:
    """Another library's kernel is taken to do so if it is a dependent launch itself."""
    if cuda.cuGraphNodeGetType(node)[1] != cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return False
    failed, params = cuda.cuGraphKernelNodeGetParams(node)
    if not failed and int(params.func) in _early_functions:
        return True
    failed, value = cuda.cuGraphKernelNodeGetAttribute(node, _DEPENDENT)
    return not failed and bool(value.programmaticStreamSerializationAllowed)
