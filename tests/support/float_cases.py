"""Checkpoints of 4-bit weights for float tokens, and their values in FP64 by definition."""

import math
from typing import NamedTuple

import torch

import dg_aot
from support import FP8
from support.mx_cases import MAGNITUDES


class Kind(NamedTuple):
    format: str
    group: int
    scale_type: torch.dtype

    def __str__(self):
        return f"{self.format}-g{self.group}"


MXFP4, NVFP4 = Kind("mxfp4", 32, torch.uint8), Kind("nvfp4", 16, FP8)
INT4 = Kind("int4", 32, torch.bfloat16)
KINDS = (MXFP4, NVFP4, INT4, Kind("int4", 64, torch.bfloat16), Kind("int4", 128, torch.float16))
TOKEN_TYPES = (torch.bfloat16, torch.float16)


class Checkpoint(NamedTuple):
    data: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor | None
    format: str

    def prepared(self, **options):
        options = {"activations": "float", "global_scale": self.global_scale} | options
        return dg_aot.prepare_weights(self.data, self.scale, self.format, **options)

    def nibbles(self):
        codes = self.data.view(torch.uint8).long()
        return torch.stack([codes % 16, codes // 16], -1).flatten(-2)

    def values(self):
        nibbles, scale = self.nibbles(), self.scale.double()
        if self.format == "int4":
            values, scale = nibbles.double() - 8, scale.where(scale.isfinite(), math.nan)
        else:
            values = scale.new_tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)])[nibbles]
        if self.format == "mxfp4":
            powers = [*(math.ldexp(1, e - 127) for e in range(255)), math.nan]
            scale = scale.new_tensor(powers)[self.scale.long()]
        if self.format == "nvfp4":
            scale = scale * self.global_scale[..., None]
        return values * scale.repeat_interleave(values.shape[-1] // scale.shape[-1], -1)


def checkpoint(kind, *shape):
    """Weights whose rows have norms near 1, and whose scales differ by row and by group. Some of
    INT4's are negative."""
    *rows, k = shape
    data = torch.randint(256, (*rows, k // 2), dtype=torch.uint8)
    octaves = 4 * torch.rand(*rows, k // kind.group) + torch.rand(*rows, 1) - 3
    sizes, global_scale = 2**octaves / (4 * math.sqrt(k)), None
    if kind.format == "mxfp4":
        sizes = sizes.log2().round() + 127
    elif kind.format == "nvfp4":
        global_scale = (1 + torch.rand(rows)) / (100 * math.sqrt(k))
        sizes = sizes / global_scale[..., None]
    else:
        sizes = sizes * (torch.rand(sizes.shape) - 0.2).sign()
    return Checkpoint(data, sizes.to(kind.scale_type), global_scale, kind.format)


def wild(kind, *shape):
    """Any bytes at all, with groups of zeros, and scales that are zero, tiny, negative or NaN."""
    stored = checkpoint(kind, *shape)
    groups, scale = stored.data.unflatten(-1, (-1, kind.group // 2)), stored.scale
    groups[torch.rand(scale.shape) < 0.2] = 0x88
    bits = scale.view(torch.uint8 if scale.element_size() == 1 else torch.int16)
    anything = torch.randint(1 << 16, bits.shape).to(bits.dtype)
    bits.copy_(bits.where(torch.rand(*bits.shape[:-1], 1) < 0.3, anything))
    bits[torch.rand(bits.shape) < 0.1] = 0
    return stored


def weights(kind, *shape):
    """Prepared weights, and the checkpoint's values."""
    stored = checkpoint(kind, *shape)
    return stored.prepared(), stored.values()


def whole_groups(kind, size):
    return -(-size // kind.group) * kind.group
