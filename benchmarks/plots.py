"""The benchmark's two pictures."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dg_aot", "font.size": 8})


def ratios(
    gpu: str,
    rows: Sequence[Mapping[str, Any]],
    columns: Mapping[str, Sequence[float | None]],
    path: Path,
) -> None:
    """`columns` holds each contender's time on each row, dg_aot's first."""
    figure = Figure(figsize=(7, 1 + 0.14 * len(rows)), layout="constrained")
    axes = figure.subplots()
    (_, ours), *others = columns.items()
    for (label, times), marker in zip(others, "os+|", strict=True):
        places = [t / mine if t and mine else math.nan for t, mine in zip(times, ours, strict=True)]
        name = f"limit: {label}" if marker in "+|" else label
        axes.plot(places, range(len(rows)), marker, markersize=4, label=name)
    labels = [f"{r['suite']} {r['groups']}×{r['m']}×{r['n']}×{r['k']}" for r in rows]
    axes.set_yticks(range(len(rows)), [label.replace(" 1×", " ") for label in labels])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.4, 5), ylim=(len(rows), -1), title=gpu)
    ticks = (0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel("time over dg_aot's (right of the line, dg_aot is faster)")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def time_by_m(
    gpu: str, shapes: Mapping[str, Mapping[str, Mapping[int, float]]], path: Path
) -> None:
    """A panel for each shape, with a curve for each contender."""
    figure = Figure(figsize=(7, 2.4 * len(shapes)), layout="constrained")
    figure.suptitle(gpu)
    panels = figure.subplots(len(shapes), squeeze=False)[:, 0]
    for axes, (shape, curves) in zip(panels, shapes.items(), strict=True):
        for place, (label, times) in enumerate(curves.items()):
            if times:
                axes.plot(list(times), list(times.values()), label=label, lw=1, zorder=9 - place)
        axes.set(title=shape, xlabel="M", ylabel="µs a call", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.25)
        axes.legend(loc="upper left")
    figure.savefig(path, metadata={"Date": None})
