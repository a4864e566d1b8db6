"""Runs the gated GEMMs, fused and unfused, and the gate's gradient against the reference."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.cpu import CpuBackend, apply_gate, gemm_for
from dg_aot.dispatch.operands import Quantized, new_quantized, strides_of
from dg_aot.dispatch.trials import (
    REQUANTIZED_TOLERANCE,
    Sample,
    relative_error,
    uneven,
    wrong_samples,
)
from dg_aot.dispatch.weights import check_weights, tensors_of
from dg_aot.formats import FORMATS, SILU, TOKEN_BLOCK, WEIGHT_BLOCK, Gate
from dg_aot.matmul.problem import Problem
from dg_aot.matmul.sm90.config import Config
from dg_aot.ops.gated.launch import gated_launch_for
from dg_aot.ops.gated.op import gate_gradient, gated_gemm
from dg_aot.ops.gemm.trial import in_format, with_format, wrong_configs
from dg_aot.ops.quantize.op import dequantize, quantize
from dg_aot.ops.quantize.spec import TRAINING_SPEC
from dg_aot.tuning.scratch import layout_of
from dg_aot.tuning.selection import embedded_configs

# The problem, its gate, and where each expert's rows end. Up projections start inside a block.
_CASES = (
    (Problem("gated", 1100, 2 * 2240, 1040), SILU, None),
    (Problem("gated", 21, 2 * 176, 2320), Gate("gelu_tanh", 3.0), None),
    (Problem("gated", 150, 2 * 192, 528), Gate("situ"), None),
    (Problem("moe", 2900, 2 * 832, 1040, 4), Gate("silu", 3.0), [7, 7, 2500, 2900]),
    (Problem("moe", 90, 2 * 48, 1296, 3), Gate("swiglu_oai", 2.0), [1, 70, 90]),
    (Problem("moe", 351, 2 * 320, 528, 7), Gate("situ"), [16, 33, 65, 98, 146, 211, 351]),
)


def _gradient_inputs(m: int) -> tuple[Tensor, ...]:
    wide, of_gated, shares = (uneven(shape).bfloat16() for shape in ((m, 544), (m, 272), (m,)))
    return wide, of_gated, shares.float(), torch.tensor(m * 6 // 7)


_GRADIENTS = tuple(
    Sample(f"gate_gradient, {gate}", partial(gate_gradient, gate=gate), _gradient_inputs)
    for gate in (SILU, Gate("gelu_tanh", 2.0))
)
SAMPLES = (
    Sample(
        "gated_gemm",
        lambda a, gate_up: dequantize(gated_gemm(a, gate_up)),
        lambda m: (quantize(uneven((m, 272))), quantize(uneven((352, 272)) / 64, WEIGHT_BLOCK)),
        REQUANTIZED_TOLERANCE,
    ),
    *_GRADIENTS,
)


class GatedTrial:
    tolerance = REQUANTIZED_TOLERANCE

    def __init__(
        self, device: Device, problem: Problem, gate: Gate, ends: list[int] | None
    ) -> None:
        self.problem, self._device, self._gate = problem, device, gate
        _, m, n, k, groups, *_ = problem
        where = torch.device("cuda", device.index)
        own = problem.format
        self._a = a = quantize(uneven((m, k), where), own.token_block)
        b = in_format(uneven((groups, n, k), where) / (4 * math.sqrt(k)), own)
        self._b, dense = tensors_of(b), layout_of(problem)
        b_strides = check_weights("b", b).strides(1)
        a_scale, b_scale = strides_of(a.scale, 0), strides_of(self._b[1], 1)
        assert a_scale and b_scale
        self._layout = dense._replace(
            a_scale=a_scale, b=b_strides, b_scale=b_scale, e8m0=(False, False)
        )
        self._ends = torch.tensor(ends or [m], dtype=torch.int32, device=where)
        rows = torch.arange(m, dtype=torch.int32, device=where)
        self._tokens = rows * 7 % m if ends else rows
        # Inside `moe` every format's result has 1×128 scales.
        block = TOKEN_BLOCK if ends else own.token_block
        self._out = new_quantized(a.data, (m, n // 2), block)
        self._expected = expected = torch.empty((m, n // 2), device=where)
        data, scale = a.data.view(torch.uint8)[self._tokens], a.scale[self._tokens]
        for group, part in enumerate(map(slice, [0, *(ends or ())], ends or [m])):
            if part.stop > part.start:
                tokens = Quantized(data[part].view(a.data.dtype), scale[part])
                wide = tokens.data.new_empty((len(tokens.data), n), dtype=torch.bfloat16)
                gemm_for(CpuBackend(), own)(
                    tokens, Quantized(*(t[group] for t in self._b)), wide, None, False
                )
                expected[part] = dequantize(quantize(apply_gate(wide, gate), block))

    def run(self, config: Config, sms: int | None = None) -> torch.Tensor:
        launch = gated_launch_for(config, self._device, self._layout, sms or self._device.sms)
        wide = self._a.data.new_empty(2 * self.problem.m * self.problem.n)
        self._out.data.view(torch.uint8).fill_(0x7F), self._out.scale.fill_(math.nan)
        tensors = (
            *self._a,
            *self._b,
            *self._out,
            self._tokens if config.is_gated else wide,
            self._ends,
        )
        stream = torch.cuda.current_stream(self._device.index).cuda_stream
        addresses = (tensor.data_ptr() for tensor in tensors)
        launch.start_gated(self._layout, self._gate, False, stream, *addresses)
        return dequantize(self._out)

    def error_of(self, config: Config, sms: int | None = None) -> float:
        return relative_error(self.run(config, sms), self._expected)


def gated_trials(device: Device) -> list[GatedTrial]:
    cases = itertools.product(FORMATS.values(), _CASES)
    return [GatedTrial(device, with_format(case[0], own), *case[1:]) for own, case in cases]


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    plain = (config for config in embedded_configs(device.gpu.arch) if not config.is_gated)
    failures = wrong_configs([*map(Config.parse, names), *plain], gated_trials(device))
    return failures | wrong_samples(_GRADIENTS, device, [TRAINING_SPEC.name], 21)
