"""Stored results: a file `OPERATION.SUITE.jsonl` for each suite.

The first line names the GPU and the versions, and each further line is one `Row`.
"""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

OURS = "dg_aot"
"""A contender is ours if its name starts with this."""


@dataclass
class Row:
    case: tuple[Any, ...]
    values: dict[str, float] = field(default_factory=dict)
    """By contender, in `unit`."""
    ratios: dict[str, float] = field(default_factory=dict)
    """"speed" is the best peer's time over dg_aot's. A suite may name others."""
    unit: str = "µs"
    note: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    """By contender, the relative error against FP64."""


@dataclass
class Results:
    gpu: str
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)

    def origin(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.gpu}, with {versions}"


def figure(what: str, value: float, unit: str, contender: str = OURS) -> Row:
    """A row that is one number."""
    return Row((what,), {contender: float(f"{value:.4g}")}, unit=unit)


def best(times: Mapping[str, float], *prefixes: str) -> float | None:
    """The least time among the contenders whose names start with one of `prefixes`."""
    return min((time for name, time in times.items() if name.startswith(prefixes)), default=None)


def ratios(pairs: Mapping[str, tuple[float | None, float | None]]) -> dict[str, float]:
    """Each pair's first time over its second. A pair that lacks a time is left out."""
    return {name: round(top / low, 4) for name, (top, low) in pairs.items() if top and low}


def mean(rows: Iterable[Row], ratio: str = "speed") -> float | None:
    """The geometric mean of one ratio."""
    found = [row.ratios[ratio] for row in rows if ratio in row.ratios]
    return statistics.geometric_mean(found) if found else None


def worst(rows: Iterable[Row], ratio: str = "speed") -> float | None:
    return min((row.ratios[ratio] for row in rows if ratio in row.ratios), default=None)


def save(folder: Path, suite: str, results: Results) -> None:
    blank = asdict(Row(()))
    lines: list[dict[str, Any]] = [{"gpu": results.gpu, "versions": results.versions}]
    lines += ({k: v for k, v in asdict(row).items() if v != blank[k]} for row in results.rows)
    folder.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    (folder / f"{suite}.jsonl").write_text(text, "utf-8")


def load(folder: Path) -> dict[str, Results]:
    found = {}
    for path in sorted(folder.glob("*.jsonl")):
        header, *lines = map(json.loads, path.read_text("utf-8").splitlines())
        rows = [Row(**line | {"case": tuple(line["case"])}) for line in lines]
        found[path.stem] = Results(**header, rows=rows)
    return found
