"""How a kernel's operands lie in memory, apart from their addresses."""

from __future__ import annotations

import ctypes
import math
from enum import IntEnum
from typing import NamedTuple

from dg_aot.formats import SILU, TOKEN_BLOCK, Block, Gate, scale_shape
from dg_aot.sizes import round_up


class FloatType(IntEnum):
    """The type of a float operand, numbered as in kernels/common/types.cuh."""

    BF16 = 0
    FP16 = 1
    FP32 = 2

    @property
    def size_bytes(self) -> int:
        return 4 if self is FloatType.FP32 else 2

    @property
    def for_gates(self) -> FloatType:
        """What a gate and an up projection are rounded to, for a result of this type. FP16 has too
        little range for them, and BF16 too few digits for an FP16 result."""
        return FloatType.FP32 if self is FloatType.FP16 else self


class Strides(NamedTuple):
    """A tensor's strides, in elements. The stride of a dimension of size 1 is ignored."""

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


class GateParams(ctypes.Structure):
    """Mirrors kernels/common/gate.cuh."""

    _fields_ = (
        ("kind", ctypes.c_int32),
        *fields(ctypes.c_float, "linear", "cubic", "limit", "up_floor", "up_scale", "up_offset"),
        ("has_gate", ctypes.c_int32),
    )

    def set(self, gate: Gate) -> None:
        terms = gate.terms
        self.kind = 0 if gate == SILU else 2 if math.isfinite(terms.gate_cap) else 1
        self.linear, self.cubic = (-x / math.log(2) for x in (terms.linear, terms.cubic))
        self.limit, self.up_floor, self.has_gate = gate.limit, -gate.limit, terms.has_gate
        self.up_scale, self.up_offset = 1, terms.up_offset or -0.0  # which keeps a zero's sign
        if self.kind == 2 or not terms.has_gate:  # a plain product, since 2 sigmoid(0) is 1
            self.linear, self.up_scale = 0, 2
        if not terms.has_gate:
            self.up_floor = 0


def token_scale_stride(tokens: int) -> int:
    """The stride from one block of K to the next, in the scales that `quantize` writes on a GPU.

    The GEMM reads scales fastest when all tokens of a block lie side by side and start on 16 bytes.
    DeepGEMM and cuBLASLt ask for the same.
    """
    return round_up(tokens, 4)


def token_scales(tokens: int, k: int, block: Block = TOKEN_BLOCK) -> Strides:
    """The strides of the scales that `quantize` writes. The group stride is also their count."""
    stride = token_scale_stride(tokens)
    return Strides(stride * scale_shape((k,), block)[0], 1, stride)
