"""A server's RMSNorm that also quantises for the linear layer behind it.

The model's code still passes floats from one to the other, and the quantised pair rides on that
tensor. So a plug-in links the two only in models whose code it knows to leave the floats alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dg_aot.compat.servers.options import has_hooks
from dg_aot.dispatch.operands import FLOAT_TYPES, Quantized
from dg_aot.formats import Block
from dg_aot.ops.norm.op import rms_norm_quantize
from dg_aot.ops.norm.spec import MOST_COLS, VECTOR


class Reader(NamedTuple):
    """The linear layer behind a norm."""

    weights: Callable[[], Any]
    """Gives them as `gemm` takes them. A reload may have replaced the tensors."""
    block: Block | None
    """That of its tokens' scales, or None if it takes floats."""
    pow2_scales: bool = False
    path: Sequence[nn.Module] = ()
    """The modules whose hooks get the floats on their way, from the norm to the layer."""


def fits(x: Any, residual: Any, weight: Any) -> bool:
    """Whether `rms_norm_quantize` takes these."""
    return (
        isinstance(x, Tensor)
        and x.dtype in FLOAT_TYPES
        and weight.dtype in FLOAT_TYPES
        and x.shape[-1:] == weight.shape
        and 0 < len(weight) <= MOST_COLS
        and not len(weight) % VECTOR
        and (residual is None or (residual.dtype, residual.shape) == (x.dtype, x.shape))
    )


def normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    weight_offset: float,
    reader: Reader | None,
) -> Any:
    """The floats, and with a residual also the sum. No operand is written."""
    block, pow2_scales = None, False
    if reader and not torch.compiler.is_compiling() and not has_hooks(*reader.path):
        block, pow2_scales = reader.block, reader.pow2_scales
    pair, floats, total = rms_norm_quantize(
        *(x, weight, eps),
        residual=residual,
        weight_offset=weight_offset,
        block=block,
        pow2_scales=pow2_scales,
        floats=True,
        prefetch=reader and reader.weights(),
    )
    if pair is not None:
        vars(floats)["_dg_aot_pair"] = block, pow2_scales, pair
    return floats if residual is None else (floats, total)


def pair_of(x: Tensor, block: Block, pow2_scales: bool) -> Quantized | None:
    """What the norm has quantised of `x`, if that is what a layer needs. Only one layer gets it."""
    left = None if torch.compiler.is_compiling() else vars(x).pop("_dg_aot_pair", None)
    return left[2] if left and left[:2] == (block, pow2_scales) else None
