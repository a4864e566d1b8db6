"""A weight's scales as checkpoints store them: their names, shapes and types."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

import torch
from torch import Tensor

from dg_aot.dispatch.operands import E8M0_TYPES, FLOAT_TYPES, as_fp32
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.formats import (
    PER_ROW,
    PER_TENSOR,
    WEIGHT_BLOCK,
    WEIGHT_BLOCKS,
    Block,
    any_of,
    block_of,
    scale_shape,
)
from dg_aot.sizes import ceil_div

# The names of a weight's companions. `stem` is its `name` without `weight`, or else with `_`.
SCALES = (
    "{name}_scale_inv",  # DeepSeek-V3's, which is ours
    "{name}_scale",  # compressed-tensors' and ModelOpt's
    "{stem}weight_scale",  # ModelOpt's, for a stack
    "{stem}scale",  # DeepSeek-V4's
    "{name}_scales",  # gpt-oss's
    "{stem}scale_weight",  # ComfyUI's
)
INPUT_SCALES = ("{stem}input_scale", "{stem}activation_scale", "{stem}scale_input")


def spelled(template: str, name: str) -> str:
    stem = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
    return template.format(name=name, stem=stem)


def find_scale(name: str, names: Container[str], templates: Iterable[str] = SCALES) -> str | None:
    return next((found for each in templates if (found := spelled(each, name)) in names), None)


def find_input_scale(name: str, names: Container[str]) -> str | None:
    return find_scale(name, names, INPUT_SCALES)


def read_scale(
    name: str, scale: Tensor, shape: Sequence[int], likely: Iterable[object] = ()
) -> tuple[Block, Tensor]:
    """The block of a weight of `shape`, and its scales in FP32. `likely` blocks are tried first.

    Where each part of a fused weight has a scale for its whole, every row gets its part's.
    """
    if scale.dtype not in (*FLOAT_TYPES, *E8M0_TYPES, torch.float64):
        raise InputTypeError(f"{name} has dtype {scale.dtype}, but needs FP32, BF16, FP16 or E8M0")
    given, scale, (*stack, rows, _) = scale, as_fp32(scale.detach()), shape
    blocks = sorted(WEIGHT_BLOCKS, key=lambda block: block not in likely)
    if scale.dim() == len(shape) + 2 and scale.shape[-3] == scale.shape[-1] == 1:
        scale = scale[..., 0, :, 0]  # ModelOpt keeps a dimension for each side of a block
    elif scale.shape in (tuple(stack), (*stack, 1)):
        scale, blocks = scale.reshape(*stack, 1, 1), [PER_TENSOR]
    elif scale.shape == (*stack, rows):
        scale = scale[..., None]
    if block := block_of(shape, scale.shape, blocks):
        needed = scale_shape(shape, block)
        return block, (scale.reshape(()) if scale.numel() == 1 else scale).expand(needed)
    if scale.shape == (*stack, 1, rows):
        return PER_ROW, scale.mT
    if stack and scale.shape in ((*stack, 2), (*stack, 2, 1)) and rows % 2 == 0:  # gate and up
        return PER_TENSOR, scale.reshape(*stack, 2, 1).repeat_interleave(rows // 2, -2)
    raise InputValueError(
        f"{_described(name, given, shape)}. dg_aot takes the blocks {any_of(WEIGHT_BLOCKS)}; "
        "dequantise the weight and quantise it again"
    )


def fitted_scale(
    name: str,
    scale: Tensor,
    shape: Sequence[int],
    block: Block = WEIGHT_BLOCK,
    by_row: bool = False,
) -> Tensor:
    """In FP32, for a layer that has `block`. With `by_row` it holds a scale for each row anyway."""
    found, read = read_scale(name, scale, shape, [block])
    needed = scale_shape(shape, PER_ROW if by_row else block)
    if read.shape == needed or (found == PER_TENSOR and needed[-2:] == (shape[-2], 1)):
        return read.expand(needed)
    found = PER_ROW if found == PER_TENSOR and read.shape[-2] > 1 else found
    raise InputValueError(
        f"{_described(name, scale, shape)}. The layer has block={block}, and so needs "
        f"{list(needed)}; make it with block={found}"
    )


def in_type(name: str, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Raises where that would round a scale."""
    if (narrowed := exactly_in(scale, dtype)) is None:
        raise InputValueError(
            f"{name} holds scales that are no powers of two, but the layer keeps them in E8M0; "
            "make it with pow2_scales=False"
        )
    return narrowed


def exactly_in(scale: Tensor, dtype: torch.dtype) -> Tensor | None:
    if dtype == scale.dtype:
        return scale
    narrowed = scale.to(E8M0_TYPES[0]).view(dtype) if dtype in E8M0_TYPES else scale.to(dtype)
    is_exact = scale.is_meta or torch.allclose(as_fp32(narrowed), scale, 0, 0, equal_nan=True)
    return narrowed if is_exact else None


def _described(name: str, scale: Tensor, shape: Sequence[int]) -> str:
    if scale.numel() == 1:
        meaning = "one scale for the whole tensor"
    elif scale.dim() != len(shape) or not scale.numel():
        meaning = "a scale for each row, or no block size at all"
    else:
        sides = (ceil_div(*pair) for pair in zip(shape[-2:], scale.shape[-2:], strict=True))
        meaning = "a block size of " + "×".join(str(1 << (side - 1).bit_length()) for side in sides)
    return (
        f"{name} has shape {list(scale.shape)}, which for a weight of {list(shape)} means {meaning}"
    )
