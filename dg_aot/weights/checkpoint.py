"""A checkpoint's tensors as users pass them: their checks, and their bytes in one common shape."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.matmul.problem import MAX_SIZE
from dg_aot.sizes import ceil_div
from dg_aot.weights.codec import GROUP, Codec

_SCALE_TYPES = (torch.uint8, torch.float8_e8m0fnu)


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
    """uint8 `[E, N, K / 32, a group's bytes]`, with any strides."""
    scale: Tensor
    """uint8 `[E, N or N / 32, K / 32]`."""
    shape: tuple[int, ...]
    """The weights' `[N, K]` or `[E, N, K]`."""
    spelling: Spelling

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
    data = torch.empty((count, n, k // GROUP, codec.group_bytes), dtype=torch.uint8, device=device)
    scale = data.new_empty((count, ceil_div(n, spelling.scale_rows), k // GROUP))
    return Checkpoint(data, scale, shape, spelling)


def checked_checkpoint(codec: Codec, data: object, scale: object, interleaved: bool) -> Checkpoint:
    name, group_bytes = codec.format.name, codec.group_bytes
    data = _tensor("data", data, codec.data_types, name)
    scale = _tensor("scale", scale, _SCALE_TYPES, name)
    if scale.device != data.device:
        raise InputValueError(
            f"scale is on {scale.device}, but data is on {data.device}; move them to one device"
        )
    has_blocks = data.dim() == scale.dim() + 1 and data.shape[-1] == group_bytes
    width = "K" if group_bytes == GROUP else f"K/{GROUP // group_bytes}"
    given = f"data has shape {list(data.shape)} and scale {list(scale.shape)}"
    if scale.dim() not in (2, 3) or data.dim() != scale.dim() + has_blocks:
        raise InputValueError(
            f"{given}, but {name} needs [N, {width}] or [N, K/{GROUP}, {group_bytes}], and "
            f"[N, K/{GROUP}]; both may have a leading dimension of experts"
        )
    *lead, n, row_bytes = data.shape[: scale.dim()]
    k = row_bytes * GROUP // (1 if has_blocks else group_bytes)
    if k % GROUP:
        raise InputValueError(
            f"{given}, so K is {k}, but {name} needs a multiple of {GROUP}; cut shards between "
            "the scales' groups"
        )
    if not data.numel() or max(n, k) > MAX_SIZE:
        raise InputValueError(f"{given}, but each size must be from 1 to {MAX_SIZE}")
    shapes = {rows: (*lead, ceil_div(n, rows), k // GROUP) for rows in codec.scale_rows}
    scale_rows = next((rows for rows, shape in shapes.items() if scale.shape == shape), None)
    if scale_rows is None:
        needed = " or ".join(f"{list(shape)}, for {rows}×{GROUP}" for rows, shape in shapes.items())
        raise InputValueError(
            f"{given}. As {name}, data is [..., N, {width}] with K = {k}, so scale needs {needed}"
        )
    if interleaved and n % 2:
        raise InputValueError(f"{given}, but interleaved=True needs an even number of rows")
    spelling = Spelling(data.dtype, scale.dtype, has_blocks, scale_rows, interleaved)
    data, scale = data.view(torch.uint8), scale.view(torch.uint8)
    data = data if has_blocks else data.unflatten(-1, (-1, group_bytes))
    data, scale = (data, scale) if lead else (data[None], scale[None])
    return Checkpoint(data, scale, (*lead, n, k), spelling)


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
