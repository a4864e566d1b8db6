"""The layers that a model and its checkpoint ask to keep out of FP8."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from dg_aot.checkpoints.checkpoint import Checkpoint
from dg_aot.checkpoints.layout import is_pretrained
from dg_aot.checkpoints.settings import LISTS, WIDENED, Patterns, is_known
from dg_aot.dispatch.operands import FP8
from dg_aot.nn.hf import sources
from dg_aot.nn.trainable import is_distributed

Named = Mapping[str, Any]
_ROUTERS = ("gate", "router", "shared_expert_gate")
_OF_MIXERS = ("x_proj", "dt_proj", "out_proj")
_HEADS = re.compile(r"score|cls|qa_outputs|\w*(head|classifier|logits?|predictions|summary)s?\d*")
_OUTPUT_HEAD = "it is the output head, whose rounding shows in every token"
_FP32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def adapters(modules: Named) -> set[str]:
    """The names of the modules that PEFT has added."""
    return {
        inner
        for name, module in modules.items()
        for key in getattr(type(module), "adapter_layer_names", ())
        if isinstance(own := getattr(module, key, None), nn.Module)
        for inner, _ in own.named_modules(prefix=f"{name}.{key}")
    }


def find(modules: Named, layers: Named, checkpoints: Mapping[str, Checkpoint]) -> dict[str, str]:
    """The names of those of `layers` that are left unless the user asks, each with the reason."""
    reasons: dict[str, str] = {}
    model = modules[""]
    for prefix, checkpoint in reversed(list(checkpoints.items())):
        reasons |= _kept_by(checkpoint, prefix, layers)
    for owner_name, owner in modules.items():
        for key in _FP32_LISTS:
            if listed := getattr(owner, key, None):
                patterns = Patterns(listed)
                for name, own, layer in _under(owner_name and f"{owner_name}.", layers):
                    if not _is_fp8(layer) and patterns.match(_keys(own, layer)):
                        reasons.setdefault(name, f"the model lists it in {key}")
    owners: dict[int, dict[int, str]] = {}
    for name, module in modules.items():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(id(parameter), {})[id(module)] = name
    for name, layer in layers.items():
        for weight_name in sources.weight_names(layer):
            for owner, other in owners.get(id(getattr(layer, weight_name, None)), {}).items():
                if owner != id(layer):
                    reasons.setdefault(name, f"its weight is tied to {other or 'the model'}")
        has_hooks = layer._forward_hooks or layer._forward_pre_hooks
        if has_hooks and not any(map(is_distributed, layer.parameters())):
            reasons.setdefault(name, "it has forward hooks")
        if role := _role(sources.unwrapped(name), modules):
            reasons[name] = role
    for module in modules.values():
        if is_pretrained(module) or (module is model and hasattr(model, "get_output_embeddings")):
            head = module.get_output_embeddings()
            inner = set(head.modules()) if isinstance(head, nn.Module) else ()
            reasons |= {name: _OUTPUT_HEAD for name, layer in layers.items() if layer in inner}
    for prefix, checkpoint in checkpoints.items():  # these were taken before they were saved
        widened = {prefix + name for name in checkpoint.settings.get(WIDENED, ())}
        reasons = {n: why for n, why in reasons.items() if sources.unwrapped(n) not in widened}
    return reasons


def _role(name: str, modules: Named) -> str | None:
    *path, child = parts = name.split(".")
    owners = [modules.get(".".join(parts[:end])) for end in range(len(parts))]
    if "router" in path[-1:] or (child in _ROUTERS and hasattr(owners[-1], "experts")):
        return "it is a router, whose rounding would change the choice of experts"
    if child in _OF_MIXERS and hasattr(owners[-1], "A_log") and hasattr(owners[-1], "D"):
        return "the fused kernels of a state-space mixer take its weight"
    if isinstance(owners[-1], nn.MultiheadAttention):
        return "MultiheadAttention never calls it, and reads its weight directly"
    for owner, own in zip(owners, parts, strict=True):
        if owner is not None and is_pretrained(owner) and _HEADS.fullmatch(own):
            return "it belongs to a task's head, which is trained or decides the result"
    return None


def _kept_by(checkpoint: Checkpoint, prefix: str, layers: Named) -> Iterator[tuple[str, str]]:
    settings, base = checkpoint.settings, getattr(checkpoint.model, "base_model_prefix", "")
    lists = {key: Patterns(settings[key]) for key in LISTS if settings.get(key)}
    # Where transformers kept a checkpoint's FP8, the model itself shows which layers had none.
    holds_fp8 = bool(settings) and any(_is_fp8(layer) for *_, layer in _under(prefix, layers))
    for name, own, layer in _under(prefix, layers):
        keys = _keys(own, layer)
        is_float = checkpoint.is_quantized and checkpoint.holds_floats(keys[0])
        if checkpoint.holds_quantized(keys[0]) or (_is_fp8(layer) and not is_float):
            continue
        keys += checkpoint.parts.get(keys[0], [])[:2]
        keys += [f"{base}.{key}" for key in keys]
        if key := next((key for key, patterns in lists.items() if patterns.match(keys)), None):
            yield name, f"the checkpoint lists it in {key}"
        elif is_float or holds_fp8:
            yield name, "the checkpoint stores it unquantised"
        elif not is_known(settings):
            yield name, f"dg_aot does not know the checkpoint's format, {checkpoint.format_name}"


def _under(prefix: str, layers: Named) -> Iterator[tuple[str, str, nn.Module]]:
    for name, layer in layers.items():
        if name.startswith(prefix):
            yield name, name.removeprefix(prefix), layer


def _keys(name: str, layer: nn.Module) -> list[str]:
    return [f"{sources.unwrapped(name)}.{own}" for own in sources.weight_names(layer)]


def _is_fp8(layer: nn.Module) -> bool:
    is_made_for_it = type(layer).__name__ in sources.FP8_KINDS
    return is_made_for_it or any(each.dtype == FP8 for each in layer.parameters(recurse=False))
