"""Tuned tables: the winning config of each step of M, on one model of GPU."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dg_aot.activity import warn_once
from dg_aot.errors import InputValueError, TableError
from dg_aot.formats import DEFAULT
from dg_aot.gpus import Gpu
from dg_aot.matmul.problem import Signature, bucket_of, step_tops, top_of
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.space import suits
from dg_aot.sizes import ceil_div
from dg_aot.tables.reader import MAX_FILE_BYTES, Section, quoted, read_toml
from dg_aot.tables.shapes import (
    Shape,
    format_table,
    kernels_recipe,
    merged,
    operation_and_sizes,
    recipe_in,
    shapes_in,
    toml_files,
)

VERSION = 1
_MAX_BYTES = 16 << 20  # a shape takes up to 47 lines here


class TunedTable(NamedTuple):
    gpu: Gpu
    configs: dict[Signature, Config]


class Tables(NamedTuple):
    shapes: list[Shape]
    tuned: list[TunedTable]
    is_shipped: bool = False
    """Whether these are the project's own, whose untuned steps add no kernel to the wheel."""

    def signatures(self) -> list[Signature]:
        return list(dict.fromkeys(s for shape in self.shapes for s in shape.signatures()))

    def steps(self) -> list[Signature]:
        return [step for signature in self.signatures() for step in signature.steps()]


def read_tables(paths: Iterable[Path]) -> Tables:
    """Reads files of both kinds, or folders of them, and the `tuned` folder beside them.

    Where two tuned tables differ, one that is named beats one that is found beside, and otherwise
    the later one wins.
    """
    shapes: list[Shape] = []
    named: list[TunedTable] = []
    found: list[TunedTable] = []
    beside: list[Path] = []

    def read(file: Path, tables: list[TunedTable]) -> None:
        if _is_tuned(file):
            tables.append(read_tuned(file))
            return
        document = read_toml(file)
        shapes.extend(shapes_in(document))
        for entry in document.entries("tuned"):
            entry.allow("gpu", "sms", "shape")
            tables.append(_tuned_in(entry))

    for path in paths:
        is_folder = os.path.isdir(path)
        files = toml_files(path) if is_folder else [path]
        if not files:
            raise TableError(f"{path}: holds no .toml file")
        for file in files:
            read(file, named)
        nearby = _tuned_folder(path if is_folder else path.parent)
        beside += [file for file in nearby if is_folder or _is_tuned(file)]
    for file in reversed(dict.fromkeys(reversed(beside))):  # each once, at its last place
        read(file, found)
    tuned: dict[Gpu, dict[Signature, Config]] = {}
    for gpu, configs in found + named:
        tuned.setdefault(gpu, {}).update(configs)
    return Tables(merged(shapes), [TunedTable(*item) for item in tuned.items()])


def _tuned_folder(parent: Path) -> list[Path]:
    try:
        return toml_files(parent / "tuned") if os.path.isdir(parent / "tuned") else []
    except TableError as error:
        warn_once(str(error), f"{error}; going on without its tuning results")
        return []


def _is_tuned(path: Path) -> bool:
    """Looks only at the file's head, so that a shape table over its limit is never parsed."""
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            head = file.read(MAX_FILE_BYTES).replace(b"\r", b"\n")
    except OSError:
        return False
    top = re.split(rb"(?m)^[ \t]*\[\[", head, maxsplit=1)[0]
    return bool(re.search(rb"(?im)^[^\w#\n]*(gpu|sms)[^\w\n]*=", top))


def read_tuned(path: Path) -> TunedTable:
    document = read_toml(path, _MAX_BYTES)
    document.allow("version", "gpu", "sms", "shape")
    document.require_version(VERSION)
    return _tuned_in(document)


def _tuned_in(document: Section) -> TunedTable:
    table = TunedTable(Gpu(" ".join(document.text("gpu").split()), document.integer("sms")), {})
    for entry in document.entries("shape"):
        entry.allow("op", "n", "k", "recipe", "m", "step")
        op, n, k = operation_and_sizes(entry)
        op, recipe = recipe_in(entry, op, k)
        shape = Signature(op, n, k, 0, kernels_recipe(op, recipe))
        for rows, config in _picks(entry, "m", shape):
            table.configs.update(dict.fromkeys(shape._replace(m_bucket=rows).steps(), config))
        for rows, config in _picks(entry, "step", shape) if "step" in entry else ():
            step = shape._replace(m_bucket=top_of(rows, step_tops(op)))
            if step not in table.configs:
                entry.fail(f"step.{rows} refines m.{bucket_of(rows)}, which is missing; add it")
            table.configs[step] = config
    return table


def _picks(entry: Section, key: str, shape: Signature) -> Iterator[tuple[int, Config]]:
    picks = Section(f"{entry.place}: {key}", entry.get(key))
    for rows in picks.values:
        try:
            config = Config.parse(picks.text(rows).strip().lower())
        except InputValueError as error:
            picks.fail(str(error))
        if config.format.name != shape.recipe:
            picks.fail(f"config {config} is not for the recipe {shape.recipe}; tune again")
        if not suits(config, shape):
            picks.fail(f"config {config} cannot run the {shape.op} operation at this n; tune again")
        if config.split_k > (blocks := ceil_div(shape.k, config.format.tile_k)):
            picks.fail(f"config {config} splits K, but K has only {blocks} blocks; tune again")
        yield picks.as_integer(key, rows), config


def format_tuned(table: TunedTable) -> str:
    return f"version = {VERSION}\n{_body(table, 'shape')}"


def format_tables(tables: Tables) -> str:
    """One shape table that carries the tuned tables too."""
    sections = (f"\n[[tuned]]\n{_body(table, 'tuned.shape')}" for table in tables.tuned)
    return format_table(tables.shapes) + "".join(sections)


def _body(table: TunedTable, heading: str) -> str:
    lines = [f"gpu = {quoted(table.gpu.name)}", f"sms = {table.gpu.sms}"]
    ordered = sorted(table.configs, key=lambda step: step.order)
    for (op, n, k, recipe), steps in itertools.groupby(ordered, lambda step: step.without_m):
        lines += ["", f"[[{heading}]]", f'op = "{op}"', f"n = {n}", f"k = {k}"]
        lines += [f'recipe = "{recipe}"'] * (recipe != DEFAULT)
        for step in steps:
            config = table.configs[step]
            if step == step.bucket:
                lines.append(f'm.{step.m_bucket} = "{config}"')
            elif config != table.configs.get(step.bucket, config):
                lines.append(f'step.{step.m_bucket} = "{config}"')
    return "\n".join(lines) + "\n"


def file_name(gpu: Gpu) -> str:
    words = re.findall(r"[a-z0-9]+", gpu.name.lower().removeprefix("nvidia"))
    return "-".join([*words, f"{gpu.sms}sm"]) + ".toml"
