"""Memory for FP8 values and their scales, laid out as the GEMMs read them fastest."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dg_aot.backends.protocol import Quantized
from dg_aot.dispatch import checks
from dg_aot.formats import TOKEN_BLOCK, Block, scale_shape, token_scale_stride


def new_quantized(x: Tensor, shape: tuple[int, ...], block: Block = TOKEN_BLOCK) -> Quantized:
    """Empty, on x's device."""
    return Quantized(x.new_empty(shape, dtype=checks.FP8), new_scales(x, shape, block))


def new_scales(x: Tensor, shape: tuple[int, ...], block: Block) -> Tensor:
    scales = scale_shape(shape, block)
    if block[0] != 1 or block[1] is None or x.device.type != "cuda":
        return x.new_empty(scales, dtype=torch.float32)
    rows = shape[:-1]
    strides = [math.prod(rows[dim + 1 :]) for dim in range(len(rows))]
    strides.append(token_scale_stride(math.prod(rows)))
    return x.new_empty_strided(scales, strides, dtype=torch.float32)
