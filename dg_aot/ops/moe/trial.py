"""Runs whole mixtures of experts against the reference."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.cpu import CpuBackend
from dg_aot.dispatch.trials import CPU, REQUANTIZED_TOLERANCE, Sample, relative_error, uneven
from dg_aot.dispatch.weights import check_weights, tensors_of
from dg_aot.formats import (
    BLOCKWISE,
    FLOAT_TOKEN_FORMATS,
    FORMATS,
    INT4_FP8,
    MXFP4,
    MXFP4_BY_TOKENS,
    SILU,
    UNIT_K,
    Format,
    Gate,
)
from dg_aot.matmul.sm90.config import Config
from dg_aot.ops.gemm.trial import as_floats, in_format
from dg_aot.ops.moe.checks import BIASES, check_moe
from dg_aot.ops.moe.few_tokens import FewTokens
from dg_aot.ops.moe.op import moe, stack_addresses
from dg_aot.ops.moe.reference import mix_experts
from dg_aot.ops.moe.spec import DOWN_CONFIGS, MOE_SPEC, UP_CONFIGS, down_spec, most_tokens, up_spec
from dg_aot.ops.quantize.op import quantize
from dg_aot.sizes import round_up

_FLOAT_TOLERANCE = 8e-3
_BY_TOKENS_TOLERANCE = 3.5e-2  # sums with no promotion move more values by a step of FP8


class Case(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    hidden: int
    inner: int
    dtype: torch.dtype = torch.bfloat16
    gate: Gate = SILU
    has_biases: bool = False
    format: Format = BLOCKWISE

    def operands(self, where: torch.device) -> tuple[Any, ...]:
        """`moe`'s positional ones. Some choices are other ranks' experts, and some are made twice.
        With FP16 tokens, the weights have their format's other block or scale type. A format
        with float tokens then gives them its own type."""
        own, is_variant = self.format, self.dtype == torch.float16
        multiple = own.least_group if own.is_prepared else 1
        multiple = UNIT_K if own.has_float_tokens and is_variant else multiple
        hidden, inner = round_up(self.hidden, multiple), round_up(self.inner, multiple)
        floats = (
            uneven((self.experts, n, k), where) / (4 * math.sqrt(k))
            for n, k in ((self.gate.projections * inner, hidden), (hidden, inner))
        )
        stacks = (in_format(each, own, is_variant) for each in floats)
        pairs = torch.arange(self.tokens * self.top_k, device=where).view(self.tokens, self.top_k)
        index = (pairs * (pairs + 1) // 2 + 2) % (self.experts + 2) - 1
        weights = uneven(index.shape, where).sigmoid()
        x = uneven((self.tokens, hidden), where)
        x = as_floats(x, own) if own.has_float_tokens else x.to(self.dtype)
        return x, *stacks, index, weights


# Both H and I end within a block.
_FEW = (
    Case(1, 2, 5, 1296, 48, torch.float16),
    Case(13, 6, 70, 9232, 304, gate=Gate("swiglu_oai", 2.0), has_biases=True),
    Case(5, 3, 4, 1040, 176, gate=Gate("relu2"), has_biases=True),
)
_MANY = (
    Case(40, 3, 5, 1296, 48, torch.float32, Gate("relu2"), has_biases=True),
    Case(90, 3, 5, 1296, 48, torch.float16, Gate("situ"), has_biases=True),
    Case(2100, 6, 70, 1040, 192),
)


def _tolerance(format: Format) -> float:
    if format.has_float_tokens:
        return _FLOAT_TOLERANCE
    return REQUANTIZED_TOLERANCE if format.is_promoted else _BY_TOKENS_TOLERANCE


def _sample(format: Format, top_k: int = 3, experts: int = 5) -> Sample:
    def inputs(tokens: int) -> tuple[Any, ...]:
        return Case(tokens, top_k, experts, 272, 48, format=format).operands(CPU)

    return Sample(f"moe, {format}", moe, inputs, _tolerance(format), takes_out=True)


def _widened_inputs(tokens: int) -> tuple[Any, ...]:
    x, *rest = Case(tokens, 3, 5, 272, 48, format=INT4_FP8).operands(CPU)
    return quantize(x), *rest


SAMPLES = (
    Sample(f"moe, {INT4_FP8}", moe, _widened_inputs, _FLOAT_TOLERANCE, takes_out=True),
    *map(_sample, (BLOCKWISE, MXFP4, *FLOAT_TOKEN_FORMATS.values())),
    _sample(MXFP4_BY_TOKENS, top_k=256, experts=2),  # so that a few tokens are pairs enough
)


class Trial:
    def __init__(self, device: Device, case: Case) -> None:
        where, self._device = torch.device("cuda", device.index), device
        self._operands = x, gate_up, down, index, weights = case.operands(where)
        sizes = case.gate.projections * check_weights("down", down).shape[2], x.shape[1]
        self._biases = [
            uneven((case.experts, size), where).to(case.dtype) / 4 if case.has_biases else None
            for size in sizes
        ]
        checked = check_moe(case.gate, False, *self._operands, None, *self._biases)
        self._layout, self._expected = checked.layout, torch.empty_like(x)
        self.tolerance = _tolerance(checked.layout.formats[0])
        self._stacks = [
            (data, access.applied(scale))
            for (data, scale), access in zip(
                map(tensors_of, (gate_up, down)), checked.scales[1:], strict=True
            )
        ]
        first, second = self._stacks
        rest: Any = index, weights, self._expected, *self._biases
        mix_experts(CpuBackend(), self._layout, x, None, first, second, *rest)

    def run(self, configs: tuple[Config, Config] | None, sms: int | None = None) -> Tensor:
        """Runs the two launches with these configs, or with None makes a user's call."""
        (x, _, _, index, weights), device, gate = self._operands, self._device, self._layout.gate
        out = torch.full_like(x, math.nan)
        if configs is None:
            options: dict[str, Any] = dict(zip(BIASES, self._biases, strict=True))
            limit = gate.limit if math.isfinite(gate.limit) else None
            return moe(*self._operands, out=out, activation=gate.activation, limit=limit, **options)
        few = FewTokens(self._layout, device, sms or device.sms, configs)
        scratch = out.new_full((few.scratch_bytes,), 0x7F, dtype=torch.uint8)
        gate_up, down = map(stack_addresses, self._stacks, self._biases)
        stream = torch.cuda.current_stream(device.index).cuda_stream
        rest = (tensor.data_ptr() for tensor in (index, weights, out))
        few.start(stream, scratch.data_ptr(), x.data_ptr(), gate_up, down, *rest)
        return out

    def error_of(self, configs: tuple[Config, Config] | None, sms: int | None = None) -> float:
        return relative_error(self.run(configs, sms), self._expected)


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    runs: dict[str, list[tuple[Case, tuple[Config, Config] | None]]] = {
        MOE_SPEC.name: [
            (case._replace(format=own), None)
            for own in FORMATS.values()
            for case in _MANY
            if own != MXFP4_BY_TOKENS  # the largest case takes that way with MXFP4
        ]
    }
    for own, ups in UP_CONFIGS.items():
        downs, most = DOWN_CONFIGS[own.in_moe_down], most_tokens(own, own)
        cases = [case._replace(format=own, tokens=min(case.tokens, most)) for case in _FEW]
        runs |= {up_spec(up).name: [(case, (up, downs[0])) for case in cases] for up in ups}
        runs |= {down_spec(d).name: [(case, (ups[0], d)) for case in cases] for d in downs}
    trial_of, failures = cache(partial(Trial, device)), dict[str, str]()
    for name in names:
        for case, configs in runs[name]:
            if not (error := trial_of(case).error_of(configs)) <= trial_of(case).tolerance:
                failures.setdefault(name, f"relative error {error:.1e}: {case}")
    return failures
