"""Tensors as kernels take them: their types, their strides, and memory for new ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dg_aot.cuda.tensor_map import axes_of
from dg_aot.formats import TOKEN_BLOCK, Block, scale_shape
from dg_aot.kernel.operands import FloatType, Strides, token_scale_stride

FP8 = torch.float8_e4m3fn
Operand = tuple[Tensor, Tensor]
"""A `(data, scale)` pair, as callers may pass it."""
FLOAT_TYPES = {
    torch.bfloat16: FloatType.BF16,
    torch.float16: FloatType.FP16,
    torch.float32: FloatType.FP32,
}
DTYPES = {kind: dtype for dtype, kind in FLOAT_TYPES.items()}
E8M0_TYPES = (torch.float8_e8m0fnu, torch.uint8)
ADDRESSED_DEVICES = ("cpu", "cuda")  # on others, `data_ptr` may mean nothing
CONSTANT = "_dg_aot_is_constant"
"""Whoever sets this attribute on the storage of FP8 weights promises that no kernel that may still
be running when a GEMM starts writes them. So views have it, and copies do not."""


def is_constant(weight: Tensor) -> bool:
    return hasattr(weight.untyped_storage(), CONSTANT)


class Quantized(NamedTuple):
    """FP8 values, and for each block the factor that multiplies them."""

    data: Tensor
    scale: Tensor


class Tokens(NamedTuple):
    """FP8 values and their scales, or floats and None."""

    data: Tensor
    scale: Tensor | None

    def rows(self, index: Tensor) -> Tokens:
        if self.scale is None:
            return Tokens(self.data[index], None)
        return Tokens(self.data.view(torch.uint8)[index].view(FP8), self.scale[index])

    def as_passed(self) -> Tensor | Operand:
        return self.data if self.scale is None else (self.data, self.scale)


def unwrapped(operand: Any) -> Any:
    """A layer's `(weight, weight_scale_inv)` as kernels take it. All else stays as it is."""
    is_pair = isinstance(operand, (tuple, list)) and len(operand) == 2
    if is_pair and hasattr(type(operand[0]), "dg_aot_operand"):
        return operand[0].dg_aot_operand(operand[1])
    return operand


def as_fp32(scale: Tensor) -> Tensor:
    return (scale.view(E8M0_TYPES[0]) if scale.dtype == torch.uint8 else scale).float()


def merged_stride(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that steps through these dimensions in order, if there is one."""
    dims = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    if not dims or 0 in sizes:
        return 0
    for (_, outer), (size, inner) in itertools.pairwise(dims):
        if outer != size * inner:
            return None
    return dims[-1][1]


def strides_of(tensor: Tensor, group_dims: int) -> Strides | None:
    """The strides as `[groups, rows, cols]`, if any. The first `group_dims` count the groups."""
    sizes, strides = tensor.shape, tensor.stride()
    parts = (slice(group_dims), slice(group_dims, -1), slice(-1, None))
    group, row, col = (merged_stride(sizes[part], strides[part]) for part in parts)
    return None if group is None or row is None or col is None else Strides(group, row, col)


def shape_of(tensor: Tensor, group_dims: int) -> tuple[int, int, int]:
    sizes = tensor.shape
    return math.prod(sizes[:group_dims]), math.prod(sizes[group_dims:-1]), sizes[-1]


def span_bytes(tensor: Tensor) -> int:
    """The bytes from the tensor's first to its last."""
    if not tensor.numel():
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def loadable_strides(floats: Tensor, group_dims: int) -> Strides | None:
    """The strides of 16-bit tokens, if kernels can load them where they lie."""
    strides, shape = strides_of(floats, group_dims), shape_of(floats, group_dims)
    if strides is None or not floats.numel():
        return strides
    is_aligned = strides.col == 1 and (strides.group | strides.row) % 8 == 0
    return strides if is_aligned and axes_of(*shape, strides) is not None else None


def realigned(floats: Tensor) -> Tensor:
    """The tensor if it starts on 16 bytes, and else a copy with the same strides that does."""
    if floats.device.type not in ADDRESSED_DEVICES or not floats.data_ptr() % 16:
        return floats
    span = floats.detach().as_strided((span_bytes(floats) // floats.element_size(),), (1,))
    return span.clone().as_strided(floats.shape, floats.stride())


def new_quantized(x: Tensor, shape: tuple[int, ...], block: Block = TOKEN_BLOCK) -> Quantized:
    """An empty pair on x's device, with the scales laid out as the GEMMs read them fastest."""
    return Quantized(x.new_empty(shape, dtype=FP8), new_scales(x, shape, block))


def new_scales(x: Tensor, shape: tuple[int, ...], block: Block) -> Tensor:
    scales = scale_shape(shape, block)
    if block[0] != 1 or block[1] is None or x.device.type != "cuda":
        return x.new_empty(scales, dtype=torch.float32)
    rows = shape[:-1]
    strides = [math.prod(rows[dim + 1 :]) for dim in range(len(rows))]
    strides.append(token_scale_stride(math.prod(rows)))
    return x.new_empty_strided(scales, strides, dtype=torch.float32)
