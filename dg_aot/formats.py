"""The scale recipes: which blocks of tokens and of weights have one scale each.

Each has its policy in the GEMM, under kernels/gemm/load/.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dg_aot.errors import InputValueError
from dg_aot.kernel.operands import Strides
from dg_aot.sizes import ceil_div, round_up

Block = tuple[int | None, int | None]
"""Its rows and columns. None is all of them."""

SCALE_BLOCK, NARROW_BLOCK = 128, 32
TOKEN_BLOCK: Block = (1, SCALE_BLOCK)
WEIGHT_BLOCK: Block = (SCALE_BLOCK, SCALE_BLOCK)
PER_ROW: Block = (1, None)
PER_TENSOR: Block = (None, None)


class Recipe(NamedTuple):
    name: str
    """As tables and configs spell it."""
    weight_blocks: tuple[Block, ...]
    """The first is what the kernels read. They take the second as a row stride of 0."""
    token_blocks: tuple[Block, ...]

    @property
    def is_narrow(self) -> bool:
        """Then the kernels read E8M0 scales too."""
        return self.token_blocks[0][1] == NARROW_BLOCK


DEFAULT = "128x128"
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(DEFAULT, (WEIGHT_BLOCK,), (TOKEN_BLOCK,)),
        Recipe("row", (PER_ROW, PER_TENSOR), (PER_ROW, PER_TENSOR)),
        Recipe("32x32", ((NARROW_BLOCK, NARROW_BLOCK),), ((1, NARROW_BLOCK),)),
        Recipe("1x32", ((1, NARROW_BLOCK),), ((1, NARROW_BLOCK),)),
    )
}
WGRAD = Recipe("1x128", (TOKEN_BLOCK,), (TOKEN_BLOCK,))
"""That of weight gradients. It has a family of its own, and neither tables nor layers name it."""
RECIPE_OF = {block: recipe for recipe in RECIPES.values() for block in recipe.weight_blocks}
"""By the block of the weights."""
WEIGHT_BLOCKS = tuple(RECIPE_OF)
TOKEN_BLOCKS = tuple(dict.fromkeys(recipe.token_blocks[0] for recipe in RECIPES.values()))
BLOCKS = (TOKEN_BLOCK, *WEIGHT_BLOCKS)


def checked_block(block: object, allowed: tuple[Block, ...]) -> Block:
    if not isinstance(block, (tuple, list)) or tuple(block) not in allowed:
        raise InputValueError(f"block is {block!r}, but must be {any_of(allowed)}")
    return allowed[allowed.index(tuple(block))]


def any_of(blocks: Iterable[Block]) -> str:
    return " or ".join(map(str, blocks))


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """The dimensions ahead of the last two count tensors."""
    rows = [ceil_div(size, block[0]) if block[0] else 1 for size in shape[-2:-1]]
    return (*shape[:-2], *rows, ceil_div(shape[-1], block[1]) if block[1] else 1)


def fits(shape: Sequence[int], scales: Sequence[int], block: Block) -> bool:
    """A single scale may have any rank."""
    is_single = block == PER_TENSOR and math.prod(scales) == 1
    return is_single or tuple(scales) == scale_shape(shape, block)


def block_of(shape: Sequence[int], scales: Sequence[int], blocks: Iterable[Block]) -> Block | None:
    """Where a small tensor fits several, they mean the same."""
    for block in blocks:
        if fits(shape, scales, block):
            return block
    return None


def token_scale_stride(tokens: int) -> int:
    """From one block of K to the next, where `quantize` writes the scales on a GPU.

    The GEMM reads them fastest with all tokens of a block side by side, starting on 16 bytes, as
    DeepGEMM and cuBLASLt also ask.
    """
    return round_up(tokens, 4)


def token_scales(tokens: int, k: int, block: Block = TOKEN_BLOCK) -> Strides:
    """The strides of such scales. That of a group is also their size."""
    stride = token_scale_stride(tokens)
    return Strides(stride * scale_shape((k,), block)[0], 1, stride)
