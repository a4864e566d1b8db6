"""Quantises one matrix of a checkpoint, a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from dg_aot.checkpoints.choice import Choice
from dg_aot.checkpoints.shards import Entry, Source
from dg_aot.dispatch.cpu import scale_for
from dg_aot.dispatch.operands import FP8
from dg_aot.errors import InputValueError
from dg_aot.formats import PER_TENSOR, scale_shape
from dg_aot.ops.quantize.op import dequantize, quantize

_VALUES_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 24}  # the CPU's stay in its cache


class Quantizer:
    def __init__(self, source: Source, choice: Choice, device: torch.device) -> None:
        self._source, self._choice, self._device = source, choice, device

    def entries_of(self, name: str) -> dict[str, Entry]:
        """What the target holds for one of the source's tensors."""
        entry = self._source.entries[name]
        if name not in self._choice.matrices:
            return {name: entry}
        blank = torch.ones(scale_shape(entry.shape, self._choice.block), device="cpu")
        ((scale_name, scale),) = self._choice.form.scale.entry(name, blank).items()
        return {name: Entry("F8_E4M3", entry.shape), scale_name: Entry("F32", tuple(scale.shape))}

    def tensors_of(self, name: str) -> tuple[dict[str, Tensor], float | None]:
        """Those tensors, and the relative error if it was quantised."""
        if name not in self._choice.matrices:
            return {name: self._source.read(name)}, None
        block, shape = self._choice.block, self._source.entries[name].shape
        given = self._scale_of_matrix(name) if block == PER_TENSOR else None
        data = torch.empty(shape, dtype=FP8, device="cpu")
        scales, start, lost, total = [], 0, 0.0, 0.0
        for piece in self._pieces(name):
            q = quantize(piece, block, scale=given)
            data[start : start + len(piece)] = q.data
            start, floats = start + len(piece), piece.float()
            lost += float(torch.linalg.vector_norm(dequantize(q).sub_(floats))) ** 2
            total += float(torch.linalg.vector_norm(floats)) ** 2
            scales.append(q.scale.cpu())
        scale = torch.cat(scales) if given is None else given.cpu()
        tensors = {name: data, **self._choice.form.scale.entry(name, scale)}
        return tensors, (lost / (total or 1)) ** 0.5

    def _pieces(self, name: str) -> Iterator[Tensor]:
        floats, height = self._source.read(name), self._choice.block[0] or 1
        rows = max(_VALUES_AT_ONCE[self._device.type] // floats.shape[1] // height, 1) * height
        for piece in floats.split(rows):
            piece = piece.to(self._device, torch.float32 if piece.itemsize > 4 else None)
            if not all(end.isfinite() for end in piece.aminmax()):
                raise InputValueError(
                    f"{name} holds NaN or infinity, which would spoil its whole block; mend the "
                    "checkpoint, or name its layer in --skip"
                )
            yield piece

    def _scale_of_matrix(self, name: str) -> Tensor:
        """An expert's gate and up projection are one matrix, and so have one scale."""
        pieces = (piece for part in self._choice.matrices[name] for piece in self._pieces(part))
        largest = torch.stack([piece.abs().max().float() for piece in pieces]).max()
        return scale_for(largest.view(1, 1), False)
