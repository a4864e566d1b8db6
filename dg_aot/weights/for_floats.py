"""The scales of MXFP4, NVFP4 and INT4 weights that multiply BF16 or FP16 tokens.

units.py has the values' layout. The codes below are a unit's last bytes, where g is a row from 0 to
7. Each codec's `widen_as` rounds the weights as the kernels for that type of tokens do.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.formats import UNIT_K
from dg_aot.weights.codec import (
    E2M1_TYPES,
    E8M0_BIAS,
    E8M0_NAN,
    Packed,
    e2m1_values,
    has_magnitudes,
    power_of_two,
    row_exponents,
    row_scales_of,
)
from dg_aot.weights.units import FloatCodec

_FP8 = torch.float8_e4m3fn


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    return values.mul_(scales[..., None]).flatten(-2)


class Mxfp4ForFloats(FloatCodec):
    """Word g has a byte for each of the two groups of row g, and then for those of row g + 8.

    The byte is 254 for the row's largest scale, which is also its FP32 scale, and falls by one for
    each octave below. Where a group's magnitudes are all zero, or its scale is NaN, the byte is the
    checkpoint's own.
    """

    checkpoint_format, data_types, code_shape = "mxfp4", E2M1_TYPES, (1, 2)
    _TOP = 254

    def pack(self, data: Tensor, scale: Tensor) -> Packed:
        groups, is_nan = data.unflatten(-1, (-1, self.group_bytes)), scale == E8M0_NAN
        counts = has_magnitudes(groups) & ~is_nan
        base = (scale * counts).amax(-1, keepdim=True).int()
        units = self.to_units(groups, scale + (self._TOP - base) * counts)
        row_scales = row_scales_of(base, E8M0_BIAS, is_nan.any(-1, keepdim=True))
        return Packed(units, row_scales, torch.zeros_like(counts), torch.zeros_like(scale))

    def unpack(
        self, values: Tensor, row_scales: Tensor, k: int, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        groups, codes = self.from_units(values, row_scales.shape[-2], k)
        counts = has_magnitudes(groups) & (codes != E8M0_NAN)
        scale = codes + (row_exponents(row_scales, E8M0_BIAS) - self._TOP) * counts
        return groups.flatten(-2), scale.byte()

    def widen(self, values: Tensor, row_scales: Tensor, k: int) -> tuple[Tensor, Tensor]:
        data, scale = self.unpack(values, row_scales, k, None)
        factors = power_of_two(scale.int() - E8M0_BIAS).masked_fill(scale == E8M0_NAN, torch.nan)
        wide = e2m1_values(data.unflatten(-1, (-1, self.group_bytes)))
        return _scaled(wide, factors), torch.ones_like(row_scales)

    def widen_as(
        self, dtype: torch.dtype, values: Tensor, row_scales: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        groups, codes = self.from_units(values, row_scales.shape[-2], k)
        factors = power_of_two((codes - (self._TOP - 1)).clamp(min=-149))
        return _scaled(e2m1_values(groups), factors).to(dtype), row_scales / 2


class Nvfp4(FloatCodec):
    """Word 2 g + h has a byte for groups 2 h and 2 h + 1 of row g, and then for those of row g + 8.

    The byte 8 e + m is the scale (1 + m / 8) 2^(e - 22), and 255 is NaN. It has no sign, so a
    negative scale flips the group's values. A zero scale clears them, and has the byte 0. The row's
    FP32 scale is the global one.
    """

    checkpoint_format, data_types, code_shape = "nvfp4", E2M1_TYPES, (2, 2)
    group, scale_types, has_global_scale = 16, (_FP8, torch.uint8), True
    _NAN, _FP32_OFFSET = 255, 8 * (127 - 22)

    def pack(self, data: Tensor, scale: Tensor) -> Packed:
        groups = data.unflatten(-1, (-1, self.group_bytes))
        size, sign = scale & 0x7F, scale >> 7
        codes = (size.view(_FP8).float().view(torch.int32) >> 20) - self._FP32_OFFSET
        codes = codes.clamp(0, self._NAN).masked_fill(size == 0x7F, self._NAN)
        is_lost = (sign != 0) | (size == 0) & has_magnitudes(groups)
        groups = (groups ^ (sign * 0x88)[..., None]) & (size.bool().byte() * 0x77 | 0x88)[..., None]
        return Packed(self.to_units(groups, codes), None, is_lost, torch.zeros_like(scale))

    def unpack(
        self, values: Tensor, row_scales: Tensor, k: int, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        groups, codes = self.from_units(values, row_scales.shape[-2], k)
        return groups.flatten(-2), self._scales(codes).to(_FP8).view(torch.uint8)

    def widen(self, values: Tensor, row_scales: Tensor, k: int) -> tuple[Tensor, Tensor]:
        groups, codes = self.from_units(values, row_scales.shape[-2], k)
        return _scaled(e2m1_values(groups), self._scales(codes)), row_scales

    def _scales(self, codes: Tensor) -> Tensor:
        scales = (codes + self._FP32_OFFSET << 20).view(torch.float32) * (codes != 0)
        return scales.masked_fill(codes == self._NAN, torch.nan)


class Int4(FloatCodec):
    """Word g has 16 bits for row g, and then for row g + 8. With groups of 32, word 8 + g has those
    of the unit's second group. Both units of a group of 128 have its code.

    The row's FP32 scale is the greatest power of two within its largest scale. A group's scale is
    that times ±(1 + f / 1024) 2^(e - 29). With t = 1024 e + f + 4, the code has the sign in bit 15,
    t's low three bits from bit 12, and the rest of t from bit 0, which so is rounded to BF16.

    A group that would fall below e = 1 is rounded. A zero scale clears the values, and has e = 0. A
    scale that is not finite has e = 31, and makes the row's scale NaN.

    The same units serve FP8 tokens, which are widened first.
    """

    checkpoint_format, data_types = "int4", (torch.uint8, torch.int32)
    scale_types = (torch.bfloat16, torch.float16)
    code_type, code_order, zeros = torch.int16, (2, 1, 0, 3), (0x88, 0x4000)
    _ROW_BIAS, _FP32_OFFSET, _NAN, _LEAST = 149, 127 - 29 << 10, 31 << 10, 2.0**-28

    def __init__(self, group: int, activations: str) -> None:
        self.group, self.code_shape = group, (max(UNIT_K // group, 1), 1)
        super().__init__()
        self.name, self.activations = f"int4-g{group}-{activations}", activations

    def pack(self, data: Tensor, scale: Tensor) -> Packed:
        groups, is_finite = data.unflatten(-1, (-1, self.group_bytes)), scale.isfinite()
        size = scale.float().abs().where(is_finite, 0)
        exponent = torch.frexp(size.amax(-1, keepdim=True))[1] - 1
        ratio = (size / power_of_two(exponent)).clamp(min=2.0**-64) * (size != 0)  # none vanishes
        is_low = is_finite & (ratio < self._LEAST)
        sign = scale.view(torch.int16) < 0  # on a GPU, `signbit` loses that of an FP16 NaN
        is_lost, rounded = ~is_finite, torch.zeros_like(scale, dtype=torch.uint8)
        if data.device.type != "cpu" or is_low.any():
            is_lost |= is_low & ((size != 0) | sign | (groups != self.zeros[0]).any(-1))
            wanted = _integers(groups) * (ratio / self._LEAST).where(is_low, 1)[..., None]
            nearest = wanted.round()
            rounded = (nearest != wanted).sum(-1, dtype=torch.uint8)
            nibbles = nearest.add_(8).byte()
            groups = nibbles[..., ::2] | nibbles[..., 1::2] << 4
        fields = (ratio.clamp(min=self._LEAST).view(torch.int32) >> 13) - self._FP32_OFFSET
        t = (fields * (size != 0)).where(is_finite, self._NAN) + 4
        codes = (t & 7) << 12 | t >> 3 | -(1 << 15) * sign.int()
        has_nan = ~is_finite.all(-1, keepdim=True)
        row_scales = row_scales_of(exponent + self._ROW_BIAS, self._ROW_BIAS, has_nan)
        return Packed(self.to_units(groups, codes), row_scales, is_lost, rounded)

    def unpack(
        self, values: Tensor, row_scales: Tensor, k: int, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        groups, codes = self.from_units(values, row_scales.shape[-2], k)
        return groups.flatten(-2), self._ratios(codes) * self._finite(row_scales)

    def widen(self, values: Tensor, row_scales: Tensor, k: int) -> tuple[Tensor, Tensor]:
        groups, codes = self.from_units(values, row_scales.shape[-2], k)
        return _scaled(_integers(groups), self._ratios(codes)), self._finite(row_scales)

    def widen_as(
        self, dtype: torch.dtype, values: Tensor, row_scales: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        groups, codes = self.from_units(values, row_scales.shape[-2], k)
        lift = 1
        if dtype == torch.bfloat16:
            codes = codes & ~0x7000 | self.zeros[1]  # drops t's low bits, and then the 4
        else:
            lift = 1 << 12  # as far as FP16's range lets the largest weight go
        factors = (self._ratios(codes) * lift).to(dtype)
        return _scaled(_integers(groups), factors).to(dtype), row_scales / lift

    def _ratios(self, codes: Tensor) -> Tensor:
        fields = ((codes & 0xFFF) << 3 | codes >> 12 & 7) - 4
        sizes = (fields + self._FP32_OFFSET << 13).view(torch.float32) * (fields != 0)
        return sizes.masked_fill(fields == self._NAN, torch.nan).copysign(codes)

    def _finite(self, row_scales: Tensor) -> Tensor:
        return power_of_two(row_exponents(row_scales, self._ROW_BIAS) - self._ROW_BIAS)


def _integers(groups: Tensor) -> Tensor:
    return torch.stack([groups & 15, groups >> 4], -1).flatten(-2).float().sub_(8)
