"""Inputs for the trials, and the measure of their results."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.backends.protocol import Quantized
from dg_aot.formats import Block
from dg_aot.ops.quantize.op import quantize

TOLERANCE = 2e-3
REQUANTIZED_TOLERANCE = 2e-2
"""Of a result that is quantised on its way: a last bit can then move a value by a whole step."""


def uneven(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Blocks differ in size, so that a wrong scale shows."""
    generator = torch.Generator(device).manual_seed(sum(shape))
    values = torch.randn(shape, generator=generator, device=device)
    return values * torch.randn(shape, generator=generator, device=device).exp()


def quantized(x: Tensor, block: Block, e8m0: bool = False) -> Quantized:
    data, scale = quantize(x, block, pow2_scales=e8m0)
    return Quantized(data, scale.to(torch.float8_e8m0fnu).contiguous() if e8m0 else scale)


def relative_error(result: Tensor, expected: Tensor) -> float:
    return float((result.double() - expected).norm() / expected.double().norm())
