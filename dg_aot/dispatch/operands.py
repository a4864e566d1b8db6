"""Tensors of any rank, seen as the `[groups, rows, cols]` that kernels take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dg_aot.kernel.operands import FloatType, Strides

FLOAT_TYPES = {
    torch.bfloat16: FloatType.BF16,
    torch.float16: FloatType.FP16,
    torch.float32: FloatType.FP32,
}
E8M0_TYPES = (torch.float8_e8m0fnu, torch.uint8)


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
    """The first `group_dims` dimensions are the groups, and the others but the last the rows."""
    sizes, strides = tensor.shape, tensor.stride()
    parts = (slice(group_dims), slice(group_dims, -1), slice(-1, None))
    group, row, col = (merged_stride(sizes[part], strides[part]) for part in parts)
    return None if group is None or row is None or col is None else Strides(group, row, col)


def shape_of(tensor: Tensor, group_dims: int) -> tuple[int, int, int]:
    sizes = tensor.shape
    return math.prod(sizes[:group_dims]), math.prod(sizes[group_dims:-1]), sizes[-1]


def span_bytes(tensor: Tensor) -> int:
    """From the first byte to the last."""
    if not tensor.numel():
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()
