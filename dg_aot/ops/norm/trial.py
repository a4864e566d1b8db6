"""Runs the norm against the reference."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.trials import REQUANTIZED_TOLERANCE, Sample, uneven, wrong_samples
from dg_aot.ops.norm.op import rms_norm_quantize
from dg_aot.ops.quantize.op import dequantize


def _sample(cols: int, dtype: torch.dtype, has_residual: bool, **options: Any) -> Sample:
    def call(x: Tensor, weight: Tensor, residual: Tensor | None) -> tuple[Tensor, ...]:
        quantized, *others = rms_norm_quantize(x, weight, 1e-6, residual=residual, **options)
        results = quantized and dequantize(quantized), *others
        return tuple(result for result in results if result is not None)

    def inputs(tokens: int) -> tuple[Any, ...]:
        x, residual = uneven((2, tokens, cols)).to(dtype).unbind()
        return x.clone(), uneven((cols,)).to(dtype), residual.clone() if has_residual else None

    return Sample(
        f"rms_norm_quantize, {cols} of {dtype}, {options}", call, inputs, REQUANTIZED_TOLERANCE
    )


SAMPLES = (
    _sample(2064, torch.bfloat16, True, floats=True),
    _sample(1048, torch.float16, False, block=(1, 32), pow2_scales=True, weight_offset=1.0),
    _sample(1040, torch.float32, True, block=(1, None)),
    _sample(264, torch.bfloat16, False, scale=0.05),
    _sample(264, torch.bfloat16, True, block=None),
)


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    return wrong_samples(SAMPLES, device, names, 3, 1030)  # few rows have their own function
