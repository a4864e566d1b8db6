"""A checkpoint's `quantization_config`: what it asks of a loader, and how it lists float layers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import translate
from typing import Any

import torch

from dg_aot.checkpoints.scales import INPUT_SCALES, SCALES
from dg_aot.checkpoints.spelling import Form, Slot
from dg_aot.dispatch.operands import FP8
from dg_aot.errors import UnsupportedError
from dg_aot.formats import NARROW_BLOCK, PER_ROW, PER_TENSOR, WEIGHT_BLOCKS, Block
from dg_aot.tables.models.quantization import blocks_in, word

WIDENED = "dg_aot_requantize"
"""It lists the FP8 layers that had to be saved in float."""
WIDENED_SCALES = "dg_aot_scales"
"""It has the FP32 scales, in Base64, of those whose floats would give them other ones."""
LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")

_METHODS = re.compile(r"none|fp8|mxfp8|fbgemm_fp8|mxfp4|compressed-tensors|modelopt(_\w+)?")
_ALGORITHMS = re.compile(
    r"none|mixed_precision|fp8(_per_channel_per_token|_pb_wo)?|mxfp8|(w4a16_)?(nv|mx)fp4"
    r"|w4a8_(nv|mx)fp4_(mx)?fp8"
)
_OF_THE_FORMAT = (
    *LISTS, WIDENED, WIDENED_SCALES, "quant_method", "quant_algo", "config_groups", "format",
    "quantization_status", "weight_block_size", "activation_scheme", "scale_fmt", "group_size",
    "global_compression_ratio", "producer", "version", "quantized_layers",
)  # fmt: skip
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_DATA = Slot("{name}", FP8)
_LATER_EXPERT = re.compile(r"(.*\.experts)\.[1-9]")

Settings = Mapping[str, Any]


class Written(dict[str, Any]):
    """A `quantization_config` that saving left on the model. It asks nothing of `convert`."""


def settings_of(model: Any) -> dict[str, Any]:
    """The model's `quantization_config`, as a dict."""
    config = getattr(model, "config", None)
    for holder in config, getattr(config, "text_config", None):
        settings = getattr(holder, "quantization_config", None)
        if settings and not isinstance(settings, Written):
            settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
            return dict(settings if isinstance(settings, dict) else vars(settings))
    return {}


def format_name(settings: Settings) -> str:
    names = (settings.get(name) for name in ("quant_method", "quant_algo"))
    words = [str(getattr(name, "value", name))[:60] for name in names if name]
    return " ".join(words) or "no quantization_config"


def is_known(settings: Settings) -> bool:
    """If so, the tensors' own types and shapes tell the rest."""
    mixed = _mappings(settings.get("quantized_layers"))
    algorithms = [each.get("quant_algo") for each in (settings, *mixed)]
    return bool(_METHODS.fullmatch(word(settings.get("quant_method")))) and all(
        _ALGORITHMS.fullmatch(word(each)) for each in algorithms
    )


def check_maths(settings: Settings) -> None:
    """Raises for a setting without which the stored weights give other results."""
    transforms = _mappings((settings.get("transform_config") or {}).get("config_groups"))
    places = (str(at.get("location")) for each in transforms for at in each.get("apply", ()))
    groups = _mappings(settings.get("config_groups"))
    sparsity = settings.get("sparsity_config") or {}
    found = {
        "transform_config": any(not place.startswith("weight_") for place in places),
        "sparsity_config": sparsity.get("format", "dense") != "dense",
        "output_activations": any(each.get("output_activations") for each in groups),
        "pre_quant_scale": settings.get("pre_quant_scale"),
        "has_zero_point": settings.get("has_zero_point"),
    }
    if name := next((name for name, is_set in found.items() if is_set), None):
        raise UnsupportedError(
            f"the checkpoint's {name} changes what its layers compute, and dg_aot does not apply "
            "it; use a checkpoint that was quantised without it"
        )


def four_bit_activations(settings: Settings) -> str:
    """FP8 where the checkpoint asks for it. Hopper has no FP4, so such activations stay floats."""
    groups = _mappings(settings.get("config_groups"))
    inputs = [
        each.get("input_activations") or {}
        for each in groups
        if word((each.get("weights") or {}).get("num_bits")) == "4"
    ]
    is_fp8 = bool(inputs) and all(
        (word(each.get("type")), word(each.get("num_bits"))) == ("float", "8") for each in inputs
    )
    is_fp8 |= word(settings.get("quant_method")) == "fp8"  # DeepSeek-V4
    return "fp8" if is_fp8 or word(settings.get("quant_algo")).startswith("w4a8") else "float"


