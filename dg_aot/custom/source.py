"""Turns a user's `.cu` file into a `Source`, with a digest of the headers that it can reach."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from dg_aot.compiler.discovery import can_enter
from dg_aot.compiler.source import Source, digest, included_names
from dg_aot.errors import InputTypeError, InputValueError

Define = bool | int | float | str | None

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_ARCH = re.compile(r"sm_\d{2,3}[af]?", re.ASCII)


def user_source(
    file: Path, defines: Mapping[str, Define], include_dirs: Iterable[Path], arch: str
) -> Source:
    if not isinstance(arch, str) or not _ARCH.fullmatch(arch):
        raise InputValueError(f"arch is {arch!r}, but must look like 'sm_90a' or 'sm_80'")
    folders = [file.parent, *include_dirs]
    for folder in folders[1:]:
        if not can_enter(folder):
            raise InputValueError(f"include_dirs names {folder}, which is no readable folder")
    try:
        text = _read(file)
    except OSError as error:
        raise InputValueError(f"file {file} cannot be read: {error.strerror}") from None
    lines = [_define(name, value) for name, value in defines.items()]
    return Source(
        file_name=str(file),
        text="\n".join([*lines, f'#line 1 "{_escaped(file)}"', text]),
        arch=arch,
        include_dirs=tuple(map(str, folders)),
        included_digest=_included_digest(file, text, folders),
    )


def _read(path: Path) -> str:
    return path.read_text("utf-8-sig", "surrogateescape")


def _escaped(path: Path) -> str:
    """As the inside of a C string."""
    plain = (c if c.isprintable() else "?" for c in str(path))
    return "".join("\\" + c if c in '"\\' else c for c in plain)


def _define(name: str, value: Define) -> str:
    if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
        raise InputValueError(f"defines has the name {name!r}, which is no C identifier")
    if not isinstance(value, Define):
        raise InputTypeError(
            f"defines[{name!r}] is a {type(value).__name__}, but must be a number, text or None"
        )
    text = "1" if value is None else str(int(value) if isinstance(value, bool) else value)
    if not text.replace("\t", " ").isprintable() or text.rstrip().endswith("\\") or "/*" in text:
        raise InputValueError(f"defines[{name!r}] is {value!r}, but must stay on one line")
    return f"#define {name} {text}"


def _included_digest(file: Path, text: str, folders: list[Path]) -> str | None:
    """Covers every file that an include could mean."""
    texts = {os.path.realpath(file): text}
    pending = [(file, text)]
    while pending:
        path, text = pending.pop()
        for name in included_names(text):
            if name is None:
                return None
            for header in (folder / name for folder in (path.parent, *folders)):
                if os.path.isfile(header) and (real := os.path.realpath(header)) not in texts:
                    try:
                        texts[real] = _read(header)
                    except OSError:
                        return None
                    pending.append((header, texts[real]))
    return digest(texts)
