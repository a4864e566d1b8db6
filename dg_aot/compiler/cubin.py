"""Looks inside a cubin, which is an ELF file. The driver takes one on trust, without its length."""

from __future__ import annotations

import ctypes
import io
import re
from contextlib import suppress
from typing import NamedTuple

from dg_aot.errors import InputValueError

_ENTRY = 0x10  # in a symbol's st_other: a kernel, not a device function
_STT_FUNC = 2


class Contents(NamedTuple):
    sm: int
    symbols: tuple[str, ...]

    def matches(self, name: str) -> list[str]:
        """The kernels whose symbol or C++ name is `name`."""
        if name in self.symbols:
            return [name]
        wanted = "".join(name.split()).removeprefix("::")
        spelled = {symbol: "".join(demangled(symbol).split()) for symbol in self.symbols}
        return [s for s, text in spelled.items() if wanted in (text, _without_parameters(text))]

    def symbol_of(self, name: str) -> str:
        matches = self.matches(name)
        if len(matches) == 1:
            return matches[0]
        names = ", ".join(map(demangled, matches or self.symbols)) or "none"
        if matches:
            raise InputValueError(f"several kernels are named {name!r}; give one of: {names}")
        raise InputValueError(f"the cubin has no kernel named {name!r}; its kernels are: {names}")


def contents_of(cubin: bytes) -> Contents:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    fix = "compile one with KernelBuilder or nvcc --cubin"
    if not cubin.startswith(b"\x7fELF"):
        raise InputValueError(f"these {len(cubin)} bytes are no cubin, which is an ELF file; {fix}")
    try:
        elf = ELFFile(io.BytesIO(cubin))  # type: ignore[no-untyped-call,unused-ignore]
        if elf["e_machine"] != "EM_CUDA":
            raise InputValueError(
                f"this is no cubin, but an ELF file for {elf['e_machine']}; {fix}"
            )
        sections = list(elf.iter_sections())
        ends = [s["sh_offset"] + s["sh_size"] for s in sections if s["sh_type"] == "SHT_PROGBITS"]
        ends.append(elf["e_phoff"] + elf["e_phnum"] * elf["e_phentsize"])
        if max(ends) > len(cubin):
            raise ELFError("it ends early")
        table = next(section for section in sections if section["sh_type"] == "SHT_SYMTAB")
        data, names = table.data(), sections[table["sh_link"]].data()
    except InputValueError:
        raise
    except (ELFError, StopIteration, IndexError, OverflowError, ValueError) as error:
        raise InputValueError(f"the cubin is truncated or damaged ({error}); {fix}") from None
    # pyelftools hides the bits of st_other that NVIDIA uses, so the symbols are read raw.
    entries = (data[at : at + 6] for at in range(0, len(data) - 23, 24))
    kernels = (entry for entry in entries if entry[4] & 15 == _STT_FUNC and entry[5] & _ENTRY)
    starts = (int.from_bytes(entry[:4], "little") for entry in kernels)
    symbols = (names[start : names.find(0, start)].decode(errors="replace") for start in starts)
    # From version 8 of the format on, the architecture lies one byte higher.
    shift = 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else 0
    return Contents(elf["e_flags"] >> shift & 0xFF, tuple(sorted(symbols)))


def demangled(symbol: str) -> str:
    """A kernel's C++ name with its parameters, or the symbol itself if it has none."""
    with suppress(OSError, AttributeError):
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        demangle.restype = ctypes.c_void_p
        if symbol.startswith("_Z") and (text := demangle(symbol.encode(), None, None, None)):
            name = ctypes.string_at(text).decode()
            ctypes.CDLL(None).free(ctypes.c_void_p(text))
            return name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return symbol


def _without_parameters(name: str) -> str:
    return re.sub(r"\((?:[^()]|\([^()]*\))*\)$", "", name)
