"""The recipe of each of a model's layers, as its quantisation settings tell it.

A format that dg_aot lacks goes by the checkpoint's name for it, and never takes a default.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from dg_aot.formats import DEFAULT, FORMAT_OF_BLOCK, FORMATS, MXFP4, MXFP8, NARROW_BLOCK
from dg_aot.tables.models.checkpoint import TEXT_PARTS
from dg_aot.tables.models.layers import Layer, Note, starred
from dg_aot.tables.models.quantization import MODELOPT_FILE, blocks_in, suited_block, word
from dg_aot.tables.models.roles import block_and_child, role_of
from dg_aot.tables.models.tokens import (
    INT4,
    NVFP4,
    QUANTISED_INT4,
    declared_among,
    described,
    integer_weights,
    recipe_of,
    weights_of,
    with_floats,
)
from dg_aot.tables.reader import Section, read_json

_FLOATS = "floats"
_IGNORE_KEYS = ("ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")
_FOUR_BITS = {
    "mxfp4": with_floats(MXFP4.name), "gpt_oss_mxfp4": with_floats(MXFP4.name),
    "w4a8_mxfp4_fp8": MXFP4.name, "w4a8_mxfp4_mxfp8": MXFP4.name,
    "nvfp4": with_floats(NVFP4), "w4a16_nvfp4": with_floats(NVFP4),
}  # fmt: skip
_MOST_LAYERS = 1024
_ROUTED = re.compile(r"\bexperts\b")


class _Patterns:
    """Each is the class `Linear`, a regular expression behind `re:`, or whole parts of a dotted
    name, maybe with wildcards. A list may spell out thousands of names."""

    def __init__(self, patterns: list[str]) -> None:
        self._names = set(patterns)
        self._expressions = [re.compile(each[3:]) for each in patterns if each.startswith("re:")]
        self._globs = [f"*.{each}.*" for each in patterns if "*" in each and each[:3] != "re:"]
        self.names_the_class = "Linear" in self._names

    def match(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[a:b]) for a, b in combinations(range(len(parts) + 1), 2))
        return (
            self.names_the_class
            or not self._names.isdisjoint(runs)
            or any(expression.match(name) for expression in self._expressions)
            or any(fnmatchcase(f".{name}.", glob) for glob in self._globs)
        )


_NONE, _ALL = _Patterns([]), _Patterns(["Linear"])


class _Scheme(NamedTuple):
    """One set of settings. The first of these that speaks of a layer gives its formats."""

    experts: str
    """The format of the routed experts, where the settings name that by itself."""
    by_kind: Mapping[tuple[str, ...], list[str]]
    ignored: _Patterns = _NONE
    by_target: Sequence[tuple[_Patterns, str]] = ()

    @property
    def formats(self) -> list[str]:
        listed = (name for names in self.by_kind.values() for name in names)
        found = [self.experts, *listed, *(name for _, name in self.by_target)]
        return [name for name in dict.fromkeys(found) if name]

    def formats_of(self, layer: Layer, depth: int) -> list[str]:
        if self.experts and _ROUTED.search(layer.name):
            return [self.experts]
        if self.by_kind:
            return self.by_kind.get(_kind(layer.name), [])
        found = []
        for names in _spellings(layer, depth):
            if not any(map(self.ignored.match, names)):
                found += [
                    name for targets, name in self.by_target if any(map(targets.match, names))
                ][:1]
        return list(dict.fromkeys(found))


class Declared(NamedTuple):
    """What a model's configs say of its weights."""

    schemes: list[_Scheme]
    depth: int
    dtype: str

    @property
    def formats(self) -> list[str]:
        return list(dict.fromkeys(name for scheme in self.schemes for name in scheme.formats))

    def formats_of(self, layer: Layer) -> list[str]:
        """Empty for a layer in floats. Its tensors, where they were read, go ahead of settings."""
        if layer.recipes:
            return [declared_among(layer.recipes[0], self.formats)]
        found = (name for each in self.schemes for name in each.formats_of(layer, self.depth))
        return list(dict.fromkeys(found))


