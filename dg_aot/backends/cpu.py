"""The reference: plain torch, exact within a block, and slow."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from dg_aot.backends.protocol import Quantized
from dg_aot.families.recipe import SCALE_BLOCK

_FP8_MAX = 448.0
_SMALLEST_SCALE = 2.0**-126
_MANTISSA = (1 << 23) - 1
_ROWS_AT_ONCE = 1024


class CpuBackend:
    def quantize(self, x: Tensor, out: Quantized, block_rows: int, pow2_scales: bool) -> None:
        groups, rows, cols = x.shape
        padded = pad(x.float().abs(), (0, -cols % SCALE_BLOCK, 0, -rows % block_rows))
        blocks = padded.reshape(groups, out.scale.shape[1], block_rows, -1, SCALE_BLOCK)
        scale = (blocks.amax(dim=(2, 4)) / _FP8_MAX).clamp(min=_SMALLEST_SCALE)
        if pow2_scales:
            rounded_up = (scale.view(torch.int32) + _MANTISSA) & ~_MANTISSA
            scale = torch.where(scale.isnan(), scale, rounded_up.view(torch.float32))
        out.scale.copy_(scale)
        scales = _per_value(scale, block_rows, rows, cols)
        # The largest values of x's type would round up to 256 times this scale, past its range.
        top_scale = 2.0**8 if x.dtype == torch.float16 else 2.0**120
        most = torch.where(scales == top_scale, 240.0, _FP8_MAX)
        out.data.copy_((x.float() / scales).clamp(-most, most))

    def dequantize(self, q: Quantized, out: Tensor, block_rows: int) -> None:
        out.copy_(q.data.float() * _per_value(q.scale, block_rows, *q.data.shape[1:]))

    def gemm(
        self, a: Quantized, b: Quantized, out: Tensor, bias: Tensor | None, accumulate: bool
    ) -> None:
        b_scale = b.scale.double().repeat_interleave(SCALE_BLOCK, 0)[: len(b.data)]
        for start in range(0, len(out), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            total = _product(a.data[rows], a.scale[rows].double(), b.data, b_scale)
            if bias is not None:
                total += bias
            if accumulate:
                total += out[rows]
            out[rows] = total


def _per_value(scale: Tensor, block_rows: int, rows: int, cols: int) -> Tensor:
    by_row = scale.repeat_interleave(block_rows, 1)[:, :rows]
    return by_row.repeat_interleave(SCALE_BLOCK, 2)[..., :cols]


def _product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """FP64 holds a sum of 128 FP8 products exactly, so a row's bits depend on that row alone."""
    total = a_scale.new_zeros(len(a), len(b))
    blocks = zip(a.split(SCALE_BLOCK, 1), b.split(SCALE_BLOCK, 1), strict=True)
    for block, (a_block, b_block) in enumerate(blocks):
        part = a_block.double() @ b_block.double().T
        total += part.mul_(a_scale[:, block, None]).mul_(b_scale[:, block])
    return total
