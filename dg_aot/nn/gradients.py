"""The gradients that pass through frozen FP8 layers.

Roundings count as the identity. A gradient is quantised as activations are, and multiplied by a
transposed copy of the weights that lives only for that product.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import Operand
from dg_aot.dispatch.scales import token_block
from dg_aot.errors import UnsupportedError
from dg_aot.formats import WEIGHT_BLOCK
from dg_aot.matmul.problem import K_MULTIPLE
from dg_aot.nn.expert_gradients import Stacks, Wanted, expert_gradients
from dg_aot.ops.gemm.op import gemm
from dg_aot.ops.linear import op as linear_call
from dg_aot.ops.moe.op import moe
from dg_aot.ops.quantize.op import dequantize, quantize


def wants_gradient(*inputs: object) -> bool:
    return any(isinstance(each, Tensor) and each.requires_grad for each in inputs)


# An operator, so that torch.compile can trace the backward pass without raising.
@torch.library.custom_op("dg_aot::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise UnsupportedError(
        "FP8 weights and their scales are frozen and have no gradient; call requires_grad_(False) "
        "on them and train an adapter, or convert the float model with trainable=True"
    )


_refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))


def check_backward() -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError("FP8 layers have no second derivative; leave out create_graph=True")


def _weight_gradients(ctx: Any, gradient: Tensor, weights: Any) -> list[Tensor | None]:
    """For the inputs that follow the first. It raises where one is wanted."""
    check_backward()
    wanted = ctx.needs_input_grad
    return [
        _refuse_gradient(gradient).to(weight.dtype).expand(weight.shape) if wanted[at] else None
        for at, weight in enumerate(weights, 1)
    ]


def _transposed(data: Tensor, scale: Tensor) -> Operand:
    """With zeros after its new K, up to the multiple that the GEMM needs."""
    if scale.shape[-2] == data.shape[-2] > 1:  # no recipe has scales along columns
        wide = dequantize((data, scale), torch.bfloat16).mT
        return quantize(pad(wide, (0, -wide.shape[-1] % K_MULTIPLE)).contiguous(), WEIGHT_BLOCK)
    bits = data.view(torch.uint8).mT
    if tail := -bits.shape[-1] % K_MULTIPLE:
        bits = pad(bits, (0, tail))
    return bits.contiguous().view(data.dtype), scale.mT


class FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, data: Tensor, scale: Tensor, bias: Any, pow2: bool, static: Any
    ) -> Tensor:
        result = linear_call.linear(x, data, scale, bias, pow2, static)
        ctx.save_for_backward(data, scale)
        ctx.dtype, ctx.pow2 = x.dtype, pow2
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, of_x, of_bias = ctx.saved_tensors, None, None
        of_weight = _weight_gradients(ctx, gradient, weight)
        if ctx.needs_input_grad[3]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32)
        if ctx.needs_input_grad[0]:
            tail = -gradient.shape[-1] % K_MULTIPLE
            turned = _transposed(*weight)
            padded = pad(gradient, (0, tail)) if tail else gradient
            rows = quantize(padded, token_block(*turned), pow2_scales=ctx.pow2)
            of_x = gemm(rows, turned, out_dtype=ctx.dtype)
        return of_x, *of_weight, of_bias, None, None


class FrozenExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        index: Tensor,
        shares: Tensor,
        activation: str,
        limit: float | None,
        pow2: bool,
    ) -> Tensor:
        operands = x, (gate_up, gate_up_scale), (down, down_scale), index, shares
        result = moe(*operands, activation=activation, limit=limit, pow2_scales=pow2)
        ctx.save_for_backward(x, index, shares, gate_up, gate_up_scale, down, down_scale)
        ctx.activation, ctx.limit, ctx.pow2 = activation, limit, pow2
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, index, shares, *weights = ctx.saved_tensors
        of_weights = _weight_gradients(ctx, gradient, weights)
        stacks = Stacks(
            (weights[0], weights[1]),
            lambda: _transposed(*weights[:2]),
            lambda: _transposed(*weights[2:]),
        )
        options = (
            Wanted(ctx.needs_input_grad[0]),
            checks.gate_with_gradient(ctx.activation, ctx.limit),
            ctx.pow2,
        )
        of_x, of_shares, *_ = expert_gradients(gradient, x, index, shares, stacks, *options)
        return of_x, *of_weights, None, of_shares, None, None, None