def declared_in(config: Section, path: Path | None = None) -> Declared:
    """`path` is that of the config, which may have ModelOpt's file beside it."""
    sections = [config.values, *(config.values.get(key) for key in TEXT_PARTS)]
    parts = [part for part in sections if isinstance(part, dict)]
    found = [part.get("quantization_config") for part in parts]
    if path and (modelopt := (path if path.is_dir() else path.parent) / MODELOPT_FILE).is_file():
        found.append(read_json(modelopt).values.get("quantization"))
    expert_dtype = next((word(p["expert_dtype"]) for p in parts if p.get("expert_dtype")), "fp8")
    settings = (Section(config.place, each).values for each in found if isinstance(each, dict))
    try:
        schemes = [_scheme(each, expert_dtype) for each in settings]
    except re.error as error:
        config.fail(
            f"{error.pattern!r:.100} is no regular expression ({error}); correct it in the "
            "quantisation settings"
        )
    depth = next(
        (n for p in parts if isinstance(n := p.get("num_hidden_layers"), int)), _MOST_LAYERS
    )
    dtypes = [word(part.get(key)) for part in parts for key in ("dtype", "torch_dtype")]
    dtype = "float16" if "float16" in dtypes and "bfloat16" not in dtypes else "bfloat16"
    return Declared(schemes, min(max(depth, 1), _MOST_LAYERS), dtype)


def declared_formats(config: Section) -> list[str]:
    return declared_in(config).formats


def with_recipes(
    layers: list[Layer], config: Section, path: Path, fused: bool, note: Note
) -> list[Layer]:
    """A float model gets the recipe that `convert` would give it. A layer with none is left out."""
    declared = declared_in(config, path)
    # A spare entry costs little, so an FP8 checkpoint's recipes go to all of its layers.
    everywhere = tuple(dict.fromkeys(map(weights_of, declared.formats))) or (DEFAULT,)
    is_uniform = all(map(_is_plain, everywhere))

    def recipe_for(name: str) -> str | None:
        if _is_plain(weights := weights_of(name)):
            return weights
        if weights == MXFP8.name and not fused:  # `convert` multiplies it as it is stored
            return "1x32"
        return recipe_of(name, declared.dtype)

    if not (declared.formats or fused):
        block = suited_block((x.experts or 1, x.n, x.k) for x in layers)
        everywhere = (FORMAT_OF_BLOCK[block].name,)

    def recipes_of(layer: Layer) -> tuple[str, ...]:
        if is_uniform and not layer.recipes:
            return everywhere
        own = {name: recipe_for(name) for name in declared.formats_of(layer) or [_FLOATS]}
        for name in (name for name, recipe in own.items() if not recipe):
            why = "" if name == _FLOATS else ", which dg_aot has no recipe for"
            note(f"{starred(layer.name)} is left out: it is stored as {described(name)[:60]}{why}")
        return tuple(dict.fromkeys(filter(None, own.values())))

    return [layer._replace(recipes=recipes_of(layer)) for layer in layers]


def _is_plain(name: str) -> bool:
    return name in FORMATS and not FORMATS[name].is_prepared


