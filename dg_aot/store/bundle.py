"""The kernels inside the wheel: a cubin for each architecture and name, and an index.

The index is written and read by one release, so its form is free to change.
"""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from dg_aot.activity import warn_once
from dg_aot.compiler.discovery import Tool
from dg_aot.compiler.own_source import IN_CHECKOUT, PACKAGE
from dg_aot.compiler.source import Compiled, Resources, Source, digest
from dg_aot.errors import BundleError

_VERSION = 3
_FOLDER = PACKAGE / "_bundle"
_INDEX = "index.json"
_REINSTALL = "reinstall dg_aot (pip install --force-reinstall --no-deps, with its wheel)"


class Embedded(NamedTuple):
    arch: str
    name: str
    sha256: str
    source_digest: str
    resources: Resources
    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / f"{self.name}.{self.arch}.cubin"

    def is_made_from(self, source: Source) -> bool:
        return self.source_digest == digest(source)

    def read(self) -> bytes:
        cubin = _read(self.path)
        if _sha256(cubin) != self.sha256:
            raise BundleError(f"the embedded kernel {self.path} is damaged; {_REINSTALL}")
        return cubin


class Bundle:
    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.identity: str = index.get("identity", "none")
        self.compiler: str = index.get("compiler", "none")
        self.cuda_major: int = index.get("cuda_major", 0)
        self.tables: list[Any] = index.get("tables", [])
        """As `write_bundle` was given them."""
        self.kernels = {
            (arch, name): Embedded(arch, name, sha256, made_from, Resources(*resources), folder)
            for arch, name, sha256, made_from, resources in index.get("kernels", ())
        }

    @classmethod
    def open(cls, folder: Path) -> Bundle:
        header, _, text = _read(folder / _INDEX).partition(b"\n")
        if header != _header(text):
            raise BundleError(f"{folder / _INDEX} is damaged; {_REINSTALL}")
        return cls(folder, json.loads(text[len('"index": ') : -1]))


def write_bundle(
    folder: Path,
    built: Iterable[tuple[str, Source, Compiled]],
    tool: Tool,
    identity: str,
    tables: list[Any],
) -> None:
    """Replaces `folder`."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    kernels = []
    for name, source, compiled in built:
        entry = source.arch, name, _sha256(compiled.cubin), digest(source), compiled.resources()
        Embedded(*entry, folder).path.write_bytes(compiled.cubin)
        kernels.append(entry)
    about = {"identity": identity, "compiler": str(tool), "cuda_major": tool.version[0]}
    index = json.dumps(about | {"kernels": kernels, "tables": tables}, separators=(",", ":"))
    text = f'"index": {index}}}'.encode()
    (folder / _INDEX).write_bytes(_header(text) + b"\n" + text)


@cache
def embedded_bundle() -> Bundle:
    if not IN_CHECKOUT:
        return Bundle.open(_FOLDER)
    with suppress(BundleError):
        return Bundle.open(_FOLDER)
    warn_of_unbuilt_kernels()
    return Bundle(_FOLDER, {})


def warn_of_unbuilt_kernels() -> None:
    warn_once(
        "bundle",
        f"{PACKAGE.parent} has no kernels built from some of its present sources, so those are "
        "compiled at first use; build them with: pip install -e .",
    )


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BundleError(f"{path}: {error.strerror}; {_REINSTALL}") from None


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _header(rest: bytes) -> bytes:
    """The index's first line, which vouches for the rest while the whole stays JSON."""
    return f'{{"version": {_VERSION}, "sha256": "{_sha256(rest)}",'.encode()
