"""A checkpoint's tensors as users pass them: their checks, and their bytes in one common shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.matmul.problem import MAX_SIZE
from dg_aot.sizes import ceil_div
from dg_aot.weights.codec import Codec

_GLOBAL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Spelling(NamedTuple):
    """How a checkpoint holds the same bytes as any other."""

    data_type: torch.dtype
    scale_type: torch.dtype
    has_blocks: bool
    """Whether the data has a dimension for the bytes of a group."""
    scale_rows: int
    """The rows that share a scale."""
    is_interleaved: bool
    """Whether the even rows are the weights' first half, and the odd ones their second."""


class Checkpoint(NamedTuple):
    data: Tensor
    """uint8 `[E, N, groups, a group's bytes]`, with any strides."""
    scale: Tensor
    """`[E, N or N / 32, groups]`, as uint8 where a scale is one byte."""
    shape: tuple[int, ...]
    """The weights' `[N, K]` or `[E, N, K]`."""
    spelling: Spelling
    global_scale: Tensor | None = None
    """It broadcasts to `[E, N, 1]`, and its rows are in the weights' order."""

    def places(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Where these rows of the weights lie in `data`, and in `scale`."""
        if self.spelling.is_interleaved:
            half = self.shape[-2] // 2
            rows = rows % half * 2 + rows // half
        return rows, rows // self.spelling.scale_rows

    def slices(self, start: int, stop: int) -> tuple[slice | Tensor, slice | Tensor]:
        """As `places`, for a run of rows."""
        if not self.spelling.is_interleaved and self.spelling.scale_rows == 1:
            return slice(start, stop), slice(start, stop)
        return self.places(torch.arange(start, stop, device=self.data.device))

    def spelled(self) -> tuple[Tensor, Tensor]:
        """Views of contiguous tensors, in the checkpoint's own types and shapes."""
        data = self.data if self.spelling.has_blocks else self.data.flatten(-2)
        data, scale = (data, self.scale) if len(self.shape) == 3 else (data[0], self.scale[0])
        return data.view(self.spelling.data_type), scale.view(self.spelling.scale_type)


def empty_checkpoint(
    codec: Codec, shape: tuple[int, ...], spelling: Spelling, device: torch.device
) -> Checkpoint:
    count, n, k = (1, *shape)[-3:]
    width, scale_type = k // codec.group, _as_stored(spelling.scale_type)
    data = torch.empty((count, n, width, codec.group_bytes), dtype=torch.uint8, device=device)
    scale = data.new_empty((count, ceil_div(n, spelling.scale_rows), width), dtype=scale_type)
    return Checkpoint(data, scale, shape, spelling)


def codec_for_groups(codecs: Sequence[Codec], data: object, scale: object) -> Codec:
    """Of one format's codecs, the one whose groups the scales' shape tells."""
    first = codecs[0]
    if len(codecs) == 1:
        return first
    data, scale = _tensors(first, data, scale)
    if not (data.dim() == scale.dim() > 1 and data.shape[:-1] == scale.shape[:-1]):
        codecs = []
    for codec in codecs:
        if scale.shape[-1] * codec.group_bytes == data.shape[-1] * data.element_size():
            return codec
    raise InputValueError(
        f"{_shapes(data, scale)}, but {first.checkpoint_format} needs uint8 [..., N, K/2] or int32 "
        "[..., N, K/8], and [..., N, K/G], where G is 32, 64 or 128 and divides K. The layouts of "
        "AWQ and GPTQ, zero points and reordered groups are not supported"
    )


def checked_checkpoint(
    codec: Codec, data: object, scale: object, global_scale: object, interleaved: bool
) -> Checkpoint:
    name, group, group_bytes = codec.checkpoint_format, codec.group, codec.group_bytes
    data, scale = _tensors(codec, data, scale)
    given, data_type = _shapes(data, scale), data.dtype
    if data.dim() and data.element_size() > 1 and data.stride(-1) != 1:
        data = data.clone(memory_format=torch.contiguous_format)
    data = data.view(torch.uint8) if data.dim() else data
    has_blocks = data.dim() == scale.dim() + 1 and data.shape[-1] == group_bytes
    width = "K" if group_bytes == group else f"K/{group // group_bytes * data_type.itemsize}"
    if scale.dim() not in (2, 3) or data.dim() != scale.dim() + has_blocks:
        raise InputValueError(
            f"{given}, but {name} needs [N, {width}] or [N, K/{group}, {group_bytes}], and "
            f"[N, K/{group}]; both may have a leading dimension of experts"
        )
    *lead, n, row_bytes = data.shape[: scale.dim()]
    k = row_bytes * group // (1 if has_blocks else group_bytes)
    if k % group:
        raise InputValueError(
            f"{given}, so K is {k}, but {name} needs a multiple of {group}; cut shards between "
            "the scales' groups"
        )
    if not data.numel() or max(n, k) > MAX_SIZE:
        raise InputValueError(f"{given}, but each size must be from 1 to {MAX_SIZE}")
    shapes = {rows: (*lead, ceil_div(n, rows), k // group) for rows in codec.scale_rows}
    scale_rows = next((rows for rows, shape in shapes.items() if scale.shape == shape), None)
    if scale_rows is None:
        needed = " or ".join(f"{list(shape)}, for {rows}×{group}" for rows, shape in shapes.items())
        raise InputValueError(
            f"{given}. As {name}, data is [..., N, {width}] with K = {k}, so scale needs {needed}"
        )
    if interleaved and n % 2:
        raise InputValueError(f"{given}, but interleaved=True needs an even number of rows")
    spelling = Spelling(data_type, scale.dtype, has_blocks, scale_rows, interleaved)
    scale = scale.view(_as_stored(scale.dtype))
    data = data if has_blocks else data.unflatten(-1, (-1, group_bytes))
    data, scale = (data, scale) if lead else (data[None], scale[None])
    factors = _global_scale(codec, global_scale, (*lead, n))
    if factors is not None and factors.shape[1] > 1 and interleaved:
        factors = torch.cat([factors[:, ::2], factors[:, 1::2]], 1)
    return Checkpoint(data, scale, (*lead, n, k), spelling, factors)


def _global_scale(codec: Codec, value: object, rows: tuple[int, ...]) -> Tensor | None:
    name = codec.checkpoint_format
    if not codec.has_global_scale:
        if value is not None:
            raise InputValueError(f"{name} has no global scale; leave out global_scale")
        return None
    if value is None:
        raise InputValueError(
            f"{name} needs global_scale, which multiplies the weights: pass ModelOpt's "
            "weight_scale_2, or 1 / weight_global_scale from compressed-tensors"
        )
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        value = torch.tensor(value, dtype=torch.float32, device="cpu")
    factors = _tensor("global_scale", value, _GLOBAL_TYPES, name)
    sizes = tuple(factors.shape)
    while sizes[-1:] == (1,):
        sizes = sizes[:-1]
    if (*sizes, 1, 1)[: len(rows)] == rows and len(sizes) <= len(rows):
        return factors.reshape(-1, rows[-1], 1)
    if sizes in ((), rows[:-1]):
        return factors.reshape(-1, 1, 1)
    each = f"{list(rows[:-1])} for each matrix, " * (len(rows) > 1)
    raise InputValueError(
        f"global_scale has shape {list(factors.shape)}, but must be one number, {each}or "
        f"{list(rows)} for each row"
    )


def _as_stored(scale_type: torch.dtype) -> torch.dtype:
    return torch.uint8 if scale_type.itemsize == 1 else scale_type


def _shapes(data: Tensor, scale: Tensor) -> str:
    return f"data has shape {list(data.shape)} and scale {list(scale.shape)}"


def _tensors(codec: Codec, data: object, scale: object) -> tuple[Tensor, Tensor]:
    data = _tensor("data", data, codec.data_types, codec.checkpoint_format)
    scale = _tensor("scale", scale, codec.scale_types, codec.checkpoint_format)
    if scale.device != data.device:
        raise InputValueError(
            f"scale is on {scale.device}, but data is on {data.device}; move them to one device"
        )
    return data, scale


def _tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], format: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise InputTypeError(f"{name} is a {type(value).__name__}, but must be a torch.Tensor")
    if value.layout != torch.strided or value.is_nested:
        raise InputTypeError(f"{name} is a sparse or nested tensor, but must be a dense one")
    if value.dtype not in dtypes:
        raise InputTypeError(
            f"{name} has dtype {value.dtype}, but {format} needs {' or '.join(map(str, dtypes))}; "
            "pass the checkpoint's tensor with no conversion"
        )
    if value.is_meta or (value.numel() and not value.data_ptr()):
        raise InputValueError(
            f"{name} has no memory of its own; load it first, or pass a DTensor's .to_local()"
        )
    return value.detach()