def _scheme(settings: Mapping[str, Any], expert_dtype: str) -> _Scheme:
    experts = {"fp4": MXFP4.name, "fp8": ""}.get(expert_dtype, expert_dtype)
    if word(settings.get("routed_experts_quant_method")) == MXFP4.name:  # as SGLang spells it
        experts = MXFP4.name
    if settings.get("moe_quant_algo"):
        experts = _named(settings["moe_quant_algo"])
    ignored = _Patterns([name for key in _IGNORE_KEYS for name in _texts(settings.get(key))])
    by_kind: dict[tuple[str, ...], list[str]] = {}
    for name, own in _entries(settings.get("quantized_layers")):
        by_kind.setdefault(_kind(name), []).append(_named(own.get("quant_algo")))
    if by_kind:
        return _Scheme(experts, {k: list(dict.fromkeys(v)) for k, v in by_kind.items()})
    algorithm, method = settings.get("quant_algo"), word(settings.get("quant_method"))
    groups = [own for _, own in _entries(settings.get("config_groups")) if own.get("weights")]
    if groups and not algorithm:
        by_target = [
            (_Patterns(_texts(own.get("targets")) or ["Linear"]), _of_group(own)) for own in groups
        ]
        # A group that names layers goes ahead of one that names their class.
        return _Scheme(experts, {}, ignored, sorted(by_target, key=lambda x: x[0].names_the_class))
    if "mxfp4" in method and method in _FOUR_BITS:  # gpt-oss's loaders take only the experts so
        return _Scheme(_FOUR_BITS[method], {})
    if blocks := blocks_in(settings):
        return _Scheme(experts, {}, ignored, [(_ALL, _of_block(blocks[0]))])
    # These two also describe a model that has only its KV cache quantised.
    is_float = not algorithm and method in ("none", "modelopt", "compressed-tensors")
    return _Scheme(experts, {}, ignored, [] if is_float else [(_ALL, _named(algorithm or method))])


def _named(algorithm: object) -> str:
    if blocks := blocks_in({"quant_algo": algorithm}):
        return _of_block(blocks[0])
    return _FOUR_BITS.get(word(algorithm)) or word(algorithm).upper()


def _of_block(block: tuple[Any, ...]) -> str:
    if block == (1, NARROW_BLOCK):
        return MXFP8.name
    if block in FORMAT_OF_BLOCK:
        return FORMAT_OF_BLOCK[block].name
    return f"FP8 in {'×'.join(map(str, block))} blocks"


def _of_group(group: Mapping[str, Any]) -> str:
    """A group of compressed-tensors."""
    weights = group["weights"] if isinstance(group["weights"], Mapping) else {}
    tokens = group.get("input_activations")
    tokens = tokens if isinstance(tokens, Mapping) else {}
    has_fp8 = (word(tokens.get("type")), word(tokens.get("num_bits", 8))) == ("float", "8")
    kind, bits = word(weights.get("type", "int")), word(weights.get("num_bits", 8))
    size = word(weights.get("group_size"))
    if blocks := blocks_in({"config_groups": {"": group}}):
        has_e8m0 = word(weights.get("scale_dtype")).endswith("uint8")
        name = "1x32" if blocks[0] == (1, NARROW_BLOCK) and not has_e8m0 else _of_block(blocks[0])
    elif (kind, bits) == ("float", "4"):  # Hopper has no 4-bit tokens
        name = {"32": MXFP4.name, "16": NVFP4}.get(size, "FP4")
    elif kind == "int":
        is_symmetric, order = weights.get("symmetric", True), weights.get("actorder")
        name = integer_weights(bits, is_symmetric, size.isdecimal() and int(size[:9]), order)
        name = QUANTISED_INT4 if tokens and name == INT4 else name
    else:
        name = f"{kind}{bits}".upper()
    return name if has_fp8 or name != name.lower() else with_floats(name)


def _entries(value: object) -> list[tuple[str, Mapping[str, Any]]]:
    items = value.items() if isinstance(value, Mapping) else ()
    return [(str(name), own) for name, own in items if isinstance(own, Mapping)]


def _texts(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list) else [value]) if each]


def _kind(name: str) -> tuple[str, ...]:
    """What a layer is, under any of the names that checkpoints and transformers give it."""
    if _ROUTED.search(name):
        return ("experts",)
    block, child = block_and_child(name)
    role = role_of(child)
    return ("shared" * ("shared" in block), "gate" if role == "gate_up" else role)


def _spellings(layer: Layer, depth: int) -> Iterator[list[str]]:
    """For each layer of the model that this one stands for, the names that settings may use."""
    names = [layer.name]
    if layer.experts:
        block, child = block_and_child(layer.name)
        names.append(f"{block}.0.{child.replace('gate_up', 'gate')}")
    if layer.name.startswith(("self_attn.", "mlp.")):
        yield from ([f"model.layers.{index}.{name}" for name in names] for index in range(depth))
    else:
        yield names
