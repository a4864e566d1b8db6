"""Runs the conversions against the reference."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.call import addresses
from dg_aot.dispatch.cpu import widen_to_bf16, widen_to_fp16
from dg_aot.dispatch.operands import FLOAT_TYPES, Quantized
from dg_aot.dispatch.trials import Sample, uneven, wrong_samples
from dg_aot.formats import BLOCKS, TOKEN_BLOCK, TOKEN_BLOCKS, WEIGHT_BLOCK, Block
from dg_aot.kernel.operands import Strides
from dg_aot.ops.quantize.launch import QuantizeLayout, quantize_launch
from dg_aot.ops.quantize.op import both_ways, dequantize, quantize, quantize_both, silu_mul_quantize
from dg_aot.ops.quantize.spec import TRAINING_SPEC, Conversion, spec_of


def _round_trip(name: str, convert: Callable[..., Quantized], block: Block) -> Sample:
    return Sample(
        f"{name}, block={block}",
        lambda x: dequantize(convert(x, block=block)),
        lambda tokens: (uneven((tokens, 1040)).bfloat16(),),
    )


def _both_ways(cols: int, block: Block, gathers: bool) -> Sample:
    def inputs(tokens: int) -> tuple[Any, ...]:
        index = torch.arange(tokens * 20 // 9) * 7 % (tokens + 10) - 5  # some are out of range
        return uneven((tokens, cols)).bfloat16(), index if gathers else None

    return Sample(
        f"quantize_both, block={block}, {cols} columns{', gathered' * gathers}",
        lambda x, index: tuple(map(dequantize, both_ways(x, index, block, False, True))),
        inputs,
    )


def _by_groups(x: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    straight, turned = quantize_both(x, offsets=offsets)
    return dequantize(straight), turned.data.float(), turned.scale


def _groups_inputs(tokens: int) -> tuple[Tensor, ...]:
    ends = torch.tensor([0, 3, 130, 130, 141]) * tokens // 150
    return uneven((tokens, 264)).bfloat16(), ends


_ROUND_TRIPS = (
    *(_round_trip("quantize", quantize, block) for block in BLOCKS),
    *(_round_trip("silu_mul_quantize", silu_mul_quantize, block) for block in TOKEN_BLOCKS),
)
_BOTH_WAYS = (
    *itertools.starmap(
        _both_ways, itertools.product((264, 131), (TOKEN_BLOCK, WEIGHT_BLOCK), (False, True))
    ),
    Sample("quantize_both, by groups", _by_groups, _groups_inputs),
)
SAMPLES = (*_ROUND_TRIPS, *_BOTH_WAYS)


def _widens_right(device: Device) -> bool:
    """Whether `Conversion.WIDEN` gives the reference's bits, with row scales and without."""
    (m, k), gpu = (4500, 1040), torch.device("cuda", device.index)
    data, scale = quantize(uneven((m, k), gpu))
    stream = torch.cuda.current_stream(device.index).cuda_stream
    strides = Strides(0, k, 1), Strides(0, *scale.stride())
    for expected in widen_to_fp16(data, scale), (widen_to_bf16(data, scale),):
        kind = FLOAT_TYPES[expected[0].dtype]
        layout = QuantizeLayout.of_widening((1, m, k), *strides, kind)
        found = [torch.zeros_like(each) for each in expected]
        wide, *row_scales = addresses(found)
        launch = quantize_launch(device, layout)
        launch.start(layout, stream, wide, data.data_ptr(), scale.data_ptr(), 0, 0, *row_scales)
        if not all(map(torch.equal, found, expected)):
            return False
    return True


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    others = [name for name in names if name != TRAINING_SPEC.name]
    # Small inputs have functions of their own.
    failures = wrong_samples(_ROUND_TRIPS, device, others, 300, 4100)
    if (name := spec_of(Conversion.WIDEN).name) in others and not _widens_right(device):
        failures.setdefault(name, "widened tokens differ from the reference's")
    return failures | wrong_samples(_BOTH_WAYS, device, [TRAINING_SPEC.name], 150)
