"""The norm in plain torch, and then a backend's `quantize`."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.dispatch.backends import Backend
from dg_aot.dispatch.cpu import divide, for_width, warn_unless_reference
from dg_aot.dispatch.operands import Quantized
from dg_aot.formats import NARROW_BLOCK, PER_TENSOR, SCALE_BLOCK
from dg_aot.ops.norm.launch import NormLayout
from dg_aot.ops.norm.spec import Scales

_WIDTHS = {Scales.BLOCKS: SCALE_BLOCK, Scales.NARROW_BLOCKS: NARROW_BLOCK, Scales.ROWS: None}


def normalize(
    backend: Backend,
    layout: NormLayout,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    total: Tensor | None,
    floats: Tensor | None,
    fp8: Tensor | None,
    scale: Tensor | None,
    _: Tensor | None,
) -> None:
    if residual is not None:
        x = torch.add(x, residual, out=total)
    # The sum is exact enough to depend on no order, and overflows where the GPU's does.
    squares = x.double().square().sum(-1, keepdim=True).float()
    factor = torch.rsqrt(squares / layout.cols + layout.eps)
    result = (x.float() * factor * (weight.float() + layout.weight_offset)).to(x.dtype)
    if floats is not None:
        floats.copy_(result)
    if fp8 is None or scale is None:
        return
    shape = 1, layout.rows, -1
    result, fp8 = result.reshape(shape), fp8.view(shape)
    if layout.scales is Scales.GIVEN:
        warn_unless_reference(backend)
        divide(result, Quantized(fp8, scale.view(1, 1, 1)), PER_TENSOR)
    else:
        out = Quantized(fp8, scale.view(shape))
        for_width(backend, _WIDTHS[layout.scales]).quantize(result, out, 1, layout.pow2_scales)
