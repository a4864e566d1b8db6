"""Quantises a float checkpoint's matrices, a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dg_aot.checkpoints.checkpoint import Checkpoint, Origin
from dg_aot.checkpoints.choice import Writer
from dg_aot.checkpoints.layout import as_saved, layer_of, places
from dg_aot.checkpoints.settings import Patterns
from dg_aot.checkpoints.shards import Entry
from dg_aot.checkpoints.spelling import is_float, tensors_of
from dg_aot.checkpoints.stored import Stored
from dg_aot.dispatch.cpu import scale_for
from dg_aot.dispatch.operands import FP8
from dg_aot.errors import InputValueError
from dg_aot.formats import PER_TENSOR, Block, scale_shape
from dg_aot.ops.quantize.op import dequantize, quantize

_VALUES_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 24}  # the CPU's stay in its cache
_COPIED_AT_ONCE = 1 << 22


class _Matrix(NamedTuple):
    """One of the target's, as the source holds it."""

    tensor: str
    values: range
    shape: tuple[int, int]
    group: list[str]
    """All that make one matrix with it in the model."""


class Quantizer:
    """`keys` are the weights to take where the writer can, and `unfit` is as for that.

    The weights that `skipped` matches may hold anything.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        keys: list[str],
        unfit: Mapping[str, str],
        skipped: Patterns,
        block: Block,
        device: torch.device,
    ) -> None:
        assert checkpoint.source
        self.source, self.block, self._device = checkpoint.source, block, device
        model, blanks, held = checkpoint.blank, dict(checkpoint.blanks), checkpoint.parts
        saved = as_saved(model, model.state_dict())
        usual, parts = places(model, saved)[0], dict(held)
        shapes = {key: model.get_parameter(key).shape for key in keys}
        for key in (key for key in keys if usual.get(key) and layer_of(key) not in unfit):
            _check_stored(key, shapes[key], {name: blanks[name] for name in held.get(key, ())})
            if len(usual[key]) > 1 and blanks[held[key][0]].shape == shapes[key]:
                del blanks[held[key][0]]  # a stack, of which loaders take FP8 only in its parts
                parts[key] = usual[key]
                blanks |= {name: saved[name] for name in usual[key]}
        origin = Origin(strangers={name: blanks.pop(name) for name in checkpoint.strangers})
        weights = {key: self._blank(shape) for key, shape in shapes.items()}
        self.choice = Writer(model, parts, blanks, origin).choose(weights, unfit, False)
        self._matrices: dict[str, dict[str, _Matrix]] = {}
        self._all: dict[str, _Matrix] = {}
        for key, form in self.choice.forms.items():
            self._form = form  # which all share
            names, each = parts[key], len(parts[key]) // math.prod(shapes[key][:-2])
            size, k = shapes[key].numel() // len(names), shapes[key][-1]
            for at, name in enumerate(names):
                tensor, start = (name, 0) if names == held[key] else (held[key][0], at * size)
                group = names[at - at % each :][:each]
                matrix = _Matrix(tensor, range(start, start + size), (size // k, k), group)
                self._matrices.setdefault(tensor, {})[name] = self._all[name] = matrix
        trained = (key for key, _ in model.named_parameters() if not skipped.match([key]))
        self._checked = {name for key in trained for name in held.get(key, ())}

    def entries_of(self, tensor: str) -> dict[str, Entry]:
        """What the target holds for one of the source's tensors."""
        return {
            own: Entry("F8_E4M3" if own == name else "F32", tuple(each.shape))
            for name, matrix in self._matrices.get(tensor, {}).items()
            for own, each in tensors_of(self._blank(matrix.shape), self._form, [name]).items()
        } or {tensor: self.source.entries[tensor]}

    def needs(self, tensor: str) -> set[str]:
        """The source's tensors on which those depend."""
        matrices = self._matrices.get(tensor, {}).values()
        return {tensor, *(self._all[name].tensor for each in matrices for name in each.group)}

    def _blank(self, shape: tuple[int, ...]) -> Stored:
        data = torch.empty(shape, dtype=FP8, device="meta")
        return Stored(data, torch.empty(scale_shape(shape, self.block), device="meta"), self.block)

    def pieces_of(
        self, tensor: str, note_error: Callable[[str, float], None]
    ) -> Iterator[tuple[str, Tensor]]:
        """Those tensors' values in order. `note_error` hears of each matrix's relative error."""
        for name, matrix in self._matrices.get(tensor, {}).items():
            weight, error = self._quantized(matrix)
            note_error(name, error)
            yield from tensors_of(weight, self._form, [name]).items()
        for piece in (
            () if tensor in self._matrices else self.source.pieces(tensor, _COPIED_AT_ONCE)
        ):
            if tensor in self._checked and is_float(piece):
                _check_finite(tensor, piece)
            yield tensor, piece

    def _quantized(self, matrix: _Matrix) -> tuple[Stored, float]:
        given = self._scale_of(matrix.group) if self.block == PER_TENSOR else None
        data = torch.empty(matrix.shape, dtype=FP8, device="cpu")
        scales, start, lost, total = [], 0, 0.0, 0.0
        for piece in self._rows(matrix):
            q = quantize(piece, self.block, scale=given)
            data[start : start + len(piece)] = q.data
            start, floats = start + len(piece), piece.float()
            lost += float(torch.linalg.vector_norm(dequantize(q).sub_(floats))) ** 2
            total += float(torch.linalg.vector_norm(floats)) ** 2
            scales.append(q.scale.cpu())
        scale = torch.cat(scales) if given is None else given.cpu()
        return Stored(data, scale, self.block), (lost / (total or 1)) ** 0.5

    def _rows(self, matrix: _Matrix) -> Iterator[Tensor]:
        least = (self.block[0] or 1) * matrix.shape[1]
        count = max(_VALUES_AT_ONCE[self._device.type] // least, 1) * least
        for piece in self.source.pieces(matrix.tensor, count, matrix.values):
            piece = piece.to(self._device, torch.float32 if piece.itemsize > 4 else None)
            _check_finite(matrix.tensor, piece)
            yield piece.view(-1, matrix.shape[1])

    def _scale_of(self, group: list[str]) -> Tensor:
        """An expert's gate and up projection are one matrix, and so have one scale."""
        pieces = (piece for name in group for piece in self._rows(self._all[name]))
        largest = torch.stack([piece.abs().max().float() for piece in pieces]).max()
        return scale_for(largest.view(1, 1), False)


def _check_finite(name: str, piece: Tensor) -> None:
    if not all(end.isfinite() for end in piece.aminmax()):
        raise InputValueError(
            f"{name} holds NaN or infinity; mend the checkpoint, or name its layer in --skip to "
            "copy it as it is"
        )


def _check_stored(key: str, shape: torch.Size, parts: Mapping[str, Tensor]) -> None:
    for name, each in parts.items():
        if not is_float(each) or (each.dim() == 2 and each.shape[-1] != shape[-1]):
            raise InputValueError(
                f"{name} is {each.dtype} {list(each.shape)}, but config.json describes floats of "
                f"{list(shape)}; quantise the model's float checkpoint"
            )
    if sum(each.numel() for each in parts.values()) != shape.numel():
        raise InputValueError(
            f"config.json describes {key} as {list(shape)}, which no file holds in whole; fetch "
            f"all the model's files, or name {layer_of(key)} in --skip"
        )
