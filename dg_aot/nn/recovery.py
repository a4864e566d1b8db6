"""Puts right the weights that transformers loads wrongly, from the checkpoint's own files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from dg_aot.backends.strides import FLOAT_TYPES
from dg_aot.errors import InputValueError
from dg_aot.families.recipe import SCALE_BLOCK
from dg_aot.nn import sources
from dg_aot.nn.checkpoint import Checkpoint
from dg_aot.nn.weights import frozen, widened
from dg_aot.ops import checks

_FP8_MAX = torch.finfo(checks.FP8).max


def repairs(model: nn.Module, checkpoints: Mapping[str, Checkpoint]) -> list[Callable[[], None]]:
    """Steps that give weights their true float values. Raises if one cannot be had."""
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
        elif weight.dtype not in FLOAT_TYPES:
            continue
        elif checkpoint and parts and checkpoint.holds_unscaled(parts, weight):
            try:
                steps.append(partial(_rescale, weight, checkpoint.scale(parts, weight.shape)))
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


def requantized(
    checkpoints: Mapping[str, Checkpoint], name: str, weight: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The checkpoint's own FP8 values and scales, if `weight` is still what they dequantise to."""
    checkpoint, parts = _stored(checkpoints, name, weight)
    if checkpoint is None or not parts:
        return None
    try:
        scale = checkpoint.scale(parts, weight.shape).to(weight.device)
    except InputValueError:  # transformers dequantised another form, or a float weight was stored
        return None
    data = checkpoint.weight(parts, weight.shape).to(weight.device)
    # Some loaders multiply in the weight's own type, which rounds the scale first.
    options = (widened(data, s, weight.dtype) for s in (scale, scale.to(weight.dtype).float()))
    return (data, scale) if any(torch.equal(option, weight) for option in options) else None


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
