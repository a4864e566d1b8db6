"""MXFP4 and MXFP8 checkpoints, and their values in FP64 by the formats' own definitions."""

import math
from typing import NamedTuple

import torch

import dg_aot

FORMATS = ("mxfp4", "mxfp8")
MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Checkpoint(NamedTuple):
    data: torch.Tensor
    scale: torch.Tensor
    format: str

    def prepared(self, **options):
        return dg_aot.prepare_weights(*self, activations="fp8", **options)

    def values(self):
        codes = self.data.view(torch.uint8).long()
        if self.format == "mxfp4":
            table = [*MAGNITUDES, *(-each for each in MAGNITUDES)]
            codes = torch.stack([codes % 16, codes // 16], -1).flatten(-2)
        else:
            table = [_e4m3(code) for code in range(256)]
        powers = [*(math.ldexp(1, e - 127) for e in range(255)), math.nan]
        table, powers = (codes.new_tensor(each, dtype=torch.float64) for each in (table, powers))
        scale = powers[self.scale.view(torch.uint8).long()].repeat_interleave(32, -1)
        if scale.shape != codes.shape:
            scale = scale.repeat_interleave(32, -2)[..., : codes.shape[-2], :]
        return table[codes] * scale


def _e4m3(code):
    exponent, fraction = code >> 3 & 15, code & 7
    size = math.ldexp(8 + fraction, exponent - 10) if exponent else math.ldexp(fraction, -9)
    return math.nan if code & 127 == 127 else -size if code & 128 else size


def checkpoint(format, *shape, scale_rows=1):
    """Weights whose rows have norms near 1, and whose scales differ by row and by group."""
    *lead, n, k = shape
    if format == "mxfp4":
        data, size = torch.randint(256, (*lead, n, k // 2), dtype=torch.uint8), 3
    else:
        data, size = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn), 100
    rows, top = -(-n // scale_rows), 127 - round(math.log2(size * math.sqrt(k)))
    scale = top + torch.randint(-2, 2, (*lead, rows, k // 32)) + torch.randint(2, (*lead, rows, 1))
    return Checkpoint(data, scale.byte(), format)


def weights(format, *shape):
    """Prepared weights, and the checkpoint's values."""
    stored = checkpoint(format, *shape)
    return stored.prepared(), stored.values()


def same_values(result, expected):
    return result.shape == expected.shape and bool(
        ((result == expected) | result.isnan() & expected.isnan()).all()
    )


def gated(wide, activation="silu", limit=None):
    if activation == "relu2":
        return wide.clamp(min=0) ** 2
    limit = limit or (7 if activation == "swiglu_oai" else math.inf)
    gate, up = wide.chunk(2, -1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu_oai":
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    if activation == "situ":
        return 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
    if activation == "gelu_tanh":
        return gate / 2 * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) * up
    return gate * gate.sigmoid() * up
