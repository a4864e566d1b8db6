"""Turns a run's results into Markdown tables and plots.

python benchmarks/report.py results/results.json    # rewrites the figures in docs/
"""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import plots
from printing import table

Row = dict[str, Any]

_DRAM_BYTES_PER_US = 3e6
_DEEP_GEMM = ("deep_gemm", "deep_gemm_pdl")
_PEERS = (*_DEEP_GEMM, "cublaslt")
_COLUMNS = {
    "dg_aot": ("dg_aot",),
    "DeepGEMM": _DEEP_GEMM,
    "cuBLASLt": ("cublaslt",),
    "unscaled": ("unscaled",),
    "weights": ("weights",),
}


def _best(times: dict[str, float], names: Iterable[str]) -> float | None:
    return min((times[name] for name in names if name in times), default=None)


def _ratios(rows: list[Row], over: Sequence[str], ours: str, key: str = "times_us") -> list[float]:
    pairs = ((_best(row[key], over), row[key].get(ours)) for row in rows)
    return [theirs / mine for theirs, mine in pairs if theirs and mine]


def _times(row: Row) -> dict[str, float]:
    return {**row["times_us"], "weights": row["groups"] * row["n"] * row["k"] / _DRAM_BYTES_PER_US}


def _mean(ratios: list[float]) -> str:
    return f"{geometric_mean(ratios):.2f}×" if ratios else "–"


def _summary(suites: dict[str, list[Row]]) -> str:
    lines = []
    for suite, rows in suites.items():
        for name, ours in ((suite, "dg_aot"), ("grouped", "grouped")):
            if ratios := _ratios(rows, _PEERS, ours):
                alone = _mean(_ratios(rows, _DEEP_GEMM, ours, "alone_us"))
                row_major = _mean(_ratios(rows, ["row_major"], ours))
                lines.append((name, _mean(ratios), f"{min(ratios):.2f}×", alone, row_major))
    header = ("suite", "speed over the best peer", "worst row", "alone, over DeepGEMM")
    return table((*header, "time with row-major scales"), lines)


def _details(rows: list[Row]) -> str:
    columns = _COLUMNS | {"grouped": ("grouped",)}
    columns = {
        k: names for k, names in columns.items() if any(_best(_times(r), names) for r in rows)
    }
    lines = []
    for row in rows:
        times = (_best(_times(row), names) for names in columns.values())
        cells = ["–" if time is None else f"{time:.{int(time < 100)}f}" for time in times]
        ratios = _ratios([row], _PEERS, "dg_aot")
        speed = f"**{_mean(ratios)}**" if ratios and ratios[0] < 0.995 else _mean(ratios)
        m = f"{row['groups']}×{row['m']}" if row["groups"] > 1 else row["m"]
        lines.append((m, row["n"], row["k"], *cells, speed))
    return table(("M", "N", "K", *columns, "speed"), lines)


def _sweeps(sweeps: list[list[Row]]) -> str:
    lines = []
    for rows in sweeps:
        times = [(row["m"], row["times_us"]["dg_aot"]) for row in rows]
        pairs = itertools.combinations(times, 2)
        ratio, fewer, more = max((t / later, m, larger) for (m, t), (larger, later) in pairs)
        ratios = _ratios(rows, _PEERS, "dg_aot")
        worst = _mean(sorted(ratios)[:1])
        inversion = f"{ratio:.2f}×, at {fewer} over {more}"
        lines.append((rows[0]["n"], rows[0]["k"], _mean(ratios), worst, inversion))
    header = ("N", "K", "speed over the best peer", "worst M", "most time over a larger M's")
    return table(header, lines)


def markdown(results: dict[str, Any]) -> str:
    suites: dict[str, list[Row]] = {}
    for row in results["rows"]:
        suites.setdefault(row["suite"], []).append(row)
    versions = ", ".join(f"{name} {v}" for name, v in results["versions"].items() if v)
    parts = [f"Measured on an {results['gpu']}, with {versions}.", _summary(suites)]
    parts.append("![Each row's time, over that of dg_aot](performance.svg)")
    if results["sweeps"]:
        parts += ["### From M = 1 to 2048", _sweeps(results["sweeps"])]
        parts.append("![Time against M](time-by-m.svg)")
    if results["costs"]:
        figures = ((name, f"{value:.3g} {unit}") for name, value, unit in results["costs"])
        parts += ["### Other costs", table(("what", "measured"), figures)]
    for suite, rows in suites.items():
        parts += [f"### {suite.capitalize()}, in µs a call", _details(rows)]
    return "\n\n".join(parts) + "\n"


def write(results: dict[str, Any], folder: Path) -> str:
    """Writes the plots, and the tables between the marks in the folder's performance.md."""
    text, page = markdown(results), folder / "performance.md"
    start, end = "<!-- results -->\n", "<!-- end of results -->\n"
    old = page.read_text("utf-8") if page.exists() else ""
    before, after = old.partition(start)[0], old.partition(end)[2]
    page.write_text(before + start + text + end + after, "utf-8")
    if results["rows"]:
        columns = {
            label: [_best(_times(row), names) for row in results["rows"]]
            for label, names in _COLUMNS.items()
        }
        plots.ratios(results["gpu"], results["rows"], columns, folder / "performance.svg")
    if results["sweeps"]:
        curves = {
            f"N = {rows[0]['n']}, K = {rows[0]['k']}": {
                label: {row["m"]: t for row in rows if (t := _best(row["times_us"], names))}
                for label, names in _COLUMNS.items()
            }
            for rows in results["sweeps"]
        }
        plots.time_by_m(results["gpu"], curves, folder / "time-by-m.svg")
    return text


if __name__ == "__main__":
    write(json.loads(Path(sys.argv[1]).read_text("utf-8")), Path(__file__).parent.parent / "docs")
