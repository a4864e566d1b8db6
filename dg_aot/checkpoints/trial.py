"""Tries a checkpoint that is yet to be written on transformers' loaders, with no weights."""

from __future__ import annotations

import copy
from collections.abc import Set
from typing import Any

import torch
from torch import Tensor

from dg_aot.checkpoints.layout import blank_of, forget_settings, is_a
from dg_aot.errors import UnsupportedError

_INSTEAD = "use 128×128 blocks, or a scale for each row"
_AT_LOADING = "keep the float checkpoint, which dg_aot.nn.from_pretrained quantises as it loads"


def as_loaded(model: Any, settings: dict[str, Any]) -> dict[str, torch.Size]:
    """The shapes that transformers will expect on a GPU, where it keeps the weights in FP8."""
    from transformers.quantizers.auto import AutoHfQuantizer

    blank, settings = blank_of(model), copy.deepcopy(settings) | {"expert_dtype": "fp8"}
    try:
        quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        with torch.device("meta"):
            quantizer.preprocess_model(blank)
    except Exception as error:
        raise _failure(model, error) from error
    return {key: tensor.shape for key, tensor in blank.state_dict().items()}


def check_loading(
    model: Any, settings: dict[str, Any], tensors: dict[str, Tensor], needed: Set[str]
) -> None:
    """Raises if it would lose a scale or a `needed` key, since some families' names confuse it."""
    config = forget_settings(copy.deepcopy(model.config))
    config.quantization_config = settings | {"dequantize": True}
    options = {"device_map": "meta", "use_kernels": False, "output_loading_info": True}
    try:
        _, info = type(model).from_pretrained(None, config=config, state_dict=tensors, **options)
    except Exception as error:
        raise _failure(model, error) from error
    scales = [key for key in info["unexpected_keys"] if key.endswith("_scale_inv")]
    if lost := sorted([*scales, *(needed & set(info["missing_keys"]))]):
        raise _failure(model, f"it would lose {lost[0]}")


def check_compressed(model: Any) -> None:
    """The loader for compressed-tensors' form fails a family whose weights it has to split."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    if any(is_a(module, "Llama4TextExperts") for module in model.modules()):
        raise _failure(model, "it splits the stacks of experts", "use 128×128 blocks")
    for step in get_model_conversion_mapping(model):
        is_split = isinstance(step, WeightConverter) and len(step.target_patterns) > 1
        if is_split and (name := step.source_patterns[0]).endswith(".weight"):
            raise _failure(model, f"it splits {name}", _AT_LOADING)


def _failure(model: Any, cause: object, instead: str = _INSTEAD) -> UnsupportedError:
    return UnsupportedError(
        f"transformers cannot load {type(model).__name__} in these blocks ({cause}); {instead}"
    )
