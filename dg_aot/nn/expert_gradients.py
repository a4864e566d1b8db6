"""The backward pass of a mixture of experts, frozen or not.

It runs the first projection again, so that the forward pass saves only its inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from dg_aot.dispatch.cpu import apply_gate
from dg_aot.dispatch.operands import Operand
from dg_aot.dispatch.scales import token_block
from dg_aot.dispatch.weights import Weights, takes_floats
from dg_aot.formats import PLAIN_ACTIVATIONS, TOKEN_BLOCK, Gate
from dg_aot.ops.gated.op import gate_gradient
from dg_aot.ops.gemm.op import grouped_gemm
from dg_aot.ops.quantize.op import both_ways, quantize
from dg_aot.ops.wgrad.op import k_grouped_gemm


class Wanted(NamedTuple):
    x: bool
    gate_up: torch.dtype | None = None
    down: torch.dtype | None = None


class Stacks(NamedTuple):
    gate: Gate
    pow2: bool
    gate_up: Weights
    turned_gate_up: Callable[[], Operand]
    turned_down: Callable[[], Operand]
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class _Rows:
    """One for each choice, by expert. Those of other ranks come last, and count for nothing."""

    def __init__(self, index: Tensor, experts: int, pow2: bool) -> None:
        self._pow2, self._top_k, choices = pow2, index.shape[-1], index.flatten().long()
        narrow = torch.where(choices < 0, experts, choices.clamp(max=experts)).short()
        keys, self.order = narrow.sort(stable=True)
        numbers = torch.arange(experts, dtype=keys.dtype, device=index.device)
        self.ends = torch.searchsorted(keys, numbers, right=True)
        self._tokens = torch.where(keys < experts, self.order // self._top_k, -1)
        self.experts = keys.long().clamp(max=experts - 1)
        places = torch.arange(len(keys), device=index.device)
        self.of_choice = torch.empty_like(places).scatter_(0, self.order, places)

    def quantized(
        self, values: Tensor, stack: Weights, by_columns: object, gathers: bool = False
    ) -> tuple[Any, Any]:
        """As `stack` needs them, and transposed for a weight gradient, if one is wanted."""
        values = values.reshape(-1, values.shape[-1])
        if takes_floats(stack):
            return values.bfloat16()[self._tokens], None
        block = token_block(*stack) if isinstance(stack, tuple) else TOKEN_BLOCK
        if by_columns:
            index = self._tokens if gathers else None
            return both_ways(values, index, block, self._pow2, True, self.ends)
        data, scale = quantize(values, block, pow2_scales=self._pow2)
        if gathers:
            data, scale = data.view(torch.uint8)[self._tokens].view(data.dtype), scale[self._tokens]
        return (data, scale), (data, scale)

    def weight_gradient(self, a: Operand, b: Operand, dtype: torch.dtype) -> Tensor:
        out = a[0].new_empty((len(self.ends), len(a[0]), len(b[0])), dtype=dtype)
        return k_grouped_gemm(a, b, self.ends, out=out)

    def summed_by_token(self, rows: Operand, stack: Operand) -> Tensor:
        count = len(self.order)
        out = rows[0].new_empty((count + 1, stack[0].shape[1]), dtype=torch.bfloat16)
        out[count] = 0
        grouped_gemm(rows, stack, self.ends, out=out[:count])
        places = torch.where(self.of_choice < self.ends[-1], self.of_choice, count)
        return embedding_bag(places.view(-1, self._top_k), out, mode="sum")


def expert_gradients(
    gradient: Tensor, x: Tensor, index: Tensor, shares: Tensor, stacks: Stacks, wanted: Wanted
) -> tuple[Tensor | None, ...]:
    """Those of `x`, the shares, `gate_up` and `down`."""
    gate, pow2, first, *_ = stacks
    experts, wide_cols, hidden = (first[0] if isinstance(first, tuple) else first).shape
    if not index.numel():
        kinds = ((wide_cols, hidden), wanted.gate_up), ((hidden, wide_cols // 2), wanted.down)
        zeros = (x.new_zeros((experts, *size), dtype=own) if own else None for size, own in kinds)
        return torch.zeros_like(gradient), torch.zeros_like(shares), *zeros
    rows, of_x, of_gate_up, of_down = _Rows(index, experts, pow2), None, None, None
    tokens, token_columns = rows.quantized(x, stacks.gate_up, wanted.gate_up, gathers=True)
    wide, turned = grouped_gemm(tokens, stacks.gate_up, rows.ends), stacks.turned_down()
    tokens, gradient_columns = rows.quantized(gradient, turned, wanted.down, gathers=True)
    of_gated = grouped_gemm(tokens, turned, rows.ends)
    del tokens, turned
    factors = shares.flatten()[rows.order].float()
    if stacks.gate_up_bias is not None:
        wide += stacks.gate_up_bias[rows.experts]
    step = gate_gradient if gate.activation in PLAIN_ACTIVATIONS else _other_gate_gradient
    wide, gated, of_shares = step(wide, of_gated, factors, rows.ends[-1], gate)
    if wanted.down:
        _, gated_columns = both_ways(gated, None, TOKEN_BLOCK, pow2, False, rows.ends)
        of_down = rows.weight_gradient(gradient_columns, gated_columns, wanted.down)
    del of_gated, gated, gradient_columns
    if wanted.x or wanted.gate_up:
        turned = stacks.turned_gate_up()
        of_wide, wide_columns = rows.quantized(wide, turned, wanted.gate_up)
        if wanted.x:
            of_x = rows.summed_by_token(of_wide, turned).view(gradient.shape)
        if wanted.gate_up:
            of_gate_up = rows.weight_gradient(wide_columns, token_columns, wanted.gate_up)
    of_shares = of_shares[rows.of_choice].view(shares.shape)
    if stacks.down_bias is not None:
        by_expert = gradient.float() @ stacks.down_bias.float().T
        own = index.long().clamp(0, experts - 1)
        of_shares = of_shares + by_expert.gather(-1, own).where(own == index, 0)
    return of_x, of_shares, of_gate_up, of_down


def _other_gate_gradient(
    wide: Tensor, of_gated: Tensor, shares: Tensor, count: Tensor, gate: Gate
) -> tuple[Tensor, ...]:
    """`gate_gradient` for the activations that its kernel lacks."""
    gated, back = torch.func.vjp(lambda x: apply_gate(x, gate), wide.float())[:2]
    (of_wide,) = back(of_gated.float() * shares[:, None])
    counts = torch.arange(len(wide), device=wide.device) < count
    of_shares = (of_gated * gated).sum(1).where(counts, 0)
    return of_wide.where(counts[:, None], 0).to(wide.dtype), gated * shares[:, None], of_shares
