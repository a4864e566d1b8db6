"""Checks a conversion's operands, and says how its kernel steps through them."""

from __future__ import annotations

import math

from torch import Tensor

from dg_aot.dispatch.operands import E8M0_TYPES, FLOAT_TYPES, Quantized, shape_of, strides_of
from dg_aot.errors import InputValueError
from dg_aot.formats import PER_ROW, Block
from dg_aot.matmul.problem import MAX_SIZE
from dg_aot.ops.quantize.launch import QuantizeLayout
from dg_aot.ops.quantize.spec import Conversion


def check_shape(name: str, x: Tensor, block: Block) -> None:
    dims = "..., K" if block[0] in (1, None) else "..., N, K"
    if x.dim() < dims.count(","):
        raise InputValueError(f"{name} has shape {list(x.shape)}, but must be [{dims}]")
    if x.shape[-1] > MAX_SIZE:
        raise InputValueError(
            f"{name} has shape {list(x.shape)}, but K can be at most {MAX_SIZE}; reshape it"
        )
    if block == PER_ROW and math.prod(x.shape[:-1]) > MAX_SIZE:
        raise InputValueError(
            f"{name} has shape {list(x.shape)}, but at most {MAX_SIZE} rows can have a scale each; "
            "split the call"
        )


def conversion_layout(
    conversion: Conversion, floats: Tensor, q: Quantized, block: Block, pow2_scales: bool
) -> QuantizeLayout | None:
    """Takes the fewest groups that the strides allow. None if no split into groups does."""
    most = max(floats.dim() - 2, 0)
    for group_dims in range(most + 1) if block[0] == 1 else (most,):
        float_strides, fp8_strides, scale_strides = (
            strides_of(tensor, group_dims) for tensor in (floats, *q)
        )
        if float_strides and fp8_strides and scale_strides:
            return QuantizeLayout(
                conversion,
                shape_of(q.data, group_dims),
                *(float_strides, fp8_strides, scale_strides),
                FLOAT_TYPES[floats.dtype],
                block,
                pow2_scales,
                scales_are_e8m0=q.scale.dtype in E8M0_TYPES,
            )
    return None
