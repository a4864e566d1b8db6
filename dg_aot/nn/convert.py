"""Swaps a model's linear layers and experts for quantised ones, and back."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from dg_aot.activity import log
from dg_aot.dispatch.operands import E8M0_TYPES, FP8
from dg_aot.errors import InputTypeError, InputValueError, UnsupportedError
from dg_aot.formats import NARROW_BLOCK, WEIGHT_BLOCK, WEIGHT_BLOCKS, Block, checked_block
from dg_aot.nn.hf import recovery, sources, swapping
from dg_aot.nn.hf.checkpoint import checkpoints, settings_of
from dg_aot.nn.hf.forms import Stored
from dg_aot.nn.layer import QuantizedModule
from dg_aot.nn.plan import Names, Report, plan
from dg_aot.nn.recipe import check_format
from dg_aot.nn.scales import exactly_in
from dg_aot.nn.state import widen_state
from dg_aot.nn.trainable import Trainable, is_distributed
from dg_aot.nn.weight import Weight
from dg_aot.tables.models.quantization import blocks_in


def convert(
    model: nn.Module,
    skip: Names = None,
    *,
    include: Names = None,
    pow2_scales: bool | None = None,
    block: Block | None = None,
    format: str | None = None,
    trainable: bool = False,
) -> Report:
    """Replaces layers in place, on their devices. If it refuses the model, it changes nothing.

    `skip` holds names or shell patterns, each matching whole parts of a layer's dotted name; or it
    is a function of the name and the layer. `include` names, in the same way, layers to take that
    would be left by default. `pow2_scales` follows the model's config by default. `block` is for
    float weights, and is 128×128 by default; `format` gives them `"mxfp4"` or `"mxfp8"` instead.
    FP8 weights keep their own.

    With `trainable` the float weights stay, and the layers quantise them at each call.
    """
    _check_model(model, "use from_float")
    block = block if block is None else checked_block(block, WEIGHT_BLOCKS)
    if check_format(format) and block:
        raise InputValueError(f"{format} has its own blocks; leave out block or format")
    if trainable:
        _check_trainable(model, format or block)
    origins = checkpoints(model, loaded=True)
    report = plan(model, skip, include, origins, sources.Target(format, trainable, not trainable))
    for repair in recovery.repairs(model, origins, report.skipped):
        repair()
    settings = [settings_of(model), *(origin.settings for origin in origins.values())]
    asks_for_pow2 = any(each.get("scale_fmt") == "ue8m0" for each in settings)

    def has_pow2(layer: nn.Module, weights: Iterable[Stored | None] = ()) -> bool:
        if pow2_scales is not None:
            return bool(pow2_scales)
        if isinstance(layer, Trainable):
            return layer.pow2_scales
        return asks_for_pow2 or any(map(_is_mx, weights))

    if trainable:
        for layer in map(model.get_submodule, report.converted):
            swapping.make_trainable(layer, has_pow2(layer))
        return report
    named = [each for one in settings for each in blocks_in(one) if each in WEIGHT_BLOCKS]
    if block and named and block not in named:
        log.warning(
            "block is %s, but the checkpoint's FP8 weights keep theirs, %s", block, named[0]
        )
    block, dtype = block or (named or [WEIGHT_BLOCK])[0], sources.float_dtype(model)
    float_twin = swapping.float_twins(origins)
    # One layer at a time, so that each float weight is freed before the next is quantised.
    for names in _places(model, report.converted):
        old = model.get_submodule(names[0])
        found = [recovery.fp8_weight(origins, names[0], old, w) for w in sources.weight_names(old)]
        options = block, has_pow2(old, found), format
        new = swapping.replacement(names[0], old, float_twin(names[0], old), found, dtype, *options)
        for name in names:
            model.set_submodule(name, new)
    swapping.leave_compressed_tensors(model)
    for name in report.skipped:
        model.get_submodule(name).register_load_state_dict_pre_hook(widen_state)
    for origin in origins.values():
        if any(isinstance(each, QuantizedModule) for each in origin.model.modules()):
            from dg_aot.nn.hf.quantizer import Quantizer

            Quantizer.attach(origin.model, dequantize)
    return report


def dequantize(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """Gives the model its float layers back, in place, with the values that its weights have now.

    They have `dtype`, or else the type that they report.
    """
    _check_model(model, "take its weight.clone()")
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise InputTypeError(f"dtype is {dtype!r}, but must be a float type")
    modules = dict(model.named_modules(remove_duplicate=False))
    names = [name for name, each in modules.items() if isinstance(each, QuantizedModule)]
    for name in names:
        if any(map(is_distributed, modules[name].parameters())):
            raise UnsupportedError(f"{name} is sharded; dequantise before fully_shard")
    owners = [each for each in modules.values() if swapping.has_our_quantizer(each)]
    del modules
    for places in _places(model, names):
        new = swapping.in_float(model.get_submodule(places[0]), dtype)
        for name in places:
            model.set_submodule(name, new)
    # Layers that `convert` left in FP8 still need the quantizer to be saved.
    for owner in (each for each in owners if all(p.dtype != FP8 for p in each.parameters())):
        owner.hf_quantizer.remove_quantization_config(owner)
    return model


def _check_model(model: nn.Module, fix: str) -> None:
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if sources.weight_names(model) or isinstance(model, QuantizedModule):
        raise InputValueError(f"model is one layer, which cannot replace itself; {fix}")


def _check_trainable(model: nn.Module, block: Block | str | None) -> None:
    if block not in (None, WEIGHT_BLOCK):
        raise InputValueError(f"{block} was asked for, but trainable=True needs {WEIGHT_BLOCK}")
    for name, weight in model.named_parameters():
        if weight.dtype == FP8 or isinstance(weight, Weight):
            raise InputValueError(
                f"{name} is quantised, but trainable=True needs float weights; call "
                "dg_aot.nn.dequantize after convert, or leave trainable out and train an adapter"
            )


def _places(model: nn.Module, names: list[str]) -> Iterable[list[str]]:
    """The names of each layer, of which a shared one has several."""
    places: dict[int, list[str]] = {}
    for name in names:
        places.setdefault(id(model.get_submodule(name)), []).append(name)
    return places.values()


def _is_mx(weight: Stored | None) -> bool:
    """32-wide scales that are powers of two, as those of the activations then are."""
    if weight is None or weight.block[1] != NARROW_BLOCK:
        return False
    return exactly_in(weight.scale, E8M0_TYPES[0]) is not None
