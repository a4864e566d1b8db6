"""TMA's description of a `[groups, rows, cols]` tensor, kept inside a kernel's arguments."""

from __future__ import annotations

import ctypes

from dg_aot.cuda.driver import Device, check, cuda
from dg_aot.errors import InputValueError
from dg_aot.sizes import round_up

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

# The order of a map's second and third dimension, as `Axes` in kernels/ptx/copy.cuh.
ROWS_FIRST, GROUPS_FIRST, ONE_GROUP = range(3)


def axes_of(groups: int, rows: int, cols: int, strides: tuple[int, ...]) -> int | None:
    """The driver needs each stride to span all of the dimension before it. None says that no order
    does that, as where rows overlap. The strides count elements, the groups' first."""
    group, row = strides[0], strides[1]
    if rows > 1 and row < cols:
        return None
    if groups == 1 or group >= (rows * row if rows > 1 else cols):
        return ROWS_FIRST
    if not group:
        return ONE_GROUP
    return GROUPS_FIRST if group >= cols and row >= groups * group else None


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
        self._element = _ELEMENTS[element_bytes]
        self._cols, self._box_cols = _U64(cols), _U32(box_cols)
        self._width, self._line_bytes = cols, round_up(cols * element_bytes, 16)
        unswizzled = cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE
        self._options = (
            _ELEMENT_STEPS,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            _SWIZZLES.get(box_cols * element_bytes, unswizzled),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        self._is_encoded = False

    def set_rows(self, groups: int, rows: int, strides: tuple[int, ...], box_rows: int) -> int:
        """Takes effect at the next `point_at`. Returns the axes, which the kernel must be told."""
        self._is_encoded = False
        axes = axes_of(groups, rows, self._width, strides)
        if axes is None:
            raise InputValueError(
                f"a tensor of shape {[groups, rows, self._width]} has strides {(*strides[:2], 1)}, "
                "but its rows must not overlap; call .contiguous()"
            )
        # The driver's rule holds even for the strides that a dimension of size 1 never uses.
        row_bytes = strides[1] * self._element_bytes if rows > 1 else self._line_bytes
        if groups == 1 or axes == ONE_GROUP:
            groups, group_bytes = 1, rows * row_bytes
        else:
            group_bytes = strides[0] * self._element_bytes
        steps, box = [_U64(row_bytes), _U64(group_bytes)], [self._box_cols, _U32(box_rows), _ONE]
        self._sizes = [self._cols, _U64(rows), _U64(groups)], steps, box
        if axes == GROUPS_FIRST:
            for part in self._sizes:
                part[-2:] = part[-1], part[-2]
        return axes

    def point_at(self, address: int) -> None:
        if self._is_encoded and not cuda.cuTensorMapReplaceAddress(self._map, address)[0]:
            return
        arguments = self._element, 3, address, *self._sizes, *self._options
        result = cuda.cuTensorMapEncodeTiled(*arguments)
        if result[0]:  # as in a thread that has no context
            result = self._device.call(cuda.cuTensorMapEncodeTiled, *arguments)
            check(result, f"describe a tensor of shape {list(map(int, self._sizes[0]))[::-1]}")
        ctypes.memmove(self._place, result[1].getPtr(), ctypes.sizeof(self._place))
        self._is_encoded = True
