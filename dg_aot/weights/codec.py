"""What each prepared format supplies: the way from a checkpoint's bytes to the kernels', and back.

A codec works on a piece of a stack, whole rows of one or more matrices, and never waits for the
device. A checkpoint's `data` is uint8 `[E, N, bytes]`, and its `scale` uint8 `[E, N, K / 32]`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from dg_aot.formats import NARROW_BLOCK, Format

GROUP = NARROW_BLOCK
"""The weights of a row that share a scale in the checkpoint."""
E8M0_NAN, E8M0_BIAS = 255, 127


class Packed(NamedTuple):
    values: Tensor
    row_scales: Tensor
    is_lost: Tensor
    """For each group, whether `unpack` cannot give its bytes back."""
    rounded: Tensor
    """For each group, how many of its weights changed their value."""


class Codec(ABC):
    format: Format
    dtype: torch.dtype
    """The type of the prepared values."""
    data_types: tuple[torch.dtype, ...]
    """The types in which checkpoints hold the values."""
    scale_rows: tuple[int, ...] = (1,)
    """How many rows may share a scale in a checkpoint."""
    keeps_scales: bool = False
    """Whether `unpack` needs the checkpoint's scales."""

    @property
    def group_bytes(self) -> int:
        return GROUP * self.format.value_type.bits // 8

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


def power_of_two(exponent: Tensor) -> Tensor:
    """FP32 for int32 exponents from -149 to 127, exact on every device."""
    subnormal = 1 << (exponent + 149).clamp(max=22)
    return torch.where(exponent < -126, subnormal, (exponent + 127) << 23).view(torch.float32)


def exponent_of(power: Tensor) -> Tensor:
    """The inverse of `power_of_two`."""
    bits = power.view(torch.int32)
    subnormal = (bits.float().view(torch.int32) >> 23) - (127 + 149)
    return torch.where(bits < 1 << 23, subnormal, (bits >> 23) - 127)


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, with no 64-bit copy of the index."""
    return table.index_select(0, index.int().flatten()).view(*index.shape, *table.shape[1:])
