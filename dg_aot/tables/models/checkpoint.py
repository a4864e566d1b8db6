"""A model's layers, from the headers of its safetensors files. No weight is read."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from dg_aot.errors import TableError
from dg_aot.formats import MXFP4, NARROW_BLOCK
from dg_aot.tables.models.experts import joined_experts, stacked_experts
from dg_aot.tables.models.layers import HEAD_COUNTS, Layer, Note, starred
from dg_aot.tables.models.roles import is_head_or_router, role_of, tower_of
from dg_aot.tables.models.tokens import INT4, INT4_GROUPS, NVFP4
from dg_aot.tables.reader import Section, read_json

SUFFIXES = (".safetensors", ".safetensors.index.json")
TEXT_PARTS = ("text_config", "llm_config", "language_config")
MAX_HEADER_BYTES = 100 << 20  # the format's own limit is just under this

_FLOATS = ("F8_E4M3", "F8_E5M2", "BF16", "F16", "F32", "F64")
_FOUR_BITS = (
    (MXFP4.name, ("U8", "I8"), ("U8", "F8_E8M0"), (NARROW_BLOCK,)),
    (NVFP4, ("U8",), ("F8_E4M3",), (16,)),
    (INT4, ("I32",), ("BF16", "F16"), INT4_GROUPS),
)
"""Each format's types of values and of scales, and its sizes of groups."""
_PACKED = re.compile(r"\.(weight|qweight|weight_packed)$|_blocks$")
_TABLES_AND_NORMS = re.compile(
    r"(?!.*(proj|patch|mapping)).*(emb|norm|bias|token)|(wte|wpe|shared)$"
)


def checkpoint_in(folder: Path) -> list[Path]:
    """The folder's index, or else its safetensors files."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    for suffix in reversed(SUFFIXES):
        if (folder / f"model{suffix}") in files:
            return [folder / f"model{suffix}"]
    indexes = [path for path in files if path.name.endswith(SUFFIXES[1])]
    return indexes or [path for path in files if path.name.endswith(SUFFIXES[0])]


def checkpoint_layers(
    files: list[Path], config: Section, note: Note, has_int4: bool = False
) -> list[Layer]:
    """`config` is needed only for what shapes do not tell, and may be empty. Nor do they tell
    packed integers of 4 bits from those of 8."""
    matrices: dict[str, list[int]] = {}
    stacks: dict[str, list[int]] = {}
    tensors = {name: (dtype, shape) for name, dtype, shape in _tensors(files)}
    recipes: dict[str, tuple[str, ...]] = {}
    for name, (dtype, shape) in tensors.items():
        found = _unpacked(name, tensors)
        if found and (found[0] != INT4 or has_int4):
            layer = _PACKED.sub("", name)
            (stacks if len(found[1]) == 3 else matrices)[layer] = found[1]
            recipes[layer] = found[:1]
        elif dtype not in _FLOATS:
            if _PACKED.search(name):
                note(f"{starred(name)} is left out: it is stored as {dtype}, not as floats")
        elif len(shape) == 3:
            stacks[name.removesuffix(".weight")] = shape
        elif len(shape) == 2 and name.endswith(".weight"):
            matrices[name.removesuffix(".weight")] = shape

    text = _part(config, *TEXT_PARTS) or config
    towers = {"": text, "audio": _part(config, "audio_config")}
    vision = _part(config, "vision_config")
    # GPT-2's Conv1D stores [K, N], which shows in the layers that widen their input.
    transposed = {
        name.rpartition(".")[0]
        for name, (rows, columns) in matrices.items()
        if name.endswith((".c_attn", ".c_fc")) and rows < columns
    }
    vocabulary = text.values.get("vocab_size")
    layers = []
    for name, shape in matrices.items():
        parent, _, child = name.rpartition(".")
        is_table = _TABLES_AND_NORMS.match(parent.rpartition(".")[2] if child.isdigit() else child)
        is_loose = starred(name) == name and not tower_of(name)
        if is_table or is_head_or_router(name) or (is_loose and shape[0] == vocabulary):
            continue
        n, k = reversed(shape) if parent in transposed else shape
        groups = text.integer("o_groups") if role_of(child) == "o_a" else 1
        layers.append(Layer(name, n, k, _heads(towers.get(tower_of(name), vision)), groups=groups))
    layers += stacked_experts(stacks, text.values.get("hidden_size"))
    return joined_experts([x._replace(recipes=recipes.get(x.name, ())) for x in layers])


def _unpacked(name: str, tensors: dict[str, tuple[str, list[int]]]) -> tuple[str, list[int]] | None:
    """The format and the shape of 4-bit weights, as the type and the count of their scales tell."""
    (dtype, shape), stem = tensors[name], _PACKED.sub("", name)
    if stem == name or any(f"{stem}.weight_{part}" in tensors for part in ("zero_point", "g_idx")):
        return None
    for suffix in "_scales", ".scale", ".weight_scale":
        kind, scales = tensors.get(stem + suffix, ("", []))
        if len(scales) not in (2, 3):
            continue
        *rows, groups = scales
        for format, types, scale_types, sizes in _FOUR_BITS:
            per_element = 8 if dtype == "I32" else 2
            for size in sizes if dtype in types and kind in scale_types else ():
                if shape in ([*scales, size // 2], [*rows, groups * size // per_element]):
                    return format, [*rows, groups * size]
    return None


def _part(config: Section, *keys: str) -> Section | None:
    key = next((key for key in keys if key in config), None)
    return Section(f"{config.place}: {key}", config.get(key)) if key else None


def _heads(config: Section | None) -> int:
    counts = (config.values.get(key) for key in HEAD_COUNTS) if config else ()
    return next((count for count in counts if isinstance(count, int) and count > 0), 0)


def _tensors(files: list[Path]) -> Iterator[tuple[str, str, list[int]]]:
    return (tensor for path in shards_of(files) for tensor in _header(path))


def shards_of(files: list[Path]) -> Iterator[Path]:
    """The safetensors files among `files`, and those that an index among them names."""
    for path in files:
        if path.name.endswith(SUFFIXES[0]):
            yield path
            continue
        index = read_json(path, MAX_HEADER_BYTES)
        places = index.get("weight_map")
        if not isinstance(places, dict):
            index.fail("weight_map must give each tensor's file")
        for name in sorted(set(map(str, places.values()))):
            if not name.isprintable() or not (path.parent / name).is_file():
                index.fail(f"names {name[:100]!r}, which is missing; fetch all the model's files")
            yield path.parent / name


def _header(path: Path) -> list[tuple[str, str, list[int]]]:
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size if size <= MAX_HEADER_BYTES else 0))
        tensors = [
            (name, str(entry["dtype"]), list(entry["shape"]))
            for name, entry in header.items()
            if name != "__metadata__"
        ]
        if all(type(size) is int and size >= 0 for *_, shape in tensors for size in shape):
            return tensors
    except OSError as error:
        raise TableError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise TableError(
        f"{path}: has no valid safetensors header; if it is a Git LFS pointer or was cut short, "
        "fetch it again"
    )
