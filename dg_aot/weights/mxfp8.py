"""MXFP8 as the kernels read it: plain E4M3 `[..., N, K]`, with an FP32 scale for each row.

Zeros pad each row to a multiple of 128 bytes, from which TMA loads fastest. They are part of the
tensor's shape, since `torch.export.save` misplaces the rows of a GPU's strided view.

The row's scale is the least power of two at which its largest weight fits, and the E8M0 scales are
folded into the values. Only those that become subnormal round. A NaN scale gives NaN values.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from dg_aot.formats import MXFP8, SCALE_BLOCK
from dg_aot.sizes import round_up
from dg_aot.weights.codec import (
    E8M0_BIAS,
    E8M0_NAN,
    GROUP,
    Codec,
    Packed,
    exponent_of,
    look_up,
    power_of_two,
)

_FP8, _NAN = torch.float8_e4m3fn, 0x7F
_REACH = 19  # so many octaves take any value out of E4M3's range


class Mxfp8(Codec):
    name = checkpoint_format = MXFP8.name
    format, dtype = MXFP8, _FP8
    data_types = (_FP8, torch.uint8, torch.int8)
    scale_rows = (1, GROUP)
    keeps_scales = True

    def empty(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        padded = *shape[:-1], round_up(shape[-1], SCALE_BLOCK)
        return torch.empty(padded, dtype=_FP8, device=device)

    def rows(self, values: Tensor, start: int, stop: int) -> Tensor:
        return values[..., start:stop, :]

    def pack(self, data: Tensor, scale: Tensor) -> Packed:
        groups, is_nan = data.unflatten(-1, (-1, GROUP)), scale == E8M0_NAN
        moved, changes, room = _tables(data.device)
        # Adding 1 turns a NaN into the least.
        largest = ((groups + 1) & _NAN).amax(-1)
        needed = (scale - look_up(room, largest)).masked_fill(is_nan, 0)
        base = needed.amax(-1, keepdim=True).clamp(min=0)
        index = _index(groups, scale - base)
        values = look_up(moved, index).masked_fill_(is_nan[..., None], _NAN)
        rounded = look_up(changes, index).sum(-1, dtype=torch.uint8).masked_fill(is_nan, 0)
        row_scales = power_of_two(base - E8M0_BIAS)
        padded = pad(values.flatten(-2), (0, -data.shape[-1] % SCALE_BLOCK))
        return Packed(padded.view(_FP8), row_scales, is_nan | (rounded > 0), rounded)

    def unpack(
        self, values: Tensor, row_scales: Tensor, k: int, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        assert scale is not None
        groups = values[..., :k].view(torch.uint8).unflatten(-1, (-1, GROUP))
        index = _index(groups, exponent_of(row_scales) + E8M0_BIAS - scale)
        return look_up(_tables(values.device)[0], index).flatten(-2), scale

    def widen(self, values: Tensor, row_scales: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return values[..., :k].float(), row_scales


def _index(groups: Tensor, octaves: Tensor) -> Tensor:
    return groups + 256 * (octaves.clamp(-_REACH, _REACH) + _REACH)[..., None]


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """At `_index`: a byte moved by so many octaves, and whether that rounds it. Then, at a
    magnitude plus 1, the octaves by which it can rise."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    octaves = torch.arange(-_REACH, _REACH + 1, dtype=torch.int32, device="cpu")
    wanted = codes.view(_FP8).float() * power_of_two(octaves)[:, None]
    moved, is_nan = wanted.clamp(-448, 448).to(_FP8), wanted.isnan()
    changes = (moved.float() != wanted) & ~is_nan
    room = (wanted[_REACH + 1 :, :128] <= 448).sum(0, dtype=torch.int32).roll(1)
    room[:2] = 256  # neither a NaN nor a zero asks anything of the row's scale
    tables = torch.where(is_nan, codes, moved.view(torch.uint8)), changes.byte(), room
    first, second, third = (table.flatten().to(device) for table in tables)
    return first, second, third
