"""The public conversions to and from scaled FP8, and their torch operators."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import E8M0_TYPES, FLOAT_TYPES, Quantized
from dg_aot.dispatch.operators import define, is_traced, operators
from dg_aot.dispatch.weights import Weights, from_operator, operator_shape, schema_of, to_operator
from dg_aot.errors import InputValueError
from dg_aot.formats import (
    BLOCKS,
    PER_TENSOR,
    SCALE_BLOCK,
    TOKEN_BLOCK,
    TOKEN_BLOCKS,
    WEIGHT_BLOCK,
    Block,
    checked_block,
    scale_shape,
)
from dg_aot.ops.quantize.both_ways import both_eagerly, check_both, empty_both
from dg_aot.ops.quantize.call import (
    dequantize_eagerly,
    divide_eagerly,
    empty_quantized,
    quantize_eagerly,
)
from dg_aot.ops.quantize.transpose import transpose_eagerly, transposed_shape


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
        given = given_scale(x, block, pow2_scales, scale)
        return Quantized(
            (operators.quantize_by if is_traced() else divide_eagerly)(x, given), given
        )
    if is_traced():
        x = checks.tensor("x", x, FLOAT_TYPES)
        return Quantized(*operators.quantize(x, block[0] or 0, bool(pow2_scales), block[1] or 0))
    return quantize_eagerly(x, block, bool(pow2_scales), False)


def given_scale(x: Tensor, block: Block, pow2_scales: bool, scale: object) -> Tensor:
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


def dequantize(q: Weights, dtype: torch.dtype = torch.float32) -> Tensor:
    """The tensor that `q` stands for. For a pair, the shape of its scale tells the block."""
    if is_traced():
        tensors, form = to_operator("q", q)
        return operators.dequantize(*tensors, dtype, *form)  # type: ignore[no-any-return]
    return dequantize_eagerly(q, dtype)


def quantize_both(
    x: Tensor, block: Block = (1, 128), *, pow2_scales: bool = False, offsets: Tensor | None = None
) -> tuple[Quantized, Quantized]:
    """`quantize(x)` and `quantize(x.mT)` from one pass over `x[M, K]` or `x[G, M, K]`.

    `block` is `(1, 128)` or `(128, 128)`. The second's rows are padded to 16 bytes.

    With `offsets`, the second is an operand of `k_grouped_gemm` over those same groups of x's rows:
    no scale is shared between groups, and the rows behind the last end count for nothing.
    """
    block = checked_block(block, (TOKEN_BLOCK, WEIGHT_BLOCK))
    return both_ways(x, None, block, pow2_scales, True, offsets)


def both_ways(
    x: Tensor,
    index: Tensor | None,
    block: Block,
    pow2_scales: bool,
    straight: bool,
    ends: Tensor | None = None,
) -> tuple[Quantized, Quantized]:
    """`quantize_both` of `x[index]`, or of `x` with no index. Unless `straight`, the first result
    has no rows."""
    if not is_traced():
        return both_eagerly(x, index, block, bool(pow2_scales), straight, ends)
    check_both(x, block, ends)
    results = operators.quantize_both(x, index, block[0], bool(pow2_scales), straight, ends)
    return Quantized(*results[:2]), Quantized(*results[2:])


def transpose(data: Tensor) -> Tensor:
    """FP8 `[..., K, N]` for `data[..., N, K]`, with zeros that make N a multiple of 16."""
    return operators.transpose(data) if is_traced() else transpose_eagerly(data)


def _block(rows: int, cols: int) -> Block:
    """A block from an operator's arguments, in which 0 stands for None."""
    return checked_block((rows or None, cols or None), BLOCKS)


def _quantize_both(
    x: Tensor, index: Any, rows: int, pow2: bool, straight: bool, ends: Any = None
) -> Any:
    first, second = both_eagerly(x, index, _block(rows, SCALE_BLOCK), pow2, straight, ends)
    return *first, *second


define(
    "quantize(Tensor x, int block_rows, bool pow2_scales, int block_cols=128) -> (Tensor, Tensor)",
    lambda x, rows, pow2, cols=128: tuple(quantize_eagerly(x, _block(rows, cols), pow2, False)),
    lambda x, rows, pow2, cols=128: tuple(empty_quantized(x, _block(rows, cols), False)),
)
define(
    "silu_mul_quantize(Tensor x, bool pow2_scales, int block_cols=128) -> (Tensor, Tensor)",
    lambda x, pow2, cols=128: tuple(quantize_eagerly(x, _block(1, cols), pow2, True)),
    lambda x, pow2, cols=128: tuple(empty_quantized(x, _block(1, cols), True)),
)
define(
    "quantize_by(Tensor x, Tensor scale) -> Tensor",
    lambda x, scale: divide_eagerly(
        checks.tensor("x", x, FLOAT_TYPES), checks.tensor("scale", scale, checks.SCALE_TYPES)
    ),
    lambda x, scale: x.new_empty(x.shape, dtype=checks.FP8),
)
define(
    f"dequantize(Tensor data, Tensor scale, ScalarType dtype, {schema_of('data')}) -> Tensor",
    lambda data, scale, dtype, *form: dequantize_eagerly(from_operator(data, scale, *form), dtype),
    lambda data, scale, dtype, *form: data.new_empty(
        operator_shape(data, scale, *form), dtype=dtype
    ),
)
define(
    "quantize_both(Tensor x, Tensor? index, int block_rows, bool pow2_scales, bool straight, "
    "Tensor? offsets=None) -> (Tensor, Tensor, Tensor, Tensor)",
    _quantize_both,
    lambda x, index, rows, _, straight, ends=None: tuple(
        empty_both(x, index, _block(rows, SCALE_BLOCK), straight, ends)
    ),
)
define(
    "transpose(Tensor data) -> Tensor",
    transpose_eagerly,
    lambda data: data.new_empty(transposed_shape(data)),
)
