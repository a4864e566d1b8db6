"""A model's GEMMs, as servers fuse and shard them: the choice of a source for its layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from dg_aot.activity import log
from dg_aot.errors import TableError, UnsupportedError
from dg_aot.tables.models.checkpoint import SUFFIXES, TEXT_PARTS, checkpoint_in, checkpoint_layers
from dg_aot.tables.models.families import MULTIMODAL, family_layers, family_of
from dg_aot.tables.models.layers import Layer, Note
from dg_aot.tables.models.recipes import declared_formats, with_recipes
from dg_aot.tables.models.sharding import Sharding
from dg_aot.tables.models.tokens import INT4, with_floats
from dg_aot.tables.reader import Section, read_json
from dg_aot.tables.shapes import Shape, merged

Builder = Callable[[Section, bool, Note], list[Layer]]
"""Builds a config's model, for a fused table or not. Raises `UnsupportedError` if it cannot."""

_TOWER_PARTS = ("vision_config", "audio_config", "visual")


def model_shapes(
    path: Path,
    tps: Iterable[int],
    ep: int = 1,
    *,
    fused: bool = True,
    build: Builder | None = None,
    note: Note = log.warning,
) -> list[Shape]:
    """`path` is a `config.json`, a safetensors file or index, or their folder."""
    notes: list[str] = []
    place, config, layers = model_layers(path, fused, build, notes.append)
    layers = with_recipes(layers, config, path, fused, notes.append)
    recipes = dict.fromkeys(recipe for layer in layers for recipe in layer.recipes)
    shardings = (
        Sharding(place, tp, ep, fused, notes.append, recipe, pads_shards(config))
        for tp in tps
        for recipe in recipes
    )
    shapes = merged(shape for sharding in shardings for shape in sharding.shapes(layers))
    for text in dict.fromkeys(notes):
        note(text)
    if not shapes:
        raise TableError(f"{place}: the model has no layer that dg_aot can run")
    return shapes


def pads_shards(config: Section) -> bool:
    """Whether the servers give each rank whole groups of the experts, with zeros at the end."""
    return config.values.get("model_type") == "gpt_oss"


def model_layers(
    path: Path, fused: bool, build: Builder | None, note: Note
) -> tuple[str, Section, list[Layer]]:
    """The place for errors, the config, and the layers."""
    folder = path if path.is_dir() else path.parent
    standard = folder / "config.json"
    files = [path] if path.name.endswith(SUFFIXES) and path != folder else []
    if path == folder and not standard.exists():
        files = checkpoint_in(folder)
    if files:
        config = read_json(standard) if standard.exists() else Section(str(standard), {})
        return str(path), config, _from_files(files, config, note)
    config = read_json(standard if path == folder else path)
    return config.place, config, _from_config(config, folder, fused, build, note)


def _from_files(files: list[Path], config: Section, note: Note) -> list[Layer]:
    return checkpoint_layers(files, config, note, with_floats(INT4) in declared_formats(config))


def _from_config(
    config: Section, folder: Path, fused: bool, build: Builder | None, note: Note
) -> list[Layer]:
    key = next((key for key in TEXT_PARTS if key in config), None)
    text = Section(f"{config.place}: {key}", config.get(key)) if key else config
    name = _architecture(config)
    family = family_of(_architecture(text) or name)
    has_tower = bool(key and name) or any(part in config for part in _TOWER_PARTS)
    has_tower |= family_of(name) in MULTIMODAL and not name.endswith("_text")
    if family and not has_tower:
        return family_layers(text, family)

    # The sources that know every layer come first, and then those of the language model alone.
    why = "transformers is not installed"
    if build and name:
        try:
            return build(config, fused, note)
        except UnsupportedError as error:
            why = str(error)
    if files := checkpoint_in(folder):
        note(f"the layers are those of the safetensors files, since {why}")
        return _from_files(files, config, note)
    remedy = "install a transformers that builds it, or put its safetensors files beside the config"
    if has_tower:
        note(f"only the language model is listed, since {why}; for the rest, {remedy}")
    if family:
        return family_layers(text, family)
    if build and key and _architecture(text):
        try:
            return build(text, fused, note)
        except UnsupportedError as error:
            why = str(error)
    if not name and not _architecture(text):
        text.fail("'model_type' is missing")
    name = name or _architecture(text)
    config.fail(
        f"the architecture {name[:60]!r} is unknown to dg_aot itself, and {why}; check the "
        f"config, {remedy}"
    )


def _architecture(config: Section) -> str:
    """Its model type or its class, or nothing."""
    if "model_type" in config or "architectures" not in config:
        return config.text("model_type", "").strip()
    listed = config.get("architectures")
    return str(listed[0] if isinstance(listed, list) and listed else listed)
