"""A quantised weight's tensors, whatever a checkpoint calls them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dg_aot.checkpoints.scales import exactly_in
from dg_aot.dispatch.operands import E8M0_TYPES, FLOAT_TYPES, FP8
from dg_aot.formats import NARROW_BLOCK, SCALE_BLOCK, Block
from dg_aot.ops.quantize.op import dequantize
from dg_aot.weights.codec import Codec
from dg_aot.weights.pieces import CODECS
from dg_aot.weights.prepared import PreparedWeights, prepare_weights
from dg_aot.weights.rounding import to_int4, to_mx, to_nvfp4

_ALIGNMENT = 16
# More than a loader's arithmetic in BF16 errs by, and less than half a step of FP8.
_TOLERANCE = 2.0**-6


class Turn(NamedTuple):
    """How a tensor differs from the kernels' `[..., N, K]`, in which the gate's rows come first."""

    is_transposed: bool = False
    is_interleaved: bool = False

    def straight(self, tensor: Tensor) -> Tensor:
        tensor = tensor.mT if self.is_transposed else tensor
        return _regrouped(tensor, (-1, 2)) if self.is_interleaved else tensor

    def turned(self, tensor: Tensor) -> Tensor:
        tensor = _regrouped(tensor, (2, -1)) if self.is_interleaved else tensor
        return tensor.mT if self.is_transposed else tensor


def _regrouped(tensor: Tensor, rows: tuple[int, int]) -> Tensor:
    if tensor.shape[-2] == 1:  # one scale for all rows
        return tensor
    return torch.unflatten(tensor, -2, rows).transpose(-3, -2).flatten(-3, -2)


class Stored(NamedTuple):
    """One matrix or a stack, in the kernels' order."""

    data: Tensor
    """FP8 `[..., N, K]`, or for a `format` of 4 bits uint8 `[..., N, K/2]`."""
    scale: Tensor
    """FP32 for FP8, and else as the format has it."""
    block: Block
    format: str | None = None
    activations: str = "fp8"
    global_scale: Tensor | None = None
    """NVFP4's, as `[..., N, 1]`. It multiplies."""
    input_scales: Tensor | None = None
    """The static scale of each of its parts' inputs."""

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, width = self.data.shape
        return (*rows, width * 2 if self.data.dtype == torch.uint8 else width)

    @property
    def codec(self) -> str | None:
        """The name of the prepared format, if there is one for its groups and its activations."""
        own = self.format, self.activations, self.block[1]
        kinds = {(x.checkpoint_format, x.activations, x.group): name for name, x in CODECS.items()}
        return kinds.get(own)  # type: ignore[arg-type]

    @property
    def is_mx(self) -> bool:
        """FP8 with 32-wide scales that are powers of two, as those of the activations then are."""
        is_narrow = not self.format and self.block[1] == NARROW_BLOCK
        return is_narrow and exactly_in(self.scale, E8M0_TYPES[0]) is not None

    @classmethod
    def of(cls, codec: Codec, data: Tensor, scale: Tensor, factor: Tensor | None = None) -> Stored:
        block = 1, codec.group
        return cls(data, scale, block, codec.checkpoint_format, codec.activations, factor)

    @classmethod
    def rounded(cls, codec: Codec, floats: Tensor) -> Stored:
        """Takes a stack one matrix at a time, since FP32 copies of all would not fit."""
        if floats.dim() == 3:
            return _stacked([cls.rounded(codec, each) for each in floats])
        if codec.has_global_scale:  # checkpoints have one for a whole matrix
            whole = to_nvfp4(floats.reshape(1, -1))
            data, scale = (each.view(len(floats), -1) for each in whole[:2])
            return cls.of(codec, data, scale, whole[2].expand(len(floats), 1))
        if codec.checkpoint_format == "int4":
            return cls.of(codec, *to_int4(floats, codec.group, torch.bfloat16))
        return cls.of(codec, *to_mx(floats, codec.format))

    @classmethod
    def unpacked(cls, weights: PreparedWeights) -> Stored:
        """On the CPU, with the very values of prepared weights."""
        codec, rows = CODECS[weights.codec], weights.scale
        if rows.dim() == 3:
            return _stacked([cls.unpacked(weights[at]) for at in range(len(rows))])
        if codec.keeps_scales:
            return cls.rounded(codec, dequantize(weights)).map(_on_host)
        data, scale = (x[0] for x in codec.unpack(weights.data[None], rows[None], weights.k, None))
        if codec.has_global_scale:
            return cls.of(codec, data, scale.view(FP8), rows).map(_on_host)
        if codec.checkpoint_format == "int4":
            exact = exactly_in(scale, torch.bfloat16)
            scale = scale.half() if exact is None else exact
        return cls.of(codec, data, scale).map(_on_host)

    def map(self, function: Any) -> Stored:
        """With that function applied to each tensor that has the weight's rows."""
        factors = None if self.global_scale is None else function(self.global_scale)
        data, scale = function(self.data), function(self.scale)
        return self._replace(data=data, scale=scale, global_scale=factors)

    def with_rows(self, other: Stored, rows: Tensor) -> Stored:
        """Takes the rows where `rows[N, 1]` is set from another matrix in this prepared format."""
        data, scale = other.data.where(rows, self.data), other.scale.to(self.scale.dtype)
        factors = self.global_scale
        factors = factors if factors is None else other.global_scale.where(rows, factors)  # type: ignore[union-attr]
        return self._replace(data=data, scale=scale.where(rows, self.scale), global_scale=factors)

    def matrices(self) -> Iterator[Stored]:
        if self.data.dim() == 2:
            yield self
        for at in range(len(self.data) if self.data.dim() == 3 else 0):
            yield self.map(lambda each, at=at: each[at])

    def prepared(self, device: Any = None) -> PreparedWeights:
        options = {"activations": self.activations, "global_scale": self.global_scale}
        return prepare_weights(self.data, self.scale, str(self.format), device=device, **options)  # type: ignore[arg-type]

    def floats(self, dtype: torch.dtype) -> Tensor:
        exact = self._replace(activations="float")  # for FP8 tokens, the smallest groups round
        weights = exact.prepared() if self.format else (aligned(self.data), self.scale)
        return dequantize(weights, dtype if dtype in FLOAT_TYPES else torch.float32).to(dtype)

    def was_loaded_rightly(self, floats: Tensor) -> bool | None:
        """Whether these are its values, or else a loader's mistake. None if they are neither."""
        matrices = list(zip(self.matrices(), floats.reshape(-1, *floats.shape[-2:]), strict=True))
        least = torch.finfo(floats.dtype).smallest_normal * _TOLERANCE
        for reading in _right, _without_scales, _in_equal_blocks:
            if all(torch.allclose(b.float(), reading(a), _TOLERANCE, least) for a, b in matrices):
                return reading is _right
        return None


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True).contiguous()


