"""Streams as the driver's handles. torch is used only if the program has imported it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from dg_aot.cuda.driver import cuda
from dg_aot.errors import InputTypeError


@cache
def torch_stream_getter() -> Callable[[int], int]:
    """From a GPU's index to torch's current stream there."""
    torch = sys.modules["torch"]

    def public(index: int) -> int:
        return int(torch.cuda.current_stream(index).cuda_stream)

    # The private function, which torch.compile's own code calls, saves several µs.
    return getattr(torch._C, "_cuda_getCurrentRawStream", public)


def current_stream(index: int) -> int:
    """torch's if it uses the GPU, and else the default one."""
    torch = sys.modules.get("torch")
    return torch_stream_getter()(index) if torch and torch.cuda.is_initialized() else 0


def stream_handle(stream: Any) -> int:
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
