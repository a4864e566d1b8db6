"""The gradients that pass through frozen FP8 layers.

Roundings count as the identity. A gradient is quantised as activations are, and multiplied by a
transposed copy of the weights that lives only for that product.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dg_aot.errors import UnsupportedError
from dg_aot.families.gate import ACTIVATIONS, Gate
from dg_aot.families.gemm.problem import K_MULTIPLE
from dg_aot.families.recipe import WEIGHT_BLOCK
from dg_aot.ops import checks, linear_call
from dg_aot.ops.gated import moe
from dg_aot.ops.gemm import Operand, gemm, grouped_gemm
from dg_aot.ops.quantize import dequantize, quantize
from dg_aot.ops.scales import token_block


def wants_gradient(*inputs: object) -> bool:
    return any(isinstance(each, Tensor) and each.requires_grad for each in inputs)


# An operator, so that torch.compile can trace the backward pass without raising.
@torch.library.custom_op("dg_aot::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise UnsupportedError(
        "FP8 weights and their scales are frozen and have no gradient; call requires_grad_(False) "
        "on them, and train an adapter or the float model"
    )


_refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))


def _weight_gradients(ctx: Any, gradient: Tensor, weights: Any) -> list[Tensor | None]:
    """For the inputs that follow the first. It raises where one is wanted."""
    if torch.is_grad_enabled():
        raise UnsupportedError("FP8 layers have no second derivative; leave out create_graph=True")
    return [
        _refuse_gradient(gradient).to(weight.dtype).expand(weight.shape) if is_wanted else None
        for weight, is_wanted in zip(weights, ctx.needs_input_grad[1:], strict=False)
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


def _rows_for(weight: Any, values: Tensor, pow2: bool) -> Operand:
    return quantize(values, token_block(*weight), pow2_scales=pow2)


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
            rows = _rows_for(turned, pad(gradient, (0, tail)) if tail else gradient, ctx.pow2)
            of_x = gemm(rows, turned, out_dtype=ctx.dtype)
        return of_x, *of_weight, of_bias, None, None


class FrozenExperts(torch.autograd.Function):
    """Only its inputs are saved, and the first projection runs again in the backward pass."""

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
        gate_up, down, top_k = tuple(weights[:2]), tuple(weights[2:]), index.shape[-1]
        # One row for each choice, by expert. Those of other ranks come last, and stay zeros.
        experts, choices = len(down[0]), index.flatten().long()
        keys, order = torch.where(choices < 0, experts, choices).sort(stable=True)
        ends = torch.searchsorted(keys, torch.arange(experts, device=x.device), right=True)
        tokens, back = order // max(top_k, 1), order.argsort()

        def project_tokens(values: Tensor, stack: Any) -> Tensor:
            data, scale = _rows_for(stack, values.reshape(-1, x.shape[-1]), ctx.pow2)
            return project((data.view(torch.uint8)[tokens].view(data.dtype), scale[tokens]), stack)

        def project(rows: Operand, stack: Any) -> Tensor:
            out = x.new_zeros(len(order), stack[0].shape[1], dtype=torch.bfloat16)
            return grouped_gemm(rows, stack, ends, out=out)

        gate = checks.gate(ctx.activation, ctx.limit)
        gated, slopes = _gate_and_slopes(project_tokens(x, gate_up), gate)
        of_gated = project_tokens(gradient, _transposed(*down)).float()
        of_shares, of_x = (of_gated * gated).sum(-1)[back].view(shares.shape), None
        if ctx.needs_input_grad[0]:
            of_wide = slopes * (of_gated * shares.flatten()[order, None])[:, None]
            turned = _transposed(*gate_up)
            rows = _rows_for(turned, of_wide.flatten(1), ctx.pow2)
            by_choice = project(rows, turned)[back].view(*index.shape, x.shape[-1])
            of_x = by_choice.sum(-2, dtype=torch.float32)
        return of_x, *of_weights, None, of_shares, None, None, None


def _gate_and_slopes(wide: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
    """The gate's result `[M, I]`, and its derivatives `[M, 2, I]` by the halves of `wide`."""
    (first, second), limit = wide.float().chunk(2, -1), gate.limit
    x, up = first.clamp(max=limit), second.clamp(-limit, limit)
    linear, cubic = ACTIVATIONS[gate.activation]
    sigmoid = torch.sigmoid(x * (linear + cubic * x * x))
    active = x * sigmoid
    slope = sigmoid + active * (1 - sigmoid) * (linear + 3 * cubic * x * x)
    return active * up, torch.stack([slope * up * (x == first), active * (up == second)], 1)
