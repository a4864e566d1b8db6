"""How transformers builds a model, and names and splits its tensors in a checkpoint."""

from __future__ import annotations

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.checkpoints.stored import Turn
from dg_aot.errors import InputValueError, UnsupportedError
from dg_aot.tables.models.quantization import MODELOPT_FILE

INSTEAD = "save model.state_dict() with safetensors or torch.save instead"
_TASKS = ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MULTIMODAL_LM")
_HUB_OPTIONS = (
    "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token",
)  # fmt: skip
_LOADING_OPTIONS = ("dtype", "torch_dtype", "config")
_NOT_FOR_LOADING = {
    "quantization_config", "state_dict", "gguf_file", "key_mapping", "trainable", "tp_plan",
    "tp_size", "distributed_config", "fusion_config",
}  # fmt: skip


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is one of transformers' models. It imports nothing."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, base)


def is_a(module: nn.Module, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def mend_norm(module: nn.Module) -> None:
    """transformers loads DeepSeek-V4's norms in FP32. In 5.17 their results are then FP32 too,
    which the 16-bit layers behind them refuse."""
    is_mended = _in_its_inputs_type in module._forward_hooks.values()
    if is_a(module, "DeepseekV4RMSNorm") and not is_mended:
        module.register_forward_hook(_in_its_inputs_type)


def _in_its_inputs_type(_: nn.Module, inputs: tuple[Tensor, ...], result: Tensor) -> Tensor:
    return result.to(inputs[0].dtype)


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def turn_of(layer: Any, weight_name: str = "gate_up_proj") -> Turn:
    """How a layer holds that weight. `Conv1D` and Llama-4's experts state nothing of it."""
    is_transposed = is_a(layer, "Conv1D") or is_a(layer, "Llama4TextExperts")
    is_interleaved = weight_name == "gate_up_proj" and not getattr(layer, "is_concatenated", True)
    return Turn(is_transposed or getattr(layer, "is_transposed", False), is_interleaved)


def model_class(config: Mapping[str, Any]) -> Any:
    """The class that a config.json names, or else the one that generates text for its type."""
    import transformers

    kind, listed = str(config.get("model_type")), config.get("architectures")
    for name in listed if isinstance(listed, list) else []:
        found = getattr(transformers, str(name), None)
        named = getattr(getattr(found, "config_class", None), "model_type", None)
        if named and (kind == named or kind not in transformers.CONFIG_MAPPING):
            return found
    if kind not in transformers.CONFIG_MAPPING:
        return None
    config_class = transformers.CONFIG_MAPPING[kind]
    mappings = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS]
    for mapping in (*mappings, transformers.MODEL_MAPPING):
        if config_class in mapping:
            found = mapping[config_class]
            return found[0] if isinstance(found, tuple) else found
    return None


def prepared_to_load(name: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A model's class, and options for its `from_pretrained` under which it finds no settings."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.hub import cached_file

    for key in sorted(options.keys() & _NOT_FOR_LOADING):
        raise InputValueError(f"from_pretrained takes no {key}; load the model, and use convert")
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    # Settings are read from the folder of the weights, so this file must be fetched too.
    quiet = {f"_raise_exceptions_for_{x}": False for x in ("missing_entries", "connection_errors")}
    cached_file(name, MODELOPT_FILE, **quiet, **hub)
    kept = {key: options[key] for key in _LOADING_OPTIONS if key in options}
    if (config := options.get("config")) is None:
        rest = {key: value for key, value in options.items() if key not in kept}
        config, options = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **rest)
        kept |= {key: rest[key] for key in ("trust_remote_code",) if key in rest}
    options = {"use_kernels": False} | options | hub | kept
    options.pop("name_or_path", None)
    is_remote = getattr(config, "auto_map", None) and options.get("trust_remote_code")
    kind = AutoModelForCausalLM if is_remote else model_class(config.to_dict())
    return kind or AutoModelForCausalLM, options | {
        "config": forget_settings(copy.deepcopy(config))
    }


def forget_settings(config: Any) -> Any:
    for holder in config, config.get_text_config():
        vars(holder).pop("quantization_config", None)
    return config


def blank_of(model: Any) -> Any:
    """The model as `from_pretrained` will build it, with no weights."""
    try:
        with torch.device("meta"):
            return type(model)(forget_settings(copy.deepcopy(model.config)))
    except Exception as error:
        raise UnsupportedError(
            f"{type(model).__name__} cannot be built from its config alone ({error}), so nothing "
            f"shows that its checkpoint would load; {INSTEAD}"
        ) from error


def as_saved(model: Any, state: dict[str, Tensor], is_original: bool = True) -> dict[str, Tensor]:
    """In the family's original layout, each expert usually has its own three matrices."""
    from transformers.core_model_loading import revert_weight_conversion

    model = copy.copy(model)
    model._weight_conversions = None  # which stands for the family's own
    return revert_weight_conversion(model, state) if is_original else state


def places(model: Any, tensors: Mapping[str, Tensor]) -> tuple[dict[str, list[str]], list[str]]:
    """For each of the model's keys, the stored tensors whose rows make it up, in order; and the
    tensors that the model has no place for.

    A key's list is empty where the loader does more than to join whole matrices.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    state, steps = model.state_dict(), get_model_conversion_mapping(model)
    renamings: Any = [step for step in steps if not isinstance(step, WeightConverter)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
    found, strangers, base = defaultdict[str, dict[str, Any]](dict), [], model.base_model_prefix
    for name in sorted(tensors, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name)):
        key, pattern = rename_source_key(name, renamings, converters, base, state)
        if key not in state:
            key, pattern = rename_source_key(name, [], [], base, state)
        if key in state:
            found[key][name] = pattern
        else:
            strangers.append(name)
    parts = {}
    for key, own in found.items():
        step = by_pattern.get(next(iter(own.values())))
        is_whole = step is None or all(getattr(op, "check_dims", False) for op in step.operations)
        is_whole &= len(own) == 1
        parts[key] = list(own) if is_whole else _in_order(model, key, step, own, tensors)
    return parts, strangers


def _in_order(
    model: Any, key: str, step: Any, patterns: Mapping[str, str], tensors: Mapping[str, Tensor]
) -> list[str]:
    """Runs the loader's own step on numbered rows."""
    step, names = copy.deepcopy(step), list(patterns)
    shapes = {tensors[name].shape for name in names}
    if step is None or len(shapes) > 1 or len(min(shapes)) != 2:
        return []
    rows = torch.arange(len(names) * len(tensors[names[0]]), device="cpu").view(len(names), -1)
    for name, own in zip(names, rows, strict=True):
        # Two columns, since some of transformers' steps squeeze a single one away.
        step.add_tensor(key, name, patterns[name], own[:, None].expand(-1, 2))
    try:
        (joined,) = step.convert(key, model=model, config=model.config).values()
        order = joined[..., 0].reshape(rows.shape)[:, 0] // rows.shape[1]
    except Exception:  # it splits the tensor, or needs its true width
        return []
    is_plain = torch.equal(joined[..., 0].flatten(), rows[order].flatten())
    return [names[at] for at in order.tolist()] if is_plain else []
