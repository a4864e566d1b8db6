"""A converted model's tensors and settings, as a standard FP8 checkpoint holds them."""

from __future__ import annotations

import copy
import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.activity import log
from dg_aot.dispatch import checks
from dg_aot.errors import InputValueError, UnsupportedError
from dg_aot.formats import PLAIN_ACTIVATIONS, WEIGHT_BLOCK
from dg_aot.nn.hf import sources
from dg_aot.nn.hf.forms import Form, Slot, Stored, usual_form
from dg_aot.nn.hf.keeping import WIDENED
from dg_aot.nn.hf.layout import INSTEAD, Layout, blank_of, layer_of, plain_config
from dg_aot.nn.hf.saving_forms import common_form, tensors_of
from dg_aot.nn.layer import QuantizedModule, widened
from dg_aot.nn.scales import find_scale, read_scale, scale_names
from dg_aot.nn.state import plain
from dg_aot.nn.weight import Weight

_Places = dict[str, dict[str, range]]
_OF_ANOTHER_FORM = re.compile(r"[._](scale(_inv)?|zero_point)$")


def checkpoint_of(model: Any, given: Any, is_original: bool) -> tuple[dict[str, Tensor], Form]:
    """The files' tensors, for the model's state dict or a `given` one, and their form."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    layout, blank = Layout(model, is_original), blank_of(model)
    _check_structure(model, blank)
    state = {key: plain(each) for key, each in (given or model.state_dict()).items()}
    widened_layers = _widen_special(model, state)
    weights, places, form = _take_fp8(model, state, blank), _Places(), Form({}, Slot(""))
    if weights:
        places, form = placed(model, blank, layout, weights, _has_pow2_scales(model, weights))
    if widened_layers and form.settings:
        form.settings[WIDENED] = sorted({*form.settings.get(WIDENED, ()), *widened_layers})

    dtype, floats = sources.float_dtype(model), {}
    for key, (data, scale, *_) in weights.items():
        if key not in places:
            shared = id(model.get_parameter(key))
            if shared not in floats:
                floats[shared] = widened(data, scale, dtype).cpu()
            state[key] = floats[shared]
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    state = remove_tied_weights_from_state_dict(state, model)
    needed = {*state, *places}
    state = layout.rearranged(state)
    for key, rows in places.items():
        state |= tensors_of(key, weights[key], rows)
    if form.settings.get("weight_block_size") and form.scale.suffix == "weight_scale_inv":
        _check_loading(model, form.settings, state, needed)
    return state, form


def placed(
    model: Any, blank: Any, layout: Layout, weights: dict[str, Stored], pow2_scales: bool
) -> tuple[_Places, Form]:
    """The files' matrices for each weight that can stay FP8, and their form. It reads no values."""
    is_default = all(weight.block == WEIGHT_BLOCK for weight in weights.values())
    return (_choose if is_default else _choose_other)(model, blank, layout, weights, pow2_scales)


def _widen_special(model: Any, state: dict[str, Tensor]) -> list[str]:
    """Puts floats into `state` for the layers that transformers loads in no form of FP8."""
    head, names = model.get_output_embeddings(), []
    for name, layer in model.named_modules(remove_duplicate=False):
        own = layer.quantized_weights() if isinstance(layer, QuantizedModule) else {}
        is_special = layer is head or getattr(layer, "down_proj_bias", None) is not None
        is_special |= bool(own) and getattr(layer, "activation", "silu") not in PLAIN_ACTIVATIONS
        if own and (is_special or not all(each.recipe.is_plain for each in own.values())):
            names.append(name)
            for key, weight in ((f"{name}.{key}", weight) for key, weight in own.items()):
                if (scale := state.pop(scale_names(key)[0], None)) is not None:
                    pair = state[key].to(weight.device), scale.to(weight.device)
                    pair = weight.recipe.prepared(*pair) if weight.recipe.format else pair
                    state[key] = weight.recipe.decoded(*pair).cpu()
    if names:
        log.warning("%d layers, such as %s, are saved dequantised", len(names), names[0])
    return names


