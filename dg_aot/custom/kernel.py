"""A user's kernel in a cubin."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import get_ident
from typing import Any

from dg_aot.compiler.cubin import contents_of
from dg_aot.cuda.driver import Device, current_device, device_at
from dg_aot.cuda.geometry import Geometry, Sizes
from dg_aot.cuda.launch import Launch, PackedArguments
from dg_aot.cuda.module import Function, Module
from dg_aot.cuda.streams import current_stream, stream_handle
from dg_aot.custom.arguments import laid_out
from dg_aot.errors import DriverError, InputTypeError, InputValueError

_MAX_PREPARED = 1024


class Kernel:
    """Loads onto each GPU at its first launch there. Leaving a `with` block unloads it."""

    def __init__(self, cubin: bytes | str | os.PathLike[str], name: str) -> None:
        """`cubin` is the bytes or their file; `name` is the kernel's symbol or C++ name."""
        if not isinstance(cubin, (bytes, bytearray, memoryview, str, os.PathLike)):
            raise InputTypeError(f"cubin is a {type(cubin).__name__}, but must be bytes or a path")
        if not isinstance(name, str):
            raise InputTypeError(f"name is a {type(name).__name__}, but must be text")
        self.name = name
        self._module: Module | Path = (
            Path(cubin).absolute()
            if isinstance(cubin, (str, os.PathLike))
            else Module(bytes(cubin))
        )
        self._symbols: dict[Device, str] = {}
        self._prepared: dict[tuple[object, ...], tuple[Any, Launch]] = {}
        self._only_device: Device | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Kernel:
        return self

    def __exit__(self, *_: object) -> None:
        self.unload()

    @property
    def cubin(self) -> bytes:
        return self._read().cubin

    def _read(self) -> Module:
        if isinstance(path := self._module, Path):
            try:
                module = Module(path.read_bytes())
            except OSError as error:
                raise InputValueError(f"{path} cannot be read: {error.strerror}") from None
            with self._lock:
                if self._module is path:
                    self._module = module
        assert isinstance(self._module, Module)
        return self._module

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
        handle = current_stream(device.index) if stream is None else stream_handle(stream)
        # Each thread patches a launch of its own, which spares a lock.
        key = (get_ident(), device, grid, block, smem_bytes, cluster, len(packed), sizes)
        try:
            buffer, launch = self._prepared[key]
        except (KeyError, TypeError):
            geometry = Geometry.checked(grid, block, smem_bytes, cluster)
            buffer, launch = self._prepare(device, geometry, len(packed), sizes)
            with suppress(TypeError):  # sizes in a list make no key
                self._prepared[key] = buffer, launch
        buffer.raw = packed
        launch.start(handle)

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
        self._prepared.clear()
        if isinstance(self._module, Module):
            self._module.unload()

    def _function(self, device: Device) -> Function:
        if device not in self._symbols:
            self._symbols[device] = self._symbol(device)
        return self._read().function(device, self._symbols[device])

    def _symbol(self, device: Device | None) -> str:
        contents = contents_of(self.cubin)
        major, minor = device.capability if device else divmod(contents.sm, 10)
        if device and (contents.sm // 10 != major or contents.sm % 10 > minor):
            raise InputValueError(
                f"the cubin is for sm_{contents.sm}, but the {device.name} is sm_{major}{minor}; "
                f"compile it with arch={device.gpu.arch!r}"
            )
        return contents.symbol_of(self.name)

    def _prepare(
        self, device: Device, geometry: Geometry, total: int, sizes: tuple[int, ...] | None
    ) -> tuple[Any, Launch]:
        function, arguments = self._function(device), PackedArguments(total)
        launch = Launch(function, geometry, arguments)
        if (parameters := function.parameters) is not None:
            needed = tuple(size for _, size in parameters)
            needed_total = sum(parameters[-1]) if parameters else 0
            if total != needed_total or sizes not in (None, needed):
                raise InputValueError(
                    f"args take {total} bytes{f' {list(sizes)}' if sizes else ''}, but the "
                    f"parameters of {self.name} take {needed_total} {list(needed)}; an int or "
                    "float is packed in 4 bytes, so pass a wider one as a numpy or ctypes scalar"
                )
        if len(self._prepared) >= _MAX_PREPARED:
            self._prepared.clear()
        return arguments.buffer, launch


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
