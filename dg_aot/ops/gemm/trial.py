"""Runs GEMMs against the reference, on problems with ragged edges and several waves of tiles."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.cuda.module import Module
from dg_aot.dispatch.call import addresses
from dg_aot.dispatch.cpu import CpuBackend
from dg_aot.dispatch.operands import Quantized, Tokens
from dg_aot.dispatch.trials import TOLERANCE, UNPROMOTED_TOLERANCE, Sample, relative_error, uneven
from dg_aot.dispatch.weights import Weights, tensors_of
from dg_aot.formats import (
    FLOAT_TOKEN_FORMATS,
    FORMATS,
    FP16,
    INT4,
    INT4_FP8,
    MXFP4,
    NARROW_BLOCK,
    WEIGHT_BLOCK,
    Block,
    Format,
)
from dg_aot.matmul.launch import GemmLaunch
from dg_aot.matmul.problem import Problem
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.space import suits
from dg_aot.ops.gemm.checks import GemmArguments, check_gemm
from dg_aot.ops.gemm.op import batched_gemm, contiguous_gemm, gemm, grouped_gemm, masked_gemm
from dg_aot.ops.gemm.reference import multiply_groups
from dg_aot.ops.quantize.op import quantize
from dg_aot.sizes import round_up
from dg_aot.weights.pieces import codecs_of
from dg_aot.weights.prepared import prepare_weights
from dg_aot.weights.rounding import to_int4, to_mx, to_nvfp4

_UNWRITTEN = 1.0

_PADDED = [2] * 150 + [-1] * 234 + [0, -1, 0] * 30 + [-1] * 38 + [1] * 88

# The problem, the output's type, and the routing.
_CASES = (
    (Problem("gemm", 5, 4104, 2320), torch.bfloat16, None),
    (Problem("gemm", 1500, 4104, 2320), torch.bfloat16, None),
    (Problem("gemm", 77, 333, 1040), torch.float32, None),
    (Problem("batched", 77, 333, 2176, 2), torch.float32, None),
    (Problem("batched", 129, 584, 1040, 3), torch.float16, None),
    (Problem("masked", 200, 584, 1040, 4, 100), torch.bfloat16, [7, 0, 200, 130]),
    (Problem("grouped", 500, 584, 1040, 4), torch.bfloat16, [7, 7, 300, 490]),
    (Problem("grouped", 300, 584, 1040, 3), torch.bfloat16, [130, 259, 300]),
    (Problem("contiguous", 600, 584, 1040, 3), torch.bfloat16, _PADDED),
    (Problem("contiguous", 600, 333, 1040, 3), torch.float32, _PADDED),
)


def _operands(a_shape: tuple[int, ...], *groups: int) -> tuple[Quantized, Quantized]:
    return quantize(uneven((*a_shape, 272))), quantize(uneven((*groups, 136, 272)), WEIGHT_BLOCK)


def _float_operands(format: Format, a_shape: tuple[int, ...], *groups: int) -> tuple[Any, ...]:
    return as_floats(uneven((*a_shape, 288)), format), in_format(
        uneven((*groups, 136, 288)), format
    )


def _float_samples(own: Format) -> tuple[Sample, Sample]:
    def grouped(m: int) -> tuple[Any, ...]:
        return *_float_operands(own, (m,), 2), torch.tensor([m // 3, m])

    dense = _sample(f"gemm, {own}", gemm, lambda m: _float_operands(own, (m,)))
    return dense, _sample(f"grouped, {own}", grouped_gemm, grouped)


def _widened_operands(a_shape: tuple[int, ...], *groups: int) -> tuple[Any, ...]:
    return quantize(uneven((*a_shape, 288))), in_format(uneven((*groups, 136, 288)), INT4_FP8)


_sample = partial(Sample, takes_out=True)
SAMPLES = (
    _sample("gemm", gemm, lambda m: _operands((m,))),
    _sample("batched", batched_gemm, lambda m: _operands((2, m), 2)),
    _sample("grouped", grouped_gemm, lambda m: (*_operands((m,), 2), torch.tensor([m // 3, m]))),
    _sample("contiguous", contiguous_gemm, lambda m: (*_operands((m,), 2), torch.ones(m).int())),
    _sample("masked", masked_gemm, lambda m: (*_operands((2, m), 2), torch.tensor([m, m]), m)),
    *itertools.chain(*map(_float_samples, FLOAT_TOKEN_FORMATS.values())),
    _sample(f"gemm, {INT4_FP8}", gemm, lambda m: _widened_operands((m,))),
    _sample(
        f"grouped, {INT4_FP8}",
        grouped_gemm,
        lambda m: (*_widened_operands((m,), 2), torch.tensor([m // 3, m])),
    ),
    _sample(
        f"masked, {INT4_FP8}",
        masked_gemm,
        lambda m: (*_widened_operands((2, m), 2), torch.tensor([m, m]), m),
    ),
)


def in_format(weights: Tensor, format: Format, variant: bool = False) -> Weights:
    """Floats as weights of that format. With `variant`, they have its other block or scale type."""
    if format.has_float_tokens:
        return _for_floats(weights, format, variant)
    if format == INT4_FP8:
        stored = to_int4(weights, format.least_group, torch.bfloat16)
        return prepare_weights(*stored, "int4", activations="fp8")
    if not format.is_prepared:
        return quantized(weights, format.weight_blocks[-variant], variant and format.reads_e8m0)
    data, scale = quantized(weights, (1, NARROW_BLOCK), True)
    if format.value_type.bits == 4:
        # Any bytes are valid, and a scale that is 2^6 larger keeps the weights' size.
        data, scale = data.view(torch.uint8)[..., ::2], scale.view(torch.uint8) + 6
    return prepare_weights(data, scale, codecs_of(format)[0].name, activations="fp8")


def _for_floats(weights: Tensor, format: Format, variant: bool) -> Weights:
    """INT4's variant has FP16 scales, for the largest groups that divide K."""
    codecs = [codec for codec in codecs_of(format) if not weights.shape[-1] % codec.group]
    codec, global_scale = codecs[-variant], None
    if format.value_type == INT4:
        data, scale = to_int4(weights, codec.group, codec.scale_types[variant])
    elif codec.has_global_scale:
        data, scale, global_scale = to_nvfp4(weights)
    else:
        data, scale = to_mx(weights, MXFP4)
    name = codec.checkpoint_format
    return prepare_weights(data, scale, name, activations="float", global_scale=global_scale)


