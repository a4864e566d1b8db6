"""The kernels inside the wheel: one cubin for each config, and an index.

The index is written and read by one release, so its form is free to change.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dg_aot.activity import warn_once
from dg_aot.compiler.source import IN_CHECKOUT, PACKAGE, Resources, digest, kernel_files
from dg_aot.errors import BundleError
from dg_aot.plan.config import Config
from dg_aot.plan.problem import H100, Gpu, Signature

VERSION = 1
FOLDER = PACKAGE / "_bundle"
INDEX = "index.json"
QUANTIZE = "quantize"

_REINSTALL = "reinstall dg_aot (pip install --force-reinstall --no-deps, with its wheel)"


class Pick(NamedTuple):
    signature: Signature
    config: Config
    tuned_on: Gpu | None
    """None for the cost model's pick, which is made for an H100."""


def shape_key(signature: Signature) -> str:
    return f"{signature.op} {signature.n} {signature.k}"


def sources_digest() -> str:
    """Covers what a checkout's editor can change about a cubin."""
    renderers = (PACKAGE / "compiler" / "render.py", PACKAGE / "plan" / "config.py")
    return digest(kernel_files(), [path.read_text("utf-8") for path in renderers])


class Bundle:
    """`index["tables"]` holds a table for each tuned GPU, and last the one of estimates. Each
    maps a shape and a step of M to the number of a kernel in `index["kernels"]`."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.folder = folder
        self.identity: str = index.get("identity", "none")
        self.compiler: str = index.get("compiler", "none")
        self.cuda_major: int = index.get("cuda_major", 0)
        self.sources: str = index.get("sources", "")
        self.generic: list[str] = index.get("generic", [])
        self.checksums: dict[str, str] = index.get("kernels", {})
        self._resources: dict[str, list[int]] = index.get("resources", {})
        self._names = list(self.checksums)
        self._tables: list[tuple[Gpu | None, dict[str, dict[str, int]]]] = [
            (Gpu(*table["gpu"]) if table["gpu"] else None, table["shapes"])
            for table in index.get("tables", [])
        ]

    @classmethod
    def open(cls, folder: Path) -> Bundle:
        try:
            checksum, _, text = (folder / INDEX).read_bytes().partition(b"\n")
        except OSError as error:
            raise BundleError(f"{folder / INDEX}: {error.strerror}; {_REINSTALL}") from None
        if checksum != index_header(text):
            raise BundleError(f"{folder / INDEX} is damaged; {_REINSTALL}")
        return cls(folder, json.loads(text[len('"index": ') : -1]))

    @cached_property
    def configs(self) -> tuple[Config, ...]:
        return tuple(Config.parse(name) for name in self._names if name != QUANTIZE)

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.cubin"

    def cubin(self, name: str) -> bytes:
        try:
            cubin = self.path(name).read_bytes()
        except OSError as error:
            raise BundleError(f"{self.path(name)}: {error.strerror}; {_REINSTALL}") from None
        if hashlib.sha256(cubin).hexdigest() != self.checksums[name]:
            raise BundleError(f"the embedded kernel {self.path(name)} is damaged; {_REINSTALL}")
        return cubin

    def resources(self, name: str) -> Resources:
        return Resources(*self._resources[name])

    def covers(self, signature: Signature) -> bool:
        return bool(self._picks_for(signature))

    def pick(self, signature: Signature, gpu: Gpu) -> Pick | None:
        """The entry for this model of GPU, or else for one with as many SMs."""
        alike = [p for p in self._picks_for(signature) if (p.tuned_on or H100).sms == gpu.sms]
        return next((pick for pick in alike if pick.tuned_on == gpu), alike[0] if alike else None)

    def picks(self) -> Iterator[Pick]:
        for gpu, shapes in self._tables:
            for key, buckets in shapes.items():
                op, n, k = key.split()
                for bucket, number in buckets.items():
                    signature = Signature(op, int(n), int(k), int(bucket))
                    yield Pick(signature, Config.parse(self._names[number]), gpu)

    def _picks_for(self, signature: Signature) -> list[Pick]:
        key, bucket = shape_key(signature), str(signature.m_bucket)
        return [
            Pick(signature, Config.parse(self._names[shapes[key][bucket]]), gpu)
            for gpu, shapes in self._tables
            if bucket in shapes.get(key, ())
        ]


def index_header(rest: bytes) -> bytes:
    """The index's first line, which vouches for the rest while the whole stays JSON."""
    return f'{{"version": {VERSION}, "sha256": "{hashlib.sha256(rest).hexdigest()}",'.encode()


@cache
def embedded_bundle() -> Bundle:
    if not IN_CHECKOUT:
        return Bundle.open(FOLDER)
    if (FOLDER / INDEX).exists() and (bundle := Bundle.open(FOLDER)).sources == sources_digest():
        return bundle
    warn_once(
        "bundle",
        f"{PACKAGE.parent} has no kernels built from its present sources, so every shape is "
        "compiled at first use; build them with: pip install -e .",
    )
    return Bundle(FOLDER, {})
