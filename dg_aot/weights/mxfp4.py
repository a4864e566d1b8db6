"""MXFP4 as the kernels read it: uint8 `[..., K / 64, N / 16, 544]`, padded with zeros.

A unit of 544 bytes holds 16 rows by 64 of K. It starts with 4 words for each of a warp's 32 lanes.
Word w of lane 4 g + t has 8 weights of row g + 8 (w % 2) and of the unit's group w // 2: v[0..3]
from place 4 t of the group, and v[4..7] from 16 + 4 t. Nibble i has the magnitude of v[i]. Bit
8 i + 7 is the sign of v[i], and bit 8 i + 3 that of v[4 + i].

Byte 512 + 4 g + w is 4 E for that word's group. Kernels widen to E5M2, with the exponent field E
for the magnitude 0.5. E is 27 for the row's largest scale, the base, and a group that would fall
below 1 is rounded. The row's FP32 scale is 2^(base - 140).

Where a group's magnitudes are all zero, or its scale is NaN, the byte is the checkpoint's own. A
NaN scale makes the row's scale NaN, with the base in its low byte.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from dg_aot.formats import MXFP4, UNIT_BYTES, UNIT_ROWS
from dg_aot.sizes import ceil_div
from dg_aot.weights.codec import (
    E2M1_TYPES,
    E8M0_BIAS,
    E8M0_NAN,
    GROUP,
    VALUE_BYTES,
    Packed,
    UnitCodec,
    e2m1_values,
    has_magnitudes,
    look_up,
    power_of_two,
    row_exponents,
    row_scales_of,
    swap_bits,
)

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_TOP_FIELD = 27
_ROW_BIAS = E8M0_BIAS + 13  # at the top field, the magnitude 1 widens to 2^13
_MOST_OCTAVES = 5  # so far down, every magnitude rounds to zero
# Together they shuffle the signs.
_SIGN_SWAPS = ((0x00008888, 16), (0x00008800, 8), (0x00800080, 4))


class Mxfp4(UnitCodec):
    name = checkpoint_format = MXFP4.name
    format, data_types, unit_bytes = MXFP4, E2M1_TYPES, UNIT_BYTES

    def pack(self, data: Tensor, scale: Tensor) -> Packed:
        groups = data.unflatten(-1, (-1, self.group_bytes))
        is_nan = scale == E8M0_NAN
        counts = has_magnitudes(groups) & ~is_nan
        base = (scale * counts).amax(-1, keepdim=True).int()
        field = scale - base + _TOP_FIELD
        octaves = (1 - field).clamp(0, _MOST_OCTAVES) * counts
        is_lost, rounded = octaves > 0, torch.zeros_like(scale)
        if data.device.type != "cpu" or is_lost.any():
            lowered, changes = _rounding(data.device)
            index = groups + 256 * octaves[..., None]
            groups, rounded = (
                look_up(lowered, index),
                look_up(changes, index).sum(-1, dtype=torch.uint8),
            )
        fields = torch.where(counts, 4 * field.clamp(min=1), scale).byte()
        row_scales = row_scales_of(base, _ROW_BIAS, is_nan.any(-1, keepdim=True))
        return Packed(_to_units(groups, fields), row_scales, is_lost, rounded)

    def unpack(
        self, values: Tensor, row_scales: Tensor, k: int, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        groups, fields = _from_units(values, row_scales.shape[-2], k)
        counts = has_magnitudes(groups) & (fields != E8M0_NAN)
        exponents = fields // 4 + (row_exponents(row_scales, _ROW_BIAS) - _TOP_FIELD)
        return groups.flatten(-2), torch.where(counts, exponents, fields).byte()

    def widen(self, values: Tensor, row_scales: Tensor, k: int) -> tuple[Tensor, Tensor]:
        groups, fields = _from_units(values, row_scales.shape[-2], k)
        factors = power_of_two(fields.int() // 4 - 14).masked_fill(fields == E8M0_NAN, torch.nan)
        wide = e2m1_values(groups).mul_(factors[..., None])
        return wide.flatten(-2), power_of_two(row_exponents(row_scales, _ROW_BIAS) - _ROW_BIAS)


def _to_units(groups: Tensor, fields: Tensor) -> Tensor:
    """From `[E, N, K / 32, 16]` and `[E, N, K / 32]`."""
    count, n, width = fields.shape
    padding = 0, width % 2, 0, -n % UNIT_ROWS
    if any(padding):
        groups, fields = pad(groups, (0, 0, *padding)), pad(fields, padding)
    down, across = ceil_div(n, UNIT_ROWS), ceil_div(width, 2)
    sizes = count, down, 2, 8, across, 2
    # The last two sizes are a group's halves, and t. An int16 is four weights.
    quads = groups.clone(memory_format=torch.contiguous_format).view(torch.int16).view(*sizes, 2, 4)
    words = quads.permute(0, 4, 1, 3, 7, 5, 2, 6).reshape(count, across, down, -1).view(torch.int32)
    tail = fields.reshape(sizes).permute(0, 4, 1, 3, 5, 2).reshape(count, across, down, -1)
    return torch.cat([swap_bits(words, _SIGN_SWAPS).view(torch.uint8), tail], -1)


def _from_units(units: Tensor, n: int, k: int) -> tuple[Tensor, Tensor]:
    *lead, across, down, _ = units.shape
    words = units[..., :VALUE_BYTES].clone(memory_format=torch.contiguous_format).view(torch.int32)
    quads = swap_bits(words, _SIGN_SWAPS[::-1]).view(torch.int16)
    quads = quads.view(-1, across, down, 8, 4, 2, 2, 2).permute(0, 2, 6, 3, 1, 5, 7, 4)
    tail = units[..., VALUE_BYTES:].reshape(-1, across, down, 8, 2, 2).permute(0, 2, 5, 3, 1, 4)
    sizes = *lead, down * UNIT_ROWS, 2 * across
    groups, fields = quads.reshape(*sizes, 8).view(torch.uint8), tail.reshape(sizes)
    return groups[..., :n, : k // GROUP, :], fields[..., :n, : k // GROUP]


@cache
def _rounding(device: torch.device) -> tuple[Tensor, Tensor]:
    """At 256 * octaves + byte: that byte so far down, and how many of its two values round."""
    entries = []
    for octaves in range(_MOST_OCTAVES + 1):
        nibbles = [_lowered(nibble, octaves) for nibble in range(16)]
        entries += [(low | high << 4, a + b) for high, a in nibbles for low, b in nibbles]
    lowered, changes = torch.tensor(entries, dtype=torch.uint8, device=device).T.contiguous()
    return lowered, changes


def _lowered(nibble: int, octaves: int) -> tuple[int, int]:
    wanted = _MAGNITUDES[nibble & 7] / 2**octaves
    nearest = min(range(8), key=lambda code: (abs(_MAGNITUDES[code] - wanted), code % 2))
    return nibble & 8 | nearest, int(_MAGNITUDES[nearest] != wanted)