def as_floats(x: Tensor, format: Format) -> Tensor:
    """In the type of this format's float tokens."""
    return x.half() if format.token_type == FP16 else x.bfloat16()


def tokens_in_format(x: Tensor, format: Format, variant: bool = False) -> Tokens:
    if format.has_float_tokens:
        return Tokens(as_floats(x, format), None)
    return Tokens(*quantized(x, format.token_blocks[-variant], variant and format.reads_e8m0))


def quantized(x: Tensor, block: Block, e8m0: bool = False) -> Quantized:
    data, scale = quantize(x, block, pow2_scales=e8m0)
    return Quantized(data, scale.to(torch.float8_e8m0fnu).contiguous() if e8m0 else scale)


def with_format(problem: Problem, format: Format) -> Problem:
    """A prepared format's K is rounded up to whole groups."""
    k = round_up(problem.k, format.least_group) if format.is_prepared else problem.k
    return problem._replace(k=k, recipe=format.name)


class Trial:
    def __init__(
        self, device: Device, problem: Problem, dtype: torch.dtype, routing: list[int] | None
    ) -> None:
        """Makes the operands. With FP32 results, 32-wide scales are E8M0, and row scales are per
        tensor."""
        self.problem, self._device = problem, device
        op, m, n, k, groups, expected_m, _ = problem
        own, is_other = problem.format, dtype == torch.float32
        where = torch.device("cuda", device.index)
        is_dense = problem.row_layout.is_dense
        a_groups = (groups,) if problem.row_layout.has_group_dim else ()
        is_exact = own.is_promoted or own.has_float_tokens
        self.tolerance = TOLERANCE if is_exact else UNPROMOTED_TOLERANCE
        a = tokens_in_format(uneven((*a_groups, m, k), where), own, is_other)
        b = in_format(uneven((n, k) if is_dense else (groups, n, k), where), own, is_other)
        self._bias = uneven((n,), where) if is_dense else None
        self._routing = None if routing is None else torch.tensor(routing, device=where)
        self._out = torch.empty((*a_groups, m, n), dtype=dtype, device=where)
        given = GemmArguments(
            op, a.as_passed(), b, self._out, None, self._bias, False, self._routing, expected_m
        )
        checked = check_gemm(given)
        # No public GEMM runs MXFP4's kernels for tokens with one scale each.
        self._layout = checked.layout._replace(problem=problem, may_load_early=is_dense)
        of_a, of_b = checked.scales
        data, scale = tensors_of(b)
        self._inputs = (
            a.data,
            a.scale if a.scale is None else of_a.applied(a.scale),
            data,
            of_b.applied(scale),
        )
        self._expected = torch.full_like(self._out, _UNWRITTEN, dtype=torch.float32)
        tensors = *self._inputs, self._expected, self._bias, self._routing
        multiply_groups(CpuBackend(), self._layout, *tensors)

    def run(self, config: Config, sms: int | None = None, module: Module | None = None) -> Tensor:
        launch = GemmLaunch(config, self._device, self._layout, sms or self._device.sms, module)
        tensors = (*self._inputs, self._out.fill_(_UNWRITTEN), self._bias, self._routing)
        stream = torch.cuda.current_stream(self._device.index).cuda_stream
        launch.start(self._layout, stream, *addresses(tensors))
        return self._out

    def error_of(self, config: Config, sms: int | None = None) -> float:
        """The relative error in norm, which also covers the rows that must stay unwritten."""
        return relative_error(self.run(config, sms), self._expected)


def trials(device: Device) -> list[Trial]:
    cases = itertools.product(FORMATS.values(), _CASES)
    return [Trial(device, with_format(case[0], own), *case[1:]) for own, case in cases]


def wrong_configs(configs: Iterable[Config], cases: Sequence[Any]) -> dict[str, str]:
    """Runs each config on every trial that it suits."""
    failures: dict[str, str] = {}
    for config, trial in itertools.product(configs, cases):
        if (
            suits(config, trial.problem)
            and config.suits_depth(trial.problem.k_blocks)
            and not (error := trial.error_of(config)) <= trial.tolerance
        ):
            failures.setdefault(config.name, f"relative error {error:.1e}: {trial.problem}")
    return failures


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    return wrong_configs(map(Config.parse, names), trials(device))
