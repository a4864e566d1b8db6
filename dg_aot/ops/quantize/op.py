"""The public conversions to and from scaled FP8."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dg_aot.backends.protocol import Quantized
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import E8M0_TYPES, FLOAT_TYPES
from dg_aot.dispatch.operators import is_traced
from dg_aot.errors import InputValueError
from dg_aot.formats import BLOCKS, PER_TENSOR, TOKEN_BLOCKS, Block, checked_block, scale_shape
from dg_aot.ops.given_scales import dequantize_eagerly, divide_eagerly
from dg_aot.ops.operators import operators
from dg_aot.ops.quantize.call import quantize_eagerly


def quantize(
    x: Tensor,
    block: Block = (1, 128),
    *,
    pow2_scales: bool = False,
    scale: Tensor | float | None = None,
) -> Quantized:
    """Scales each block of `x` so that its largest magnitude is 448, and rounds it to FP8.

    `block` is `(1, 128)` for activations and `(128, 128)` for weights; or `(1, None)`, for whole
    rows; `(None, None)`, for whole matrices; `(1, 32)` or `(32, 32)`. `pow2_scales` rounds each
    scale up to a power of two.

    A given `scale` is used as it is, and larger values saturate. It has the shape that `block`
    gives, or is one number, which then makes the block `(None, None)`.
    """
    block = checked_block(block, BLOCKS)
    if scale is not None:
        x = checks.tensor("x", x, FLOAT_TYPES)
        given = _given_scale(x, block, pow2_scales, scale)
        return Quantized(
            (operators.quantize_by if is_traced() else divide_eagerly)(x, given), given
        )
    if is_traced():
        x = checks.tensor("x", x, FLOAT_TYPES)
        return Quantized(*operators.quantize(x, block[0] or 0, bool(pow2_scales), block[1] or 0))
    return quantize_eagerly(x, block, bool(pow2_scales), False)


def _given_scale(x: Tensor, block: Block, pow2_scales: bool, scale: object) -> Tensor:
    if pow2_scales:
        raise InputValueError("a given scale is used as it is; leave out scale or pow2_scales")
    if not x.dim():
        raise InputValueError("x has shape [], but must be [..., K]")
    if isinstance(scale, (int, float)) and not isinstance(scale, bool):
        if not 2.0**-126 <= scale < math.ldexp(1, 127):
            raise InputValueError(f"scale is {scale}, but must be positive and in FP32's range")
        scale = x.new_full((), scale, dtype=torch.float32)
    scale = checks.tensor("scale", scale, (*FLOAT_TYPES, *E8M0_TYPES)).detach()
    scale = scale.float() if scale.dtype in FLOAT_TYPES else scale
    if scale.numel() == 1:
        return scale.view(()).expand(scale_shape(x.shape, PER_TENSOR))
    if scale.shape != (needed := scale_shape(x.shape, block)):
        raise InputValueError(
            f"scale has shape {list(scale.shape)}, but x of shape {list(x.shape)} needs "
            f"{list(needed)} for block={block}, or one number"
        )
    return scale


def silu_mul_quantize(
    x: Tensor, *, pow2_scales: bool = False, block: Block = (1, 128)
) -> Quantized:
    """`quantize(silu(gate) * up)` in one kernel, where `x[..., 2 I]` is `gate` and then `up`."""
    block = checked_block(block, TOKEN_BLOCKS)
    if is_traced():
        x = checks.tensor("x", x, FLOAT_TYPES)
        return Quantized(*operators.silu_mul_quantize(x, bool(pow2_scales), block[1] or 0))
    return quantize_eagerly(x, block, bool(pow2_scales), True)


def dequantize(q: tuple[Tensor, Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
    """The tensor that `q` stands for. The shape of its scale tells the block."""
    if is_traced():
        return operators.dequantize(*checks.pair("q", q), dtype)  # type: ignore[no-any-return]
    return dequantize_eagerly(q, dtype)
