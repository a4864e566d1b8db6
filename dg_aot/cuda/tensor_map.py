"""TMA's description of a `[groups, rows, cols]` tensor, kept inside a kernel's arguments."""

from __future__ import annotations

import ctypes

from dg_aot.cuda.driver import Device, check, cuda

_SWIZZLES = {
    32: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_ELEMENTS = {
    1: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,  # which TMA can add
}
_U32, _U64 = cuda.cuuint32_t, cuda.cuuint64_t
_ONE = _U32(1)
_ELEMENT_STEPS = [_ONE] * 3


class TensorMap:
    """A box whose lines are 32, 64 or 128 bytes long is swizzled at that width."""

    def __init__(
        self,
        device: Device,
        place: ctypes.Array[ctypes.c_uint64],
        element_bytes: int,
        cols: int,
        box_cols: int,
    ) -> None:
        self._device, self._place, self._element_bytes = device, place, element_bytes
        self._map = cuda.CUtensorMap(_ptr=ctypes.addressof(place))
        self._cols, self._box_cols = _U64(cols), _U32(box_cols)
        unswizzled = cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE
        self._options = (
            _ELEMENT_STEPS,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            _SWIZZLES.get(box_cols * element_bytes, unswizzled),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        self._is_encoded = False

    def set_rows(self, groups: int, rows: int, strides: tuple[int, ...], box_rows: int) -> None:
        """Takes effect at the next `point_at`. The strides count elements, the groups' first."""
        # The driver checks even the strides that a dimension of size 1 never uses.
        row_bytes = strides[1] * self._element_bytes if rows > 1 else 16
        group_bytes = strides[0] * self._element_bytes if groups > 1 else row_bytes
        self._sizes = (
            [self._cols, _U64(rows), _U64(groups)],
            [_U64(row_bytes), _U64(group_bytes)],
            [self._box_cols, _U32(box_rows), _ONE],
        )
        self._is_encoded = False

    def point_at(self, address: int) -> None:
        if self._is_encoded and not cuda.cuTensorMapReplaceAddress(self._map, address)[0]:
            return
        arguments = _ELEMENTS[self._element_bytes], 3, address, *self._sizes, *self._options
        result = cuda.cuTensorMapEncodeTiled(*arguments)
        if result[0]:  # as in a thread that has no context
            result = self._device.call(cuda.cuTensorMapEncodeTiled, *arguments)
            check(result, f"describe a tensor of shape {list(map(int, self._sizes[0]))[::-1]}")
        ctypes.memmove(self._place, result[1].getPtr(), ctypes.sizeof(self._place))
        self._is_encoded = True
