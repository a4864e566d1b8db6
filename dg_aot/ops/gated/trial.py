"""Runs the gated GEMMs, fused and unfused, and the gate's gradient against the reference."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.call import addresses
from dg_aot.dispatch.cpu import CpuBackend, apply_gate, gemm_for
from dg_aot.dispatch.operands import DTYPES, Quantized, Tokens, new_quantized, strides_of
from dg_aot.dispatch.trials import (
    REQUANTIZED_TOLERANCE,
    Sample,
    relative_error,
    uneven,
    wrong_samples,
)
from dg_aot.dispatch.weights import check_weights, tensors_of
from dg_aot.formats import (
    FLOAT_TOKEN_FORMATS,
    FORMATS,
    FP16,
    INT4_FP8,
    SILU,
    TOKEN_BLOCK,
    WEIGHT_BLOCK,
    Format,
    Gate,
)
from dg_aot.kernel.operands import FloatType
from dg_aot.matmul.problem import Problem
from dg_aot.matmul.sm90.config import Config
from dg_aot.ops.gated.launch import gated_launch_for
from dg_aot.ops.gated.op import gate_gradient, gated_gemm
from dg_aot.ops.gemm.trial import as_floats, in_format, tokens_in_format, with_format, wrong_configs
from dg_aot.ops.quantize.op import dequantize, quantize
from dg_aot.ops.quantize.spec import TRAINING_SPEC
from dg_aot.tuning.scratch import layout_of
from dg_aot.tuning.selection import embedded_configs

# The problem, its gate, and where each expert's rows end. Up projections start inside a block.
_CASES = (
    (Problem("gated", 1100, 2 * 2240, 1040), SILU, None),
    (Problem("gated", 13, 2 * 176, 2320), Gate("gelu_tanh", 3.0), None),
    (Problem("gated", 21, 2 * 176, 2320), Gate("gelu_tanh", 3.0), None),
    (Problem("gated", 150, 2 * 192, 576), Gate("situ"), None),
    (Problem("moe", 2900, 2 * 832, 1040, 4), Gate("silu", 3.0), [7, 7, 2500, 2900]),
    (Problem("moe", 90, 2 * 48, 1296, 3), Gate("swiglu_oai", 2.0), [1, 70, 90]),
    (Problem("moe", 351, 2 * 320, 576, 7), Gate("situ"), [16, 33, 65, 98, 146, 211, 351]),
)
_FLOAT_TOLERANCE = 5e-3  # a sum's last bit can move a gate by one of BF16's


def _float_sample(own: Format, rows: int, activation: str) -> Sample:
    def inputs(m: int) -> tuple[Any, ...]:
        return as_floats(uneven((m, 288)), own), in_format(uneven((rows, 288)) / 256, own)

    call = partial(gated_gemm, activation=activation)
    return Sample(f"gated_gemm, {own}, {activation}", call, inputs, _FLOAT_TOLERANCE)


def _gradient_inputs(m: int) -> tuple[Tensor, ...]:
    wide, of_gated, shares = (uneven(shape).bfloat16() for shape in ((m, 544), (m, 272), (m,)))
    return wide, of_gated, shares.float(), torch.tensor(m * 6 // 7)


_GRADIENTS = tuple(
    Sample(f"gate_gradient, {gate}", partial(gate_gradient, gate=gate), _gradient_inputs)
    for gate in (SILU, Gate("gelu_tanh", 2.0))
)


def _requantized(a: tuple[Tensor, Tensor], gate_up: Any) -> Tensor:
    return dequantize(gated_gemm(Quantized(*a), gate_up))


SAMPLES = (
    Sample(
        "gated_gemm",
        _requantized,
        lambda m: (quantize(uneven((m, 272))), quantize(uneven((352, 272)) / 64, WEIGHT_BLOCK)),
        REQUANTIZED_TOLERANCE,
    ),
    Sample(
        f"gated_gemm, {INT4_FP8}",
        _requantized,
        lambda m: (quantize(uneven((m, 288))), in_format(uneven((352, 288)) / 64, INT4_FP8)),
        REQUANTIZED_TOLERANCE,
    ),
    *(_float_sample(own, 352, "silu") for own in FLOAT_TOKEN_FORMATS.values()),
    _float_sample(FORMATS["int4-bf16"], 131, "relu2"),
    *_GRADIENTS,
)


class GatedTrial:
    def __init__(
        self, device: Device, problem: Problem, gate: Gate, ends: list[int] | None
    ) -> None:
        self.problem, self._device, self._gate = problem, device, gate
        _, m, n, k, groups, *_ = problem
        where = torch.device("cuda", device.index)
        own = problem.format
        self.tolerance = _FLOAT_TOLERANCE if own.has_float_tokens else REQUANTIZED_TOLERANCE
        self._a = a = tokens_in_format(uneven((m, k), where), own)
        # Smaller weights keep the results within FP16's range.
        floats = uneven((groups, n, k), where) / (4 * math.sqrt(k) * (1 + 3 * own.has_float_tokens))
        b = in_format(floats, own, own.has_float_tokens)
        self._b, dense = tensors_of(b), layout_of(problem)
        b_strides, b_scale = check_weights("b", b).strides(1), strides_of(self._b[1], 1)
        a_scale = dense.a_scale if a.scale is None else strides_of(a.scale, 0)
        assert a_scale and b_scale
        kind = FloatType.FP16 if own.token_type == FP16 else FloatType.BF16
        self._layout = layout = dense._replace(
            may_load_early=problem.row_layout.is_dense,
            a_scale=a_scale,
            b=b_strides,
            b_scale=b_scale,
            e8m0=(False, False),
            out_type=kind.for_gates,
            result_type=FloatType.BF16 if ends else kind,
        )
        self._ends = torch.tensor(ends or [m], dtype=torch.int32, device=where)
        rows = torch.arange(m, dtype=torch.int32, device=where)
        self._tokens = rows * 7 % m if ends else rows
        # Inside `moe` every promoted format's result has 1×128 scales.
        block = TOKEN_BLOCK if ends else own.token_block
        self._expected = expected = torch.empty((m, n // 2), device=where)
        self._out: Any = Tokens(expected.to(DTYPES[layout.result_type]), None)
        if own.is_promoted:
            self._out = new_quantized(a.data, (m, n // 2), block)
        for group, part in enumerate(map(slice, [0, *(ends or ())], ends or [m])):
            if part.stop > part.start:
                wide = expected.new_empty((part.stop - part.start, n), dtype=DTYPES[kind.for_gates])
                weights = Quantized(*(t[group] for t in self._b))
                gemm_for(CpuBackend(), own)(a.rows(self._tokens[part]), weights, wide, None, False)
                gated = apply_gate(wide, gate)
                expected[part] = dequantize(quantize(gated, block)) if own.is_promoted else gated

    def run(self, config: Config, sms: int | None = None) -> torch.Tensor:
        launch = gated_launch_for(config, self._device, self._layout, sms or self._device.sms)
        wide = self._expected.new_empty(self.problem.m * self.problem.n)
        for tensor in (each for each in self._out if each is not None):
            tensor.copy_(tensor.new_full((), math.nan, dtype=torch.float32))
        extra = self._tokens if config.is_gated else wide
        tensors = *self._a, *self._b, *self._out, extra, self._ends
        stream = torch.cuda.current_stream(self._device.index).cuda_stream
        launch.start_gated(self._layout, self._gate, False, stream, *addresses(tensors))
        return dequantize(self._out) if self.problem.format.is_promoted else self._out.data

    def error_of(self, config: Config, sms: int | None = None) -> float:
        return relative_error(self.run(config, sms), self._expected)


def gated_trials(device: Device) -> list[GatedTrial]:
    cases = itertools.product(FORMATS.values(), _CASES)
    return [GatedTrial(device, with_format(case[0], own), *case[1:]) for own, case in cases]


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    plain = (config for config in embedded_configs(device.gpu.arch) if not config.is_gated)
    failures = wrong_configs([*map(Config.parse, names), *plain], gated_trials(device))
    return failures | wrong_samples(_GRADIENTS, device, [TRAINING_SPEC.name], 21)
