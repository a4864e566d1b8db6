"""Makes the layer that takes another's place: a quantised, a trainable or a float one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import nn

from dg_aot.dispatch.operands import FP8
from dg_aot.errors import Error, InputValueError
from dg_aot.formats import Block
from dg_aot.nn.experts import Experts
from dg_aot.nn.hf import sources
from dg_aot.nn.hf.checkpoint import Checkpoint
from dg_aot.nn.hf.forms import Stored
from dg_aot.nn.hf.gates import gate_of, is_sorted, is_transposed
from dg_aot.nn.hf.layout import blank_of
from dg_aot.nn.layer import widened
from dg_aot.nn.linear import Linear
from dg_aot.nn.recipe import Recipe
from dg_aot.nn.trainable import Trainable, TrainableExperts, TrainableLinear
from dg_aot.nn.weight import Weight, frozen

_OF_QUANTIZERS = ("weight_", "input_", "quantization_")
_HOOKS = [name for name in vars(nn.Module()) if "forward" in name or "backward" in name]


def has_our_quantizer(model: nn.Module) -> bool:
    return hasattr(vars(model).get("hf_quantizer"), "is_dg_aots")


def float_twins(origins: Mapping[str, Checkpoint]) -> Callable[[str, Any], Any]:
    """A function that gives the float layer, without its tensors, that a layer is or stands for."""
    blank = cache(lambda prefix: blank_of(origins[prefix].model))

    def twin(name: str, layer: Any) -> Any:
        if type(layer).__name__ in sources.FP8_KINDS:
            if isinstance(layer, nn.Linear) and not sources.is_grouped(layer):
                return None
            try:
                prefix = next(prefix for prefix in origins if name.startswith(prefix))
                layer = blank(prefix).get_submodule(sources.unwrapped(name.removeprefix(prefix)))
            except (Error, StopIteration, AttributeError):
                return None
        shell = copy.copy(layer)
        shell.__class__ = layer._kinds[1] if isinstance(layer, Trainable) else type(layer)
        fresh = {key: value for key, value in vars(nn.Module()).items() if key != "_modules"}
        vars(shell).update(fresh, _parameters=dict.fromkeys(layer._parameters))
        for key in "forward", "_old_forward", "_hf_hook", "quantization_scheme":
            vars(shell).pop(key, None)
        return shell

    return twin


def replacement(
    name: str,
    old: Any,
    former: Any,
    found: list[Stored | None],
    dtype: torch.dtype,
    block: Block,
    pow2_scales: bool,
    format: str | None,
) -> nn.Module:
    """`found` has those of its weights that are FP8 already, and `dtype` is for them."""
    names, recipes = sources.weight_names(old), []
    block, format = next(((each.block, None) for each in found if each), (block, format))
    for key in names:
        own, turns = getattr(old, key), is_transposed(old)
        mixes = key == "gate_up_proj" and not getattr(old, "is_concatenated", True)
        shape, kind = own.mT.shape if turns else own.shape, dtype if own.dtype == FP8 else own.dtype
        recipe = Recipe.checked(shape, kind, block, pow2_scales, format)
        recipes.append(recipe._replace(is_transposed=turns, is_interleaved=mixes))
    new = _blank_layer(old, recipes[-1].shape)
    for key, recipe, stored in zip(names, recipes, found, strict=True):
        new.set_weight(
            key, recipe, *stored[:2] if stored else recipe.encoded(getattr(old, key).detach())
        )
        getattr(new, key).notes.name = f"{name}.{key}"
        if stored and (stored.form or stored.input_scales is not None):
            new.origins = {**new.origins, key: (stored.form, stored.input_scales)}
        if stored and stored.input_scales is not None and key == "weight":
            new.input_scale = frozen(stored.input_scales.max().to(stored.data.device)[None])
    for key, bias in old._parameters.items():
        if key.endswith("bias") and bias is not None:
            setattr(new, key, frozen(bias.clone()))
    vars(new)["former"] = former
    return _in_place_of(old, new, type(old).__name__ not in sources.FP8_KINDS)


def _blank_layer(old: Any, shape: tuple[int, ...]) -> Any:
    is_plain = isinstance(old, nn.Linear) and not sources.is_grouped(old)
    if is_plain:
        return Linear(shape[1], shape[0], False, "meta")
    from dg_aot.nn.hf import layers

    if len(shape) == 3:
        kind: Any = layers.SortedExperts if is_sorted(old) else Experts
        return kind(*shape, "meta", **gate_of(old) or {})
    kind = layers.GroupedLinear if sources.is_grouped(old) else layers.Conv1D
    new = kind(shape[1], shape[0], False, "meta")
    new.n_groups = getattr(old, "n_groups", 1)
    return new


def in_float(layer: Any, dtype: torch.dtype | None) -> nn.Module:
    """A layer that had no float twin stays, with float weights. A linear one becomes torch's."""
    if layer.former is not None:
        new = copy.copy(layer.former)
        fresh = {key: value for key, value in vars(nn.Module()).items() if key != "_modules"}
        vars(new).update(fresh, _parameters={})
    elif type(layer) is Linear:
        new = nn.Linear(layer.in_features, layer.out_features, False, "meta")
    else:
        new = layer
    for key, own in list(layer._parameters.items()):
        if isinstance(own, Weight):
            recipe = own.recipe._replace(dtype=dtype or own.dtype)
            new._parameters[key] = nn.Parameter(Weight(own.codes, own.scales, recipe).floats())
        elif key == "bias" or (own is not None and key != "input_scale"):
            new._parameters[key] = own if own is None else nn.Parameter(own.detach().to(dtype))
    return new if new is layer else _in_place_of(layer, new, True)


