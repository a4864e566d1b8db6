"""All that the host can know of a mixture of experts' operands, checked before any launch."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dg_aot import settings
from dg_aot.cuda.tensor_map import axes_of
from dg_aot.dispatch import checks
from dg_aot.dispatch.checks import fp8_strides, out_strides, result_dtype
from dg_aot.dispatch.operands import FLOAT_TYPES, Quantized, Tokens, loadable_strides, strides_of
from dg_aot.dispatch.scales import ScaleAccess, scale_access, token_block_of
from dg_aot.dispatch.weights import CheckedWeights, check_weights
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.formats import (
    MXFP4,
    MXFP4_BY_TOKENS,
    PAIRS_FOR_TOKEN_SCALES,
    ROWS_FOR_TOKEN_SCALES,
    Format,
    Gate,
)
from dg_aot.kernel.operands import Strides
from dg_aot.matmul.problem import K_MULTIPLE, MAX_GROUPS, MAX_SIZE
from dg_aot.ops.moe.layout import MAX_SCRATCH_BYTES, MoeLayout, Routing, plan_scratch

BIASES = "gate_up_bias", "down_bias"


class CheckedMoe(NamedTuple):
    layout: MoeLayout
    device: torch.device
    out_dtype: torch.dtype
    copied: list[int]
    """Which of x, the index and the weights must be copied for the kernels to step through them."""
    scales: tuple[ScaleAccess | None, ScaleAccess, ScaleAccess]
    """How the kernels read the scales of x, gate_up and down."""


def checked_total(total_experts: object) -> int:
    """0 stands for None."""
    if total_experts is None:
        return 0
    if isinstance(total_experts, bool) or not isinstance(total_experts, int):
        raise InputTypeError(f"total_experts is {total_experts!r}, but must be an int or None")
    if total_experts < 1:
        raise InputValueError(f"total_experts is {total_experts}, but must be positive, or None")
    return total_experts


def tokens_of(x: object) -> tuple[Tensor, Tensor | None]:
    """The values, and their scales if they are quantised."""
    if isinstance(x, (tuple, list)):
        return checks.pair("x", x)
    if isinstance(x, Tensor) and x.dtype == checks.FP8:
        raise InputTypeError("x is FP8 with no scale; pass a (data, scale) pair, or floats")
    return checks.tensor("x", x, FLOAT_TYPES), None


def check_moe(
    gate: Gate, pow2_scales: bool, *operands: object, total_experts: int = 0
) -> CheckedMoe:
    """Checks x, gate_up, down, the index, the weights, out and maybe the two biases, as the
    caller passed them."""
    x, x_scale = tokens_of(operands[0])
    gate_up, down = check_weights("gate_up", operands[1]), check_weights("down", operands[2])
    index = checks.tensor("top_k_index", operands[3], checks.INDEX_TYPES)
    weights = checks.tensor("top_k_weights", operands[4], FLOAT_TYPES)
    out = None if operands[5] is None else checks.tensor("out", operands[5], FLOAT_TYPES)
    biases = {
        name: None if bias is None else checks.tensor(name, bias, FLOAT_TYPES)
        for name, bias in zip(BIASES, operands[6:] or (None, None), strict=True)
    }
    device = checks.same_device(
        {"x": x, "x.scale": x_scale, **gate_up.tensors, **down.tensors, "top_k_index": index}
        | {"top_k_weights": weights, "out": out, **biases}
    )
    experts, hidden, inner = _sizes(gate_up, down, gate)
    if 0 < total_experts < experts:
        raise InputValueError(
            f"total_experts is {total_experts}, but gate_up alone holds {experts}; pass the number "
            "of experts on all ranks"
        )
    check_tokens("x", x, index, weights, hidden)
    bias_types = [
        None if bias is None else FLOAT_TYPES[checks.shaped(name, bias, stack.shape[:2]).dtype]
        for (name, bias), stack in zip(biases.items(), (gate_up, down), strict=True)
    ]
    formats = gate_up.format("x", Tokens(x, x_scale)), down.format()
    if formats[0].has_float_tokens != formats[1].has_float_tokens:
        if any(stack.prepared and stack.prepared.widens_tokens for stack in (gate_up, down)):
            raise InputValueError(
                "one of gate_up and down is INT4, which moe multiplies by floats, but the other "
                "takes FP8; pass INT4 for both, or prepare the other with activations='float'"
            )
        raise InputValueError(
            "only one of gate_up and down was prepared with activations='float'; prepare both so, "
            "or neither"
        )
    first, second = gate_up.scale_access(formats[0], 1), down.scale_access(formats[1], 1)
    of_x = None
    if x_scale is not None:
        tokens = Quantized(x, x_scale)
        fp8_strides("x.data", x, 0)
        of_x = scale_access(tokens, token_block_of("x", tokens, formats[0].as_quantized), 0, False)
        if 4 * of_x.strides.row > MAX_SIZE:
            of_x = of_x._replace(strides=Strides(0, of_x.shape[-1], 1), is_copied=True)

    stepped = x, index, weights
    found = list(map(_row_strides, stepped))
    if x_scale is None and formats[0].has_float_tokens and loadable_strides(x, 0) is None:
        found[0] = None
    x_strides, index_strides, weight_strides = (
        strides or Strides(0, tensor.shape[-1], 1)
        for strides, tensor in zip(found, stepped, strict=True)
    )
    out_dtype = result_dtype(x) if out is None else out.dtype
    routing = Routing(
        math.prod(x.shape[:-1]),
        index.shape[-1],
        experts,
        index_strides,
        index.element_size(),
        weight_strides,
        FLOAT_TYPES[weights.dtype],
        total_experts,
    )
    layout = MoeLayout(
        routing,
        hidden,
        inner,
        x_strides,
        FLOAT_TYPES.get(x.dtype),
        of_x.strides if of_x else Strides(0, 0, 0),
        (_stack_strides(gate_up), first.strides),
        (_stack_strides(down), second.strides),
        out_strides(out, tuple(x.shape), 0),
        FLOAT_TYPES[out_dtype],
        gate,
        pow2_scales,
        _kernels_formats(formats, routing, x_scale is None),
        (first.is_e8m0, second.is_e8m0),
        (bias_types[0], bias_types[1]),
    )
    if plan_scratch(layout.with_tokens(1)).total_bytes > MAX_SCRATCH_BYTES // 64:
        raise InputValueError(
            f"top_k is {routing.top_k}, so one token's rows take over {MAX_SCRATCH_BYTES >> 26} "
            "MB; split its choices over several calls"
        )
    copied = [place for place, strides in enumerate(found) if strides is None]
    return CheckedMoe(layout, device, out_dtype, copied, (of_x, first, second))


def _kernels_formats(
    formats: tuple[Format, Format], routing: Routing, is_float: bool
) -> tuple[Format, Format]:
    if formats[0].has_float_tokens and not is_float:  # x is widened to BF16
        return formats[0].in_moe_down, formats[1].in_moe
    # In batch-invariant mode, a token's result must not depend on how many there are.
    may_choose = is_float and formats == (MXFP4, MXFP4) and not settings.batch_invariant()
    least_pairs = max(PAIRS_FOR_TOKEN_SCALES, ROWS_FOR_TOKEN_SCALES * routing.choosable)
    if may_choose and routing.pairs >= least_pairs:
        return MXFP4_BY_TOKENS, MXFP4_BY_TOKENS
    return formats[0].in_moe, formats[1].in_moe


def check_tokens(name: str, x: Tensor, index: Tensor, weights: Tensor, hidden: int) -> None:
    shapes = x.shape, index.shape, weights.shape
    if (
        x.shape[-1:] != (hidden,)
        or index.shape != weights.shape
        or index.dim() != x.dim()
        or index.shape[:-1] != x.shape[:-1]
    ):
        raise InputValueError(
            f"{name}, top_k_index and top_k_weights have shapes "
            f"{', '.join(str(list(shape)) for shape in shapes)}, but must be "
            f"[..., {hidden}], [..., top_k] and [..., top_k]"
        )


def _stack_strides(stack: CheckedWeights) -> Strides:
    strides, (experts, n, k) = stack.strides(1), stack.shape
    if not stack.prepared and axes_of(experts, n, k, strides) is None:
        raise InputValueError(
            f"the rows of {stack.name}.data overlap in memory; call .contiguous()"
        )
    return strides


def _row_strides(tensor: Tensor) -> Strides | None:
    strides = strides_of(tensor, 0)
    return strides if strides and strides.row * tensor.element_size() <= MAX_SIZE else None


def _sizes(gate_up: CheckedWeights, down: CheckedWeights, gate: Gate) -> tuple[int, int, int]:
    first, second = gate_up.shape, down.shape
    shapes = f"{gate_up.shape_name} has shape {list(first)} and {down.shape_name} {list(second)}"
    if len(second) != 3 or first != (second[0], gate.projections * second[2], second[1]):
        if not gate.has_gate:
            raise InputValueError(
                f"{shapes}, but {gate.activation} has no gate, so they must be [E, I, H] and "
                "[E, H, I]"
            )
        raise InputValueError(f"{shapes}, but they must be [E, 2 I, H] and [E, H, I]")
    experts, hidden, inner = down.shape
    if not 1 <= experts <= MAX_GROUPS:
        raise InputValueError(f"{shapes}, but there must be from 1 to {MAX_GROUPS} experts")
    if not (hidden and inner) or (hidden | inner) % K_MULTIPLE:
        raise InputValueError(
            f"{shapes}, but H and I must be positive multiples of {K_MULTIPLE}; pad them with zeros"
        )
    return experts, hidden, inner
