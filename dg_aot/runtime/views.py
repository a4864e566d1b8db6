"""How a kernel's operands lie in memory, apart from their addresses."""

from __future__ import annotations

import ctypes
from enum import IntEnum
from typing import NamedTuple

from dg_aot.runtime.driver import Device, check, cuda


class FloatType(IntEnum):
    """Numbered as in kernels/types.cuh."""

    BF16 = 0
    FP16 = 1
    FP32 = 2

    @property
    def size_bytes(self) -> int:
        return 4 if self is FloatType.FP32 else 2


class Strides(NamedTuple):
    """In elements. A dimension of size 1 has stride 0, whatever torch reports for it."""

    group: int
    row: int
    col: int


class Strided(ctypes.Structure):
    """An address and its strides, as the kernels take them."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("group_stride", ctypes.c_int64),
        ("row_stride", ctypes.c_int64),
        ("col_stride", ctypes.c_int64),
    )


TensorMapBytes = ctypes.c_uint64 * 16

_SWIZZLES = {
    32: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_ELEMENTS = {
    1: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
}


class TensorMap:
    """TMA's description of a `[groups, rows, cols]` tensor, kept inside a kernel's arguments.

    A box whose lines are 32, 64 or 128 bytes long is swizzled at that width, as the kernels
    expect.
    """

    def __init__(
        self,
        device: Device,
        place: ctypes.Array[ctypes.c_uint64],
        element_bytes: int,
        shape: tuple[int, int, int],
        strides: Strides,
        box: tuple[int, int],
    ) -> None:
        self._device = device
        self._place = place
        self._map = cuda.CUtensorMap(_ptr=ctypes.addressof(place))
        self._layout = (element_bytes, shape, strides, box)
        self.address = 0

    def point_at(self, address: int) -> None:
        # Either call can fail in a thread that has no context.
        if not self.address or cuda.cuTensorMapReplaceAddress(self._map, address)[0]:
            with self._device.current():
                self._encode(address)
        self.address = address

    def _encode(self, address: int) -> None:
        element_bytes, shape, strides, (box_rows, box_cols) = self._layout
        # The driver checks even the strides that a dimension of size 1 never uses.
        row_bytes = strides.row * element_bytes if shape[1] > 1 else 16
        group_bytes = strides.group * element_bytes if shape[0] > 1 else row_bytes
        unswizzled = cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE
        result = cuda.cuTensorMapEncodeTiled(
            _ELEMENTS[element_bytes],
            3,
            address,
            [cuda.cuuint64_t(size) for size in reversed(shape)],
            [cuda.cuuint64_t(row_bytes), cuda.cuuint64_t(group_bytes)],
            [cuda.cuuint32_t(size) for size in (box_cols, box_rows, 1)],
            [cuda.cuuint32_t(1)] * 3,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            _SWIZZLES.get(box_cols * element_bytes, unswizzled),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        encoded = check(result, f"describe a tensor of shape {shape} to TMA")
        ctypes.memmove(self._place, encoded.getPtr(), ctypes.sizeof(self._place))
