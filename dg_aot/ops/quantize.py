"""The public conversions to and from block-scaled FP8."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.backends.protocol import Quantized
from dg_aot.backends.strides import FLOAT_TYPES
from dg_aot.errors import InputValueError
from dg_aot.ops import checks
from dg_aot.ops.operators import operators
from dg_aot.ops.quantize_call import dequantize_eagerly, quantize_eagerly
from dg_aot.ops.tracing import is_traced

_BLOCKS = ((1, 128), (128, 128))


def quantize(
    x: Tensor, block: tuple[int, int] = (1, 128), *, pow2_scales: bool = False
) -> Quantized:
    """Scales each block of `x` so that its largest magnitude is 448, and rounds it to FP8.

    `block` is `(1, 128)` for activations and `(128, 128)` for weights. `pow2_scales` rounds each
    scale up to a power of two.
    """
    if not isinstance(block, (tuple, list)) or tuple(block) not in _BLOCKS:
        raise InputValueError(
            f"block is {block!r}, but must be (1, 128) for activations or (128, 128) for weights"
        )
    block_rows = int(block[0])
    if is_traced():
        x = checks.tensor("x", x, FLOAT_TYPES)
        return Quantized(*operators.quantize(x, block_rows, bool(pow2_scales)))
    return quantize_eagerly(x, block_rows, bool(pow2_scales), False)


def silu_mul_quantize(x: Tensor, *, pow2_scales: bool = False) -> Quantized:
    """`quantize(silu(gate) * up)` in one kernel, where `x[..., 2 I]` is `gate` and then `up`."""
    if is_traced():
        x = checks.tensor("x", x, FLOAT_TYPES)
        return Quantized(*operators.silu_mul_quantize(x, bool(pow2_scales)))
    return quantize_eagerly(x, 1, bool(pow2_scales), True)


def dequantize(q: tuple[Tensor, Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
    """The tensor that `q` stands for. The shape of its scale tells the block."""
    if is_traced():
        return operators.dequantize(*checks.pair("q", q), dtype)  # type: ignore[no-any-return]
    return dequantize_eagerly(q, dtype)
