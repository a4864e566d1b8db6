"""A linear layer's product: `quantize` and then `gemm`, as one prepared call for every M.

Those two operations are its reference, and are what a traced program records.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dg_aot import settings
from dg_aot.dispatch.backends import NativeBackend, get_backend
from dg_aot.dispatch.operands import is_constant
from dg_aot.dispatch.operators import is_traced
from dg_aot.dispatch.prepared import calls
from dg_aot.dispatch.scales import token_block
from dg_aot.formats import Scaling
from dg_aot.kernel import sm_limit
from dg_aot.ops.gemm.checks import GemmArguments, check_gemm
from dg_aot.ops.gemm.op import gemm
from dg_aot.ops.linear.call import LinearCall
from dg_aot.ops.quantize.op import quantize


def linear(
    x: Any,
    weight: Any,
    scale: Any,
    bias: Any,
    pow2_scales: bool,
    input_scale: Any = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, in `x`'s type or autocast's. `input_scale` is a static scale for `x`.

    Unusual operands go through `quantize` and `gemm`, which give the same bits and name what is
    wrong.
    """
    if is_traced() or type(x) is not Tensor:
        return _in_two_calls(x, weight, scale, bias, pow2_scales, input_scale, dtype, None)
    is_invariant, dtype = settings.batch_invariant(), dtype or result_dtype(x)
    key: Any
    # The key leaves out the rows of `x`, so that one prepared call serves them all.
    try:
        shape = x.shape
        key = (
            "linear", pow2_scales, is_invariant, sm_limit.limit, dtype,
            shape[-1], x.dtype, x.device,
            weight.shape, weight.stride(), weight.dtype, weight.device, is_constant(weight),
            scale.shape, scale.stride(), scale.dtype, scale.device,
            bias is None or (bias.shape, bias.stride(), bias.dtype, bias.device),
            input_scale is None or (input_scale.shape, input_scale.dtype, input_scale.device),
        )  # fmt: skip
        call: LinearCall | None = calls.get(key)
    except (AttributeError, IndexError, TypeError, RuntimeError):
        key = call = None
    if call and (out := call.run(shape, x, weight, scale, bias, input_scale)) is not None:
        return out
    key = None if key in calls else key
    return _in_two_calls(x, weight, scale, bias, pow2_scales, input_scale, dtype, key)


def result_dtype(x: Tensor) -> torch.dtype:
    if x.is_cuda:  # torch answers faster where no device is named
        return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else x.dtype
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def _in_two_calls(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Any,
    pow2_scales: bool,
    static: Any,
    dtype: Any,
    key: Any,
) -> Tensor:
    """Calls `quantize` and `gemm`. With a `key`, it then prepares one call for operands like
    these."""
    if is_static := static is not None:
        a = quantize(x, scale=static)
    else:
        a = quantize(x, token_block(weight, scale), pow2_scales=pow2_scales)
    out = gemm(a, (weight, scale), out_dtype=dtype or result_dtype(x), bias=bias)
    if key is not None and out.numel():
        checked = check_gemm(GemmArguments("gemm", a, (weight, scale), None, out.dtype, bias))
        is_usual = not checked.copies_small_operands
        if is_static:
            is_number = static.numel() == 1 and static.dtype == torch.float32
            is_usual &= is_number and checked.layout.problem.format.scaling is Scaling.ROWS
        call, options = None, ((x.dtype, out.dtype), bool(pow2_scales), is_static)
        if is_usual and isinstance(backend := get_backend(x.device.type), NativeBackend):
            call = LinearCall(checked.layout, *options, *backend.open(x.device))
        calls.remember(key, call)
    return out
