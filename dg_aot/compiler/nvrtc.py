"""NVRTC: source in, cubin out. It needs no GPU, and runs in parallel from threads.

It is called through ctypes because cuda-bindings load the newest NVRTC installed, while the choice
here depends on the driver that is to load the cubin.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from dg_aot.compiler.discovery import Tool, toolkit_includes
from dg_aot.compiler.source import Compiled, Source
from dg_aot.errors import CompileError


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _strings(texts: Iterable[str]) -> tuple[int, Any]:
    encoded = list(map(_encoded, texts))
    return len(encoded), (ctypes.c_char_p * len(encoded))(*encoded)


class Nvrtc:
    flags: tuple[str, ...] = ("--std=c++17", "--ptxas-options=--verbose")

    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        # NVRTC asks for this library by name, which fails outside the linker's search path.
        builtins = "libnvrtc-builtins.so.{}.{}".format(*tool.version)
        with suppress(OSError):
            ctypes.CDLL(str(tool.path.with_name(builtins)))
        self._library = ctypes.CDLL(str(tool.path))
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        # From 12.9 on NVRTC has a cache of its own, in the home folder, whose hits come with no
        # report from ptxas. Using it also starts the driver.
        self._switches = ("--no-cache",) if tool.version >= (12, 9) else ()

    def compile(self, source: Source) -> Compiled:
        program = ctypes.c_void_p()
        count, names = _strings(name for name, _ in source.headers)
        _, texts = _strings(text for _, text in source.headers)
        main = (_encoded(source.text), os.fsencode(source.file_name))
        self._call("CreateProgram", ctypes.byref(program), *main, count, texts, names)
        try:
            return self._compile(program, source)
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _compile(self, program: ctypes.c_void_p, source: Source) -> Compiled:
        options = [f"--gpu-architecture={source.arch}", *self.flags, *self._switches]
        if source.include_dirs:
            folders = (*source.include_dirs, *toolkit_includes(self.tool))
            options += [f"--include-path={folder}" for folder in folders]
        if source.instance:
            self._call("AddNameExpression", program, source.instance.encode())
        status = self._library.nvrtcCompileProgram(program, *_strings(options))
        log = self._text(program, "ProgramLog")
        if status:
            raise CompileError(f"{self.tool} rejected {source.file_name}:\n{log}")
        symbol = ctypes.c_char_p()
        if source.instance:
            self._call("GetLoweredName", program, source.instance.encode(), ctypes.byref(symbol))
        cubin, ptx = self._read(program, "CUBIN"), self._text(program, "PTX")
        return Compiled(cubin, log, (symbol.value or b"").decode(), ptx)

    def _text(self, program: ctypes.c_void_p, what: str) -> str:
        return self._read(program, what).rstrip(b"\0").decode(errors="replace")

    def _read(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nvrtc{name}")(*arguments):
            cause = self._library.nvrtcGetErrorString(status).decode()
            raise CompileError(f"nvrtc{name} failed with {cause}")
