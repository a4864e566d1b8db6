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
from dg_aot.formats import FORMATS, WEIGHT_BLOCKS, Block, checked_block, scale_shape
from dg_aot.ops.quantize.op import dequantize, quantize
from dg_aot.weights.codec import GROUP
from dg_aot.weights.pieces import CODECS
from dg_aot.weights.prepared import prepare_weights
from dg_aot.weights.rounding import to_mx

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
        block = checked_block(block, WEIGHT_BLOCKS)
        if check_format(format) and shape[-1] % GROUP:
            raise InputValueError(f"K is {shape[-1]}, but {format} needs a multiple of {GROUP}")
        dtype = dtype or torch.get_default_dtype()
        return cls(tuple(shape), dtype, (1, GROUP) if format else block, bool(pow2), format)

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
        if self.format:
            codes, block = CODECS[self.format].empty(self.shape, device), (1, None)
        else:
            codes, block = torch.empty(self.shape, dtype=checks.FP8, device=device), self.block  # type: ignore[assignment]
        bits(codes).zero_()
        return codes, codes.new_ones(scale_shape(self.shape, block), dtype=torch.float32)

    def decoded(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Floats in the model's layout."""
        dtype = self.dtype if self.dtype in FLOAT_TYPES else torch.float32
        floats = dequantize(self.operand(codes, scales), dtype).to(self.dtype)
        return Turn(*self[-2:]).turned(floats).contiguous()

    def straight(self, floats: Tensor) -> Tensor:
        return Turn(*self[-2:]).straight(floats).contiguous()

    def tensors_of(self, weight: Stored | Tensor) -> Operand:
        if not isinstance(weight, Stored):
            return self.zeros("meta") if weight.is_meta else self.encoded(weight.detach())
        return self.prepared(weight.data, weight.scale) if self.format else weight[:2]

    def encoded(self, floats: Tensor) -> Operand:
        floats = self.straight(floats.float() if floats.dtype == torch.float64 else floats)
        if not self.format:
            return quantize(floats, self.block, pow2_scales=self.pow2_scales)
        return self.prepared(
            *_by_matrix(lambda each: to_mx(each, FORMATS[str(self.format)]), floats)
        )

    def prepared(self, data: Tensor, scale: Tensor, device: Any = None) -> Operand:
        """From a checkpoint's tensors in a prepared format."""
        found = prepare_weights(data, scale, str(self.format), activations="fp8", device=device)
        if found.shape[-2:] != self.shape[-2:]:
            raise InputValueError(
                f"the tensors hold weights of shape {list(found.shape)}, but the layer's have "
                f"{list(self.shape)}"
            )
        return found.data, found.scale

    def stored(self, codes: Tensor, scales: Tensor) -> Operand:
        """A checkpoint's tensors, on the CPU, with the very values of prepared weights."""

        def unpacked(*tensors: Tensor) -> Any:
            floats = dequantize(self.operand(*tensors))
            return [each.cpu() for each in to_mx(floats, FORMATS[str(self.format)])]

        return _by_matrix(unpacked, codes, scales)

    def update(self, codes: Tensor, scales: Tensor, floats: Tensor) -> None:
        """Encodes into one matrix. Blocks that keep their values are not rounded again."""
        new_codes, new_scales = self.encoded(floats)
        new_scales = in_type("the weight", new_scales, scales.dtype)
        new_codes, new_scales = bits(new_codes), bits(new_scales)
        if not self.format:  # those round to themselves
            changed = self.straight(floats != self.decoded(codes, scales))
            n, k = changed.shape
            height, width = self.block[0] or n, self.block[1] or k
            changed = pad(changed, (0, -k % width, 0, -n % height))
            changed = changed.unflatten(1, (-1, width)).unflatten(0, (-1, height))
            blocks = changed.any(3, keepdim=True).any(1, keepdim=True)
            changed = blocks.expand_as(changed).flatten(2).flatten(0, 1)[:n, :k]
            new_codes = new_codes.where(changed, bits(codes))
            new_scales = new_scales.where(blocks[:, 0, :, 0], bits(scales))
        bits(codes).copy_(new_codes)
        bits(scales).copy_(new_scales)


def check_format(format: object) -> bool:
    if format is not None and format not in list(CODECS):
        names = ", ".join(map(repr, CODECS))
        raise InputValueError(f"format is {format!r}, but must be {names}, or None for `block`")
    return format is not None


def _by_matrix(function: Any, *tensors: Tensor) -> Operand:
    """Takes a stack one matrix at a time, since FP32 copies of all would not fit."""
    if tensors[-1].dim() == 2:
        first, second = function(*tensors)
    else:
        parts = zip(*map(function, *tensors), strict=True)
        first, second = (torch.stack(list(map(bits, each))).view(each[0].dtype) for each in parts)
    return first, second
