"""The text that a compiler is given, and what it gives back."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from typing import NamedTuple

_INCLUDE = re.compile(
    r"(?:#(?:\s|/\*(?:(?!\*/).)*\*/)*include\b|__has_include\s*\()"
    r'\s*(?:"([^"\n]*)"|<([^>\n]*)>|(\S))'
)


@dataclass(frozen=True)
class Source:
    """One translation unit."""

    file_name: str
    text: str
    arch: str
    headers: tuple[tuple[str, str], ...] = ()
    """Names and texts. Our own kernels pass all headers so, which keeps paths out of cubins."""
    include_dirs: tuple[str, ...] = ()
    included_digest: str | None = ""
    """Stands for the files that come from `include_dirs`. None if they cannot be known."""
    instance: str = ""
    """A kernel's C++ name, to instantiate and to look up."""


class Resources(NamedTuple):
    registers: int
    spill_bytes: int


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str
    symbol: str = ""
    """The mangled name of the source's `instance`."""
    ptx: str = ""

    def resources(self) -> Resources:
        """The most that any of the kernels takes, as ptxas reports it."""
        patterns = (r"Used (\d+) registers", r"(\d+) bytes spill")
        return Resources(*(max(map(int, re.findall(p, self.log)), default=0) for p in patterns))

    def defect(self) -> str | None:
        """What ptxas reported that would make the kernel slow."""
        if self.resources().spill_bytes:
            return "it spills registers"
        if re.search(r"wgmma\.mma_async instructions are serialized", self.log):
            return "its wgmma instructions are serialised"
        if re.search(r"setmaxnreg'? ignored", self.log):
            return "its setmaxnreg is ignored"
        return None


def digest(*parts: object) -> str:
    """A hash of plain values, the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def included_names(text: str) -> list[str | None]:
    """What its includes name, whichever branch of an #if holds them. None stands for a macro."""
    found = _INCLUDE.findall(text.replace("\\\n", ""))
    return [None if computed else quoted or angled for quoted, angled, computed in found]
