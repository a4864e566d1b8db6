"""4-bit weights for BF16 and FP16 tokens: uint8 `[..., K / 64, N / 16, a unit's bytes]`.

A unit holds 16 rows by 64 of K, and is padded with zero weights. It starts with 4 words for each of
a warp's 32 lanes. Word w of lane 4 g + t fills the four registers of one instruction. Register
2 h + r has two weights of row g + 8 r, from place 16 w + 8 h + 2 t of the unit. The word's low half
holds the first weight of each register, and its high half the second.

The codes of the groups' scales follow at byte 512. Each format has its own, in for_floats.py.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from dg_aot.formats import E2M1, FLOAT_TOKEN_FORMATS, UNIT_K, UNIT_ROWS
from dg_aot.sizes import ceil_div
from dg_aot.weights.codec import TOKEN_TYPES, VALUE_BYTES, UnitCodec, swap_bits

_BOTH_HALVES = 0x10001
# Together they take the low nibbles of a word's four bytes to its low half.
_NIBBLE_SWAPS = ((0x00F000F0, 4), (0x0000FF00, 8))
# The runs of bits in four E2M1 nibbles: where each starts, its length, and where kernels read it.
_E2M1_RUNS = (
    *((3, 1, 15), (0, 3, 6)),
    *((7, 1, 12), (4, 3, 3)),
    *((11, 1, 9), (8, 3, 0)),
    *((15, 1, 14), (12, 1, 13), (13, 2, 10)),
)


def _recoded_e2m1(words: Tensor, is_undone: bool) -> Tensor:
    """From four nibbles in each half of a word to the 16 bits that kernels decode, or back.

    The last nibble's sign is first subtracted from its two exponent bits, modulo 4.
    """

    def with_signs_added(words: Tensor, times: int) -> Tensor:
        exponents = words >> 13 & 3 * _BOTH_HALVES
        sums = exponents + times * (words >> 15 & _BOTH_HALVES) & 3 * _BOTH_HALVES
        return words ^ (exponents ^ sums) << 13

    words = words if is_undone else with_signs_added(words, 3)
    moved = torch.zeros_like(words)
    for run in _E2M1_RUNS:
        source, length, target = run[::-1] if is_undone else run
        moved |= (words >> source & ((1 << length) - 1) * _BOTH_HALVES) << target
    return with_signs_added(moved, 1) if is_undone else moved


class FloatCodec(UnitCodec):
    """Moves a format's values and the codes of its scales into units, and out of them."""

    activations = "float"
    code_type: torch.dtype = torch.uint8
    code_shape: tuple[int, int]
    """A row's codes in one unit: the words that they lie in, and how many lie in each."""
    code_order: tuple[int, ...] = (1, 2, 0, 3)
    """The order in memory of a row's r, its g, and those two."""
    zeros: tuple[int, int] = (0, 0)
    """A byte of zero weights, and a code that goes with it."""

    def __init__(self) -> None:
        self.formats = {
            dtype: FLOAT_TOKEN_FORMATS[self.checkpoint_format, kind]
            for dtype, kind in TOKEN_TYPES.items()
        }
        self.format, self.name = self.formats[torch.bfloat16], f"{self.checkpoint_format}-float"
        row_bytes = self.code_shape[0] * self.code_shape[1] * self.code_type.itemsize
        self.unit_bytes = VALUE_BYTES + UNIT_ROWS * row_bytes

    def to_units(self, groups: Tensor, codes: Tensor) -> Tensor:
        """From bytes `[E, N, groups, a group's bytes]`, and codes `[E, N, groups]`."""
        data, codes = groups.flatten(-2), codes.to(self.code_type)
        if self.group > UNIT_K:
            codes = codes.repeat_interleave(self.group // UNIT_K, -1)
        (count, n, row_bytes), (words, each) = data.shape, self.code_shape
        down, across = ceil_div(n, UNIT_ROWS), ceil_div(2 * row_bytes, UNIT_K)
        if n % UNIT_ROWS or 2 * row_bytes % UNIT_K:
            below = 0, -n % UNIT_ROWS
            data = pad(data, (0, -row_bytes % (UNIT_K // 2), *below), value=self.zeros[0])
            codes = pad(codes, (0, -codes.shape[-1] % (words * each), *below), value=self.zeros[1])
        rows, units = (count, down, 2, 8, across), (count, across, down, -1)
        # The last three sizes are w, h and t.
        lanes = data.reshape(*rows, 4, 2, 4).permute(0, 4, 1, 3, 7, 5, 6, 2)
        lanes = lanes.clone(memory_format=torch.contiguous_format).view(units).view(torch.int32)
        lanes = swap_bits(lanes, _NIBBLE_SWAPS)
        if self.format.value_type == E2M1:
            lanes = _recoded_e2m1(lanes, False)
        order = ((2, 3, 5, 6)[place] for place in self.code_order)
        tail = codes.reshape(*rows, words, each).permute(0, 4, 1, *order).contiguous().view(units)
        return torch.cat([lanes.view(torch.uint8), tail.view(torch.uint8)], -1)

    def from_units(self, units: Tensor, n: int, k: int) -> tuple[Tensor, Tensor]:
        """The inverse of `to_units`, with any leading dimensions. The codes come as int32."""
        *lead, across, down, _ = units.shape
        lanes, tail = (
            part.clone(memory_format=torch.contiguous_format)
            for part in units.split(VALUE_BYTES, -1)
        )
        lanes = lanes.view(torch.int32)
        if self.format.value_type == E2M1:
            lanes = _recoded_e2m1(lanes, True)
        lanes = swap_bits(lanes, _NIBBLE_SWAPS[::-1]).view(torch.uint8)
        data = lanes.view(-1, across, down, 8, 4, 4, 2, 2).permute(0, 2, 7, 3, 1, 5, 6, 4)
        sizes = ((2, 8, *self.code_shape)[place] for place in self.code_order)
        r, g, word, each = (3 + self.code_order.index(place) for place in range(4))
        codes = tail.view(self.code_type).view(-1, across, down, *sizes)
        codes = codes.permute(0, 2, r, g, 1, word, each)
        data, codes = (t.reshape(*lead, down * UNIT_ROWS, -1)[..., :n, :] for t in (data, codes))
        codes = codes[..., :: ceil_div(self.group, UNIT_K)][..., : k // self.group]
        return data[..., : k // 2].unflatten(-1, (-1, self.group_bytes)), codes.int()
