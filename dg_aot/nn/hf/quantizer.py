"""The object through which transformers saves, trains and dequantises a converted model.

Importing this imports transformers.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers.quantizers.base import HfQuantizer

from dg_aot.nn.hf.checkpoint import Written
from dg_aot.nn.hf.saving import checkpoint_of
from dg_aot.nn.state import saving_call
from dg_aot.tables.models.quantization import MODELOPT_FILE


class Quantizer(HfQuantizer):
    is_dg_aots = is_trainable = is_qat_trainable = is_compileable = True

    def __init__(self, dequantize: Callable[..., Any]) -> None:
        super().__init__(SimpleNamespace(quant_method="fp8"))  # type: ignore[arg-type]
        self._to_floats = dequantize
        self._ready: Any = None

    @classmethod
    def attach(cls, model: Any, dequantize: Callable[..., Any]) -> None:
        """It takes over from the quantizer that loaded the model, whose layers are gone."""
        model.hf_quantizer = cls(dequantize)
        if all(each.is_floating_point() for each in model.parameters()):
            vars(model).pop("quantization_method", None)
            for module in model.modules():  # or casts and compiled training would be refused
                vars(module).pop("is_quantized", None)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        """`save_pretrained` asks this before it makes the folder, so a refusal leaves nothing."""
        call = saving_call()
        if (model := call.get("self")) is not None and not model._hf_peft_config_loaded:
            self._ready = checkpoint_of(model, call["state_dict"], call["save_original_format"])
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        call = saving_call()
        if model._hf_peft_config_loaded:
            return call.get("state_dict"), {}
        (state, form), self._ready = self._ready or checkpoint_of(model, None, True), None
        self._forget_settings(model)
        if form.settings:
            model.config.quantization_config = Written(form.settings)
        model._weight_conversions = []  # the tensors have their names in the files already
        if form.modelopt_file and call.get("is_main_process"):
            path = Path(call["save_directory"], MODELOPT_FILE)
            path.write_text(json.dumps(form.modelopt_file, indent=2), "utf-8")
        return state, {}

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        return self._to_floats(model, dtype)

    def remove_quantization_config(self, model: Any) -> None:
        self._forget_settings(model)
        vars(model).pop("_weight_conversions", None)  # transformers 5.17 keeps those for FP8
        super().remove_quantization_config(model)  # type: ignore[no-untyped-call]

    @staticmethod
    def _forget_settings(model: Any) -> None:
        for holder in model.config, model.config.get_text_config():
            vars(holder).pop("quantization_config", None)
