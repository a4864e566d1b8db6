"""From a state dict with quantised weights to a checkpoint's tensors."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.activity import log
from dg_aot.checkpoints.checkpoint import Origin
from dg_aot.checkpoints.choice import RAGGED, Choice, Writer
from dg_aot.checkpoints.layout import INSTEAD, as_saved, layer_of, places, turn_of
from dg_aot.checkpoints.settings import WIDENED, WIDENED_SCALES, named_block
from dg_aot.checkpoints.spelling import names_of, quantized_in, read_weight, tensors_of
from dg_aot.checkpoints.stored import Stored
from dg_aot.errors import InputValueError, UnsupportedError
from dg_aot.formats import Block
from dg_aot.ops.quantize.op import quantize


def check_structure(state: Mapping[str, Tensor], blank: Any, is_whole: bool) -> None:
    """Raises unless the tensors are at hand, and those of the model that the config describes."""
    wanted, quantized = blank.state_dict(), quantized_in(state)
    keys = [key for key, _ in blank.named_parameters() if is_whole or key in state]
    for key in *quantized, *keys:
        if key not in state or key not in wanted:
            raise _differs(key)
        if state[key].is_meta or type(state[key]) not in (Tensor, nn.Parameter):
            raise UnsupportedError(
                f"{key} is sharded or not loaded; bring the whole model into this process's "
                "memory before saving it"
            )
        if key in quantized:  # its K shows as it is read
            if state[key].shape[:-1] != _turn(blank, key).straight(wanted[key]).shape[:-1]:
                raise _differs(key)
        elif wanted[key].is_floating_point() and not state[key].is_floating_point():
            raise UnsupportedError(f"{key} is quantised to {state[key].dtype}; {INSTEAD}")
        elif state[key].shape != wanted[key].shape:
            raise _differs(key)


def _differs(key: str) -> UnsupportedError:
    return UnsupportedError(
        f"{key} differs between this model and the one that its config describes, so "
        f"transformers could not load the checkpoint; {INSTEAD}"
    )


def take_quantized(
    state: dict[str, Tensor], blank: Any, blocks: Mapping[str, Block]
) -> dict[str, Stored]:
    """Takes the quantised weights out of `state`, and the scales that float ones have no use for.

    `blocks` has the layers' blocks, where they are known.
    """
    weights, wanted = {}, blank.state_dict()
    for key, names in quantized_in(state).items():
        part = {template: state.pop(name) for template, name in names.items()}
        shape = _turn(blank, key).straight(wanted[key]).shape
        try:
            weight, _ = read_weight({key: part}, shape, [block := blocks.get(layer_of(key))])
        except InputValueError as error:
            raise UnsupportedError(f"{error}, so it cannot be saved") from None
        weights[key] = weight._replace(block=block or weight.block)
    for key in [key for key, tensor in wanted.items() if tensor.dim() > 1]:
        for name in set(names_of(key, state).values()) - wanted.keys():
            del state[name]
    return weights


def checkpoint_of(
    blank: Any,
    state: dict[str, Tensor],
    weights: Mapping[str, Stored],
    origin: Origin,
    unfit: Mapping[str, str],
    dtype: torch.dtype,
    pow2_scales: bool,
    is_original: bool,
) -> tuple[dict[str, Tensor], Choice]:
    """The files' tensors, for the float ones in `state` and for `weights`."""
    parts, _ = places(blank, blanks := as_saved(blank, blank.state_dict(), is_original))
    own = _own_names(parts, origin) if is_original else {}
    parts = {key: [own.get(name, name) for name in names] for key, names in parts.items()}
    blanks = {own.get(name, name): each for name, each in blanks.items()}
    scales = (weight.scale for weight in weights.values() if not weight.format)
    pow2_scales = pow2_scales and all(bool((x.frexp().mantissa == 0.5).all()) for x in scales)
    choice = Writer(blank, parts, blanks, origin).choose(weights, unfit, pow2_scales)
    ragged = [name for name, why in choice.left.items() if why == RAGGED]
    if ragged and not choice.forms and not origin.forms:
        raise UnsupportedError(
            f"transformers can load none of this model's layers as FP8, such as {ragged[0]}: "
            f"{RAGGED}; convert with block=(1, None), or {INSTEAD}"
        )
    for name, why in list(choice.left.items())[:1]:
        counts = len(choice.left), len(set(map(layer_of, weights)))
        log.warning("%d of %d layers are saved dequantised, such as %s: %s", *counts, name, why)
    for key, weight in weights.items():
        if key not in choice.forms:
            floats = weight.floats(dtype)
            state[key] = _turn(blank, key).turned(floats).contiguous().cpu()
            _note_widened(choice.settings, key, weight, floats)
    tensors = {own.get(n, n): each for n, each in as_saved(blank, state, is_original).items()}
    for key, form in choice.forms.items():
        try:
            tensors |= tensors_of(weights[key], form, parts[key])
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}; {INSTEAD}") from None
    # They are mapped from files that saving may now overwrite.
    origin.strangers.update({name: each.clone() for name, each in origin.strangers.items()})
    return origin.strangers | tensors, choice


def _own_names(parts: Mapping[str, list[str]], origin: Origin) -> dict[str, str]:
    """The source's name for each tensor, if it splits all weights as transformers does.

    transformers' own names for DeepSeek-V4 and Kimi-K2.5 load nowhere else.
    """
    pairs = [(parts.get(key, []), own) for key, own in origin.parts.items()]
    if any(len(usual) != len(own) for usual, own in pairs):
        return {}
    return {name: its for usual, own in pairs for name, its in zip(usual, own, strict=True)}


def _note_widened(settings: dict[str, Any], key: str, weight: Stored, floats: Tensor) -> None:
    """Lets `convert` give the weight its very bits back. In another format it stays in float."""
    if weight.format or named_block(settings) != weight.block:
        return
    settings[WIDENED] = sorted({*settings.get(WIDENED, ()), layer_of(key)})
    again = quantize(floats, weight.block, pow2_scales=settings.get("scale_fmt") == "ue8m0")
    if not bool((again.scale == weight.scale).all()):
        text = base64.b64encode(weight.scale.cpu().contiguous().numpy().tobytes()).decode()
        settings.setdefault(WIDENED_SCALES, {})[key] = text


def _turn(blank: Any, key: str) -> Any:
    return turn_of(blank.get_submodule(layer_of(key)), key.rpartition(".")[2])
