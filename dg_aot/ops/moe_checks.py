"""All that the host can know of a mixture of experts' operands, checked before any launch."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dg_aot.backends.protocol import Quantized
from dg_aot.backends.strides import FLOAT_TYPES, shape_of, strides_of
from dg_aot.cuda.tensor_map import axes_of
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.families.gate import Gate
from dg_aot.families.gemm.problem import K_MULTIPLE, MAX_GROUPS, MAX_SIZE
from dg_aot.families.moe.params import MoeLayout, Routing
from dg_aot.families.moe.scratch import MAX_SCRATCH_BYTES, plan_scratch
from dg_aot.families.operands import Strides
from dg_aot.ops import checks
from dg_aot.ops.gemm_checks import fp8_strides, out_strides
from dg_aot.ops.scales import ScaleForm, recipe_of, scale_form


class CheckedMoe(NamedTuple):
    layout: MoeLayout
    device: torch.device
    out_dtype: torch.dtype
    copied: list[int]
    """Which of x, the index and the weights the kernels cannot step through."""
    scales: tuple[ScaleForm | None, ScaleForm, ScaleForm]
    """Of x, gate_up and down."""


def tokens_of(x: object) -> tuple[Tensor, Tensor | None]:
    """The values, and their scales if they are quantised."""
    if isinstance(x, (tuple, list)):
        return checks.pair("x", x)
    if isinstance(x, Tensor) and x.dtype == checks.FP8:
        raise InputTypeError("x is FP8 with no scale; pass a (data, scale) pair, or floats")
    return checks.tensor("x", x, FLOAT_TYPES), None


def result_dtype(x: Tensor) -> torch.dtype:
    return torch.bfloat16 if x.dtype == checks.FP8 else x.dtype


def check_moe(gate: Gate, pow2_scales: bool, *operands: object) -> CheckedMoe:
    """The operands are x, gate_up, down, the index, the weights and out, right or wrong."""
    x, x_scale = tokens_of(operands[0])
    gate_up, down = checks.pair("gate_up", operands[1]), checks.pair("down", operands[2])
    index = checks.tensor("top_k_index", operands[3], checks.INDEX_TYPES)
    weights = checks.tensor("top_k_weights", operands[4], FLOAT_TYPES)
    out = None if operands[5] is None else checks.tensor("out", operands[5], FLOAT_TYPES)
    device = checks.same_device(
        {"x": x, "x.scale": x_scale, "gate_up.data": gate_up.data, "gate_up.scale": gate_up.scale}
        | {"down.data": down.data, "down.scale": down.scale, "top_k_index": index}
        | {"top_k_weights": weights, "out": out}
    )
    experts, hidden, inner = _sizes(gate_up.data, down.data)
    check_tokens("x", x, index, weights, hidden)
    tokens = None if x_scale is None else Quantized(x, x_scale)
    recipes = recipe_of("gate_up", gate_up, "x", tokens), recipe_of("down", down)
    first, second = (
        scale_form(weight, recipe.weight_blocks[0], 1, recipe.is_narrow)
        for weight, recipe in zip((gate_up, down), recipes, strict=True)
    )
    of_x = None
    if tokens is not None:
        fp8_strides("x.data", x, 0)
        of_x = scale_form(tokens, recipes[0].token_blocks[0], 0, False)
        if 4 * of_x.strides.row > MAX_SIZE:
            of_x = of_x._replace(strides=Strides(0, of_x.shape[-1], 1), is_copied=True)

    stepped = x, index, weights
    found = list(map(_row_strides, stepped))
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
    )
    layout = MoeLayout(
        routing,
        hidden,
        inner,
        x_strides,
        FLOAT_TYPES.get(x.dtype),
        of_x.strides if of_x else Strides(0, 0, 0),
        (_stack_strides("gate_up.data", gate_up.data), first.strides),
        (_stack_strides("down.data", down.data), second.strides),
        out_strides(out, tuple(x.shape), 0),
        FLOAT_TYPES[out_dtype],
        gate,
        pow2_scales,
        (recipes[0].name, recipes[1].name),
        (first.is_e8m0, second.is_e8m0),
    )
    if plan_scratch(layout.with_tokens(1)).total_bytes > MAX_SCRATCH_BYTES // 64:
        raise InputValueError(
            f"top_k is {routing.top_k}, so one token's rows take over {MAX_SCRATCH_BYTES >> 26} "
            "MB; split its choices over several calls"
        )
    copied = [place for place, strides in enumerate(found) if strides is None]
    return CheckedMoe(layout, device, out_dtype, copied, (of_x, first, second))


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


def _stack_strides(name: str, data: Tensor) -> Strides:
    strides = fp8_strides(name, data, 1)
    if axes_of(*shape_of(data, 1), strides) is None:
        raise InputValueError(f"the rows of {name} overlap in memory; call .contiguous()")
    return strides


def _row_strides(tensor: Tensor) -> Strides | None:
    strides = strides_of(tensor, 0)
    return strides if strides and strides.row * tensor.element_size() <= MAX_SIZE else None


def _sizes(gate_up: Tensor, down: Tensor) -> tuple[int, int, int]:
    shapes = f"gate_up.data has shape {list(gate_up.shape)} and down.data {list(down.shape)}"
    if down.dim() != 3 or gate_up.shape != (len(down), 2 * down.shape[2], down.shape[1]):
        raise InputValueError(f"{shapes}, but they must be [E, 2 I, H] and [E, H, I]")
    experts, hidden, inner = down.shape
    if not 1 <= experts <= MAX_GROUPS:
        raise InputValueError(f"{shapes}, but there must be from 1 to {MAX_GROUPS} experts")
    if not (hidden and inner) or (hidden | inner) % K_MULTIPLE:
        raise InputValueError(
            f"{shapes}, but H and I must be positive multiples of {K_MULTIPLE}; pad them with zeros"
        )
    return experts, hidden, inner
