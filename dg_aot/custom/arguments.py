"""Lays a kernel's arguments out in memory, each aligned as the device aligns it."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Iterable
from typing import Any

from dg_aot.errors import InputTypeError, InputValueError

_CTYPES = (ctypes._SimpleCData, ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._Pointer)


def pack(*args: object) -> bytes:
    """The bytes that `Kernel.launch` takes.

    A `bool` takes one byte. An `int` and a `float` take 32 bits; other widths come as numpy or
    ctypes scalars, and structs as either library's. `None` is a null pointer. A torch tensor,
    anything with `__cuda_array_interface__`, and a numpy array each give their address.
    """
    return laid_out(args)[0]


def laid_out(args: Iterable[object]) -> tuple[bytes, list[int]]:
    """The packed arguments, and the size of each."""
    packed, sizes = bytearray(), []
    for index, value in enumerate(args):
        data, alignment = _encode(index, value)
        packed += bytes(-len(packed) % alignment) + data
        sizes.append(len(data))
    return bytes(packed), sizes


def _encode(index: int, value: Any) -> tuple[bytes, int]:
    numpy = sys.modules.get("numpy")
    # First, since numpy's float64 is a Python float too.
    if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biufcV":
        if not value.dtype.isnative:
            raise InputTypeError(f"argument {index} is big-endian; convert it with astype")
        return value.tobytes(), value.dtype.alignment if value.dtype.kind == "V" else value.itemsize
    if isinstance(value, _CTYPES):
        return bytes(value), ctypes.alignment(value) or 1
    if isinstance(value, bool):
        return bytes([value]), 1
    if isinstance(value, (int, float)):
        code, wider = ("<i", "int64") if isinstance(value, int) else ("<f", "float64")
        try:
            return struct.pack(code, value), 4
        except (struct.error, OverflowError):
            raise InputValueError(
                f"argument {index} is {value}, which does not fit in a 32-bit "
                f"{type(value).__name__}; pass the kernel's own type, such as numpy.{wider}"
            ) from None
    return struct.pack("<Q", _address(index, value)), 8


def _address(index: int, value: Any) -> int:
    if value is None:
        return 0
    if hasattr(value, "data_ptr"):
        return int(value.data_ptr())
    for name in ("__cuda_array_interface__", "__array_interface__"):
        # A numpy scalar has an array interface too, onto a temporary copy.
        if hasattr(value, name) and not isinstance(value, (str, bytes)):
            return int(getattr(value, name)["data"][0] or 0)
    raise InputTypeError(
        f"argument {index} is a {type(value).__name__}; pass a bool, int, float, None, a numpy or "
        "ctypes scalar or struct, a tensor or an array"
    )
