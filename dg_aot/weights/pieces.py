"""Takes a whole stack through its codec, in pieces whose temporaries are some tens of MB."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dg_aot.formats import MXFP4, MXFP4_BY_TOKENS, Format
from dg_aot.sizes import ceil_div
from dg_aot.weights.checkpoint import Checkpoint
from dg_aot.weights.codec import Codec, Packed
from dg_aot.weights.for_floats import Int4, Mxfp4ForFloats, Nvfp4
from dg_aot.weights.mxfp4 import Mxfp4
from dg_aot.weights.mxfp8 import Mxfp8

CODECS: dict[str, Codec] = {
    codec.name: codec
    for codec in (
        *(Mxfp4(), Mxfp8(), Mxfp4ForFloats(), Nvfp4()),
        *(Int4(group, tokens) for tokens in ("float", "fp8") for group in (32, 64, 128)),
    )
}

_PIECE_BYTES = {"cpu": 1 << 19}  # so that a piece stays in the cache
_LARGE_PIECE_BYTES = 4 << 20
_PIECES_A_WAIT = 16
_ROW_MULTIPLE = 32


def codecs_of(format: Format) -> list[Codec]:
    """The codecs whose weights this format's kernels multiply. They differ in their groups."""
    own = MXFP4 if format == MXFP4_BY_TOKENS else format
    distinct = (codec for codec in CODECS.values() if not codec.widens_tokens)
    return [codec for codec in distinct if own in (codec.format, *codec.formats.values())]


class Lost(NamedTuple):
    """The groups whose bytes the prepared values cannot give back. Each tensor has one entry for
    each, and lies on the CPU."""

    place: Tensor
    """Its number, counted through the rows."""
    data: Tensor
    scale: Tensor
    rounded: Tensor


@dataclass
class Originals:
    """What is kept of one matrix of the checkpoint. No kernel reads it, and slices share it."""

    lost: Lost
    scale: Tensor | None
    """All its scales, if the codec needs them."""


class _Piece(NamedTuple):
    experts: slice
    start: int
    stop: int

    def of(self, stack: Tensor) -> Tensor:
        return stack[self.experts, self.start : self.stop]


def pack_into(codec: Codec, source: Checkpoint, values: Tensor, scales: Tensor) -> list[Originals]:
    values, scales = _stacks(values, scales)
    count, n, width, _ = source.data.shape
    pieces = _pieces(count, n, width * codec.group_bytes, values.device)
    if source.global_scale is not None:
        scales.copy_(source.global_scale)
    found, first = [], 0
    while batch := list(itertools.islice(pieces, _PIECES_A_WAIT)):
        marks = []
        for piece in batch:
            packed = _packed(codec, source, piece, values.device)
            _values_of(codec, values, piece).copy_(packed.values)
            if packed.row_scales is not None:
                piece.of(scales).copy_(packed.row_scales)
            marks.append((packed.rounded + packed.is_lost).flatten())
        every = torch.cat(marks)
        places = every.nonzero()[:, 0]
        found.append(_lost(source, places + first, every[places] - 1))
        first += len(every)
    lost = Lost(*map(torch.cat, zip(*found, strict=True)))
    counts = torch.bincount(lost.place // (n * width), minlength=count).tolist()
    lost = lost._replace(place=lost.place % (n * width))
    each = zip(*(tensor.split(counts) for tensor in lost), strict=True)
    return [
        Originals(Lost(*parts), scale.to("cpu", copy=True) if codec.keeps_scales else None)
        for parts, scale in zip(each, source.scale, strict=True)
    ]


def _packed(codec: Codec, source: Checkpoint, piece: _Piece, device: torch.device) -> Packed:
    in_data, in_scale = source.slices(piece.start, piece.stop)
    data, scale = source.data[piece.experts, in_data], source.scale[piece.experts, in_scale]
    return codec.pack(data.to(device).flatten(-2), scale.to(device))


def _lost(source: Checkpoint, places: Tensor, rounded: Tensor) -> Lost:
    (_, n, width, _), at = source.data.shape, places.to(source.data.device)
    experts, (in_data, in_scale) = at // (n * width), source.places(at // width % n)
    data = source.data[experts, in_data, at % width]
    scale = source.scale[experts, in_scale, at % width]
    return Lost(places.cpu(), data.cpu(), scale.cpu(), rounded.cpu())


def unpack_into(
    codec: Codec, target: Checkpoint, values: Tensor, scales: Tensor, originals: list[Originals]
) -> None:
    values, scales = _stacks(values, scales)
    (count, n, width, _), device = target.data.shape, target.data.device
    for scale, kept in zip(target.scale, originals, strict=True):
        if kept.scale is not None:
            scale.copy_(kept.scale)
    for piece in _pieces(count, n, width * codec.group_bytes, values.device):
        in_data, in_scale = target.slices(piece.start, piece.stop)
        known = None
        if codec.keeps_scales:
            known = target.scale[piece.experts, in_scale].to(values.device)
        own = _values_of(codec, values, piece), piece.of(scales)
        data, scale = codec.unpack(*own, width * codec.group, known)
        target.data[piece.experts, in_data] = data.unflatten(-1, (width, -1)).to(device)
        if known is None:
            target.scale[piece.experts, in_scale] = scale.to(device, target.scale.dtype)
    for data, scale, kept in zip(target.data, target.scale, originals, strict=True):
        if len(kept.lost.place):
            at, lost_data, lost_scale, _ = (tensor.to(device) for tensor in kept.lost)
            in_data, in_scale = target.places(at // width)
            data[in_data, at % width], scale[in_scale, at % width] = lost_data, lost_scale


def widen_into(codec: Codec, out: Tensor, values: Tensor, scales: Tensor) -> None:
    """Fills the floats `out[..., N, K]`."""
    out, values, scales = _stacks(out, values, scales)
    count, n, k = out.shape
    for piece in _pieces(count, n, k // codec.group * codec.group_bytes, values.device):
        wide, factors = codec.widen(_values_of(codec, values, piece), piece.of(scales), k)
        piece.of(out).copy_(wide.mul_(factors))


def _stacks(*tensors: Tensor) -> list[Tensor]:
    """With a dimension of experts. The last tensor is the row scales."""
    return [tensor if tensors[-1].dim() == 3 else tensor[None] for tensor in tensors]


def _values_of(codec: Codec, values: Tensor, piece: _Piece) -> Tensor:
    return codec.rows(values[piece.experts], piece.start, piece.stop)


def _pieces(count: int, n: int, row_bytes: int, device: torch.device) -> Iterator[_Piece]:
    """Several whole matrices, or else some rows of one, in the stack's order."""
    most_rows = _PIECE_BYTES.get(device.type, _LARGE_PIECE_BYTES) // row_bytes
    matrices = max(most_rows // (ceil_div(n, _ROW_MULTIPLE) * _ROW_MULTIPLE), 1)
    rows = max(most_rows // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
    for first, start in itertools.product(range(0, count, matrices), range(0, n, rows)):
        yield _Piece(slice(first, first + matrices), start, min(start + rows, n))
