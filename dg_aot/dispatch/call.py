"""The base of every operation's prepared call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.backends import NativeBackend, Stream, get_backend
from dg_aot.kernel.loading import require_support

Run = Callable[..., None]
"""Takes an operation's tensors, which have passed their checks, and fills its outputs."""


class Call:
    """One operation, prepared for operands of one form: their shapes, strides, types and device.

    A subclass checks that form in `__init__`, and holds no tensor. Its `run` checks the addresses,
    allocates the result, and calls `self._compute or self._prepare()` with the tensors.
    """

    def __init__(self, device: torch.device, reference: Run, *arguments: object) -> None:
        """`reference(backend, *arguments, *tensors)` serves every backend but our own for GPUs."""
        self._device, self._backend = device, get_backend(device.type)
        self._reference = partial(reference, self._backend, *arguments)
        self._compute: Run | None = None
        self.lasting = True
        """False if a graph capture forced a stopgap kernel on it, so that it must not be kept."""

    def _prepare(self) -> Run:
        """Finds the kernels, which may tune. That is left until the addresses have passed too."""
        if isinstance(self._backend, NativeBackend):
            gpu, stream = self._backend.open(self._device)
            require_support(gpu)
            self._compute = self._on_gpu(gpu, stream)
        else:
            self._compute = torch.no_grad()(self._reference)
        return self._compute

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        """Returns a function that hands the tensors' addresses to the operation's launches."""
        raise NotImplementedError


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
