"""The backends: what one supplies for a type of device, and which one serves each type."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from typing import Protocol

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device, device_at
from dg_aot.cuda.streams import torch_stream_getter
from dg_aot.dispatch.operands import Quantized
from dg_aot.dispatch.prepared import calls
from dg_aot.errors import Error, InputTypeError, InputValueError


class Backend(Protocol):
    """Each method fills `out`. Operands have been checked, are not empty, and may be strided.

    A block is `block_rows` (1 or 128) by 128. The batched and expert GEMMs call `gemm` once for
    each group.
    """

    def quantize(self, x: Tensor, out: Quantized, block_rows: int, pow2_scales: bool) -> None:
        """`x` is `[groups, rows, cols]`."""

    def dequantize(self, q: Quantized, out: Tensor, block_rows: int) -> None:
        """`q.data` is `[groups, rows, cols]`."""

    def gemm(
        self, a: Quantized, b: Quantized, out: Tensor, bias: Tensor | None, accumulate: bool
    ) -> None:
        """`out[M, N] = a[M, K] @ b[N, K].T + bias`, added to `out` if `accumulate`."""


Stream = Callable[[], int]
"""Returns the handle of torch's current stream on one GPU."""


class NativeBackend:
    """The base of the backend on which operations launch their own kernels.

    On every other backend, an operation runs its reference, which needs only the three methods.
    """

    def __init__(self) -> None:
        self._stream = torch_stream_getter()

    def open(self, device: torch.device) -> tuple[Device, Stream]:
        return device_at(device.index), partial(self._stream, device.index)


_GROUP = "dg_aot.backends"
_METHODS = ("quantize", "dequantize", "gemm")
_OWN = {"cpu": "dg_aot.dispatch.cpu:CpuBackend", "cuda": "dg_aot.cuda_backend:CudaBackend"}

_backends: dict[str, Backend] = {}
_lock = threading.RLock()


def register_backend(device_type: str, backend: Backend) -> None:
    """Serves tensors whose `device.type` is `device_type` with `backend` from now on."""
    if not isinstance(device_type, str):
        raise InputTypeError(f"device_type is {device_type!r}; pass a name such as 'cpu'")
    if not device_type or ":" in device_type:
        raise InputValueError(f"device_type is {device_type!r}; pass a name with no index")
    if isinstance(backend, type):
        raise InputTypeError(f"backend is the class {backend.__name__}; pass an instance of it")
    if missing := [name for name in _METHODS if not callable(getattr(backend, name, None))]:
        raise InputTypeError(
            f"the backend for {device_type!r} lacks {', '.join(missing)}; it needs the methods "
            f"{', '.join(_METHODS)}"
        )
    with _lock:
        _backends[device_type] = backend
        calls.forget_all()


def get_backend(device_type: str) -> Backend:
    """The registered backend, or else ours, or else that of an installed package."""
    if not isinstance(device_type, str):
        raise InputTypeError(f"device_type is {device_type!r}; pass a name such as 'cpu'")
    with _lock:
        if device_type not in _backends:
            register_backend(device_type, _load(_entry_point(device_type)))
        return _backends[device_type]


def _entry_point(device_type: str) -> EntryPoint:
    if device_type in _OWN:
        return EntryPoint(device_type, _OWN[device_type], _GROUP)
    offered = {point.name: point for point in entry_points(group=_GROUP)}
    if device_type not in offered:
        known = ", ".join(sorted({*_OWN, *_backends, *offered}))
        raise InputValueError(
            f"no backend serves the device type {device_type!r}; the known ones are {known}. "
            "Move the tensors to one of those, or call dg_aot.register_backend"
        )
    return offered[device_type]


def _load(point: EntryPoint) -> Backend:
    try:
        target = point.load()
        backend: Backend = target() if isinstance(target, type) else target
    except Exception as error:
        raise Error(
            f"the backend for {point.name!r}, {point.value}, failed to load: {error!r}; repair or "
            "uninstall its package"
        ) from error
    return backend
