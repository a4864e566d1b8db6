"""Compares dg_aot's times in two folders of results."""

from __future__ import annotations

import statistics
from pathlib import Path

from benchmarks import records
from benchmarks.printing import label, table
from benchmarks.suite import UsageError

_MICROSECONDS = {"µs": 1, "ms": 1e3, "s": 1e6}
_NOISE = 0.02

_Times = dict[tuple[str, str, str], float]
"""In µs, by suite, case and contender."""


def _our_times(suites: dict[str, records.Results]) -> _Times:
    return {
        (suite, label(row.case), contender): value * _MICROSECONDS[row.unit]
        for suite, stored in suites.items()
        for row in stored.rows
        for contender, value in row.values.items()
        if contender.startswith(records.OURS) and row.unit in _MICROSECONDS and value > 0
    }


def _verdict(ratio: float) -> str:
    if abs(ratio - 1) <= _NOISE:
        return f"within {_NOISE:.0%}"
    return "slower" if ratio > 1 else "faster"


def report(before: Path, after: Path) -> str:
    """A ratio is the time after over the time before, so above 1 is slower."""
    runs = {folder: records.load(folder) for folder in (before, after)}
    old, new = _our_times(runs[before]), _our_times(runs[after])
    ratios = {key: new[key] / old[key] for key in old if key in new}
    if not ratios:
        raise UsageError(f"{before} and {after} hold no time of dg_aot for the same row")
    rows = ((*key, f"{old[key]:g}", f"{new[key]:g}", f"{r:.3f}") for key, r in ratios.items())
    parts = [table(("suite", "case", "contender", "before, µs", "after, µs", "ratio"), rows)]

    by_suite: dict[tuple[str, str], list[float]] = {}
    for (suite, _, contender), ratio in ratios.items():
        by_suite.setdefault((suite, contender.partition(" at ")[0]), []).append(ratio)
    lines = []
    for key, each in by_suite.items():
        mean = statistics.geometric_mean(each)
        lines.append((*key, len(each), f"{mean:.3f}", f"{max(each):.3f}", _verdict(mean)))
    parts.append(table(("suite", "contender", "rows", "geometric mean", "most", "verdict"), lines))

    notes = [
        f"{folder}: {origin}"
        for folder, suites in runs.items()
        for origin in dict.fromkeys(stored.origin() for stored in suites.values())
    ]
    for folder, own in (before, old), (after, new):
        if count := len(own) - len(ratios):
            notes.append(f"Times that only {folder} holds, and that are left out: {count}")
    if len({stored.gpu for suites in runs.values() for stored in suites.values()}) > 1:
        notes.append("The GPUs differ, so the ratios do not show what a change did.")
    return "\n\n".join([*parts, "\n".join(notes)])
