"""A launch of one of our own kernels, ready to repeat."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from dg_aot.runtime.driver import Device, check, driver_version
from dg_aot.runtime.function import Function
from dg_aot.runtime.geometry import Geometry
from dg_aot.runtime.kernel import Kernel

_PARAMS_ALIGNMENT = 64  # of a tensor map
_GRAPHS_TAKE_DEPENDENT_LAUNCHES = (12, 3)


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
        dependent = dependent and driver_version() >= _GRAPHS_TAKE_DEPENDENT_LAUNCHES
        self._config = geometry.driver_config(dependent=dependent)
        self._stream = 0

    def start(self, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        function = self._function
        result = function.device.launch(self._config, function.handle, self._arguments_address, 0)
        if result[0]:
            check(result, f"launch {function.symbol}")
