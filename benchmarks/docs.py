"""Writes the docs' tables and plots from the results in benchmarks/results.

In a page, a table stands between `<!-- table: NAME -->` and `<!-- end -->`. NAME is a key of
`TABLES`, and `NAME, with origin` adds a line that names the GPU and the versions.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from benchmarks import records
from benchmarks.tables import GEMM_SUITES, TABLES

PROJECT = Path(__file__).parent.parent
STORED = PROJECT / "benchmarks" / "results"
PAGES = (
    PROJECT / "README.md",
    *(PROJECT / "docs" / f"{name}.md" for name in ("performance", "decoding-step", "training")),
)
MARKED = re.compile(r"(<!-- table: ([\w-]+)(, with origin)? -->\n).*?(<!-- end -->)", re.DOTALL)


def _merge(origins: list[records.Results], new: records.Results) -> None:
    """Runs that differ only in which peers were installed have one origin."""
    for old in origins:
        if old.gpu == new.gpu and old.versions | new.versions == new.versions | old.versions:
            old.versions |= new.versions
            return
    origins.append(records.Results(new.gpu, dict(new.versions)))


def with_tables(page: str, stored: Mapping[str, records.Results]) -> str:
    """The page's text, with each marked table generated anew."""

    def generate(match: re.Match[str]) -> str:
        start, name, names_origin, end = match.groups()
        origins: list[records.Results] = []

        def rows_of(suite: str) -> list[records.Row]:
            _merge(origins, stored[suite])
            return stored[suite].rows

        text = TABLES[name](rows_of)
        if names_origin:
            text += f"\n\nMeasured on an {'; and on an '.join(x.origin() for x in origins)}."
        return f"{start}{text}\n{end}"

    return MARKED.sub(generate, page)


def write() -> None:
    from benchmarks import plots

    stored = records.load(STORED)
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8"), stored), "utf-8")
    suites = {name: stored[f"gemm.{name}"] for name in GEMM_SUITES}
    plots.ratios(suites, PROJECT / "docs" / "performance.svg")
    plots.time_by_m(stored["gemm.sweep"], PROJECT / "docs" / "time-by-m.svg")
