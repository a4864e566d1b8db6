"""Reads TOML and JSON files as people save them, with errors that say where the fault is."""

from __future__ import annotations

import codecs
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

_MAX_KEY_PARTS = 16
_MAX_WORD_LENGTH = 100
_MAX_INTEGER = 2**63 - 1
_WHOLE_NUMBER = re.compile(r"\s*([+-]?\d{1,20})(?:\.0*)?\s*", re.ASCII)
_COMMENT_OR_STRING = re.compile(
    r'''#.*|"""(?s:.*?)"{3,5}|"[^"\n]*"|''' r"""'''(?s:.*?)'{3,5}|'[^'\n]*'"""
)


def _text_of(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise TableError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > max_bytes:
        raise TableError(f"{path}: is over the limit of {max_bytes >> 20} MB; split it up")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TableError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, max_bytes: int = MAX_FILE_BYTES) -> Section:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = _text_of(path, max_bytes)
    # TOML would file [[Shape]] and [[shape]] apart, and so lose the entries' order.
    text = re.sub(r"(?im)^[ \t]*\[\[[ \t]*shape[ \t]*\]\]", "[[shape]]", text)
    _check_limits(path, text)
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise TableError(f"{path}: is not valid TOML: {error}") from None
    return Section(str(path), values)


def _check_limits(path: Path, text: str) -> None:
    """Comes before parsing, where a long key takes quadratic time and memory."""
    unescaped = re.sub(r'\\[\\"]', "_", text)
    syntax = _COMMENT_OR_STRING.sub(lambda match: "\n" * match[0].count("\n"), unescaped)
    limits = {
        rf"(?:\.[^.,=\n]*){{{_MAX_KEY_PARTS}}}": f"a key of over {_MAX_KEY_PARTS} dotted parts",
        rf"\b\w{{{_MAX_WORD_LENGTH}}}\w": f"a number or key of over {_MAX_WORD_LENGTH} characters",
    }
    for pattern, excess in limits.items():
        if match := re.search(pattern, syntax):
            line = syntax.count("\n", 0, match.start()) + 1
            raise TableError(f"{path}: line {line} has {excess}; shorten it")
    if (count := syntax.count("[[shape]]")) > MAX_ENTRIES:
        raise TableError(f"{path}: {_too_many(count, 'shape')}")


def _too_many(count: int, key: str) -> str:
    return f"has {count} {key}s, over the limit of {MAX_ENTRIES}; split it up"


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
    text = repr(value) if isinstance(value, str) else reprlib.repr(value)  # it may nest deeply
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
            self.fail(_too_many(len(entries), key))
        for number, values in enumerate(entries, 1):
            entry = Section(f"{self.place}: {key} {number}", values)
            if "name" in entry:
                entry.place += f" ({_shown(entry.values['name'])})"
            yield entry