def make_trainable(module: nn.Module, pow2_scales: bool) -> None:
    if isinstance(module, nn.Linear):
        TrainableLinear.adopt(module, pow2_scales=pow2_scales)
    else:
        TrainableExperts.adopt(module, pow2_scales=pow2_scales, fp8_gate=gate_of(module))
    for wrapped in "forward", "_old_forward":  # they lead to the former class's
        vars(module).pop(wrapped, None)
    _in_place_of(module, module, False)


def _in_place_of(old: Any, new: Any, keeps_extras: bool) -> nn.Module:
    """`keeps_extras` is for what other code has added to the layer."""
    vars(new).update({name: vars(old)[name] for name in _HOOKS})
    for kind in ("_parameters", "_buffers", "_modules") if keeps_extras else ():
        for key, value in vars(old)[kind].items():
            if key != "act_fn" and value is not None and not key.startswith(_OF_QUANTIZERS):
                vars(new)[kind].setdefault(key, value)
    new._non_persistent_buffers_set |= old._non_persistent_buffers_set
    if hook := vars(old).get("_hf_hook"):  # it brings the inputs to this layer's device
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)
    return new.train(old.training)  # type: ignore[no-any-return]


def leave_compressed_tensors(model: nn.Module) -> None:
    """Makes plain float layers of the FP8 ones that compressed-tensors has left in the model.

    It would dequantise them at the first call, with a hook that can be neither copied nor saved.
    """
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) or not sources.is_compressed_fp8(module):
            continue
        if module.weight.dtype == FP8:
            try:
                held = sources.held_weight(name, module, "weight")
            except InputValueError:
                continue
            if held is None:
                continue
            module.weight = frozen(widened(held.data, held.scale, sources.float_dtype(model)))
        if sources.package(module.forward) == "compressed_tensors":
            del module.forward
        for key in [*module._parameters, *vars(module)]:
            if key.startswith(_OF_QUANTIZERS):
                delattr(module, key)
    for module in model.modules():
        hook = vars(module).get("ct_decompress_hook")
        if hook and not any(hasattr(inner, "quantization_scheme") for inner in module.modules()):
            hook.remove()
            del module.ct_decompress_hook
