"""Compiles a user's own CUDA kernel, through the cache that ours use."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from dg_aot.activity import count
from dg_aot.compiler.cubin import contents_of, demangled
from dg_aot.compiler.source import Compiled, Source
from dg_aot.compiler.toolchain import find_compiler
from dg_aot.cuda.driver import current_device, driver_major
from dg_aot.custom.kernel import Kernel
from dg_aot.custom.source import Define, user_source
from dg_aot.errors import CompileError, DriverError, InputTypeError, InputValueError
from dg_aot.store.cache import Cache
from dg_aot.store.cubins import Cubins

_NAME = re.compile(r"(::)?[A-Za-z_][\w:]* *(<[\w:<>,*&()\[\]+\- ]*>)?(\([\w:<>,*& ]*\))?", re.ASCII)


class KernelBuilder:
    def __init__(
        self,
        file: str | os.PathLike[str],
        name: str,
        *,
        defines: Mapping[str, Define] | None = None,
        include_dirs: Iterable[str | os.PathLike[str]] | None = (),
        arch: str | None = None,
        compiler: str | None = None,
    ) -> None:
        """`name` is an `extern "C"` name, a C++ name or a template instance. `arch` is that of the
        current GPU by default, and `compiler` that of `DG_AOT_COMPILER`."""
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InputValueError(
                f"name is {name!r}, but must name a kernel, like 'scale' or 'ns::scale<float, 4>'"
            )
        if not isinstance(defines, (Mapping, type(None))):
            raise InputTypeError(f"defines is a {type(defines).__name__}, but must be a dict")
        if include_dirs is None:
            include_dirs = []
        elif isinstance(include_dirs, (str, bytes)) or not isinstance(include_dirs, Iterable):
            include_dirs = [include_dirs]
        self.name = name
        self._file = _absolute("file", file)
        self._include_dirs = [_absolute("include_dirs", folder) for folder in include_dirs]
        self._defines = dict(defines or {})
        self._arch = arch
        self._compiler = compiler
        self._last: tuple[Source, bytes, str] | None = None

    @property
    def cubin(self) -> bytes:
        """The kernel as the file and its headers now stand."""
        return self._compiled()[0]

    def build(self) -> Kernel:
        """The kernel, loaded at once onto the current GPU, or with `arch` at its first launch."""
        kernel = Kernel(*self._compiled())
        if self._arch is None:
            kernel._function(current_device())
        return kernel

    def _compiled(self) -> tuple[bytes, str]:
        arch = _current_arch() if self._arch is None else self._arch
        source = user_source(self._file, self._defines, self._include_dirs, arch)
        if self._last is None or self._last[0] != source or source.included_digest is None:
            self._last = (source, *self._compile(source))
        return self._last[1:]

    def _compile(self, source: Source) -> tuple[bytes, str]:
        cubins = Cubins(find_compiler(self._compiler, driver_major()), Cache())
        if not self.name.endswith(">"):
            cubin = _counted(cubins, source).cubin
            return cubin, contents_of(cubin).symbol_of(self.name)
        try:
            compiled = _counted(cubins, replace(source, instance=self.name))
        except CompileError as error:
            # If the file compiles without the name, the name is at fault.
            symbols = contents_of(cubins.get(source).cubin).symbols
            names = ", ".join(map(demangled, symbols)) or "none"
            raise CompileError(
                f"{self.name} cannot be instantiated; without it the kernels are: {names}\n{error}"
            ) from None
        return compiled.cubin, contents_of(compiled.cubin).symbol_of(compiled.symbol or self.name)


def _counted(cubins: Cubins, source: Source) -> Compiled:
    if compiled := cubins.stored(source):
        count("cached")
    return compiled or cubins.get(source)


def _absolute(argument: str, path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise InputTypeError(f"{argument} needs a path, but got a {type(path).__name__}")
    if "\0" in os.fsdecode(path):
        raise InputValueError(f"{argument} is {path!r}, but a path cannot hold a null character")
    return Path(os.fsdecode(path)).absolute()


def _current_arch() -> str:
    try:
        return current_device().gpu.arch
    except DriverError as error:
        raise DriverError(f"{error}. To compile with no GPU, pass arch='sm_90a'") from None
