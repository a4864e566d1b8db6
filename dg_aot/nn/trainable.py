"""Layers that keep their float weights, and run all three products in FP8.

As in DeepSeek-V3's recipe, each call quantises the weights in 128×128 blocks, and activations and
gradients in 1×128 blocks along whichever side is summed over.
"""

from __future__ import annotations

from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES, Operand
from dg_aot.errors import InputTypeError
from dg_aot.formats import TOKEN_BLOCK, WEIGHT_BLOCK
from dg_aot.matmul.problem import K_MULTIPLE
from dg_aot.nn.autograd import check_backward, wants_gradient
from dg_aot.nn.expert_gradients import Stacks, Wanted, expert_gradients
from dg_aot.ops.gemm.op import gemm
from dg_aot.ops.linear.op import linear, result_dtype
from dg_aot.ops.moe.op import moe
from dg_aot.ops.quantize.checks import check_shape
from dg_aot.ops.quantize.op import both_ways, dequantize, quantize


def _in_blocks(weight: Tensor, pow2: bool) -> Operand:
    return quantize(weight, WEIGHT_BLOCK, pow2_scales=pow2)


def _turned(weight: Tensor, pow2: bool) -> Operand:
    return both_ways(weight, None, WEIGHT_BLOCK, pow2, False)[1]


class _TrainLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, pow2: bool) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        if ctx.needs_input_grad[1]:
            rows, columns = both_ways(tokens, None, TOKEN_BLOCK, pow2, True)
            ctx.save_for_backward(weight, *columns)
        else:
            rows = quantize(tokens, pow2_scales=pow2)
            ctx.save_for_backward(weight)
        ctx.dtype, ctx.pow2 = x.dtype, pow2
        data, scale = (part.view(*x.shape[:-1], part.shape[-1]) for part in rows)
        return gemm((data, scale), _in_blocks(weight, pow2), out_dtype=result_dtype(x), bias=bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        check_backward()
        weight, *x_columns = ctx.saved_tensors
        (n, k), pow2 = weight.shape, ctx.pow2
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        tokens, of_x, of_weight, of_bias = gradient.reshape(-1, n), None, None, None
        if wants_bias:
            of_bias = tokens.sum(0, dtype=torch.float32)
        if tail := -n % K_MULTIPLE:
            tokens, weight = pad(tokens, (0, tail)), pad(weight, (0, 0, 0, tail))
        if wants_weight:
            rows, columns = both_ways(tokens.contiguous(), None, TOKEN_BLOCK, pow2, wants_x)
            own = columns.data[:n], columns.scale[:n]
            of_weight = gemm(own, (x_columns[0], x_columns[1]), out_dtype=weight.dtype)
        elif wants_x:
            rows = quantize(tokens, pow2_scales=pow2)
        if wants_x:
            of_x = gemm(rows, _turned(weight, pow2), out_dtype=ctx.dtype)
            of_x = of_x.view(*gradient.shape[:-1], k)
        return of_x, of_weight, of_bias, None


class _TrainExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, index: Tensor,
        gate: dict[str, Any], pow2: bool,
    ) -> Tensor:  # fmt: skip
        ctx.gate, ctx.pow2 = gate, pow2
        tokens, out = quantize(x, pow2_scales=pow2), x.new_empty(x.shape)
        operands = tokens, _in_blocks(gate_up, pow2), _in_blocks(down, pow2), index, shares
        moe(*operands, out=out, pow2_scales=pow2, **gate)
        ctx.save_for_backward(*tokens, index, shares, gate_up, down)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        check_backward()
        (data, scale, index, shares, gate_up, down), pow2 = ctx.saved_tensors, ctx.pow2
        wants_x, _, wants_gate_up, wants_down, *_ = ctx.needs_input_grad
        of_gate_up = gate_up.dtype if wants_gate_up else None
        wanted = Wanted(wants_x, of_gate_up, down.dtype if wants_down else None)
        straight, turned = both_ways(gate_up, None, WEIGHT_BLOCK, pow2, True)
        gate = checks.gate_with_gradient(**ctx.gate)
        stacks = Stacks(gate, pow2, straight, lambda: turned, lambda: _turned(down, pow2))
        operands = gradient.contiguous(), dequantize((data, scale)), index, shares
        return *expert_gradients(*operands, stacks, wanted), None, None, None


class Trainable(nn.Module):
    """It goes ahead of a layer's own class, by which a model may initialise the weights."""

    pow2_scales: bool
    _kinds: ClassVar[tuple[type, type]]

    @classmethod
    def adopt(cls, layer: Any, **options: Any) -> None:
        if not isinstance(layer, cls):
            kinds: tuple[type, type] = cls, type(layer)
            layer.__class__ = _derived(*kinds)
        vars(layer).update(options)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """pickle cannot find a derived class by its name."""
        return _blank, self._kinds, self.__getstate__()  # type: ignore[no-untyped-call]


@cache
def _derived(ours: type, own: type) -> type:
    return type(f"Trainable{own.__name__}", (ours, own), {"_kinds": (ours, own)})


def _blank(ours: type, own: type) -> object:
    return object.__new__(_derived(ours, own))


class TrainableLinear(Trainable):
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        project = _project_parts if is_distributed(weight) else _project
        return project(input, weight, bias, self.pow2_scales)


def is_distributed(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, pow2: bool) -> Tensor:
    if not (torch.is_grad_enabled() and wants_gradient(x, weight, bias)):
        return linear(x, *_in_blocks(weight, pow2), bias, pow2)
    check_shape("input", checks.tensor("input", x, FLOAT_TYPES), TOKEN_BLOCK)
    return _TrainLinear.apply(x, weight, bias, pow2)  # type: ignore[no-any-return, no-untyped-call]


def _project_parts(x: Any, weight: Any, bias: Any, pow2: bool) -> Tensor:
    """Under tensor parallelism each rank multiplies its own part of the weight."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not is_distributed(x):
        raise InputTypeError("the weight is a DTensor, but the input isn't; use parallelize_module")
    last, plans = x.dim() - 1, list[tuple[Any, ...]]()
    # For each dimension of the mesh: the input, its gradient, the weight's gradient, the result.
    for own, given in zip(weight.placements, x.placements, strict=True):
        if own.is_shard(0):
            plans.append((Replicate(), Partial(), own, Shard(last)))
        elif own.is_shard(1):
            plans.append((Shard(last), Shard(last), own, Partial()))
        elif given.is_shard() and given.dim % x.dim() != last:
            plans.append((given, given, Partial(), given))
        else:
            plans.append((Replicate(),) * 4)
    of_input, of_x, of_weight, of_result = zip(*plans, strict=True)
    own = x.redistribute(placements=of_input).to_local(grad_placements=of_x)
    own = own.wait() if hasattr(own, "wait") and not torch.compiler.is_compiling() else own
    own = _project(own.contiguous(), weight.to_local(grad_placements=of_weight), None, pow2)
    like = torch.empty(*x.shape[:-1], len(weight), device="meta")
    result = DTensor.from_local(
        own, weight.device_mesh, of_result, shape=like.shape, stride=like.stride()
    )
    return result if bias is None else result + bias.to(result.dtype)


class TrainableExperts(Trainable):
    """For transformers' experts. Its arguments are those of `Experts`."""

    fp8_gate: dict[str, Any]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        operands = hidden_states, top_k_weights, self.gate_up_proj, self.down_proj, top_k_index
        return _TrainExperts.apply(*operands, self.fp8_gate, self.pow2_scales)  # type: ignore[no-any-return, no-untyped-call]
