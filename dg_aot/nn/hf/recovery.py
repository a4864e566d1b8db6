"""The true value of each weight, which a loader may have lost or never read."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.checkpoints.checkpoint import Checkpoint
from dg_aot.checkpoints.layout import is_pretrained, layer_of, turn_of
from dg_aot.checkpoints.scales import SCALES
from dg_aot.checkpoints.settings import check_maths
from dg_aot.checkpoints.spelling import is_float
from dg_aot.checkpoints.stored import Stored, looks_unscaled
from dg_aot.dispatch.operands import FP8
from dg_aot.errors import InputValueError
from dg_aot.nn.hf import sources
from dg_aot.nn.weight import frozen


class Recovery:
    """Making one changes nothing, and raises if a weight is wrong and cannot be put right."""

    def __init__(self, model: nn.Module, checkpoint: Checkpoint | None = None) -> None:
        self.model, self.checkpoints = model, {"": checkpoint} if checkpoint else {}
        """One for each outermost model of transformers and for the whole, by prefix."""
        self.formats: dict[str, str | None] = {}
        """The weights that the files hold quantised, each with its 4-bit format if it has one."""
        self.unknown: dict[str, str] = {}
        """The layers that are stored in a format that dg_aot lacks."""
        self.unread: dict[str, torch.device] = {}
        """The weights that are still to be read, each with its device."""
        for name, module in model.named_modules():
            if is_pretrained(module) and not name.startswith(tuple(self.checkpoints)):
                self.checkpoints[name and f"{name}."] = Checkpoint.of(module)
        self.pretrained = list(self.checkpoints.values())
        self.checkpoints.setdefault("", Checkpoint(model))
        for each in self.checkpoints.values():
            check_maths(each.settings)
        for key, held in self._weights():
            self._survey(key, held)

    def _survey(self, key: str, held: Tensor) -> None:
        checkpoint, own = self.origin(key)
        is_unscaled = is_float(held) and looks_unscaled(held)
        if not checkpoint.holds_quantized(own):
            if is_unscaled:
                raise InputValueError(
                    f"{key} holds the FP8 values of a checkpoint ({checkpoint.format_name}) "
                    "without their scales, and no safetensors file has them; pass convert the "
                    "whole model while its folder is still there, or use dg_aot.nn.from_pretrained"
                )
            return
        try:
            format = checkpoint.form(own).format
        except InputValueError as error:
            why = f"the checkpoint ({checkpoint.format_name}) cannot be used: {error}"
            if is_unscaled or held.dtype == FP8 or checkpoint.is_raw(own, held):
                raise InputValueError(why) from None
            self.unknown[layer_of(key)] = why
            return
        if held.is_floating_point() or (not held.is_meta and checkpoint.compared(own, held)):
            self.formats[key] = format

    def weight(self, key: str) -> tuple[Stored | Tensor, bool]:
        """The weight as it should be, and whether its layer already holds just that."""
        (checkpoint, own), (name, _, child) = self.origin(key), key.rpartition(".")
        layer = self.model.get_submodule(name)
        held = sources.parameter(layer, child).detach()
        if key in self.unread or (held.dtype == FP8 and checkpoint.was_cast(own)):
            return checkpoint.weight(own, self.unread.get(key, held.device)), False
        is_stored = key in self.formats and not held.is_meta
        if held.dtype != FP8:
            found = is_stored and checkpoint.compared(own, held)
            return found or (checkpoint.requantized(own, held) or held, True)
        mine: Any = sources.held_weight(name, layer, child)
        if not is_stored:
            return mine, True
        stored: Any = checkpoint.weight(own, held.device)
        stored = stored._replace(data=turn_of(layer, child).straight(held))
        # transformers' FP8 layers make up the scales that have another name, and may round theirs.
        is_dropped = checkpoint.form(own).scale.template == SCALES[1]
        if mine is None or (is_dropped and not hasattr(layer, f"{child}_scale")):
            return stored, False
        is_alike = mine.scale.shape == stored.scale.shape
        return stored if is_alike and mine.scale.allclose(stored.scale, 2**-7, 0) else mine, True

    def mend(self, taken: Container[str]) -> None:
        """Gives true floats to the weights outside `taken` layers that would not run rightly.

        compressed-tensors would dequantise its own at the first call, with a hook that can be
        neither copied nor saved.
        """
        dtype = sources.float_dtype(self.model)
        for key, held in list(self._weights()):
            layer, child = self.model.get_submodule(name := layer_of(key)), key.rpartition(".")[2]
            is_known = key in self.unread or key in self.formats or held.dtype == FP8
            if name in taken or not is_known or (held.is_meta and key not in self.unread):
                continue
            found, is_right = self.weight(key)
            if found is None or (is_right and not hasattr(layer, "quantization_scheme")):
                continue
            kind = held.dtype if is_float(held) else dtype
            if isinstance(found, Stored):
                found = turn_of(layer, child).turned(found.floats(kind)).contiguous()
            if is_float(held) and not held.is_meta:  # it may be tied
                held.data = found.to(kind)
            else:
                setattr(layer, child, frozen(found.to(kind)))
            sources.leave_compressed_tensors(layer)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, module in self.model.named_modules(remove_duplicate=False):
            own = sources.weight_names(module)
            for child in own or list(module._parameters):
                held = sources.parameter(module, child)
                if type(held) is nn.Parameter and held.dim() > 1 and (own or is_float(held)):
                    yield f"{name}.{child}".lstrip("."), held

    def origin(self, name: str) -> tuple[Checkpoint, str]:
        """The checkpoint of a layer or a weight, and its name there."""
        prefix = next(prefix for prefix in self.checkpoints if name.startswith(prefix))
        return self.checkpoints[prefix], sources.unwrapped(name.removeprefix(prefix))
