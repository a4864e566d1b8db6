"""Rounds floats to a prepared format, as a checkpoint would hold them."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.formats import E2M1, Format
from dg_aot.weights.codec import E8M0_BIAS, E8M0_NAN, GROUP, power_of_two


def to_mx(floats: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """The `data` and `scale` that `prepare_weights` takes.

    Each group gets the least power of two at which its largest value fits, so floats that the
    format can hold keep their values.
    """
    is_narrow = format.value_type == E2M1
    groups = floats.float().contiguous().unflatten(-1, (-1, GROUP))
    largest = groups.abs().amax(-1, keepdim=True)
    fraction, exponent = torch.frexp(largest)
    top, octave = (0.75, 3) if is_narrow else (0.875, 9)  # 6 and 448
    exponent = (exponent - octave + (fraction > top)).clamp(-E8M0_BIAS + 1, E8M0_BIAS - 1)
    values = (groups * power_of_two(-exponent)).nan_to_num(0, 0, 0).flatten(-2)
    scale = (exponent + E8M0_BIAS).where(largest.isfinite(), E8M0_NAN).byte().squeeze(-1)
    if not is_narrow:
        return values.to(torch.float8_e4m3fn), scale
    return _to_e2m1(values), scale


def to_nvfp4(floats: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `data`, `scale` and `global_scale` that `prepare_weights` takes. Each row has its own
    global scale."""
    groups = floats.float().unflatten(-1, (-1, 16))
    needed = groups.abs().amax(-1) / 6
    global_scale = (needed.amax(-1, keepdim=True) / 448).clamp(min=2.0**-126)
    scale = (needed / global_scale).clamp(max=448).to(torch.float8_e4m3fn)
    values = (groups / (scale.float() * global_scale)[..., None]).nan_to_num(0, 0, 0)
    return _to_e2m1(values.clamp(-6, 6).flatten(-2)), scale, global_scale.squeeze(-1)


def to_int4(floats: Tensor, group: int, scale_type: torch.dtype) -> tuple[Tensor, Tensor]:
    """The `data` and `scale` that `prepare_weights` takes. A group's largest value becomes ±7."""
    groups = floats.float().unflatten(-1, (-1, group))
    scale = (groups.abs().amax(-1) / 7).to(scale_type)
    values = (groups / scale[..., None]).nan_to_num(0, 0, 0).round().clamp(-8, 7)
    return _in_pairs((values + 8).byte().flatten(-2)), scale


def _to_e2m1(values: Tensor) -> Tensor:
    size = values.abs()
    octaves = (size >= 2).byte() + (size >= 4).byte()  # each doubles E2M1's step of 0.5
    codes = (size * 2 / (1 << octaves)).round().byte() + 2 * octaves + 8 * (values < 0).byte()
    return _in_pairs(codes)


def _in_pairs(nibbles: Tensor) -> Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4