def named_block(settings: Settings) -> Block | None:
    return next((each for each in blocks_in(settings) if each in WEIGHT_BLOCKS), None)


def usual_form(block: Block, pow2_scales: bool, is_static: bool) -> tuple[Form, dict[str, Any]]:
    """For FP8 weights that come from no checkpoint: what transformers and the servers both load."""
    if block in (PER_ROW, PER_TENSOR):
        return compressed_form(block, False, is_static)
    is_mx = pow2_scales and block == (1, NARROW_BLOCK)
    settings: dict[str, Any] = {"quant_method": "mxfp8" if is_mx else "fp8", "fmt": "e4m3"}
    settings |= {"activation_scheme": "dynamic", "weight_block_size": list(block)}
    settings |= {"scale_fmt": "ue8m0"} if pow2_scales else {}
    scale = Slot(SCALES[0], torch.uint8 if is_mx else torch.float32)
    return Form(block, None, _DATA, scale), settings


def compressed_form(
    block: Block, pow2_scales: bool, is_static: bool = False
) -> tuple[Form, dict[str, Any]]:
    """The same, as compressed-tensors has it."""
    weights: dict[str, Any] = {"strategy": "channel" if block == PER_ROW else "tensor"}
    # vLLM's experts need both operands to be scaled alike.
    is_by_token = block == PER_ROW and not is_static
    inputs: dict[str, Any] = {"strategy": "token" if is_by_token else "tensor"}
    if block[1]:
        weights = {"strategy": "block", "block_structure": list(block)}
        inputs = {"strategy": "group", "group_size": block[1]}
    group = {
        "targets": ["Linear"],
        "weights": _FLOAT8 | weights | {"dynamic": False},
        "input_activations": _FLOAT8 | inputs | {"dynamic": not is_static},
    }
    settings: dict[str, Any] = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    settings |= {"quantization_status": "compressed", "config_groups": {"group_0": group}}
    settings |= {"scale_fmt": "ue8m0"} if pow2_scales else {}
    scale = Slot(SCALES[1], torch.float32, (1,) if block == PER_TENSOR else None)
    others = {INPUT_SCALES[0]: torch.ones(1, device="cpu")} if is_static else {}
    return Form(block, None, _DATA, scale, (others,)), settings


def beyond_the_format(settings: Settings) -> dict[str, Any]:
    """The settings that still hold when the weights are written in another form."""
    return {key: value for key, value in settings.items() if key not in _OF_THE_FORMAT}


def list_float_layers(settings: dict[str, Any], names: list[str], usual_key: str = "") -> None:
    """Adds `names` to its lists of the layers that are not quantised."""
    has_ignore = settings.get("quant_method") in ("compressed-tensors", "modelopt")
    usual_key = usual_key or ("ignore" if has_ignore else "modules_to_not_convert")
    if settings.get("quant_method") == "compressed-tensors":  # vLLM renames gpt-oss's `down_proj`
        names = names + [rf"re:{re.escape(x)}\." for x in names if x.endswith(".experts")]
    for key in {usual_key, *(key for key in LISTS if settings.get(key))} if names else ():
        # transformers tries each name of its own list on each layer, as a regular expression.
        new = _without_later_experts(names) if key == LISTS[0] else names
        settings[key] = list(dict.fromkeys([*_texts(settings.get(key)), *new]))


def _without_later_experts(names: list[str]) -> list[str]:
    listed = set(names)
    return [x for x in names if not ((found := _LATER_EXPERT.match(x)) and found[1] in listed)]


class Patterns:
    """Runs of whole parts of a dotted name, shell patterns and regular expressions."""

    def __init__(self, *lists: Any) -> None:
        self._plain: set[str] = set()
        self._expressions: list[re.Pattern[str]] = []
        for text in (text for each in lists for text in _texts(each)):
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


def _texts(listed: Any) -> list[str]:
    return [listed] if isinstance(listed, str) else list(map(str, listed or ()))


def _mappings(value: object) -> list[Settings]:
    values = value.values() if isinstance(value, Mapping) else ()
    return [each for each in values if isinstance(each, Mapping)]
