"""The layers that a model and its checkpoint ask to keep out of FP8."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import translate
from typing import Any

from torch import nn

from dg_aot.dispatch import checks
from dg_aot.nn import sources
from dg_aot.nn.checkpoint import Checkpoint, settings_of

WIDENED = "dg_aot_requantize"
"""The key of `quantization_config` that lists the FP8 layers that had to be saved in float."""

_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_FP32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


class _Patterns:
    """Runs of whole parts of a dotted name, shell patterns and regular expressions."""

    def __init__(self, patterns: Any) -> None:
        texts = [patterns] if isinstance(patterns, str) else map(str, patterns)
        self._plain: set[str] = set()
        self._expressions: list[re.Pattern[str]] = []
        for text in texts:
            if re.fullmatch(r"[\w.]+", text):
                self._plain.add(text.strip("."))
                continue
            with suppress(re.error):  # a shell pattern need not be a regular expression
                if text.startswith("re:"):
                    self._expressions.append(re.compile(text.removeprefix("re:")))
                elif not re.search(r"\w\*", text):
                    self._expressions.append(re.compile(rf"(?:{text})(\.|$)"))
            self._expressions.append(re.compile(rf"(.*\.)?{translate(text)}"))

    def match(self, names: Iterable[str]) -> bool:
        for name in names:
            parts = name.split(".")
            for end in range(1, len(parts) + 1):
                if any(".".join(parts[start:end]) in self._plain for start in range(end)):
                    return True
                if any(e.match(".".join(parts[:end])) for e in self._expressions):
                    return True
        return False


def listed_in(settings: Mapping[str, Any]) -> _Patterns:
    """The layers that a `quantization_config` keeps in float."""
    lists = (settings.get(key) or () for key in _LISTS)
    return _Patterns(text for each in lists for text in ([each] if isinstance(each, str) else each))


def find(
    model: nn.Module, layers: Mapping[str, nn.Module], checkpoints: Mapping[str, Checkpoint]
) -> dict[str, str]:
    """The names of those of `layers` that are to be kept, each with the reason."""
    reasons: dict[str, str] = {}
    for prefix, checkpoint in checkpoints.items():
        reasons |= _kept_by(checkpoint.settings, checkpoint, prefix, layers)
    if "" not in checkpoints:
        reasons = dict(_kept_by(settings_of(model), None, "", layers)) | reasons
    for owner_name, owner in model.named_modules():
        for key in _FP32_LISTS:
            if listed := getattr(owner, key, None):
                patterns = _Patterns(listed)
                for name, own, layer in _under(owner_name and f"{owner_name}.", layers):
                    if not _is_fp8(layer) and patterns.match(_keys(own, layer)):
                        reasons.setdefault(name, f"the model lists it in {key}")
    return reasons


def _kept_by(
    settings: dict[str, Any],
    checkpoint: Checkpoint | None,
    prefix: str,
    layers: Mapping[str, nn.Module],
) -> Iterator[tuple[str, str]]:
    lists = {key: _Patterns(settings[key]) for key in _LISTS if settings.get(key)}
    widened = set(settings.get(WIDENED, ()))
    # Where transformers kept a checkpoint's FP8, the model itself shows which layers had none.
    holds_fp8 = bool(settings) and any(_is_fp8(layer) for *_, layer in _under(prefix, layers))
    for name, own, layer in _under(prefix, layers):
        keys = _keys(own, layer)
        weight = getattr(layer, sources.weight_names(layer)[0], None)
        if weight is None or own in widened:
            continue
        parts = checkpoint.parts(keys[0], weight.shape) if checkpoint else []
        is_float = checkpoint.is_float(parts) if checkpoint and parts else None
        if is_float is False or (is_float is None and _is_fp8(layer)):
            continue
        if checkpoint and lists:
            keys += [*checkpoint.layout.rows(keys[0], weight.shape)][:2]
            keys += [f"{checkpoint.model.base_model_prefix}.{key}" for key in keys]
        if key := next((key for key, patterns in lists.items() if patterns.match(keys)), None):
            yield name, f"the checkpoint lists it in {key}"
        elif is_float or holds_fp8:
            yield name, "the checkpoint stores it unquantised"


def _under(prefix: str, layers: Mapping[str, nn.Module]) -> Iterator[tuple[str, str, nn.Module]]:
    for name, layer in layers.items():
        if name.startswith(prefix):
            yield name, name.removeprefix(prefix), layer


def _keys(name: str, layer: nn.Module) -> list[str]:
    return [f"{name}.{weight_name}" for weight_name in sources.weight_names(layer)]


def _is_fp8(layer: nn.Module) -> bool:
    return any(weight.dtype == checks.FP8 for weight in layer.parameters(recurse=False))