def _check_structure(model: Any, blank: Any) -> None:
    held, wanted = model.state_dict(keep_vars=True), blank.state_dict()
    keys = [key for key, each in held.items() if each.dtype == checks.FP8 or type(each) is Weight]
    for key in *keys, *(key for key, _ in blank.named_parameters()):
        if key not in held or key not in wanted or held[key].shape != wanted[key].shape:
            raise UnsupportedError(
                f"{key} differs between this model and the one that its config describes, so "
                f"transformers could not load the checkpoint; {INSTEAD}"
            )
        if held[key].is_meta or type(held[key]) not in (Tensor, nn.Parameter, Weight):
            raise UnsupportedError(
                f"{key} is offloaded, sharded or not loaded; bring the whole model into this "
                "process's memory before saving it"
            )
        if wanted[key].is_floating_point() and not held[key].is_floating_point():
            raise UnsupportedError(f"{key} is quantised to {held[key].dtype}; {INSTEAD}")


def _check_loading(
    model: Any, settings: dict[str, Any], state: dict[str, Tensor], needed: set[str]
) -> None:
    """Loads the checkpoint on the meta device, since some families' names confuse the loader."""
    config = plain_config(model.config)
    config.quantization_config = settings | {"dequantize": True}
    shapes = {key: tensor.to("meta") for key, tensor in state.items()}
    options = {"device_map": "meta", "use_kernels": False, "output_loading_info": True}
    try:
        _, info = type(model).from_pretrained(None, config=config, state_dict=shapes, **options)
    except Exception as error:
        raise UnsupportedError(
            f"transformers could not load {type(model).__name__} from an FP8 checkpoint "
            f"({error}); {INSTEAD}"
        ) from error
    scales = [key for key in info["unexpected_keys"] if key.endswith("_scale_inv")]
    if lost := sorted([*scales, *needed.intersection(info["missing_keys"])]):
        raise UnsupportedError(
            f"transformers would lose {lost[0]} as it loads an FP8 checkpoint; {INSTEAD}"
        )


def _take_fp8(model: Any, state: dict[str, Tensor], blank: Any) -> dict[str, Stored]:
    """Takes the FP8 weights out of `state`, and every scale that `blank` has no place for."""
    weights, wanted = {}, blank.state_dict()
    for key in [key for key, tensor in state.items() if tensor.dtype == checks.FP8]:
        found = find_scale(key, state)
        if found is None:
            raise UnsupportedError(f"{key} is FP8 with no scale beside it, so it cannot be saved")
        layer, data = model.get_submodule(layer_of(key)), state.pop(key)
        own = layer.block if isinstance(layer, QuantizedModule) else None
        try:
            block, scale = read_scale(found, state[found], data.shape, [own])
        except InputValueError as error:
            raise UnsupportedError(f"the model mixes two forms of FP8: {error}") from None
        form, inputs = getattr(layer, "origins", {}).get(key.rpartition(".")[2], (None, None))
        static = state.get(f"{layer_of(key)}.input_scale")
        if static is not None and (inputs is None or float(inputs.max()) != float(static)):
            inputs = static.flatten()
        weights[key] = Stored(data, scale, own or block, inputs, form)
    for key in [key for key in state if key not in wanted and _OF_ANOTHER_FORM.search(key)]:
        layer = model.get_submodule(key.rpartition(".")[0])
        if isinstance(layer, QuantizedModule) or sources.weight_names(layer):
            del state[key]
    return weights


def _choose(
    model: Any, blank: Any, layout: Layout, weights: dict[str, Stored], pow2_scales: bool
) -> tuple[_Places, Form]:
    """Where each weight goes that transformers can load as FP8, and the form that says so."""
    places, unfit = _places(model, layout, weights)
    converted, form = set(map(layer_of, weights)), usual_form(WEIGHT_BLOCK, False, False)
    weights.update({key: weight._replace(form=form) for key, weight in weights.items()})
    spellings = _spellings(blank, layout)
    # Listing one layer may catch another, since the loader takes the list for patterns.
    while True:
        fit = converted - unfit
        listed = [each for name in spellings if name not in fit for each in spellings[name]]
        settings = form.settings | {"modules_to_not_convert": listed}
        loaded = _as_loaded(model, settings)
        missed = {
            layer_of(key)
            for key, (data, scale, *_) in weights.items()
            if (loaded.get(key), loaded.get(scale_names(key)[0])) != (data.shape, scale.shape)
        }
        if missed <= unfit:
            break
        unfit |= missed
    if unfit:
        _report_unfit(sorted(unfit), converted)
        settings[WIDENED] = sorted(unfit)
    if stray := [key for key in loaded if key.endswith("_scale_inv") and layer_of(key) not in fit]:
        raise UnsupportedError(f"transformers would load {layer_of(stray[0])} as FP8; {INSTEAD}")
    if pow2_scales:
        settings["scale_fmt"] = "ue8m0"
    places = {key: rows for key, rows in places.items() if layer_of(key) not in unfit}
    return places, form._replace(settings=settings)


