"""NVRTC: source in, cubin out. It needs no GPU, and runs in parallel from threads."""

from __future__ import annotations

from typing import Any

from dg_aot.compiler.source import Compiled, Source
from dg_aot.errors import CompileError

# The first release whose ptxas these kernels are known to suit.
_OLDEST = (12, 6)
_FIX = "install dg_aot[cu12] or dg_aot[cu13], to match torch's CUDA"


class Nvrtc:
    name = "nvrtc"
    flags: tuple[str, ...] = ("--std=c++17", "--ptxas-options=--verbose")

    def __init__(self) -> None:
        try:
            from cuda.bindings import nvrtc

            _, major, minor = nvrtc.nvrtcVersion()
        except (ImportError, OSError, RuntimeError) as error:
            raise CompileError(f"NVRTC cannot be loaded; {_FIX}. The cause: {error}") from error
        self._api = nvrtc
        self.version: tuple[int, int] = (major, minor)
        if self.version < _OLDEST:
            needed = ".".join(map(str, _OLDEST))
            raise CompileError(f"found NVRTC {major}.{minor}, but need {needed} or later; {_FIX}")

    def compile(self, source: Source) -> Compiled:
        api = self._api
        names = [name.encode() for name, _ in source.headers]
        texts = [text.encode() for _, text in source.headers]
        program = self._check(
            api.nvrtcCreateProgram(
                source.text.encode(), source.file_name.encode(), len(names), texts, names
            )
        )
        try:
            options = [flag.encode() for flag in (f"--gpu-architecture={source.arch}", *self.flags)]
            (status,) = api.nvrtcCompileProgram(program, len(options), options)
            log_bytes = self._read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)
            log = log_bytes.rstrip(b"\0").decode(errors="replace")
            if status:
                raise CompileError(f"NVRTC rejected {source.file_name} ({status.name}):\n{log}")
            return Compiled(self._read(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN), log)
        finally:
            api.nvrtcDestroyProgram(program)

    def _read(self, program: Any, get_size: Any, get_bytes: Any) -> bytes:
        buffer = bytearray(self._check(get_size(program)))
        self._check(get_bytes(program, buffer))
        return bytes(buffer)

    @staticmethod
    def _check(result: tuple[Any, ...]) -> Any:
        if result[0]:
            raise CompileError(f"NVRTC failed with {result[0].name}")
        return result[-1]
