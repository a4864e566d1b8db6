"""Reports, for people or as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import typer

from dg_aot.formats import DEFAULT
from dg_aot.matmul.problem import M_BUCKETS, Signature

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def print_fields(fields: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        print_json(fields)
    else:
        print_rows([(name.replace("_", " "), value) for name, value in fields.items()])


def print_rows(rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that they can be searched."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def printable(text: str) -> str:
    """A table's names must not steer the terminal."""
    return text if text.isprintable() else ascii(text)[1:-1]


def step_fields(step: Signature) -> dict[str, object]:
    fields = step.bucket._asdict() | {"m": step.m_bucket}
    del fields["recipe"]
    return fields | recipe_field(step.recipe)


def recipe_field(recipe: str) -> dict[str, object]:
    """As in a table, the default goes without saying."""
    return {} if recipe == DEFAULT else {"recipe": recipe}


def m_ranges(
    tops: Iterable[int], all_tops: tuple[int, ...] = M_BUCKETS
) -> list[tuple[int, int | None]]:
    """The least and the largest M of each run of buckets or steps. The last one has no end."""
    ranges: list[tuple[int, int | None]] = []
    for top in tops:
        below = (0, *all_tops)[all_tops.index(top)]
        least = ranges.pop()[0] if ranges and ranges[-1][1] == below else below + 1
        ranges.append((least, None if top == all_tops[-1] else top))
    return ranges


def range_text(*ranges: tuple[int, int | None]) -> str:
    return ",".join(f"{least}-{most}" if most else f"{least}+" for least, most in ranges)