def _choose_other(
    model: Any, blank: Any, layout: Layout, weights: dict[str, Stored], pow2_scales: bool
) -> tuple[_Places, Form]:
    places, unfit = _places(model, layout, weights)
    if unfit:
        raise UnsupportedError(
            f"{min(unfit)} cannot be stored in its blocks: that needs whole blocks, and one plain "
            f"matrix for each projection; leave it out with convert's `skip`, or {INSTEAD}"
        )
    converted = set(map(layer_of, weights))
    floats = {
        name: each for name, each in _spellings(blank, layout).items() if name not in converted
    }
    return places, common_form(model, weights, floats, pow2_scales)


def _places(model: Any, layout: Layout, weights: dict[str, Stored]) -> tuple[_Places, set[str]]:
    """Each weight's matrices in the checkpoint, and the layers that cannot be stored as FP8."""
    places = {key: layout.rows(key, weight.data.shape) for key, weight in weights.items()}
    names = Counter(name for rows in places.values() for name in rows)
    tensors = Counter(id(model.get_parameter(key)) for key in weights)
    return places, {
        layer_of(key)
        for key, rows in places.items()
        if not _fits(rows, weights[key])
        or any(names[name] > 1 for name in rows)
        or tensors[id(model.get_parameter(key))] > 1
    }


def _has_pow2_scales(model: Any, weights: dict[str, Stored]) -> bool:
    layers = [module for module in model.modules() if isinstance(module, QuantizedModule)]
    return all(layer.pow2_scales for layer in layers) and all(
        bool((torch.frexp(weight.scale).mantissa == 0.5).all()) for weight in weights.values()
    )


def _spellings(blank: Any, layout: Layout) -> dict[str, list[str]]:
    """Each layer that a loader may take for FP8, with its names in the model and in the files.

    Servers go by the second, and to them a router is a linear layer.
    """
    found = {}
    for name, module in blank.named_modules():
        weight = getattr(module, "weight", None)
        if isinstance(weight, Tensor) and weight.dim() == 2:
            if not isinstance(module, nn.Embedding):
                stored = map(layer_of, layout.rows(f"{name}.weight", weight.shape))
                found[name] = list(dict.fromkeys([name, *stored]))
        elif sources.weight_names(module) or name.endswith(".experts"):
            found[name] = [name]
    return found


def _fits(rows: dict[str, range], weight: Stored) -> bool:
    """With no GPU, transformers dequantises `weight`s alone, and takes all blocks to be equal."""
    shape, (height, width) = weight.data.shape, (side or 1 for side in weight.block)

    def has_equal_blocks(size: int, side: int) -> bool:
        return size % side == 0 or size < side

    return (
        bool(rows)
        and has_equal_blocks(shape[-1], width)
        and all(name.endswith(".weight") for name in rows)
        and all(
            len(part) <= shape[-2] and has_equal_blocks(len(part), height) for part in rows.values()
        )
        and all(part.start % shape[-2] % height == 0 for part in rows.values())
    )


def _as_loaded(model: Any, settings: dict[str, Any]) -> dict[str, torch.Size]:
    """The shapes that transformers will expect on a GPU, where it keeps the weights in FP8."""
    from transformers.quantizers.auto import AutoHfQuantizer

    blank = blank_of(model)
    try:
        quantizer = AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=True)
        with torch.device("meta"):
            quantizer.preprocess_model(blank)
    except Exception as error:
        raise UnsupportedError(
            f"transformers cannot load {type(model).__name__} in FP8 ({error}); {INSTEAD}"
        ) from error
    return {key: tensor.shape for key, tensor in blank.state_dict().items()}


def _report_unfit(unfit: list[str], converted: set[str]) -> None:
    cause = "it needs sizes that are multiples of 128, and one plain matrix for each projection"
    if len(unfit) == len(converted):
        raise UnsupportedError(
            f"transformers can load none of this model's layers as FP8, such as {unfit[0]}: "
            f"{cause}; save the float model and convert it after loading, or {INSTEAD}"
        )
    log.warning(
        "%d of %d FP8 layers, such as %s, are saved dequantised, and convert will quantise them "
        "again. transformers cannot load them as FP8: %s",
        *(len(unfit), len(converted), unfit[0], cause),
    )
