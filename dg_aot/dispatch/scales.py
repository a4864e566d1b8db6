"""A GEMM's scales: the format that their shapes tell, and how a kernel gets to read them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from dg_aot.dispatch.operands import E8M0_TYPES, Quantized, as_fp32, strides_of
from dg_aot.errors import InputValueError
from dg_aot.formats import (
    PER_ROW,
    PER_TENSOR,
    PLAIN_FORMATS,
    TOKEN_BLOCK,
    Block,
    Format,
    any_of,
    block_of,
    scale_shape,
)
from dg_aot.kernel.operands import Strides


class ScaleAccess(NamedTuple):
    """How a kernel reads an operand's scales, and what `applied` must do to them first."""

    shape: tuple[int, ...]
    """The shape that the kernel sees, in which one scale for a tensor is one for each row."""
    strides: Strides
    is_e8m0: bool
    is_spread: bool
    is_copied: bool
    """Whether the kernel cannot step through the scales where they lie, or read their type."""

    def applied(self, scale: Tensor) -> Tensor:
        if self.is_copied:
            return _spread(as_fp32(scale), self.shape).contiguous()
        return _spread(scale, self.shape) if self.is_spread else scale


NO_SCALES = ScaleAccess((), Strides(0, 0, 0), False, False, False)
"""That of float tokens, which leaves their None as it is."""


def scale_access(q: Quantized, block: Block, group_dims: int, reads_e8m0: bool) -> ScaleAccess:
    shape, is_e8m0 = scale_shape(q.data.shape, block), q.scale.dtype in E8M0_TYPES
    is_spread = q.scale.shape != shape
    strides = strides_of(_spread(q.scale, shape) if is_spread else q.scale, group_dims)
    if strides and (reads_e8m0 or not is_e8m0):
        return ScaleAccess(shape, strides, is_e8m0, is_spread, False)
    # As in `strides_of`, a single column has no stride, so that it serves every block of K.
    dense = Strides(shape[-2] * shape[-1] if group_dims else 0, shape[-1], int(shape[-1] > 1))
    return ScaleAccess(shape, dense, False, is_spread, True)


def _spread(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    return (scale.view(()) if scale.dim() > len(shape) else scale).expand(shape)


def find_format(weights: Quantized, tokens: Quantized | None = None) -> Format | None:
    for each in PLAIN_FORMATS:
        if block_of(weights.data.shape, weights.scale.shape, each.weight_blocks) and (
            tokens is None or block_of(tokens.data.shape, tokens.scale.shape, each.token_blocks)
        ):
            return each
    return None


def token_block(weight: object, scale: object) -> Block:
    """How to quantise the tokens for these weights. If those are bad, the GEMM will say so."""
    is_sound = isinstance(weight, Tensor) and isinstance(scale, Tensor) and weight.dim() > 1
    found = find_format(Quantized(weight, scale)) if is_sound else None  # type: ignore[arg-type]
    return TOKEN_BLOCK if found is None else found.token_block


def format_of(
    name: str, weights: Quantized, tokens_name: str = "", tokens: Quantized | None = None
) -> Format:
    """The format of a plain pair."""
    if found := find_format(weights, tokens):
        return found
    given = f"{name}.scale has shape {_shapes(weights)}"
    if tokens is not None:
        given = f"{tokens_name}.scale has shape {_shapes(tokens)}, and {given}"
    pairs = []
    for each in PLAIN_FORMATS:
        pair = _needs(name, weights, each.weight_blocks)
        pairs.append(
            pair + f" with {_needs(tokens_name, tokens, each.token_blocks)}" if tokens else pair
        )
    if weights.data.dim() == 2 and tokens is not None:
        pairs.append(f"for a weight gradient, both in {TOKEN_BLOCK}")
    raise InputValueError(f"{given}. Quantise with one of these blocks: {'; '.join(pairs)}")


def token_block_of(name: str, tokens: Quantized, found: Format) -> Block:
    """The block in which a kernel of this format reads the tokens' scales."""
    block = block_of(tokens.data.shape, tokens.scale.shape, found.token_blocks)
    if block is None:
        raise InputValueError(
            f"{name}.scale has shape {_shapes(tokens)}, but {found} weights take "
            f"{_needs(name, tokens, found.token_blocks)}"
        )
    return PER_ROW if block == PER_TENSOR else block


def _shapes(q: Quantized) -> str:
    return f"{list(q.scale.shape)} for data of {list(q.data.shape)}"


def _needs(name: str, q: Quantized, blocks: tuple[Block, ...]) -> str:
    shapes = " or ".join(str(list(scale_shape(q.data.shape, block))) for block in blocks)
    return f"{name} in {any_of(blocks)}, which needs {shapes}"