def _stacked(matrices: list[Stored]) -> Stored:
    """INT4's scales are FP16 in all matrices if they are so in one."""
    first, kinds = matrices[0], {each.scale.dtype for each in matrices}
    data = torch.stack([each.data for each in matrices])
    scale = torch.stack([each.scale.half() if len(kinds) > 1 else each.scale for each in matrices])
    factors = [each.global_scale for each in matrices if each.global_scale is not None]
    return first._replace(
        data=data, scale=scale, global_scale=torch.stack(factors) if factors else None
    )


def aligned(data: Tensor) -> Tensor:
    """A tensor that is mapped from a file may start anywhere."""
    data = data.detach().contiguous()
    has_address = type(data) is Tensor and data.device.type in ("cpu", "cuda")
    return data.clone() if has_address and data.data_ptr() % _ALIGNMENT else data


def looks_unscaled(floats: Tensor) -> bool:
    """Whether a weight has many values, all of them FP8's, that reach the top of FP8's range."""
    if floats.is_meta or not floats.numel():
        return False
    sample = floats.detach()[(0,) * (floats.dim() - 2)][:SCALE_BLOCK].float()
    top = torch.finfo(FP8).max
    return (
        top / 2 <= float(sample.abs().max()) <= top
        and torch.equal(sample.to(FP8).float(), sample)
        and len(sample.unique()) > 32
    )


def _right(matrix: Stored) -> Tensor:
    return matrix.floats(torch.float32)


def _without_scales(matrix: Stored) -> Tensor:
    """transformers drops FP8's scales of a name that it does not know, and experts' global ones."""
    if matrix.global_scale is not None:
        return _right(matrix._replace(global_scale=torch.ones_like(matrix.global_scale)))
    return _right(matrix) if matrix.format else matrix.data.float()


def _in_equal_blocks(matrix: Stored) -> Tensor:
    """With no GPU, transformers does not know that the last block may be short."""
    (n, k), (rows, columns) = matrix.shape, matrix.scale.shape
    if matrix.format or n % rows or k % columns:
        return _right(matrix)
    blocks = matrix.data.float().reshape(rows, -1, columns, k // columns)
    return (blocks * matrix.scale[:, None, :, None]).reshape(n, k)
