"""Random operands, and copies of weights to rotate through."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor

import dg_aot
from dg_aot import Quantized

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""Only the tests of the benchmarks run on the CPU."""

ROTATION_BYTES = 256 << 20


def normal(*shape: int) -> Tensor:
    """Zeros would draw less power, and so run faster."""
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def copies_to_rotate(size_bytes: int) -> int:
    """Enough that no copy is still in L2 when its turn comes again."""
    return math.ceil(ROTATION_BYTES / size_bytes)


@lru_cache(1)
def weight_copies(*shape: int) -> list[Quantized]:
    data, scale = dg_aot.quantize(normal(*shape), (128, 128))
    more = range(copies_to_rotate(data.numel()) - 1)
    return [Quantized(data, scale), *(Quantized(data.clone(), scale.clone()) for _ in more)]


def exact_product(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> Tensor:
    return dg_aot.dequantize(a).double() @ dg_aot.dequantize(b).double().T
