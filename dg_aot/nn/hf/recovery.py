"""Puts right the weights that transformers loads wrongly, from the checkpoint's own files."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.errors import InputValueError
from dg_aot.formats import SCALE_BLOCK
from dg_aot.nn.hf import sources
from dg_aot.nn.hf.checkpoint import Checkpoint
from dg_aot.nn.hf.forms import Stored
from dg_aot.nn.layer import widened
from dg_aot.nn.weight import frozen

_FP8_MAX = torch.finfo(checks.FP8).max


def repairs(
    model: nn.Module, checkpoints: Mapping[str, Checkpoint], left: Container[str]
) -> list[Callable[[], None]]:
    """Steps that give weights their true float values. Raises if one cannot be had.

    `left` are the layers that will not be converted.
    """
    steps: list[Callable[[], None]] = []
    for name, weight in model.named_parameters():
        if weight.dim() < 2 or weight.is_meta or type(weight) is not nn.Parameter:
            continue
        checkpoint, parts = _stored(checkpoints, name, weight)
        form = f" ({checkpoint.form})" if checkpoint else ""
        if weight.dtype == checks.FP8:
            owner, _, own = name.rpartition(".")
            layer = model.get_submodule(owner)
            if checkpoint and checkpoint.is_float(parts) and sources.weight_names(layer):
                steps.append(partial(_read_again, layer, own, checkpoint, parts))
            elif checkpoint and _was_dropped(layer, own, checkpoint, parts):
                stored = checkpoint.stored(parts, weight)
                if owner in left:
                    steps.append(partial(_widen, layer, own, stored, checkpoint))
            elif (
                owner not in left
                and own in sources.weight_names(layer)
                and sources.held_weight(owner, layer, own) is None
            ):
                raise InputValueError(f"{owner} has FP8 weights but no {own}_scale_inv")
        elif weight.dtype not in FLOAT_TYPES:
            continue
        elif checkpoint and parts and checkpoint.holds_unscaled(parts, weight):
            try:
                steps.append(partial(_rescale, weight, checkpoint.stored(parts, weight).scale))
            except InputValueError as error:
                raise InputValueError(
                    f"transformers dropped the scales of this checkpoint{form}, and they cannot "
                    f"be used: {error}"
                ) from None
        elif _looks_unscaled(weight):
            raise InputValueError(
                f"{name} holds the FP8 values of a checkpoint{form} without their scales, and "
                "convert finds no safetensors file that has them; pass it the whole model, as "
                "from_pretrained gave it, while the checkpoint's folder is still there"
            )
    return steps


def fp8_weight(
    checkpoints: Mapping[str, Checkpoint], name: str, layer: nn.Module, weight_name: str
) -> Stored | None:
    """A layer's weight in FP8, if it is that, or is still what the checkpoint's dequantises to."""
    if sources.is_turned(layer):
        return None
    weight = getattr(layer, weight_name).detach()
    checkpoint, parts = _stored(checkpoints, f"{name}.{weight_name}", weight)
    held = sources.held_weight(name, layer, weight_name) if weight.dtype == checks.FP8 else None
    if checkpoint is None or not parts:
        return held
    try:
        stored = checkpoint.stored(parts, weight)
    except InputValueError:  # it has another form, or a float weight was stored
        return held
    if held:
        # The loader may have rounded the scales to the model's type.
        rounded = (stored.scale.to(dtype).float() for dtype in FLOAT_TYPES)
        is_same = any(torch.equal(option, held.scale) for option in rounded)
        is_stored = is_same or _was_dropped(layer, weight_name, checkpoint, parts)
        return stored if is_stored else stored._replace(scale=held.scale, block=held.block)
    if weight.dtype == checks.FP8:
        return stored
    data, scale = checkpoint.weight(parts, weight.shape).to(weight.device), stored.scale
    # Some loaders multiply in the weight's own type, which rounds the scale first.
    options = (widened(data, s, weight.dtype) for s in (scale, scale.to(weight.dtype).float()))
    is_same = any(torch.equal(option, weight) for option in options)
    return stored._replace(data=data) if is_same else None


def _was_dropped(layer: nn.Module, name: str, checkpoint: Checkpoint, parts: list[str]) -> bool:
    """Then the layer has no scales, or made-up ones."""
    is_layer = bool(sources.weight_names(layer))
    return is_layer and checkpoint.has_weight_scale(parts) and not hasattr(layer, f"{name}_scale")


def _widen(layer: nn.Module, name: str, stored: Stored, checkpoint: Checkpoint) -> None:
    dtype = sources.float_dtype(checkpoint.model)
    setattr(layer, name, frozen(widened(stored.data, stored.scale, dtype)))


def _stored(
    checkpoints: Mapping[str, Checkpoint], name: str, weight: Tensor
) -> tuple[Checkpoint | None, list[str]]:
    for prefix, checkpoint in checkpoints.items():
        if name.startswith(prefix):
            return checkpoint, checkpoint.parts(name.removeprefix(prefix), weight.shape)
    return None, []


def _looks_unscaled(weight: Tensor) -> bool:
    """Whether it has many values, all of them FP8's, that reach the top of FP8's range."""
    sample = weight.detach()[(0,) * (weight.dim() - 2)][:SCALE_BLOCK].float()
    return (
        sample.numel() > 0
        and _FP8_MAX / 2 <= float(sample.abs().max()) <= _FP8_MAX
        and torch.equal(sample.to(checks.FP8).float(), sample)
        and len(sample.unique()) > 32
    )


def _rescale(weight: Tensor, scale: Tensor) -> None:
    weight.data = widened(weight.data.to(checks.FP8), scale.to(weight.device), weight.dtype)


def _read_again(layer: nn.Module, name: str, checkpoint: Checkpoint, parts: list[str]) -> None:
    """transformers casts a float weight that its config does not list to FP8, with no scale."""
    old = getattr(layer, name)
    stored = checkpoint.weight(parts, old.shape)
    setattr(layer, name, frozen(stored.to(old.device, sources.float_dtype(checkpoint.model))))
