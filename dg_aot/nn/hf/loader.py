"""The quantizer under which transformers loads all but our weights. It imports transformers."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from dg_aot.checkpoints.checkpoint import Checkpoint
from dg_aot.checkpoints.layout import blank_of, forget_settings
from dg_aot.checkpoints.shards import Source
from dg_aot.errors import UnsupportedError
from dg_aot.nn.hf.recovery import Recovery
from dg_aot.nn.hf.sources import weight_names


class Request(QuantizationConfigMixin):
    def __init__(self, choose: Callable[..., Any], swap: Callable[..., Any]) -> None:
        self.quant_method: Any = "dg_aot"
        self.choose, self.swap = choose, swap


@register_quantizer("dg_aot")
class Loader(HfQuantizer):
    quantization_config: Request
    is_trainable = is_serializable = False  # type: ignore[assignment]

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if places & {"disk", "meta"} or {"cpu"} < places:
            raise UnsupportedError(
                "the device map leaves weights off the devices that run them; make room there, or "
                "load the model with transformers and convert it"
            )

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        files = [Path(each) for each in given["checkpoint_files"]]
        if any(each.suffix != ".safetensors" for each in files):
            raise UnsupportedError(f"{files[0]} is no safetensors file; load it, and use convert")
        forget_settings(model.config)
        blank = blank_of(model)
        checkpoint = Checkpoint(blank, Source(files[0].parent, files), blank)
        checkpoint.check_all()
        self._found = Recovery(blank, checkpoint)
        self._report = self.quantization_config.choose(self._found)
        layers = {name: blank.get_submodule(name) for name in self._report.converted}
        keys = [f"{name}.{own}" for name, each in layers.items() for own in weight_names(each)]
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._keys = {*filter(checkpoint.holds_floats, keys), *self._found.formats} - tied
        ignored = set(model._keys_to_ignore_on_load_unexpected or ())
        for key in self._keys:
            name, _, own = key.rpartition(".")
            layer, size = model.get_submodule(name), model.get_parameter(key).nbytes
            # The weight stays as a mere attribute. A buffer claims its room in the device map.
            vars(layer)[own] = layer._parameters.pop(own)
            size = checkpoint.quantized_bytes(key) if name in layers else size
            room = torch.empty(size, dtype=torch.uint8, device="meta")
            layer.register_buffer(f"{own}_room", room, persistent=False)
            ignored.add(re.sub(r"\d+", r"\\d+", re.escape(name.partition(".")[2] or name)) + r"\.")
        model._keys_to_ignore_on_load_unexpected = ignored

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        forget_settings(model.config)
        found, checkpoint = self._found, self._found.checkpoints[""]
        found.model = checkpoint.model = model
        for key in {*self._keys, *found.formats}:
            name, _, own = key.rpartition(".")  # type: ignore[assignment]
            layer = model.get_submodule(name)
            found.unread[key] = getattr(layer, f"{own}_room", getattr(layer, own)).device
            if key in self._keys:
                delattr(layer, f"{own}_room")
                layer._parameters = {own: vars(layer).pop(own), **layer._parameters}
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        self.quantization_config.swap(found, self._report)
