"""Runs kernels against the reference, on problems with ragged edges and several waves of tiles."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from dg_aot.backends.cpu import CpuBackend
from dg_aot.backends.runner import Runner
from dg_aot.ops.gemm_checks import GemmArguments, check_gemm
from dg_aot.ops.quantize import dequantize, quantize, silu_mul_quantize
from dg_aot.plan.config import Config
from dg_aot.plan.problem import Problem
from dg_aot.plan.space import suits
from dg_aot.runtime import library
from dg_aot.runtime.driver import Device
from dg_aot.runtime.gemm_launch import GemmKernel, GemmLaunch
from dg_aot.store.bundle import QUANTIZE

_TOLERANCE = 2e-3
_UNWRITTEN = 1.0

_PADDED = [2] * 150 + [-1] * 234 + [0, -1, 0] * 30 + [-1] * 38 + [1] * 88

# The problem, the output's type, and the routing.
_CASES = (
    (Problem("gemm", 5, 4104, 2320), torch.bfloat16, None),
    (Problem("gemm", 1500, 4104, 2320), torch.bfloat16, None),
    (Problem("gemm", 77, 333, 1040), torch.float32, None),
    (Problem("batched", 129, 584, 1040, 3), torch.float16, None),
    (Problem("masked", 200, 584, 1040, 4, 100), torch.bfloat16, [7, 0, 200, 130]),
    (Problem("grouped", 500, 584, 1040, 4), torch.bfloat16, [7, 7, 300, 490]),
    (Problem("grouped", 300, 584, 1040, 3), torch.bfloat16, [130, 259, 300]),
    (Problem("contiguous", 600, 584, 1040, 3), torch.bfloat16, _PADDED),
    (Problem("contiguous", 600, 333, 1040, 3), torch.float32, _PADDED),
)


class Trial:
    def __init__(
        self, device: Device, problem: Problem, dtype: torch.dtype, routing: list[int] | None
    ) -> None:
        self.problem, self._device = problem, device
        op, m, n, k, groups, expected_m = problem
        where = torch.device("cuda", device.index)
        a_groups = (groups,) if op in ("batched", "masked") else ()
        a = quantize(_uneven((*a_groups, m, k), where))
        b = quantize(_uneven((n, k) if op == "gemm" else (groups, n, k), where), (128, 128))
        self._inputs = (*a, *b)
        self._bias = _uneven((n,), where) if op == "gemm" else None
        self._routing = None if routing is None else torch.tensor(routing, device=where)
        self._out = torch.empty((*a_groups, m, n), dtype=dtype, device=where)
        given = GemmArguments(
            op, a, b, self._out, None, self._bias, False, self._routing, expected_m
        )
        self._layout = check_gemm(given).layout
        self._expected = torch.full_like(self._out, _UNWRITTEN, dtype=torch.float32)
        reference, _ = Runner(CpuBackend()).prepare_gemm(self._layout, where)
        reference(*a, *b, self._expected, self._bias, self._routing)

    def run(self, kernel: GemmKernel, sms: int | None = None) -> Tensor:
        launch = GemmLaunch(kernel, self._device, self._layout, sms or self._device.sms)
        tensors = (*self._inputs, self._out.fill_(_UNWRITTEN), self._bias, self._routing)
        stream = torch.cuda.current_stream(self._device.index).cuda_stream
        launch(stream, *(0 if tensor is None else tensor.data_ptr() for tensor in tensors))
        return self._out

    def error_of(self, kernel: GemmKernel, sms: int | None = None) -> float:
        """The relative error in norm, with the rows that must stay as they were."""
        return relative_error(self.run(kernel, sms), self._expected)


def relative_error(result: Tensor, expected: Tensor) -> float:
    return float((result.double() - expected).norm() / expected.double().norm())


def trials(device: Device) -> list[Trial]:
    return [Trial(device, *case) for case in _CASES]


def wrong_kernels(device: Device, configs: Iterable[Config]) -> dict[str, str]:
    """The kernels whose results are off, each with the first sign of it."""
    signs = "; ".join(_misconverted(device))
    failures = {QUANTIZE: signs} if signs else {}
    cases = trials(device)
    for config in configs:
        for trial in cases:
            if suits(config, trial.problem.op):
                error = trial.error_of(library.gemm_kernel(config))
                if not error <= _TOLERANCE:
                    failures.setdefault(config.name, f"relative error {error:.1e}: {trial.problem}")
    return failures


def _misconverted(device: Device) -> Iterator[str]:
    # Small inputs have kernels of their own.
    inputs = [_uneven((rows, 1040), torch.device("cpu")).bfloat16() for rows in (300, 4100)]
    forms: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
        "1×128 blocks": quantize,
        "128×128 blocks": lambda x: quantize(x, (128, 128)),
        "SiLU and multiply": silu_mul_quantize,
    }
    for (name, form), x in itertools.product(forms.items(), inputs):
        error = relative_error(dequantize(form(x.cuda(device.index))).cpu(), dequantize(form(x)))
        if not error <= _TOLERANCE:
            yield f"relative error {error:.1e}: {name}"


def _uneven(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Blocks differ in size, so that a wrong scale shows."""
    generator = torch.Generator(device).manual_seed(sum(shape))
    values = torch.randn(shape, generator=generator, device=device)
    return values * torch.randn(shape, generator=generator, device=device).exp()
