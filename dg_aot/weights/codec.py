"""What each prepared format supplies: the way from a checkpoint's bytes to the kernels', and back.

A codec works on a piece of a stack, whole rows of one or more matrices, and never waits for the
device. A checkpoint's `data` is uint8 `[E, N, bytes]`, and its `scale` `[E, N, groups]`, as uint8
where a scale is one byte.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from dg_aot.formats import BF16, FP16, NARROW_BLOCK, UNIT_K, UNIT_ROWS, Format
from dg_aot.sizes import ceil_div

GROUP = NARROW_BLOCK
"""The weights of a row that share a scale in an MX checkpoint."""
E8M0_NAN, E8M0_BIAS = 255, 127
E2M1_TYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
TOKEN_TYPES = {torch.bfloat16: BF16, torch.float16: FP16}
"""The floats that kernels can multiply as they are."""
VALUE_BYTES = UNIT_ROWS * UNIT_K // 2
"""The part of a unit that comes ahead of its scales."""
_QUIET_NAN = 0x7FC00000


class Packed(NamedTuple):
    values: Tensor
    row_scales: Tensor | None
    """None where they are the global scale."""
    is_lost: Tensor
    """For each group, whether `unpack` cannot give its bytes back."""
    rounded: Tensor
    """For each group, how many of its weights changed their value."""


class Codec(ABC):
    name: str
    """Operators take it as their weights' format, and saved weights and programs store it."""
    checkpoint_format: str
    activations: str = "fp8"
    """With `checkpoint_format`, what `prepare_weights` is asked for."""
    format: Format
    """That of its kernels. Where tokens are floats, it is the one for BF16."""
    formats: Mapping[torch.dtype, Format] = MappingProxyType({})
    """For each type of float tokens that it takes."""
    group: int = GROUP
    """The weights of a row that share a scale in the checkpoint."""
    dtype: torch.dtype
    """The type of the prepared values."""
    data_types: tuple[torch.dtype, ...]
    """The types in which checkpoints hold the values."""
    scale_types: tuple[torch.dtype, ...] = (torch.uint8, torch.float8_e8m0fnu)
    has_global_scale: bool = False
    scale_rows: tuple[int, ...] = (1,)
    """How many rows may share a scale in a checkpoint."""
    keeps_scales: bool = False
    """Whether `unpack` needs the checkpoint's scales."""

    @property
    def widens_tokens(self) -> bool:
        """Whether it takes FP8 tokens, but its kernels multiply floats."""
        return self.activations == "fp8" and self.format.has_float_tokens

    @property
    def group_bytes(self) -> int:
        return self.group * self.format.value_type.bits // 8

    @abstractmethod
    def empty(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Memory for the values of weights `[..., N, K]`."""

    @abstractmethod
    def rows(self, values: Tensor, start: int, stop: int) -> Tensor:
        """A view of these rows' values. `start` is a multiple of 32."""

    @abstractmethod
    def pack(self, data: Tensor, scale: Tensor) -> Packed: ...

    @abstractmethod
    def unpack(
        self, values: Tensor, row_scales: Tensor, k: int, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The checkpoint's data and scale, but for the groups that `pack` reported as lost."""

    @abstractmethod
    def widen(self, values: Tensor, row_scales: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """FP32 values `[..., N, K]`, and the finite row scales by which they are the weights."""

    def widen_as(
        self, dtype: torch.dtype, values: Tensor, row_scales: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        """As `widen`, but the values are those that kernels multiply tokens of this type by."""
        return self.widen(values, row_scales, k)


class UnitCodec(Codec):
    """The base of the formats with `Packing.FRAGMENTS`."""

    dtype = torch.uint8
    unit_bytes: int

    def empty(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        *lead, n, k = shape
        units = ceil_div(k, UNIT_K), ceil_div(n, UNIT_ROWS), self.unit_bytes
        return torch.empty((*lead, *units), dtype=torch.uint8, device=device)

    def rows(self, values: Tensor, start: int, stop: int) -> Tensor:
        return values[..., start // UNIT_ROWS : ceil_div(stop, UNIT_ROWS), :]


def power_of_two(exponent: Tensor) -> Tensor:
    """FP32 for int32 exponents from -149 to 127, exact on every device."""
    subnormal = 1 << (exponent + 149).clamp(max=22)
    return torch.where(exponent < -126, subnormal, (exponent + 127) << 23).view(torch.float32)


def exponent_of(power: Tensor) -> Tensor:
    """The inverse of `power_of_two`."""
    bits = power.view(torch.int32)
    subnormal = (bits.float().view(torch.int32) >> 23) - (127 + 149)
    return torch.where(bits < 1 << 23, subnormal, (bits >> 23) - 127)


def row_scales_of(exponents: Tensor, bias: int, is_nan: Tensor) -> Tensor:
    """2^(exponent - bias), or a NaN that keeps the exponent in its low bits."""
    bits = power_of_two(exponents - bias).view(torch.int32)
    return torch.where(is_nan, exponents | _QUIET_NAN, bits).view(torch.float32)


def row_exponents(row_scales: Tensor, bias: int) -> Tensor:
    """The inverse of `row_scales_of`."""
    in_nan = row_scales.view(torch.int32) & 0x1FF
    return torch.where(row_scales.isnan(), in_nan, exponent_of(row_scales) + bias)


def swap_bits(words: Tensor, swaps: tuple[tuple[int, int], ...]) -> Tensor:
    """Each swap exchanges the bits of a mask with those so many places up, in place."""
    for mask, places in swaps:
        differing = (words >> places).bitwise_xor_(words).bitwise_and_(mask)
        words.bitwise_xor_(differing.mul_(1 + (1 << places)))
    return words


def has_magnitudes(groups: Tensor) -> Tensor:
    """For each group of E2M1 bytes, whether any of its values is not zero."""
    return (groups & 0x77).amax(-1) != 0


def e2m1_values(groups: Tensor) -> Tensor:
    """FP32, two for each byte. Nothing comes from the host, which a graph could not capture."""
    codes = torch.arange(256, dtype=torch.int32, device=groups.device)
    nibbles = torch.stack([codes & 15, codes >> 4], -1)
    # At the foot of FP16's exponent, a magnitude's three bits read as 2^-14 times its value.
    magnitudes = ((nibbles & 7) << 9).short().view(torch.float16).float() * 2**14
    return look_up(torch.where(nibbles < 8, magnitudes, -magnitudes), groups).flatten(-2)


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, with no 64-bit copy of the index."""
    return table.index_select(0, index.int().flatten()).view(*index.shape, *table.shape[1:])
