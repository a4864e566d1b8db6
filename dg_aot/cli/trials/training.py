"""Runs what lies between a backward pass's GEMMs against the reference."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dg_aot.cli.trials.values import TOLERANCE, relative_error, uneven
from dg_aot.cuda.driver import Device
from dg_aot.families.gate import Gate
from dg_aot.families.recipe import TOKEN_BLOCK, WEIGHT_BLOCK
from dg_aot.ops.quantize import dequantize
from dg_aot.ops.training import both_ways, gate_gradient


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    pairs = zip(
        _results(torch.device("cuda", device.index)), _results(torch.device("cpu")), strict=True
    )
    errors = [relative_error(result.cpu(), expected) for result, expected in pairs]
    signs = [f"relative error {error:.1e}" for error in errors if not error <= TOLERANCE]
    return dict.fromkeys(names, signs[0]) if signs else {}


def _results(device: torch.device) -> Iterator[Tensor]:
    def values(*shape: int) -> Tensor:
        return uneven(shape, torch.device("cpu")).bfloat16().to(device)

    indices = None, torch.arange(333, device=device) * 7 % 160 - 5
    for cols, block, index in itertools.product((264, 131), (TOKEN_BLOCK, WEIGHT_BLOCK), indices):
        yield from map(dequantize, both_ways(values(150, cols), index, block, False, True))
    ends = torch.tensor([0, 3, 130, 130, 141], device=device)
    straight, turned = both_ways(values(150, 264), None, TOKEN_BLOCK, False, True, ends)
    yield from (dequantize(straight), turned.data.float(), turned.scale)
    inputs = values(21, 544), values(21, 272), values(21).float(), torch.tensor(18, device=device)
    for gate in Gate(), Gate("gelu_tanh", 2.0):
        yield from gate_gradient(*inputs, gate)
