"""The text that a compiler is given, and what it gives back."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

ARCH = "sm_90a"


@dataclass(frozen=True)
class Source:
    """One translation unit. It holds its headers as text, so that no path reaches the cubin."""

    file_name: str
    text: str
    headers: tuple[tuple[str, str], ...] = ()
    arch: str = ARCH


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str

    def defect(self) -> str | None:
        """What ptxas reported that would make the kernel slow."""
        if any(int(count) for count in re.findall(r"(\d+) bytes spill", self.log)):
            return "it spills registers"
        if re.search(r"wgmma\.mma_async instructions are serialized", self.log):
            return "its wgmma instructions are serialised"
        if re.search(r"setmaxnreg'? ignored", self.log):
            return "its setmaxnreg is ignored"
        return None


class Compiler(Protocol):
    name: str
    version: tuple[int, int]
    flags: tuple[str, ...]

    def compile(self, source: Source) -> Compiled: ...


def cubin_key(source: Source, compiler: Compiler) -> str:
    """A hash of everything that decides a cubin's bytes."""
    identity = (compiler.name, compiler.version, compiler.flags, source)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


@cache
def kernel_files() -> dict[str, str]:
    """Our CUDA sources by their include names: from the wheel, or else from the checkout."""
    package = Path(__file__).resolve().parent.parent
    folder = package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".cu", ".cuh"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}
