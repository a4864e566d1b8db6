"""A linear layer's product: `quantize` and then `gemm`, as one prepared call for every M."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dg_aot import settings
from dg_aot.backends.prepared import calls
from dg_aot.backends.runner import LinearRun, runner_for
from dg_aot.families.gemm import sm_limit
from dg_aot.ops.gemm import gemm
from dg_aot.ops.gemm_checks import GemmArguments, check_gemm
from dg_aot.ops.quantize import quantize
from dg_aot.ops.scales import token_block
from dg_aot.ops.tracing import is_traced


def linear(
    x: Any,
    weight: Any,
    scale: Any,
    bias: Any,
    pow2_scales: bool,
    input_scale: Any = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """By default the result has `x`'s type, or autocast's. `input_scale` is a static scale for `x`.

    Whatever is out of the ordinary goes through the two public operations, which give the same
    bits, and name what is wrong.
    """
    if input_scale is not None:
        a = quantize(x, scale=input_scale)
        return gemm(a, (weight, scale), out_dtype=dtype or result_dtype(x), bias=bias)
    if is_traced() or type(x) is not Tensor:
        return _in_two_calls(x, weight, scale, bias, pow2_scales, dtype, None)
    is_invariant = settings.batch_invariant()
    key: Any
    try:
        shape = x.shape
        key = (
            "linear", pow2_scales, is_invariant, sm_limit.limit, dtype or result_dtype(x),
            shape[-1], x.dtype, x.device,
            weight.shape, weight.stride(), weight.dtype, weight.device,
            scale.shape, scale.stride(), scale.dtype, scale.device,
            bias is None or (bias.shape, bias.stride(), bias.dtype, bias.device),
        )  # fmt: skip
        run: LinearRun | None = calls.get(key)
    except (AttributeError, IndexError, TypeError, RuntimeError):
        key = run = None
    if run and (out := run(shape, x, weight, scale, bias)) is not None:
        return out
    return _in_two_calls(x, weight, scale, bias, pow2_scales, dtype, None if key in calls else key)


def result_dtype(x: Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def _in_two_calls(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Any, pow2_scales: bool, dtype: Any, key: Any
) -> Tensor:
    """With a `key`, it then prepares the one call for operands like these, which have passed."""
    a = quantize(x, token_block(weight, scale), pow2_scales=pow2_scales)
    out = gemm(a, (weight, scale), out_dtype=dtype or result_dtype(x), bias=bias)
    if key is not None and out.numel():
        checked = check_gemm(GemmArguments("gemm", a, (weight, scale), None, out.dtype, bias))
        run = runner_for(x.device).prepare_linear(
            checked.layout, (x.dtype, out.dtype), bool(pow2_scales), x.device
        )
        calls.remember(key, None if checked.copies_small_operands else run)
    return out
