"""The object through which transformers saves, trains and dequantises a converted model.

Importing this imports transformers.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers.base import HfQuantizer

from dg_aot.checkpoints import saving
from dg_aot.checkpoints.checkpoint import Checkpoint, Origin
from dg_aot.checkpoints.layout import blank_of, forget_settings, layer_of
from dg_aot.checkpoints.settings import Written
from dg_aot.nn.hf import sources
from dg_aot.nn.layer import QuantizedModule
from dg_aot.nn.state import entries, plain, saving_call
from dg_aot.nn.weight import Weight
from dg_aot.tables.models.quantization import MODELOPT_FILE


class Quantizer(HfQuantizer):
    is_dg_aots = is_trainable = is_qat_trainable = is_compileable = True

    def __init__(self, origin: Origin, dequantize: Callable[..., Any]) -> None:
        super().__init__(SimpleNamespace(quant_method="fp8"))  # type: ignore[arg-type]
        self._origin, self._to_floats = origin, dequantize
        self._ready: Any = None

    @classmethod
    def attach(cls, model: Any, checkpoint: Checkpoint, dequantize: Callable[..., Any]) -> None:
        """It takes over from the quantizer that loaded the model, whose layers are gone."""
        if not isinstance(vars(model).get("hf_quantizer"), cls):
            model.hf_quantizer = cls(checkpoint.origin(), dequantize)
        if all(each.is_floating_point() for each in model.parameters()):
            vars(model).pop("quantization_method", None)
            for module in model.modules():  # or casts and compiled training would be refused
                vars(module).pop("is_quantized", None)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        """`save_pretrained` asks this before it makes the folder, so a refusal leaves nothing."""
        call = saving_call()
        if (model := call.get("self")) is not None and not model._hf_peft_config_loaded:
            self._ready = self._checkpoint(model, call["state_dict"], call["save_original_format"])
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        call = saving_call()
        if model._hf_peft_config_loaded:
            return call.get("state_dict"), {}
        (state, choice), self._ready = self._ready or self._checkpoint(model, None, True), None
        config = forget_settings(model.config)
        vars(config).update(choice.config_changes(config.to_dict()))
        if choice.settings:
            holder = config.get_text_config() if self._origin.is_inner else config
            holder.quantization_config = Written(choice.settings)
        model._weight_conversions = []  # the tensors have their names in the files already
        if choice.modelopt_file and call.get("is_main_process"):
            path = Path(call["save_directory"], MODELOPT_FILE)
            path.write_text(json.dumps(choice.modelopt_file, indent=2), "utf-8")
        return state, {}

    def _checkpoint(self, model: Any, given: Any, is_original: bool) -> Any:
        blank, state = blank_of(model), dict[str, Tensor]()
        for key, each in (given or _state_of(model)).items():
            state |= entries(key, each) if type(each) is Weight else {key: each}
        state = {key: plain(each) for key, each in state.items()}
        saving.check_structure(state, blank, is_whole=not given)
        modules = model.named_modules(remove_duplicate=False)
        ours = {name: each for name, each in modules if isinstance(each, QuantizedModule)}
        weights = saving.take_quantized(state, blank, {n: x.block for n, x in ours.items()})
        for name, layer in ours.items():
            for child, inputs in layer.input_scales.items():
                if (key := f"{name}.{child}") in weights:
                    weights[key] = weights[key]._replace(input_scales=inputs)
        for key in model._keys_to_ignore_on_save or ():
            state.pop(key, None)
        state = remove_tied_weights_from_state_dict(state, model)
        unfit = sources.unfit_for_fp8_layers(blank, map(layer_of, weights))
        pow2 = all(layer.pow2_scales or layer.format == "mxfp8" for layer in ours.values())
        options = sources.float_dtype(model), pow2, is_original
        return saving.checkpoint_of(blank, state, weights, self._origin, unfit, *options)

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        return self._to_floats(model, dtype)

    def remove_quantization_config(self, model: Any) -> None:
        forget_settings(model.config)
        vars(model).pop("_weight_conversions", None)  # transformers 5.17 keeps those for FP8
        super().remove_quantization_config(model)  # type: ignore[no-untyped-call]


def _state_of(model: Any) -> dict[str, Tensor]:
    state: dict[str, Tensor] = model.state_dict()
    for name, module in model.named_modules():
        with sources.brought_in(module) as is_offloaded:
            own = module.state_dict(prefix=name and f"{name}.") if is_offloaded else {}
            state |= {key: each for key, each in own.items() if not each.is_meta}
    return state
