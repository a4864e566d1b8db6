"""The benchmark's cases, and random operands for them."""

from __future__ import annotations

import math
import random
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

import dg_aot
from dg_aot import Quantized

DENSE = (
    *((2112, 7168), (576, 7168), (24576, 1536), (32768, 512)),
    *((7168, 16384), (4096, 7168), (7168, 2048)),
)
RAGGED = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))
EXPERTS = ((4096, 7168), (7168, 2048))
MASKED_CAPACITY = 1024
ROTATION_BYTES = 256 << 20


class Case(NamedTuple):
    suite: str
    m: int
    """The mean rows of a group."""
    n: int
    k: int
    groups: int = 1

    def rows(self) -> list[int]:
        if self.groups == 1:
            return [self.m]
        draw = random.Random(self.m * self.groups)
        return [int(self.m * draw.uniform(0.7, 1.3)) for _ in range(self.groups)]


def _dense(suite: str, *ms: int) -> list[Case]:
    return [Case(suite, m, n, k) for m in ms for n, k in DENSE]


def _experts(suite: str, *sizes: tuple[int, int]) -> list[Case]:
    return [Case(suite, m, n, k, groups) for groups, m in sizes for n, k in EXPERTS]


SUITES = {
    "decode": _dense("decode", 1, 16, 64, 128),
    "mid": _dense("mid", 256, 512, 1024),
    "prefill": _dense("prefill", 4096),
    "ragged": [Case("ragged", m, n, k) for m in (200, 300, 700, 1500) for n, k in RAGGED],
    "contiguous": _experts("contiguous", (4, 8192), (8, 4096), (32, 256)),
    "masked": _experts("masked", (32, 20), (8, 64), (32, 192), (4, 256)),
}


# Time against M, on two shapes of the tables and two that their first calls tune. The Ms lie on
# both sides of the edges of tiles and buckets.
SWEPT = ((4096, 12288), (24576, 4096), (5376, 4096), (3840, 15360))
_EDGES = (8, 16, 32, 48, 64, 80, 96, *range(128, 1024, 64), *range(1024, 2048, 128))
_SWEPT_MS = sorted({1, 4, 2048, *_EDGES, *(edge + 1 for edge in _EDGES)})
SWEEPS = [[Case("sweep", m, n, k) for m in _SWEPT_MS] for n, k in SWEPT]


def normal(*shape: int) -> Tensor:
    """Zeros would draw less power, and so run faster."""
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@lru_cache(1)
def weight_copies(*shape: int) -> list[Quantized]:
    """Enough equal copies that none is still in L2 when its turn comes again."""
    data, scale = dg_aot.quantize(normal(*shape), (128, 128))
    count = math.ceil(ROTATION_BYTES / data.numel())
    return [Quantized(data, scale)] + [
        Quantized(data.clone(), scale.clone()) for _ in range(count - 1)
    ]


def exact_product(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> Tensor:
    return dg_aot.dequantize(a).double() @ dg_aot.dequantize(b).double().T
