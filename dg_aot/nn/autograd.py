"""The gradients that pass through frozen layers.

Roundings count as the identity. A gradient is quantised as activations are, and multiplied by a
transposed FP8 copy of the weights that lives only for that product.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES, Operand
from dg_aot.dispatch.scales import token_block
from dg_aot.dispatch.weights import Weights, from_operator, takes_floats
from dg_aot.errors import UnsupportedError
from dg_aot.formats import SCALE_BLOCK, WEIGHT_BLOCK
from dg_aot.matmul.problem import K_MULTIPLE
from dg_aot.nn.expert_gradients import Stacks, Wanted, expert_gradients
from dg_aot.ops.gemm.op import batched_gemm, gemm
from dg_aot.ops.linear.op import linear, result_dtype
from dg_aot.ops.moe.op import moe
from dg_aot.ops.quantize.op import both_ways, dequantize, quantize, transpose
from dg_aot.sizes import ceil_div


def wants_gradient(*inputs: object) -> bool:
    for each in inputs:  # noqa: SIM110  # a generator takes the host twice as long
        if getattr(each, "requires_grad", False):
            return True
    return False


# An operator, so that torch.compile can trace the backward pass without raising.
@torch.library.custom_op("dg_aot::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise UnsupportedError(
        "quantised weights and experts' biases are frozen and have no gradient; call "
        "requires_grad_(False) on them and train an adapter, or convert with trainable=True"
    )


_refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = weight.shape, weight.dtype
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, _refuse_gradient(gradient).to(ctx.dtype).expand(ctx.shape)


def refusing(x: Any, *frozen: Any) -> Any:
    """`x`, whose backward pass raises if a frozen tensor asks for a gradient."""
    for each in frozen:
        if each is not None and each.requires_grad:
            return _Refusal.apply(checks.tensor("input", x, FLOAT_TYPES), each)  # type: ignore[no-untyped-call]
    return x


def check_backward() -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError("FP8 layers have no second derivative; leave out create_graph=True")


def _transposed(weights: Weights, pow2: bool) -> Operand:
    """With zeros after its new K, up to the multiple that the GEMM needs."""
    if isinstance(weights, tuple):
        (data, scale), (n, k) = weights, weights[0].shape[-2:]
        if scale.shape[-2:] == (ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)):
            return transpose(data), scale.mT
    wide = dequantize(weights, torch.bfloat16)
    if tail := -wide.shape[-2] % K_MULTIPLE:
        wide = pad(wide, (0, 0, 0, tail))
    return both_ways(wide, None, WEIGHT_BLOCK, pow2 or not isinstance(weights, tuple), False)[1]


def project(x: Any, codes: Tensor, scales: Tensor, bias: Any, pow2: bool, format: Any) -> Tensor:
    """A linear layer's product with prepared weights. `format` is their name and their K."""
    weights, dtype = from_operator(codes, scales, *format), result_dtype(x)
    tokens = _short(x, dtype) if takes_floats(weights) else quantize(x, pow2_scales=pow2)
    return gemm(tokens, weights, out_dtype=dtype, bias=bias)


def _short(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernels for float tokens take no FP32."""
    return _cast(x, torch.bfloat16 if dtype == torch.float32 else dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """torch 2.11 compiles a Function that returns a cast to the same type to a gradient of 0."""
    return x if x.dtype == dtype else x.to(dtype)


class FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Any, codes: Any, scales: Any, bias: Any, static: Any, pow2: bool, format: Any
    ) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.dtype, ctx.pow2, ctx.format = x.dtype, pow2, format
        if format[0]:
            return project(x, codes, scales, bias, pow2, format)
        return linear(x, codes, scales, bias, pow2, static)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        check_backward()
        of_x = of_bias = None
        if ctx.needs_input_grad[3]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32)
        if ctx.needs_input_grad[0]:
            tail = -gradient.shape[-1] % K_MULTIPLE
            turned = _transposed(from_operator(*ctx.saved_tensors, *ctx.format), ctx.pow2)
            padded = pad(gradient, (0, tail)) if tail else gradient
            of_x = linear(padded, *turned, None, ctx.pow2, None, ctx.dtype)
        return of_x, None, None, of_bias, None, None, None


def _by_groups(x: Tensor, weights: Operand, pow2: bool, dtype: torch.dtype) -> Tensor:
    tokens = quantize(x.contiguous(), token_block(*weights), pow2_scales=pow2)
    out = x.new_empty((*x.shape[:-1], weights[0].shape[1]), dtype=dtype)
    return batched_gemm(tokens, weights, out=out)


class FrozenGroups(torch.autograd.Function):
    """`x[G, M, K]` by `[G, N, K]`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, pow2: bool) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.dtype, ctx.pow2 = x.dtype, pow2
        return _by_groups(x, (codes, scales), pow2, result_dtype(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        check_backward()
        turned = _transposed(tuple(ctx.saved_tensors), ctx.pow2)
        return _by_groups(gradient, turned, ctx.pow2, ctx.dtype), None, None, None


def mix(x: Any, shares: Any, index: Any, tensors: Any, options: Any) -> Tensor:
    """`tensors` are both stacks' codes and scales, and then their biases."""
    activation, limit, pow2, format, sizes = options
    first, second = _stacks(tensors, format, sizes)
    result = moe(
        _short(x, x.dtype) if takes_floats(first) else x, first, second, index, shares,
        activation=activation, limit=limit, pow2_scales=pow2,
        gate_up_bias=tensors[4], down_bias=tensors[5],
    )  # fmt: skip
    return _cast(result, x.dtype)


def _stacks(tensors: Any, format: str | None, sizes: tuple[int, int]) -> list[Weights]:
    return [from_operator(tensors[2 * at], tensors[2 * at + 1], format, sizes[at]) for at in (0, 1)]


class FrozenExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, shares: Any, index: Any, options: Any, *tensors: Any) -> Tensor:
        ctx.save_for_backward(x, shares, index, *tensors)
        ctx.options = options
        return mix(x, shares, index, tensors, options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        check_backward()
        x, shares, index, *tensors = ctx.saved_tensors
        activation, limit, pow2, format, sizes = ctx.options
        first, second = _stacks(tensors, format, sizes)
        turned = partial(_transposed, first, pow2), partial(_transposed, second, pow2)
        stacks = Stacks(checks.gate(activation, limit), pow2, first, *turned, *tensors[4:])
        wanted = Wanted(ctx.needs_input_grad[0])
        of_x, of_shares, *_ = expert_gradients(gradient, x, index, shares, stacks, wanted)
        return of_x, of_shares, *[None] * 8
