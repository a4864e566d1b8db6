"""Quantises a float checkpoint's matrices, a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from dg_aot.checkpoints.checkpoint import Checkpoint, Origin
from dg_aot.checkpoints.choice import Writer
from dg_aot.checkpoints.layout import as_saved, layer_of, places
from dg_aot.checkpoints.shards import Entry
from dg_aot.checkpoints.spelling import is_float, tensors_of
from dg_aot.checkpoints.stored import Stored
from dg_aot.dispatch.cpu import scale_for
from dg_aot.dispatch.operands import FP8
from dg_aot.errors import InputValueError
from dg_aot.formats import PER_TENSOR, Block, scale_shape
from dg_aot.ops.quantize.op import dequantize, quantize

_VALUES_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 24}  # the CPU's stay in its cache


class Quantizer:
    """`keys` are the weights to take where the writer can, and `unfit` is as for that."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        keys: list[str],
        unfit: Mapping[str, str],
        block: Block,
        device: torch.device,
    ) -> None:
        assert checkpoint.source
        self.source, self.block, self._device = checkpoint.source, block, device
        model, blanks, parts = checkpoint.blank, checkpoint.blanks, checkpoint.parts
        usual, _ = places(model, as_saved(model, model.state_dict()))
        shapes = {key: model.get_parameter(key).shape for key in keys}
        for key in (key for key in keys if usual.get(key) and layer_of(key) not in unfit):
            _check_stored(key, shapes[key], {name: blanks[name] for name in parts.get(key, ())})
        origin = Origin(strangers={name: blanks[name] for name in checkpoint.strangers})
        weights = {key: self._blank(shape) for key, shape in shapes.items()}
        self.choice = Writer(model, parts, blanks, origin).choose(weights, unfit, False)
        self.matrices: dict[str, list[str]] = {}
        """Each tensor to quantise, with all that make one matrix with it in the model."""
        for key, form in self.choice.forms.items():
            self._form = form  # which all share
            names, each = parts[key], len(parts[key]) // math.prod(shapes[key][:-2])
            self.matrices |= {n: names[at - at % each :][:each] for at, n in enumerate(names)}

    def entries_of(self, name: str) -> dict[str, Entry]:
        """What the target holds for one of the source's tensors."""
        entry = self.source.entries[name]
        if name not in self.matrices:
            return {name: entry}
        tensors = tensors_of(self._blank(entry.shape), self._form, [name]).items()
        return {n: Entry("F8_E4M3" if n == name else "F32", tuple(t.shape)) for n, t in tensors}

    def _blank(self, shape: tuple[int, ...]) -> Stored:
        data = torch.empty(shape, dtype=FP8, device="meta")
        return Stored(data, torch.empty(scale_shape(shape, self.block), device="meta"), self.block)

    def tensors_of(self, name: str) -> tuple[dict[str, Tensor], float | None]:
        """Those tensors, and the relative error if it was quantised."""
        if name not in self.matrices:
            return {name: self.source.read(name)}, None
        block, shape = self.block, self.source.entries[name].shape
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
        tensors = tensors_of(Stored(data, scale, block), self._form, [name])
        return tensors, (lost / (total or 1)) ** 0.5

    def _pieces(self, name: str) -> Iterator[Tensor]:
        floats, height = self.source.read(name), self.block[0] or 1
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
        pieces = (piece for part in self.matrices[name] for piece in self._pieces(part))
        largest = torch.stack([piece.abs().max().float() for piece in pieces]).max()
        return scale_for(largest.view(1, 1), False)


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
