"""Swaps a model's linear layers and experts for quantised ones, and back."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from dg_aot.activity import log
from dg_aot.checkpoints.layout import prepared_to_load
from dg_aot.checkpoints.settings import named_block
from dg_aot.checkpoints.stored import Stored
from dg_aot.dispatch.operands import FP8
from dg_aot.errors import InputTypeError, InputValueError, UnsupportedError
from dg_aot.formats import WEIGHT_BLOCK, WEIGHT_BLOCKS, Block, checked_block
from dg_aot.nn.hf import sources, swapping
from dg_aot.nn.hf.recovery import Recovery
from dg_aot.nn.layer import QuantizedModule
from dg_aot.nn.plan import Names, Report, default_block, plan
from dg_aot.nn.recipe import check_format
from dg_aot.nn.trainable import Trainable, is_distributed
from dg_aot.nn.weight import Weight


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
    float weights, and by default suits the model; `format` gives them `"mxfp4"` or `"mxfp8"`
    instead. Quantised weights keep their own.

    With `trainable` the float weights stay, and the layers quantise them at each call.
    """
    _check_model(model, "use from_float")
    block = _checked_block(block, format)
    if trainable:
        _check_trainable(model, format or block)
    report = plan(found := Recovery(model), skip, include, format, trainable)
    if not trainable:
        _swap(found, report, pow2_scales, block, format)
        return report
    found.mend(())
    for layer in map(model.get_submodule, report.converted):
        swapping.make_trainable(layer, _has_pow2(pow2_scales, found, layer))
    return report


def from_pretrained(
    name: Any,
    *,
    skip: Names = None,
    include: Names = None,
    pow2_scales: bool | None = None,
    block: Block | None = None,
    format: str | None = None,
    **options: Any,
) -> Any:
    """Loads a model of transformers and converts it, one weight at a time.

    The named options are those of `convert`, and the others go to transformers' `from_pretrained`.
    """
    from dg_aot.nn.hf.loader import Request

    block = _checked_block(block, format)
    kind, options = prepared_to_load(name, options)
    choose = partial(plan, skip=skip, include=include, format=format)
    swap = partial(_swap, pow2_scales=pow2_scales, block=block, format=format)
    return kind.from_pretrained(name, quantization_config=Request(choose, swap), **options)


def _swap(
    found: Recovery, report: Report, pow2_scales: bool | None, block: Block | None, format: Any
) -> None:
    model = found.model
    for named in (named_block(each.settings) for each in found.checkpoints.values()):
        if block and named and block != named:
            log.warning("block is %s, but the checkpoint's weights keep theirs, %s", block, named)
    is_default, block = not (block or format), block or default_block(found, report.converted)
    found.mend(set(report.converted))
    dtype = sources.float_dtype(model)
    # One layer at a time, so that each float weight is freed before the next is quantised.
    for names in _places(model, report.converted):
        with sources.brought_in(old := model.get_submodule(names[0])):
            weights = {w: found.weight(f"{names[0]}.{w}")[0] for w in sources.weight_names(old)}
            is_mx = any(isinstance(each, Stored) and each.is_mx for each in weights.values())
            pow2 = _has_pow2(pow2_scales, found, old, is_mx)
            new = swapping.replacement(names[0], old, weights, dtype, block, pow2, format)
        new.follows_states = is_default
        vars(new)["former"] = swapping.float_twin(found, names[0], old)
        swapping.hand_over(old, new)
        for name in names:
            model.set_submodule(name, new)
    swapping.tidy(found, report.skipped, dtype)
    for checkpoint in found.pretrained:
        if any(isinstance(each, QuantizedModule) for each in checkpoint.model.modules()):
            from dg_aot.nn.hf.quantizer import Quantizer

            Quantizer.attach(checkpoint.model, checkpoint, dequantize)
    log.info("%s", report)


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
    owners = [x for x in modules.values() if hasattr(vars(x).get("hf_quantizer"), "is_dg_aots")]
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


def _checked_block(block: Block | None, format: str | None) -> Block | None:
    if check_format(format) and block is not None:
        raise InputValueError(f"{format} has its own blocks; leave out block or format")
    return block if block is None else checked_block(block, WEIGHT_BLOCKS)


def _check_trainable(model: nn.Module, block: Block | str | None) -> None:
    if block not in (None, WEIGHT_BLOCK):
        raise InputValueError(f"{block} was asked for, but trainable=True needs {WEIGHT_BLOCK}")
    for name, weight in model.named_parameters():
        if isinstance(weight, Weight) or weight.dtype == FP8 or name.endswith("_packed"):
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


def _has_pow2(given: bool | None, found: Recovery, layer: nn.Module, is_mx: bool = False) -> bool:
    if given is not None or isinstance(layer, Trainable):
        return bool(layer.pow2_scales if given is None else given)
    return is_mx or any(x.settings.get("scale_fmt") == "ue8m0" for x in found.checkpoints.values())
