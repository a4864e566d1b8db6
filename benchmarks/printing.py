"""How the benchmarks print their results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.records import Results, Row, mean, worst


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def times(ratio: float | None) -> str:
    return "–" if ratio is None else f"{ratio:.2f}×"


def label(case: Iterable[object]) -> str:
    return " ".join(map(str, case))


def line(suite: str, row: Row) -> str:
    """One row, as a run prints it."""
    parts = [f"{name} {value:g} {row.unit}" for name, value in row.values.items()]
    parts += (f"{name} {times(ratio)}" for name, ratio in row.ratios.items())
    if row.errors:
        parts.append("relative errors " + ", ".join(f"{e:.4f}" for e in row.errors.values()))
    return f"{suite} {label(row.case)}: {'; '.join(filter(None, [*parts, row.note]))}"


def summary(suites: Mapping[str, Results]) -> str:
    """Every ratio of every suite, for each model where the cases start with a model's name."""
    groups: dict[str, list[Row]] = {}
    for suite, results in suites.items():
        for row in results.rows:
            names = [part for part in row.case[:1] if isinstance(part, str)]
            groups.setdefault(label((suite, *names)), []).append(row)
    lines = [
        (group, ratio, times(mean(rows, ratio)), times(worst(rows, ratio)))
        for group, rows in groups.items()
        for ratio in dict.fromkeys(name for row in rows for name in row.ratios)
    ]
    return table(("suite", "ratio", "geometric mean", "least"), lines) if lines else ""
