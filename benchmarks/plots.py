"""The two pictures of docs/performance.md."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.records import OURS, Results, Row

matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dg_aot", "font.size": 8})

_DRAM_BYTES_PER_US = 4.8e6  # an H200's peak


def _time(row: Row, contender: str, suffix: str = "") -> float:
    """The better of a contender's times with dependent launch on and off, or NaN."""
    names = (contender + suffix, f"{contender} PDL{suffix}")
    return min((row.values[name] for name in names if name in row.values), default=math.nan)


def _reading_us(row: Row) -> float:
    *groups, _, n, k = row.case
    return float(math.prod(groups) * n * k / _DRAM_BYTES_PER_US)


def ratios(suites: Mapping[str, Results], path: Path) -> None:
    """Each contender's time over dg_aot's, with a line for each row of the GEMM suites."""
    rows = {
        f"{suite} {'×'.join(map(str, row.case))}": row
        for suite, results in suites.items()
        for row in results.rows
    }
    columns = {
        "DeepGEMM": [_time(row, "DeepGEMM") for row in rows.values()],
        "cuBLASLt": [_time(row, "cuBLASLt") for row in rows.values()],
        "limit: unscaled": [_time(row, "unscaled") for row in rows.values()],
        "limit: weights": [_reading_us(row) for row in rows.values()],
    }
    figure = Figure(figsize=(7, 1 + 0.14 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for (label, times), marker in zip(columns.items(), "os+|", strict=True):
        places = [time / row.values[OURS] for time, row in zip(times, rows.values(), strict=True)]
        axes.plot(places, range(len(rows)), marker, markersize=4, label=label)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.axvline(1, color="black", linewidth=0.8)
    title = ", ".join(dict.fromkeys(results.gpu for results in suites.values()))
    axes.set(xscale="log", xlim=(0.4, 5), ylim=(len(rows), -1), title=title)
    ticks = (0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel("time over dg_aot's (right of the line, dg_aot is faster)")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def time_by_m(sweep: Results, path: Path) -> None:
    """A panel for each shape, with a curve for each contender."""
    figure = Figure(figsize=(7, 2.4 * len(sweep.rows)), layout="constrained")
    figure.suptitle(sweep.gpu)
    panels = figure.subplots(len(sweep.rows), squeeze=False)[:, 0]
    for axes, row in zip(panels, sweep.rows, strict=True):
        ms = sorted({int(name.rpartition(" at ")[2]) for name in row.values})
        for place, name in enumerate((OURS, "DeepGEMM", "cuBLASLt")):
            times = {m: t for m in ms if not math.isnan(t := _time(row, name, f" at {m}"))}
            if times:
                axes.plot(list(times), list(times.values()), label=name, lw=1, zorder=9 - place)
        title = "N = {}, K = {}".format(*row.case)
        axes.set(title=title, xlabel="M", ylabel="µs a call", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.25)
        axes.legend(loc="upper left")
    figure.savefig(path, metadata={"Date": None})
