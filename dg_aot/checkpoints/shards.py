"""Reads a folder's safetensors files, and writes one, a piece at a time."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dg_aot.errors import InputValueError, TableError
from dg_aot.tables.models.checkpoint import checkpoint_in, shards_of

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip
_BITS = {"BOOL": 8, "BF16": 16}  # the other types' names have their bits after the first letter


class Entry(NamedTuple):
    """A tensor as a file's header describes it."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def value_bits(self) -> int:
        return _BITS.get(self.dtype) or int(self.dtype[1:].partition("_")[0])

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.value_bits // 8

    def blank(self) -> Tensor:
        """On the meta device. A type that no weight or scale has comes as bytes."""
        shape = (*self.shape[:-1], self.shape[-1] // 2) if self.dtype == "F4" else self.shape
        return torch.empty(shape, dtype=_DTYPES.get(self.dtype, torch.uint8), device="meta")


class Source:
    """The tensors of a folder. It keeps no file open, since mapped pages count as memory."""

    def __init__(self, folder: Path, listing: list[Path] | None = None) -> None:
        """`listing` has an index or the shards, where the folder holds several checkpoints."""
        self.folder, listing = folder, listing or _listing(folder)
        headers = {path: _header(path) for path in shards_of(listing)}
        self.shards = {path: entries for path, (entries, _) in headers.items()}
        self.metadata = {path: metadata for path, (_, metadata) in headers.items()}
        self.files = {*listing, *self.shards}
        self.paths: dict[str, Path] = {}
        self._starts: dict[str, int] = {}
        for path, entries in self.shards.items():
            start = path.stat().st_size  # the format has no gaps between tensors, or behind them
            for name, entry in reversed(entries.items()):
                self._starts[name] = start = start - entry.size_bytes
            for name in entries:
                if (first := self.paths.setdefault(name, path)) != path:
                    raise InputValueError(f"{name} is in both {first} and {path}; remove one file")
        if not self.paths:
            raise InputValueError(
                f"{folder} has no tensor in a safetensors file; save the model with save_pretrained"
            )
        self.entries = {name: self.shards[path][name] for name, path in self.paths.items()}

    def read(self, name: str) -> Tensor:
        return self.read_all([name])[name]

    def read_all(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The tensors are mapped, so they take memory only once they are used."""
        tensors: dict[str, Tensor] = {}
        for path, own in groupby(sorted(names, key=self.paths.__getitem__), self.paths.get):
            with safe_open(path, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in own}
        return tensors

    def pieces(self, name: str, count: int, values: range | None = None) -> Iterator[Tensor]:
        """A tensor's values in order, or these of them, `count` at a time. Nothing is mapped.

        A type that no weight has comes as bytes.
        """
        entry = self.entries[name]
        dtype = _DTYPES.get(entry.dtype, torch.uint8)
        values = values or range(entry.size_bytes // dtype.itemsize)
        with self.paths[name].open("rb") as file:
            file.seek(self._starts[name] + values.start * dtype.itemsize)
            for start in values[::count]:
                piece = torch.empty(min(count, values.stop - start), dtype=dtype, device="cpu")
                if file.readinto(piece.view(torch.uint8).numpy().data) != piece.nbytes:
                    raise InputValueError(f"{file.name} was cut short meanwhile; fetch it again")
                yield piece


def _listing(folder: Path) -> list[Path]:
    """Saving one file over shards leaves their index, and saving shards leaves that file."""
    single, listing = folder / SINGLE, checkpoint_in(folder)
    for path in listing:
        numbered = re.search(r"-\d+-of-(\d+)\.safetensors$", path.name)
        if numbered and len(listing) < int(numbered[1]):
            raise InputValueError(
                f"{folder} has {len(listing)} of {int(numbered[1])} shards, and no index; fetch "
                "all the model's files"
            )
    if not single.exists() or listing == [single]:
        return listing
    try:
        shards = list(shards_of(listing))
    except TableError:
        return [single]
    if single not in shards:
        raise InputValueError(
            f"{folder} holds two checkpoints: transformers loads {SINGLE}, and vLLM those files "
            f"that {INDEX} names; remove the stale one"
        )
    return listing


def _header(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors in the file's order, and its metadata. It may be too large to map."""
    try:
        with safe_open(path, "pt", backend="pread") as file:
            parts = {name: file.get_slice(name) for name in file.offset_keys()}
            entries = {n: Entry(p.get_dtype(), tuple(p.get_shape())) for n, p in parts.items()}
            return entries, dict(sorted((file.metadata() or {}).items()))
    except SafetensorError as error:
        raise InputValueError(
            f"{path} is cut short or no safetensors file ({error}); fetch it again"
        ) from None


def write_shard(
    path: Path,
    entries: Mapping[str, Entry],
    pieces: Iterable[tuple[str, Tensor]],
    metadata: Mapping[str, str],
) -> None:
    """Each piece continues its tensor. safetensors' own writer needs them all in memory."""
    starts, end = {}, 0
    for name in sorted(entries, key=lambda name: -entries[name].value_bits):  # so each is aligned
        starts[name], end = end, end + entries[name].size_bytes
    header = {
        name: {**entry._asdict(), "data_offsets": (starts[name], starts[name] + entry.size_bytes)}
        for name, entry in entries.items()
    }
    text = json.dumps({"__metadata__": {"format": "pt", **metadata}, **header}).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, piece in pieces:
            file.seek(8 + len(text) + starts[name])
            starts[name] += file.write(piece.reshape(-1).view(torch.uint8).numpy().data)
        assert all(starts[name] == header[name]["data_offsets"][1] for name in entries)
        file.flush()
        os.fsync(file.fileno())
