"""DeepGEMM's casts and arithmetic."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.compat.deep_gemm._lacking import checked_call, require
from dg_aot.compat.deep_gemm._lacking import no_such_function as __getattr__  # noqa: F401
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.errors import InputValueError
from dg_aot.formats import NARROW_BLOCK, SCALE_BLOCK
from dg_aot.sizes import round_up

__path__: list[str] = []
__all__ = [
    "align",
    "ceil_div",
    "ceil_to_ue8m0",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp8",
]

_FP8_MAX = 448.0
_LEAST_MAGNITUDE = 1e-4


def ceil_div(x: int, y: int) -> int:
    return round_up(x, y) // y


def align(x: int, y: int) -> int:
    return round_up(x, y)


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """The next power of two that is a normal FP32 number."""
    fraction, exponent = torch.frexp(x.abs().float().clamp(2.0**-126, 2.0**127))
    return ((exponent - (fraction == 0.5).int() + 127) << 23).view(torch.float32)


@checked_call
def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    require("use_packed_ue8m0", use_packed_ue8m0, False)
    return _cast(x, 1, use_ue8m0, gran_k)


@checked_call
def per_block_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128
) -> tuple[Tensor, Tensor]:
    return _cast(x, gran_k, use_ue8m0, gran_k)


@checked_call
def per_channel_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128
) -> tuple[Tensor, Tensor]:
    columns = checks.shaped("x", checks.tensor("x", x, FLOAT_TYPES), "KN").T
    data, scale = _cast(columns, 1, use_ue8m0, gran_k)
    return data.T.contiguous(), scale.T.contiguous()


def _cast(x: Tensor, block_rows: int, pow2: bool, gran_k: int) -> tuple[Tensor, Tensor]:
    """Rounds as DeepGEMM does, which `quantize` does not: it multiplies by the scale's inverse.

    A quotient of BF16 values often lies midway between two FP8 ones, so that this shows.
    """
    require("gran_k", gran_k, SCALE_BLOCK, NARROW_BLOCK)
    if checks.tensor("x", x, FLOAT_TYPES).dim() < 2:
        raise InputValueError(f"x has shape {list(x.shape)}, but must have 2 dimensions or more")
    rows, cols = x.shape[-2:]
    padded = torch.nn.functional.pad(x.float(), (0, -cols % gran_k, 0, -rows % block_rows))
    down, across = ceil_div(rows, block_rows), ceil_div(cols, gran_k)
    blocks = padded.reshape(*x.shape[:-2], down, block_rows, across, gran_k)
    largest = blocks.abs().amax(dim=(-3, -1)).clamp(min=_LEAST_MAGNITUDE)
    scale = ceil_to_ue8m0(largest / _FP8_MAX) if pow2 else largest / _FP8_MAX
    scaled = (blocks * scale.reciprocal()[..., None, :, None]).reshape(padded.shape)
    return scaled[..., :rows, :cols].to(checks.FP8).contiguous(), scale
