"""How a weight's floats and its codes and scales become each other."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dg_aot.checkpoints.scales import in_type
from dg_aot.checkpoints.stored import Stored, Turn
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import E8M0_TYPES, FLOAT_TYPES, Operand
from dg_aot.dispatch.weights import Weights, from_operator
from dg_aot.errors import InputValueError
from dg_aot.formats import WEIGHT_BLOCKS, Block, checked_block, scale_shape
from dg_aot.ops.quantize.op import dequantize, quantize
from dg_aot.weights.pieces import CODECS

BITS = {checks.FP8: torch.uint8, E8M0_TYPES[0]: torch.uint8, torch.float32: torch.int32}


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(BITS.get(tensor.dtype, tensor.dtype))


class Recipe(NamedTuple):
    """All that a weight is, but for its two tensors."""

    shape: tuple[int, ...]
    """`[..., N, K]` as the kernels read it, with the gate's rows first."""
    dtype: torch.dtype
    """The float type that the weight reports."""
    block: Block
    pow2_scales: bool
    format: str | None = None
    """The name of a prepared format. Without one, `block` tells the format."""
    is_transposed: bool = False
    is_interleaved: bool = False
    """The fields of the `Turn` that the model's floats have."""

    @classmethod
    def checked(cls, shape: Any, dtype: Any, block: Block, pow2: bool, format: Any) -> Recipe:
        if not check_format(format):
            block = checked_block(block, WEIGHT_BLOCKS)
        elif shape[-1] % (group := CODECS[format].group):
            raise InputValueError(f"K is {shape[-1]}, but {format} needs a multiple of {group}")
        else:
            block = 1, group
        return cls(tuple(shape), dtype or torch.get_default_dtype(), block, bool(pow2), format)

    @property
    def float_shape(self) -> tuple[int, ...]:
        *stack, n, k = self.shape
        return (*stack, k, n) if self.is_transposed else self.shape

    @property
    def is_plain(self) -> bool:
        """Whether each FP8 code lies where its float does."""
        return not (self.format or self.is_transposed or self.is_interleaved)

    def operand(self, codes: Tensor, scales: Tensor) -> Weights:
        return from_operator(codes, scales, self.format, self.shape[-1])

    def zeros(self, device: Any) -> Operand:
        if not self.format:
            codes = torch.zeros(self.shape, dtype=torch.uint8, device=device).view(checks.FP8)
            return codes, codes.new_ones(scale_shape(self.shape, self.block), dtype=torch.float32)
        codes = CODECS[self.format].empty(self.shape, device)
        scales = codes.new_empty((*self.shape[:-1], 1), dtype=torch.float32)
        if not codes.is_meta:
            matrix = Recipe(self.shape[-2:], self.dtype, self.block, False, self.format)
            codes[...], scales[...] = matrix.encoded(scales.new_zeros(matrix.shape))
        return codes, scales

    def decoded(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Floats in the model's layout."""
        dtype = self.dtype if self.dtype in FLOAT_TYPES else torch.float32
        floats = dequantize(self.operand(codes, scales), dtype).to(self.dtype)
        return Turn(*self[-2:]).turned(floats).contiguous()

    def straight(self, floats: Tensor) -> Tensor:
        return Turn(*self[-2:]).straight(floats).contiguous()

    def tensors_of(self, weight: Stored | Tensor) -> Operand:
        if not isinstance(weight, Stored):
            return self.zeros("meta") if weight.is_meta else self.encoded(weight.to(self.dtype))
        return self.prepared(weight) if self.format else weight[:2]

    def encoded(self, floats: Tensor) -> Operand:
        floats = self.straight(floats.float() if floats.dtype == torch.float64 else floats)
        if not self.format:
            return quantize(floats, self.block, pow2_scales=self.pow2_scales)
        return self.prepared(Stored.rounded(CODECS[self.format], floats))

    def prepared(self, weight: Stored | list[Tensor], device: Any = None) -> Operand:
        """A list holds a state dict's entries, which may lie on several devices."""
        codec = CODECS[str(self.format)]
        weight = weight if isinstance(weight, Stored) else Stored.of(codec, *weight)
        together = weight.map(lambda each: each.to(weight.data.device))
        found = together._replace(activations=codec.activations).prepared(device)
        if (found.codec, found.shape[-2:]) != (self.format, self.shape[-2:]):
            raise InputValueError(
                f"the tensors hold {found.codec} weights of shape {list(found.shape)}, but the "
                f"layer's are {self.format} of {list(self.shape)}"
            )
        return found.data, found.scale

    def update(self, codes: Tensor, scales: Tensor, floats: Tensor) -> None:
        """For one matrix. Blocks, or prepared rows, that keep their values keep their bits."""
        changed = self.straight(floats != self.decoded(codes, scales))
        (n, k), (height, width) = changed.shape, self.block
        height, width = height or n, width or k
        blocks = pad(changed, (0, -k % width, 0, -n % height))
        blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height)).any(3).any(1)
        if self.format:
            old = Stored.unpacked(self.operand(codes, scales)).map(lambda x: x.to(codes.device))  # type: ignore[arg-type]
            new = Stored.rounded(CODECS[self.format], self.straight(floats))
            new_codes, new_scales = self.prepared(old.with_rows(new, blocks.any(1, keepdim=True)))
        else:
            new_codes, new_scales = self.encoded(floats)
            new_scales = bits(in_type("the weight", new_scales, scales.dtype))
            changed = blocks.repeat_interleave(height, 0).repeat_interleave(width, 1)[:n, :k]
            new_codes = bits(new_codes).where(changed, bits(codes))
            new_scales = new_scales.where(blocks, bits(scales))
        bits(codes).copy_(bits(new_codes))
        scales.copy_(new_scales.view(scales.dtype))


def check_format(format: object) -> bool:
    if format is not None and format not in list(CODECS):
        names = ", ".join(map(repr, CODECS))
        raise InputValueError(f"format is {format!r}, but must be {names}, or None for `block`")
    return format is not None
