"""The choice of compiler, and the keys that tell its results apart."""

from __future__ import annotations

from typing import Protocol

from dg_aot import settings
from dg_aot.compiler.discovery import Tool, find_tool
from dg_aot.compiler.nvcc import Nvcc
from dg_aot.compiler.nvrtc import Nvrtc
from dg_aot.compiler.own_source import kernel_files
from dg_aot.compiler.source import Compiled, Source, digest
from dg_aot.errors import InputValueError


class Compiler(Protocol):
    tool: Tool
    flags: tuple[str, ...]

    def compile(self, source: Source) -> Compiled: ...


def find_compiler(
    name: str | None = None, newest_major: int | None = None, *, pypi_first: bool = False
) -> Compiler:
    """The named compiler, or that of `DG_AOT_COMPILER`, of CUDA `newest_major` at most."""
    name = settings.compiler() if name is None else name
    if name not in ("nvrtc", "nvcc"):
        raise InputValueError(f"compiler is {name!r}, but must be 'nvrtc' or 'nvcc'")
    tool = find_tool(name, newest_major, pypi_first=pypi_first)
    return Nvrtc(tool) if name == "nvrtc" else Nvcc(tool)


def cubin_key(source: Source, compiler: Compiler) -> str:
    """A hash of everything that decides a cubin's bytes."""
    return digest(str(compiler.tool), compiler.flags, source)


def version_key(compiler: str | None = None) -> str:
    """A hash of the kernel sources, the compiler with its version, and its flags."""
    found = find_compiler(compiler)
    return digest(str(found.tool), found.flags, kernel_files())
