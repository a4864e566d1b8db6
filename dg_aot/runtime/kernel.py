"""A kernel in a cubin, ours or a user's."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import get_ident
from typing import Any

from dg_aot.compiler.cubin import contents_of
from dg_aot.errors import DriverError, InputTypeError, InputValueError
from dg_aot.runtime.arguments import laid_out
from dg_aot.runtime.driver import Device, check, cuda, current_device, device_at
from dg_aot.runtime.function import Function
from dg_aot.runtime.geometry import Geometry, Sizes

_MAX_PREPARED = 1024


class _Extra(ctypes.Structure):
    """The driver's list of launch options, naming one buffer with all arguments, and its size."""

    _fields_ = (
        ("buffer_key", ctypes.c_size_t),
        ("buffer", ctypes.POINTER(ctypes.c_char)),
        ("size_key", ctypes.c_size_t),
        ("size", ctypes.POINTER(ctypes.c_size_t)),
        ("end", ctypes.c_size_t),
    )


# The function, its config, the arguments' buffer, the address of the options that name it, and
# those options. A plain tuple unpacks faster than a named one.
_Prepared = tuple[Any, Any, Any, int, _Extra]


class Kernel:
    """Loads onto each GPU at its first launch there. Leaving a `with` block unloads it."""

    def __init__(self, cubin: bytes | str | os.PathLike[str], name: str) -> None:
        """`cubin` is the bytes or their file; `name` is the kernel's symbol or C++ name."""
        if not isinstance(cubin, (bytes, bytearray, memoryview, str, os.PathLike)):
            raise InputTypeError(f"cubin is a {type(cubin).__name__}, but must be bytes or a path")
        if not isinstance(name, str):
            raise InputTypeError(f"name is a {type(name).__name__}, but must be text")
        self.name = name
        is_path = isinstance(cubin, (str, os.PathLike))
        self._cubin: bytes | Path = Path(cubin).absolute() if is_path else bytes(cubin)  # type: ignore[arg-type]
        self._functions: dict[Device, Function] = {}
        self._prepared: dict[tuple[object, ...], _Prepared] = {}
        self._only_device: Device | None = None
        self._process = os.getpid()
        self._lock = threading.RLock()

    def __enter__(self) -> Kernel:
        return self

    def __exit__(self, *_: object) -> None:
        self.unload()

    @property
    def cubin(self) -> bytes:
        if isinstance(self._cubin, Path):
            try:
                self._cubin = self._cubin.read_bytes()
            except OSError as error:
                raise InputValueError(f"{self._cubin!s} cannot be read: {error.strerror}") from None
        return self._cubin

    def launch(
        self,
        args: bytes | Sequence[object],
        grid: Sizes,
        block: Sizes,
        *,
        smem_bytes: int = 0,
        cluster: Sizes | None = None,
        stream: Any = None,
    ) -> None:
        """Starts the kernel on the GPU of its tensors, or else on the current one.

        `args` is the result of `pack`, or the values to pack. `stream` is a handle or a torch or
        CuPy stream; by default it is torch's current one if torch uses the GPU, else the default.
        """
        if type(args) is bytes:
            packed, sizes, device = args, None, self._only_device
        else:
            packed, sizes, device = _packed(args)
        device = device or self._default_device()
        handle = _current_stream(device.index) if stream is None else _stream_handle(stream)
        # Each thread patches a launch of its own, which spares a lock.
        key = (get_ident(), device, grid, block, smem_bytes, cluster, handle, len(packed), sizes)
        try:
            function, config, buffer, extra, _ = self._prepared[key]
        except (KeyError, TypeError):
            geometry = Geometry.checked(grid, block, smem_bytes, cluster)
            with self._lock:
                prepared = self._prepare(device, geometry, handle, len(packed), sizes)
                with suppress(TypeError):  # sizes in a list make no key
                    self._prepared[key] = prepared
            function, config, buffer, extra, _ = prepared
        buffer.raw = packed
        # With one GPU, `device.launch` is needed only to mend a failure, and calling it takes time.
        if not device.is_only or cuda.cuLaunchKernelEx(config, function, 0, extra)[0]:
            check(device.launch(config, function, 0, extra), f"launch {self.name}")

    def _default_device(self) -> Device:
        try:
            device = current_device()
        except DriverError:
            self._symbol(None)  # a fault in the cubin is the more useful news
            raise
        self._only_device = device if device.is_only else None
        return device

    def unload(self) -> None:
        """Frees the kernel on every GPU; a later launch loads it again. No other thread may be
        launching it, and no CUDA graph that holds it may be replayed afterwards."""
        if self._process != os.getpid():
            # A forked child has the parent's handles, but no right to them.
            self._functions, self._prepared = {}, {}
            self._process, self._lock = os.getpid(), threading.RLock()
        with self._lock:
            self._prepared.clear()
            while self._functions:
                self._functions.popitem()[1].unload()

    def _function(self, device: Device) -> Function:
        with self._lock:
            if device not in self._functions:
                if self._process != os.getpid():
                    self.unload()
                self._functions[device] = Function(device, self.cubin, self._symbol(device))
            return self._functions[device]

    def _symbol(self, device: Device | None) -> str:
        contents = contents_of(self.cubin)
        major, minor = device.capability if device else divmod(contents.sm, 10)
        if device and (contents.sm // 10 != major or contents.sm % 10 > minor):
            raise InputValueError(
                f"the cubin is for sm_{contents.sm}, but the {device.name} is sm_{major}{minor}; "
                f"compile it with arch={device.arch!r}"
            )
        return contents.symbol_of(self.name)

    def _prepare(
        self,
        device: Device,
        geometry: Geometry,
        stream: int,
        total: int,
        sizes: tuple[int, ...] | None,
    ) -> _Prepared:
        function = self._function(device)
        function.admit(geometry)
        if (parameters := function.parameters) is not None:
            needed = tuple(size for _, size in parameters)
            needed_total = sum(parameters[-1]) if parameters else 0
            if total != needed_total or sizes not in (None, needed):
                raise InputValueError(
                    f"args take {total} bytes{f' {list(sizes)}' if sizes else ''}, but the "
                    f"parameters of {self.name} take {needed_total} {list(needed)}; an int or "
                    "float is packed in 4 bytes, so pass a wider one as a numpy or ctypes scalar"
                )
        config = geometry.driver_config()
        config.hStream = stream
        buffer = ctypes.create_string_buffer(total)
        extra = _Extra(1, buffer, 2, ctypes.pointer(ctypes.c_size_t(total)), 0)
        if len(self._prepared) >= _MAX_PREPARED:
            self._prepared.clear()
        return function.handle, config, buffer, ctypes.addressof(extra) if total else 0, extra


def _packed(args: Any) -> tuple[bytes, tuple[int, ...] | None, Device | None]:
    if isinstance(args, (bytes, bytearray, memoryview)):
        return bytes(args), None, None
    if isinstance(args, str) or not isinstance(args, Sequence):
        raise InputTypeError(
            f"args is a {type(args).__name__}, but must be packed bytes, or a list or tuple"
        )
    device = None
    for index, value in enumerate(args):
        if getattr(value, "is_cuda", False):
            device = device or device_at(value.get_device())
        elif hasattr(value, "is_pinned") and value.numel() and not value.is_pinned():
            raise InputValueError(
                f"argument {index} is a tensor on {value.device}, which the GPU cannot reach; move "
                "it with .cuda() or .pin_memory()"
            )
    packed, sizes = laid_out(args)
    return packed, tuple(sizes), device


def _current_stream(index: int) -> int:
    """Once torch uses the GPU, its own function takes this one's place."""
    global _current_stream
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    _current_stream = torch._C._cuda_getCurrentRawStream
    return int(_current_stream(index))


def _stream_handle(stream: Any) -> int:
    if isinstance(stream, (int, cuda.CUstream)):
        return int(stream)
    for name in ("cuda_stream", "ptr"):
        if isinstance(handle := getattr(stream, name, None), int):
            return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InputTypeError(
        f"stream is a {type(stream).__name__}, but must be a handle, or a torch or CuPy stream"
    )
