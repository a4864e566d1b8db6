"""The files that a model was loaded from, which know what transformers forgets as it loads.

It drops the scales of a form that it does not know, and the `quantization_config` of a checkpoint
that it dequantises.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.errors import InputValueError
from dg_aot.formats import PER_TENSOR, SCALE_BLOCK, WEIGHT_BLOCK
from dg_aot.nn.hf.forms import Form, Slot, Stored
from dg_aot.nn.hf.layout import Layout, is_pretrained
from dg_aot.nn.scales import find_input_scale, find_scale, read_scale
from dg_aot.tables.models.quantization import MODELOPT_FILE, blocks_in

STORED_FLOATS = ("BF16", "F16", "F32", "F64")  # as safetensors names them


class Written(dict[str, Any]):
    """A `quantization_config` that saving left on the model. It asks nothing of `convert`."""


def settings_of(model: nn.Module) -> dict[str, Any]:
    """The model's `quantization_config`, as a dict."""
    config = getattr(model, "config", None)
    for holder in config, getattr(config, "text_config", None):
        settings = getattr(holder, "quantization_config", None)
        if settings and not isinstance(settings, Written):
            settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
            return dict(settings if isinstance(settings, dict) else vars(settings))
    return {}


def checkpoints(model: nn.Module, loaded: bool) -> dict[str, Checkpoint]:
    """One for each outermost model of transformers inside `model`, by the prefix of its names."""
    found: dict[str, Checkpoint] = {}
    for name, module in model.named_modules():
        if is_pretrained(module) and not name.startswith(tuple(found)):
            found[name and f"{name}."] = Checkpoint(module, loaded)
    return found


class Checkpoint:
    """Keys are those of the model's state dict. Nothing is downloaded."""

    def __init__(self, model: Any, loaded: bool) -> None:
        self.model = model
        self._folder = _folder_of(model.config) if loaded else None
        config = self._json("config.json")
        self._modelopt = self._json(MODELOPT_FILE)
        self._own_settings: dict[str, Any] = {
            **((config.get("text_config") or {}).get("quantization_config") or {}),
            **(config.get("quantization_config") or {}),
        }
        self.settings: dict[str, Any] = {
            **self._modelopt.get("quantization", {}),
            **self._own_settings,
            **{name: value for name, value in settings_of(model).items() if value is not None},
        }

    @property
    def form(self) -> str:
        names = (self.settings.get(name) for name in ("quant_method", "quant_algo"))
        return " ".join(str(getattr(n, "value", n)) for n in names if n) or "no quantization_config"

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.model)

    @cached_property
    def is_quantized(self) -> bool:
        return any(map(self._is_quantized, self._files))

    def parts(self, key: str, shape: Sequence[int]) -> list[str]:
        """The stored matrices whose rows make up a weight of a quantised checkpoint, if any do."""
        if not self.is_quantized:
            return []
        key, base = key.replace(".base_layer", ""), f"{self.model.base_model_prefix}."
        own = base + key if self.model.base_model is self.model else key
        for names in [key], list(self.layout.rows(key, shape)), list(self.layout.rows(own, shape)):
            for spelt in names, [base + n for n in names], [n.removeprefix(base) for n in names]:
                if spelt and all(name in self._files for name in spelt):
                    shapes = [self._slice(name).get_shape() for name in spelt]
                    size = sum(torch.Size(part).numel() for part in shapes)
                    if shapes[0][-1:] == [shape[-1]] and size == torch.Size(shape).numel():
                        return spelt
        return []

    def is_float(self, parts: list[str]) -> bool:
        return bool(parts) and not any(map(self._is_quantized, parts))

    def holds_unscaled(self, parts: list[str], weight: Tensor) -> bool:
        """Whether a float weight is the stored quantised one, cast without its scales."""
        if not self._is_quantized(parts[0]):
            return False
        stored = self._slice(parts[0])[:SCALE_BLOCK].flatten().to(weight)
        return bool(stored.any()) and torch.equal(weight.flatten()[: len(stored)], stored)

    def has_weight_scale(self, parts: list[str]) -> bool:
        """Whether the scale has that name, which transformers' own FP8 layers do not load."""
        return bool(parts) and find_scale(parts[0], self._files) == f"{parts[0]}_scale"

    def weight(self, parts: list[str], shape: Sequence[int]) -> Tensor:
        return torch.cat([self._read(name).flatten() for name in parts]).view(tuple(shape))

    def stored(self, parts: list[str], data: Tensor) -> Stored:
        """The weight whose values are `data`. Raises for a form that has no recipe."""
        likely: list[Any] = blocks_in(self.settings)
        scales, block = list[Tensor](), WEIGHT_BLOCK
        for name in parts:
            part, found = self._slice(name), find_scale(name, self._files)
            if part.get_dtype() != "F8_E4M3" or found is None:
                having = "scales" if found else "no scales"
                raise InputValueError(f"{name} is stored as {part.get_dtype()} with {having}")
            shape, raw = part.get_shape(), self._read(found)
            block, scale = read_scale(found, raw, shape, likely)
            if (scales and block != likely[0]) or (
                name != parts[-1] and shape[-2] % (block[0] or 1)
            ):
                raise InputValueError(f"{name}'s blocks do not line up with the fused weight's")
            is_fused = block == PER_TENSOR and shape[-2] != data.shape[-2]
            scales.append(scale.expand(*shape[:-1], 1) if is_fused else scale)
            likely, slot = [block], Slot.of(name, found, raw)
        scale = torch.cat([each.flatten() for each in scales])
        scale = scale.view(*data.shape[:-2], -1, scales[0].shape[-1]).to(data.device)
        form, input_scales = Form(self._own_settings, slot, None, self._modelopt or None), None
        names = [find_input_scale(name, self._files) or "" for name in parts]
        if block[1] is None and all(names):
            inputs = list(map(self._read, names))
            input_scales = torch.stack([each.float().max() for each in inputs])
            form = form._replace(input_scale=Slot.of(parts[0], names[0], inputs[0]))
        return Stored(data, scale, block, input_scales, form)

    @cached_property
    def _files(self) -> dict[str, Any]:
        """The open file that holds each tensor."""
        from safetensors import safe_open

        if self._folder is None:
            return {}
        shards = self._json("model.safetensors.index.json").get("weight_map", {}).values()
        names = ["model.safetensors"] if (self._folder / "model.safetensors").exists() else shards
        paths = [self._folder / name for name in sorted(set(names))]
        files = [safe_open(path, "pt") for path in paths if path.is_file()]
        return {key: file for file in files for key in file.keys()}  # noqa: SIM118

    def _slice(self, name: str) -> Any:
        return self._files[name].get_slice(name)

    def _read(self, name: str) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def _is_quantized(self, name: str) -> bool:
        kind = self._slice(name).get_dtype()
        has_scale = find_scale(name, self._files) is not None
        return kind not in STORED_FLOATS and (has_scale or kind.startswith("F8"))

    def _json(self, name: str) -> dict[str, Any]:
        if self._folder is None or not (self._folder / name).is_file():
            return {}
        try:
            return dict(json.loads((self._folder / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputValueError(f"{self._folder / name} cannot be read: {error}") from error


def _folder_of(config: Any) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if not config.name_or_path:
        return None
    try:
        if Path(config.name_or_path).is_dir():
            return Path(config.name_or_path)
        revision = getattr(config, "_commit_hash", None)
        path = try_to_load_from_cache(config.name_or_path, "config.json", revision=revision)
    except (OSError, ValueError):  # it is no folder that can be read, and no name on a hub
        return None
    return Path(path).parent if isinstance(path, str) else None
