"""Makes the layer that takes another's place: a quantised, a trainable or a float one."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.checkpoints.layout import mend_norm, turn_of
from dg_aot.checkpoints.spelling import is_float
from dg_aot.checkpoints.stored import Stored
from dg_aot.formats import Block
from dg_aot.nn.experts import Experts
from dg_aot.nn.hf import sources
from dg_aot.nn.hf.gates import gate_of, is_sorted
from dg_aot.nn.hf.recovery import Recovery
from dg_aot.nn.linear import Linear
from dg_aot.nn.recipe import Recipe
from dg_aot.nn.state import widen_state
from dg_aot.nn.trainable import Trainable, TrainableExperts, TrainableLinear
from dg_aot.nn.weight import Weight, frozen

_WRAPPERS = "forward", "_old_forward", "_original_forward_func"
_HOOKS = [name for name in vars(nn.Module()) if "forward" in name or "backward" in name]


def float_twin(found: Recovery, name: str, layer: Any) -> Any:
    """The float layer, without its tensors, that a layer is or stands for."""
    if type(layer).__name__ in sources.FP8_KINDS:
        checkpoint, own = found.origin(name)
        is_plain = isinstance(layer, nn.Linear) and not sources.is_grouped(layer)
        if is_plain or checkpoint.blank is checkpoint.model:
            return None
        layer = checkpoint.blank.get_submodule(own)
    names = *sources.weight_names(layer), *layer._parameters
    shell = _emptied(layer, dict.fromkeys(n for n in names if not n.startswith("weight_")))
    shell.__class__ = layer._kinds[1] if isinstance(layer, Trainable) else type(layer)
    for key in *_WRAPPERS, "_hf_hook", "quantization_scheme":
        vars(shell).pop(key, None)
    return shell


def _emptied(layer: Any, parameters: dict[str, None]) -> Any:
    fresh = {key: value for key, value in vars(nn.Module()).items() if key != "_modules"}
    vars(shell := copy.copy(layer)).update(fresh, _parameters=parameters)
    return shell


def replacement(
    name: str, old: Any, weights: Mapping[str, Stored | Tensor],
    dtype: torch.dtype, block: Block, pow2: bool, format: str | None,
) -> Any:  # fmt: skip
    """The options are for float weights. All of a layer's follow one that comes quantised."""
    new = _blank_layer(old, sources.shape_of(old, list(weights)[-1]))
    stored = next((each for each in weights.values() if isinstance(each, Stored)), None)
    if stored and (stored.format, format) != ("mxfp4", "mxfp4"):  # that asks for FP8 tokens
        block, format = stored.block, stored.codec
    for key, weight in weights.items():
        kind = own.dtype if is_float(own := sources.parameter(old, key)) else dtype
        recipe = Recipe.checked(sources.shape_of(old, key), kind, block, pow2, format)
        recipe = recipe._replace(**turn_of(old, key)._asdict())
        new.set_weight(key, recipe, *recipe.tensors_of(weight))
        getattr(new, key).notes.name = f"{name}.{key}"
        if isinstance(weight, Stored) and weight.input_scales is not None:
            new.set_input_scales(key, weight.input_scales)
    for key, bias in old._parameters.items():
        if key.endswith("bias") and bias is not None:
            setattr(new, key, frozen(bias.clone()))
    return new


def _blank_layer(old: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(old, nn.Linear) and not sources.is_grouped(old):
        return Linear(shape[1], shape[0], False, "meta")
    from dg_aot.nn.hf import layers

    if len(shape) == 3:
        kind: Any = layers.SortedExperts if is_sorted(old) else Experts
        return kind(*shape, "meta", **gate_of(old) or {})
    kind = layers.GroupedLinear if sources.is_grouped(old) else layers.Conv1D
    new = kind(shape[1], shape[0], False, "meta")
    new.n_groups = getattr(old, "n_groups", 1)
    return new


def in_float(layer: Any, dtype: torch.dtype | None) -> Any:
    """A layer that had no float twin stays, with float weights. A linear one becomes torch's."""
    new = layer if layer.former is None else _emptied(layer.former, {})
    if type(new) is Linear:
        new = nn.Linear(layer.in_features, layer.out_features, False, "meta")
    with sources.brought_in(layer):
        parameters = dict(layer._parameters)
    for key, own in parameters.items():
        if isinstance(own, Weight):
            recipe = own.recipe._replace(dtype=dtype or own.dtype)
            new._parameters[key] = nn.Parameter(Weight(own.codes, own.scales, recipe).floats())
        elif key == "bias" or (own is not None and key != "input_scale"):
            new._parameters[key] = own if own is None else nn.Parameter(own.detach().to(dtype))
    return new if new is layer else hand_over(layer, new)


def make_trainable(module: nn.Module, pow2_scales: bool) -> None:
    if isinstance(module, nn.Linear):
        TrainableLinear.adopt(module, pow2_scales=pow2_scales)
    else:
        TrainableExperts.adopt(module, pow2_scales=pow2_scales, fp8_gate=gate_of(module))
    for wrapped in _WRAPPERS:  # they lead to the former class's
        vars(module).pop(wrapped, None)
    hand_over(module, module)


def hand_over(old: Any, new: Any) -> Any:
    """Gives the new layer what other code has added to the old one."""
    vars(new).update({name: vars(old)[name] for name in _HOOKS})
    keeps_extras = type(old).__name__ not in sources.FP8_KINDS
    for kind in ("_parameters", "_buffers", "_modules") if keeps_extras else ():
        for key, value in vars(old)[kind].items():
            if key != "act_fn" and value is not None and not key.startswith(sources.OF_QUANTIZERS):
                vars(new)[kind].setdefault(key, value)
    new._non_persistent_buffers_set |= old._non_persistent_buffers_set
    if hook := vars(old).get("_hf_hook"):  # it brings the inputs to this layer's device
        from accelerate.hooks import add_hook_to_module

        if new is not old and getattr(hook, "offload", False):  # the host's memory takes over
            hook = copy.copy(hook)
            hook.weights_map, hook.offload = None, str(hook.execution_device) != "cpu"
        add_hook_to_module(new, hook)
    return new.train(old.training)


def tidy(found: Recovery, left: Iterable[str], dtype: torch.dtype) -> None:
    for name in left:
        layer = found.model.get_submodule(name)
        own = [sources.parameter(layer, each) for each in sources.weight_names(layer)]
        is_unscaled = type(layer).__name__ in sources.FP8_KINDS and all(map(is_float, own))
        twin = is_unscaled and float_twin(found, name, layer)
        if is_unscaled and isinstance(layer, nn.Linear) and not sources.is_grouped(layer):
            twin = nn.Linear(layer.in_features, layer.out_features, device="meta")
        if twin:  # the layer would make up scales, and it has kept the files' type
            twin._parameters = {key: layer._parameters.get(key) for key in twin._parameters}
            found.model.set_submodule(name, layer := hand_over(layer, twin.to(dtype)))
        layer.register_load_state_dict_pre_hook(widen_state)
    for module in found.model.modules():
        mend_norm(module)
        hook = vars(module).get("ct_decompress_hook")
        if hook and not any(hasattr(inner, "quantization_scheme") for inner in module.modules()):
            hook.remove()
            del module.ct_decompress_hook
