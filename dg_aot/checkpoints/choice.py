"""Which weights a new checkpoint holds quantised, in which form, and the settings that say so.

`dg-aot quantize` and `save_pretrained` both go by this. It reads no weight's values.
"""

from __future__ import annotations

import copy
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from dg_aot.checkpoints.checkpoint import Origin
from dg_aot.checkpoints.layout import INSTEAD, layer_of
from dg_aot.checkpoints.settings import (
    LISTS,
    WIDENED,
    WIDENED_SCALES,
    Patterns,
    beyond_the_format,
    compressed_form,
    list_float_layers,
    usual_form,
)
from dg_aot.checkpoints.spelling import Form, quantized_in, tensors_of
from dg_aot.checkpoints.stored import Stored
from dg_aot.checkpoints.trial import as_loaded, check_compressed, check_loading
from dg_aot.errors import UnsupportedError
from dg_aot.formats import WEIGHT_BLOCK
from dg_aot.tables.models.layers import Layer
from dg_aot.tables.models.roles import tower_of
from dg_aot.tables.models.sharding import fused_groups

RAGGED = "its sizes are no whole number of blocks"
_BLOCKS_ONLY = "vLLM loads it in FP8 only with 128×128 blocks"


class Choice(NamedTuple):
    forms: dict[str, Form]
    """For each weight that stays quantised."""
    left: dict[str, str]
    """The layers of the other weights, each with the reason."""
    settings: dict[str, Any]
    modelopt_file: dict[str, Any] | None = None

    def config_changes(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """vLLM takes DeepSeek-V4's experts for FP4 unless it is told otherwise."""
        formats = {form.format for key, form in self.forms.items() if ".experts." in key}
        is_named = "expert_dtype" in config or config.get("model_type") == "deepseek_v4"
        return {"expert_dtype": "fp8"} if is_named and "mxfp4" not in formats else {}


class Writer(NamedTuple):
    model: Any
    """The float model, on the meta device."""
    parts: Mapping[str, list[str]]
    """Each of its keys' names in the new files."""
    floats: Mapping[str, Tensor]
    """What those files would hold with no weight quantised, on the meta device."""
    origin: Origin

    def choose(self, weights: Mapping[str, Stored], unfit: Mapping[str, str], pow2: bool) -> Choice:
        """`unfit` has the layers that transformers' own FP8 layers could not stand for."""
        own = {
            key: form
            for key, weight in weights.items()
            if (form := self.origin.forms.get(key)) and form[:2] == (weight.block, weight.format)
        }
        reasons = {key: why for key, why in self._obstacles(weights, unfit) if why}
        if own and self._keeps_form(own, reasons, weights):
            left = {key: "its checkpoint has no form for it" for key in weights if key not in own}
            left |= {key: RAGGED for key in own if _is_misread(weights[key], self.parts.get(key))}
            return self._in_own_form(own, self._with_fused(left, weights), pow2)
        fit = {key: weight for key, weight in weights.items() if key not in reasons}
        kinds = {(weight.block, weight.input_scales is not None) for weight in fit.values()}
        if len(kinds) > 1:
            mixed = (f"block={block}{' with static inputs' * static}" for block, static in kinds)
            raise UnsupportedError(f"the model mixes {' and '.join(sorted(mixed))}; {INSTEAD}")
        for block, is_static in kinds:
            try:
                return self._in_usual_form(weights, reasons, *usual_form(block, pow2, is_static))
            except UnsupportedError:  # transformers' loader for DeepSeek-V3's form fails the family
                if block != WEIGHT_BLOCK:
                    raise
                return self._in_usual_form(weights, reasons, *compressed_form(block, pow2))
        return Choice({}, self._with_fused(reasons, weights), {})

    def _obstacles(
        self, weights: Mapping[str, Stored], unfit: Mapping[str, str]
    ) -> Iterator[tuple[str, str | None]]:
        """Why the usual forms cannot hold each weight."""
        uses = Counter(id(each) for _, each in self.model.named_parameters(remove_duplicate=False))
        for key, weight in weights.items():
            names = self.parts.get(key, [])
            if layer_of(key) in unfit or weight.format:
                yield key, unfit.get(layer_of(key), f"it is {weight.format}")
            elif uses[id(self.model.get_parameter(key))] > 1:
                yield key, "its weight is shared"
            elif self.model.config.model_type == "kimi_k25" and tower_of(key):
                yield key, "vLLM loads this family's tower and projector only in float"
            elif len(names) < math.prod(weight.shape[:-2]) or not names[0].endswith(".weight"):
                yield key, "its projections are not stored as plain matrices"
            elif any(size % side for size, side in _sides(weight, names)):
                yield key, RAGGED

    def _keeps_form(
        self, own: Mapping[str, Form], reasons: Mapping[str, str], weights: Mapping[str, Stored]
    ) -> bool:
        """128×128 blocks go into DeepSeek-V3's form, unless something would be lost that way."""
        origin = self.origin
        settings = origin.settings | (origin.modelopt_file or {}).get("quantization", {})
        has_cache = any(value for key, value in settings.items() if key.startswith("kv_cache"))
        if has_cache or own.keys() & reasons.keys() or quantized_in(origin.strangers):
            return True
        is_usual = all(form.block == WEIGHT_BLOCK for form in own.values())
        is_usual &= settings.get("quant_method") != "fp8"
        return not is_usual and all(key in own or key in reasons for key in weights)

    def _with_fused(self, left: Mapping[str, str], weights: Mapping[str, Stored]) -> dict[str, str]:
        """By layer, and with those that a server makes one matrix of with a float one."""
        left = {layer_of(key): why for key, why in left.items()}
        layers = [
            Layer(name, *module.weight.shape)
            for name, module in self.model.named_modules()
            if isinstance(module, nn.Linear)
        ]
        for group in [[layer.name for layer in each] for each in fused_groups(layers)] * 2:
            taken = [name for name in group if f"{name}.weight" in weights and name not in left]
            for kept in [name for name in group if name not in taken][:1]:
                why = f"the servers fuse it with {kept.rpartition('.')[2]}, which is left"
                left |= dict.fromkeys(taken, why)
        return left

    def _in_own_form(self, own: Mapping[str, Form], left: dict[str, str], pow2: bool) -> Choice:
        forms = {key: form for key, form in own.items() if layer_of(key) not in left}
        if lost := [key for key in forms if not self.parts.get(key)]:
            raise UnsupportedError(f"transformers would rearrange {lost[0]}; {INSTEAD}")
        settings, file = copy.deepcopy((self.origin.settings, self.origin.modelopt_file))
        inner = file.setdefault("quantization", {}) if file else {}
        listed = Patterns(*(each.get(key) for each in (settings, inner) for key in LISTS))
        floats, spellings = (
            {layer_of(k) for k in self.origin.forms if k not in forms},
            self._names(),
        )
        names = [x for n in sorted(floats) for x in spellings.get(n, ()) if not listed.match([x])]
        if names and not any(map(settings.get, LISTS)):  # a list ends transformers' own skipping
            head = self.model.get_output_embeddings()
            names += [x for n, m in self.model.named_modules() if m is head for x in spellings[n]]
        for holder, key in (settings, ""), (inner, "exclude_modules"):
            if holder:
                list_float_layers(holder, names, key)
        if settings.get("quant_method") == "fp8" and settings.get("weight_block_size"):
            if pow2:
                settings["scale_fmt"] = "ue8m0"
            elif settings.get("scale_fmt") == "ue8m0":
                del settings["scale_fmt"]
        for key in WIDENED, WIDENED_SCALES:
            settings.pop(key, None)
        return Choice(forms, left, settings, file) if forms else Choice({}, left, {})

    def _in_usual_form(
        self,
        weights: Mapping[str, Stored],
        reasons: dict[str, str],
        form: Form,
        usual: dict[str, Any],
    ) -> Choice:
        spellings, usual = self._names(), beyond_the_format(self.origin.settings) | usual
        is_deepseeks, others = "weight_block_size" in usual, self._other_layers()
        if not is_deepseeks:
            reasons = reasons | {key: _BLOCKS_ONLY for key in weights if self._is_grouped(key)}
        # Listing one layer may catch another, since the loader takes the list for patterns.
        while True:
            left, settings = self._with_fused(reasons, weights), dict(usual)
            fit = {key: weight for key, weight in weights.items() if layer_of(key) not in left}
            taken = set(map(layer_of, fit))
            floats = [each for name in spellings if name not in taken for each in spellings[name]]
            list_float_layers(settings, floats + others)
            if not fit or form.block != WEIGHT_BLOCK or not is_deepseeks:
                break
            loaded = as_loaded(self.model, settings)
            missed = [
                key
                for key, weight in fit.items()
                if (loaded.get(key), loaded.get(f"{key}_scale_inv"))
                != (weight.data.shape, weight.scale.shape)
            ]
            if not missed:
                for key in loaded:
                    if key.endswith("_scale_inv") and layer_of(key) not in taken:
                        message = f"transformers would load {layer_of(key)} as FP8; {INSTEAD}"
                        raise UnsupportedError(message)
                break
            reasons = reasons | dict.fromkeys(missed, "transformers loads it only in float")
        if fit and "expert_dtype" in settings:
            settings["expert_dtype"] = "fp8"
        if fit and is_deepseeks:
            tensors = dict(self.floats)
            for key, weight in fit.items():
                tensors |= tensors_of(weight.map(lambda x: x.to("meta")), form, self.parts[key])
            check_loading(self.model, settings, tensors, self.parts.keys())
        elif fit:
            check_compressed(self.model)
        return Choice(dict.fromkeys(fit, form), left, settings if fit else {})

    def _is_grouped(self, key: str) -> bool:
        """As DeepSeek-V4's `o_a_proj`, which multiplies each group of heads by its own rows."""
        return hasattr(self.model.get_submodule(layer_of(key)), "n_groups")

    def _other_layers(self) -> list[str]:
        """Those in the files that the model has no place for, or only after rearranging them."""
        placed = {name for names in self.parts.values() for name in names}
        return [
            each
            for name, tensor in {**self.floats, **self.origin.strangers}.items()
            if name not in placed
            if (name.endswith(".weight") and tensor.dim() == 2)
            or (".experts." in name and tensor.dim() == 3)
            for each in _with_experts([layer_of(name)])
        ]

    def _names(self) -> dict[str, list[str]]:
        """Each layer that a loader may take for FP8, with its names in the model and in the files.

        Servers go by the second, and to them a router is a linear layer.
        """
        found = {}
        for name, module in self.model.named_modules():
            own = dict(module.named_parameters(recurse=False))
            is_matrix = "weight" in own and own["weight"].dim() == 2
            is_stack = "down_proj" in own or name.endswith(".experts")
            if is_stack or (is_matrix and not isinstance(module, nn.Embedding)):
                stored = (x for key in own for x in self.parts.get(f"{name}.{key}", ()))
                names = [layer_of(x) for x in stored if not x.endswith("bias")]
                found[name] = _with_experts([name, *names])
        return found


def _with_experts(names: list[str]) -> list[str]:
    """Loaders ask for a whole layer of experts, or for its first one, however it is stored."""
    stacks = [found[0] for name in names if (found := re.match(r".*\.experts(?=$|\.\d)", name))]
    firsts = (f"{stack}.0.{part}_proj" for stack in stacks for part in ("gate", "up", "down"))
    return list(dict.fromkeys([*names, *stacks, *firsts]))


def _sides(weight: Stored, names: list[str] | None) -> Iterator[tuple[int, int]]:
    """The N and K of one stored matrix, each with that side of its blocks."""
    *stack, n, k = weight.shape
    n //= max(len(names or ()) // math.prod(stack), 1)
    return zip((n, k), (side or 1 for side in weight.block), strict=True)


def _is_misread(weight: Stored, names: list[str] | None) -> bool:
    """With no GPU, transformers takes all blocks to be equal, and raises only if they cannot be."""
    sides = list(_sides(weight, names))
    is_ragged = any(size > side and size % side for size, side in sides)
    return is_ragged and all(size % -(-size // side) == 0 for size, side in sides)
