"""Reads TOML and JSON files, with errors that say where the fault is."""

from __future__ import annotations

import difflib
import json
import re
import reprlib
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

from dg_aot.errors import TableError

MAX_FILE_BYTES = 1 << 20
MAX_JSON_BYTES = 16 << 20
MAX_ENTRIES = 10_000

_MAX_INTEGER = 2**63 - 1
_WHOLE_NUMBER = re.compile(r"\s*([+-]?\d{1,20})(?:\.0*)?\s*", re.ASCII)


def _text_of(path: Path, max_bytes: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_bytes + 1)
    except OSError as error:
        raise TableError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TableError(f"{path}: is not UTF-8; save the file as UTF-8") from None
    if len(text) > max_bytes:
        raise TableError(f"{path}: is over the limit of {max_bytes >> 20} MB; split it up")
    return text


def read_toml(path: Path, max_bytes: int = MAX_FILE_BYTES) -> Section:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = _text_of(path, max_bytes)
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise TableError(f"{path}: is not valid TOML: {error}") from None
    return Section(str(path), values)


def read_json(path: Path, max_bytes: int = MAX_JSON_BYTES) -> Section:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if values.setdefault(key, value) is not value and values[key] != value:
                raise TableError(f"{path}: {_shown(key)} is given twice, with different values")
        return values

    text = _text_of(path, max_bytes)
    try:
        return Section(str(path), json.loads(text, object_pairs_hook=unique))
    except TableError:
        raise
    except (ValueError, RecursionError) as error:
        raise TableError(f"{path}: is not valid JSON: {error}") from None


def quoted(text: str) -> str:
    """`text` as a TOML string, whatever it holds."""
    escaped = (c if " " <= c <= "~" and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return '"' + "".join(escaped) + '"'


def _shown(value: object) -> str:
    try:
        text = repr(value) if isinstance(value, str) else reprlib.repr(value)  # it may nest deeply
    except ValueError:  # Python refuses to print thousands of digits
        text = "a huge number"
    return text if len(text) <= 60 else text[:57] + "..."


def nearest(word: str, known: Collection[str]) -> str:
    """The end of a message about an unknown word."""
    close = difflib.get_close_matches(word[:100], list(known), n=1, cutoff=0.5)
    hint = f"did you mean {close[0]!r}? " if close else ""
    return f"{hint}Known: {', '.join(known)}"


class Section:
    """A table of keys and values. The keys' case and the spaces around them are ignored."""

    def __init__(self, place: str, values: object) -> None:
        self.place = place
        if not isinstance(values, dict):
            self.fail(f"is {_shown(values)}, but must be a table of keys and values")
        self.values: dict[str, Any] = {}
        for key, value in values.items():
            if self.values.setdefault(key.strip().lower(), value) is not value:
                self.fail(f"{_shown(key.strip().lower())} is given twice; remove one")

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def fail(self, cause: str) -> NoReturn:
        raise TableError(f"{self.place}: {cause}")

    def allow(self, *known: str) -> None:
        for key in self.values:
            if key not in known:
                self.fail(f"unknown key {_shown(key)}; {nearest(key, known)}")

    def require_version(self, newest: int) -> None:
        if "version" not in self:
            self.fail(f"has no version; begin the file with 'version = {newest}'")
        version = self.integer("version")
        if version > newest:
            self.fail(f"has version {version}, but this dg_aot reads {newest}; upgrade dg_aot")

    def get(self, key: str, default: object = None) -> Any:
        if key not in self and default is None:
            self.fail(f"{key!r} is missing")
        return self.values[key] if key in self else default

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        return self.as_integer(key, self.get(key, default), least)

    def as_integer(self, key: str, value: object, least: int = 1) -> int:
        number = value
        if isinstance(value, float) and value.is_integer():
            number = int(value)
        elif isinstance(value, str) and (match := _WHOLE_NUMBER.fullmatch(value)):
            number = int(match[1])
        if isinstance(number, bool) or not isinstance(number, int) or number < least:
            self.fail(f"{key} is {_shown(value)}, but must be a whole number from {least} up")
        if number > _MAX_INTEGER:
            self.fail(f"{key} is {_shown(value)}, which is too large: it must fit in 64 bits")
        return number

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            self.fail(f"{key} is {_shown(value)}, but must be text in quotes")
        return value

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        """One of `choices`, of which the first is the default."""
        value = self.text(key, choices[0]).strip().lower()
        if value not in choices:
            self.fail(f"{key} is {_shown(value)}; {nearest(value, choices)}")
        return value

    def entries(self, key: str) -> Iterator[Section]:
        entries = self.get(key, [])
        if not isinstance(entries, list):
            self.fail(f"{key} must be a list of tables; begin each with [[{key}]]")
        if len(entries) > MAX_ENTRIES:
            self.fail(f"has {len(entries)} {key}s, over the limit of {MAX_ENTRIES}; split it up")
        for number, values in enumerate(entries, 1):
            entry = Section(f"{self.place}: {key} {number}", values)
            if "name" in entry:
                entry.place += f" ({_shown(entry.values['name'])})"
            yield entry
