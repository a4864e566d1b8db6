"""How a kernel's operands lie in memory, apart from their addresses."""

from __future__ import annotations

import ctypes
from enum import IntEnum
from typing import NamedTuple


class FloatType(IntEnum):
    """Numbered as in kernels/common/types.cuh."""

    BF16 = 0
    FP16 = 1
    FP32 = 2

    @property
    def size_bytes(self) -> int:
        return 4 if self is FloatType.FP32 else 2


class Strides(NamedTuple):
    """In elements. The stride of a dimension of size 1 means nothing."""

    group: int
    row: int
    col: int


class Reporter(ctypes.Structure):
    """Mirrors kernels/common/fault.cuh."""

    _fields_ = (("fault", ctypes.c_uint64), ("code", ctypes.c_int32))


class Strided(ctypes.Structure):
    """An address and its strides, as the kernels take them."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("group_stride", ctypes.c_int64),
        ("row_stride", ctypes.c_int64),
        ("col_stride", ctypes.c_int64),
    )

    def set_strides(self, strides: Strides) -> None:
        self.group_stride, self.row_stride, self.col_stride = strides


def fields(kind: type, *names: str) -> list[tuple[str, type]]:
    """Several fields of one type, for a structure's `_fields_`."""
    return [(name, kind) for name in names]


def aligned(*members: tuple[str, type]) -> tuple[tuple[str, type], ...]:
    """The fields, padded as a structure that holds a tensor map is: to a multiple of 64 bytes."""
    size = ctypes.sizeof(type("Members", (ctypes.Structure,), {"_fields_": members}))
    return (*members, ("_tail", ctypes.c_char * (-size % 64)))
