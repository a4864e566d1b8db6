"""The tables that the README and the docs show."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from benchmarks.printing import table, times
from benchmarks.records import OURS, Row, mean, ratios, worst

Rows = Callable[[str], list[Row]]
"""Gives a suite's stored rows, by its full name."""

GEMM_SUITES = ("decode", "mid", "prefill", "ragged", "contiguous", "masked")
_INDEXER_SUITES = ("prefill", "short-prefill", "paged", "ragged-paged", "prenorm")
_OF_A_STEP = {
    "decoding, batch 1": "graph at 1",
    "batch 32": "graph at 32",
    "prefill of 4096 tokens": "prefill on the GPU",
}
_LOST = 0.995  # a speed below this prints as less than 1.00×


def _grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _by_name(rows: Iterable[Row]) -> dict[str, list[Row]]:
    return _grouped(rows, lambda row: row.case[0])


def _speed(ratio: float | None) -> str:
    return f"**{times(ratio)}**" if ratio and ratio < _LOST else times(ratio)


def _mean_and_worst(rows: list[Row], ratio: str = "speed") -> tuple[str, str]:
    return _speed(mean(rows, ratio)), _speed(worst(rows, ratio))


def _gemms(rows_of: Rows) -> str:
    lines = []
    for suite in GEMM_SUITES:
        rows = rows_of(f"gemm.{suite}")
        others = times(mean(rows, "alone")), times(mean(rows, "row-major"))
        lines.append((suite, *_mean_and_worst(rows), *others))
        if mean(rows, "grouped"):
            lines.append(("grouped", *_mean_and_worst(rows, "grouped"), "–", "–"))
    header = ("suite", "speed over the best peer", "worst row", "alone, over DeepGEMM")
    return table((*header, "time with row-major scales"), lines)


def _gemms_in_brief(rows_of: Rows) -> str:
    columns = {
        "decode (M ≤ 128)": ("decode", "speed"),
        "M = 256 to 1024": ("mid", "speed"),
        "ragged M": ("ragged", "speed"),
        "prefill (M = 4096)": ("prefill", "speed"),
        "experts: contiguous": ("contiguous", "speed"),
        "unpadded": ("contiguous", "grouped"),
        "masked": ("masked", "speed"),
    }
    speeds = [times(mean(rows_of(f"gemm.{suite}"), ratio)) for suite, ratio in columns.values()]
    return table(list(columns), [speeds])


def _lost_rows(operation: str, suites: Iterable[str], sizes: str, rows_of: Rows) -> str:
    lines = [
        (suite, ", ".join(map(str, row.case)), f"{row.values[OURS]:g}", times(row.ratios["speed"]))
        for suite in suites
        for row in rows_of(f"{operation}.{suite}")
        if row.ratios.get("speed", 1) < _LOST
    ]
    return table(("suite", sizes, "dg_aot, µs", "speed"), lines)


def _sweep(rows_of: Rows) -> str:
    lines = [
        (
            *row.case,
            *(_speed(row.ratios.get(name)) for name in ("speed", "worst M")),
            f"{times(row.ratios['over a larger M'])}, {row.note}",
        )
        for row in rows_of("gemm.sweep")
    ]
    header = ("N", "K", "speed over the best peer", "worst M", "most time over a larger M's")
    return table(header, lines)


def _by_tokens(lines: dict[str, list[Row]]) -> str:
    """A line for each list of rows, whose cases end in the number of tokens."""
    tokens = sorted({row.case[-1] for rows in lines.values() for row in rows})
    cells = [
        (
            name,
            *(_speed(mean(row for row in rows if row.case[-1] == count)) for count in tokens),
            _speed(mean(rows)),
        )
        for name, rows in lines.items()
    ]
    return table(("tokens", *tokens, "mean"), cells)


def _moe(operation: str, rows_of: Rows) -> str:
    lines: dict[str, list[Row]] = {}
    skewed = _by_name(rows_of(f"{operation}.skewed"))
    for model, rows in _by_name(rows_of(f"{operation}.even")).items():
        lines |= {model: rows, f"{model}, skewed": skewed.get(model, [])}
    return _by_tokens(lines)


def _four_bit_in_brief(rows_of: Rows) -> str:
    def named(suite: str, name: str) -> dict[str, list[Row]]:
        return {name.format(model): rows for model, rows in _by_name(rows_of(suite)).items()}

    floats = named("four-bit.bf16", "{}, BF16 tokens")
    return _by_tokens(named("four-bit.even", "{}, MXFP4, FP8 tokens") | floats)


def _int4(rows_of: Rows) -> str:
    return _by_tokens(_grouped(rows_of("four-bit.int4"), lambda row: "{}×{}".format(*row.case)))


def _moe_in_brief(rows_of: Rows) -> str:
    return _by_tokens(dict(list(_by_name(rows_of("moe.even")).items())[:2]))


def _gated(rows_of: Rows) -> str:
    def column(row: Row) -> object:
        m = row.case[0]
        return m if isinstance(m, int) and m > 300 else "up to 300"

    columns, cells = _grouped(rows_of("moe.gated"), column), []
    for rows in columns.values():
        speeds = sorted({f"{row.ratios['speed']:.2f}" for row in rows})
        cells.append("–".join(dict.fromkeys((speeds[0], speeds[-1]))) + "×")
    return table(("M", *columns), [("speed", *cells)])


def _server_rows(rows_of: Rows, suite: str = "models") -> dict[str, dict[str, Row]]:
    models = _by_name(rows_of(f"server.{suite}"))
    return {model: {row.case[1]: row for row in rows} for model, rows in models.items()}


def _over_the_default(row: Row, kernels: str) -> str:
    ms = row.values.get(kernels)
    speed = ratios({"speed": (row.values["default"], ms)}).get("speed")
    return f"{1e3 * ms:.0f} ({times(speed)})" if ms else "–"


def _steps(suite: str, rows_of: Rows) -> str:
    lines = []
    for model, by_name in _server_rows(rows_of, suite).items():
        rows = [by_name[name] for name in _OF_A_STEP.values()]
        for kernels in rows[0].values:
            cells = (_over_the_default(row, kernels) for row in rows)
            lines.append((model if kernels == OURS else "", kernels, *cells))
    return table(("model", "kernels", *_OF_A_STEP), lines)


def _steps_in_brief(rows_of: Rows) -> str:
    lines = []
    for model, by_name in _server_rows(rows_of, "steps").items():
        rows = [by_name[name].ratios for name in _OF_A_STEP.values()]
        if "not compiled" not in model:
            pairs = (dict.fromkeys(map(times, (x["over the default"], x["speed"]))) for x in rows)
            lines.append((model, *(" / ".join(pair) for pair in pairs)))
    return table(("six layers", *_OF_A_STEP), lines)


def _server(rows_of: Rows) -> str:
    columns = {
        "step at batch 1": "step at 1",
        "at 32": "step at 32",
        "graph at 1": "graph at 1",
        "graph at 32": "graph at 32",
        "prefill of one": "prefill of 1",
        "of four": "prefill of 4",
    }
    lines = []
    for model, by_name in _server_rows(rows_of).items():
        rows = [by_name[name] for name in columns.values()]
        for kernels, start_s in by_name["start"].values.items():
            cells = (f"{(ms := row.values[kernels]):.{1 if ms > 20 else 2}f}" for row in rows)
            lines.append((model if kernels == OURS else "", kernels, f"{start_s:.0f}", *cells))
        lines.append(("", "speed", "", *(_speed(row.ratios.get("speed")) for row in rows)))
    return table(("model", "kernels", "start, s", *columns), lines)


def _server_in_brief(rows_of: Rows) -> str:
    columns = dict(zip(_OF_A_STEP, ("step at 1", "step at 32", "prefill of 1"), strict=True))
    lines = [
        (model, *(times(by_name[name].ratios["over the default"]) for name in columns.values()))
        for model, by_name in _server_rows(rows_of).items()
    ]
    return table(("whole model", *columns), lines)


def _side_by_side(first: str, suites: Iterable[str], peer: str, rows_of: Rows) -> str:
    """Our time and a peer's, for cases that end in the number of tokens."""
    groups = _by_name(row for suite in suites for row in rows_of(suite))
    lines = [
        (name, *(f"{row.values[OURS]:.1f}; {row.values[peer]:.1f}" for row in rows))
        for name, rows in groups.items()
    ]
    tokens = [row.case[-1] for row in next(iter(groups.values()))]
    return table((first, f"M = {tokens[0]}: dg_aot; {peer}", *tokens[1:]), lines)


def _lora(rows_of: Rows) -> str:
    lines = [
        (row.case[1], *(f"{row.values[name] / 1e3:.1f}" for name in ("BF16", OURS)), _speed(speed))
        for row in rows_of("training.lora")
        if (speed := row.ratios.get("speed"))
    ]
    return table(("adapters", "BF16, ms", "FP8, ms", "speed"), lines)


def _recipes(rows_of: Rows) -> str:
    compared = {
        ("for each row", "vLLM's CUTLASS"): "row over CUTLASS row",
        ("for the tensor", "vLLM's CUTLASS"): "tensor over CUTLASS tensor",
        ("for each row, in two calls", "vLLM's CUTLASS"): "row, two calls over CUTLASS row",
        ("for the tensor, in two calls", "vLLM's CUTLASS"): "tensor, two calls over CUTLASS tensor",
        ("32×32", "our 128×128"): "32×32 over dg_aot 128×128",
        ("32×32", "BF16"): "32×32 over BF16",
        ("1×32", "our 128×128"): "1×32 over dg_aot 128×128",
        ("1×32", "BF16"): "1×32 over BF16",
    }
    few, many = rows_of("recipes.decode"), rows_of("recipes.prefill")
    lines = [
        (*names, *_mean_and_worst(few, ratio), *_mean_and_worst(many, ratio))
        for names, ratio in compared.items()
    ]
    return table(("scales", "speed over", "M ≤ 128", "at worst", "M = 4096", "at worst"), lines)


def _indexer(rows_of: Rows) -> str:
    suites = {suite: rows_of(f"indexer.{suite}") for suite in _INDEXER_SUITES}
    lines = [
        (suite, *_mean_and_worst(rows), *_mean_and_worst(rows, "after itself"))
        for suite, rows in suites.items()
    ]
    return table(("suite", "speed", "worst row", "after itself", "worst row"), lines)


def _weight_gradients(rows_of: Rows) -> str:
    suites = {"dense": "training.wgrad", "grouped along K": "training.k-grouped"}
    lines = [(name, *_mean_and_worst(rows_of(suite))) for name, suite in suites.items()]
    return table(("weight gradient", "speed over DeepGEMM", "worst row"), lines)


def _trained_layers(rows_of: Rows) -> str:
    layers = _by_name(rows_of("training.layers"))
    return table(("layer", "speed"), [(name, _speed(mean(rows))) for name, rows in layers.items()])


def _figures(suites: Iterable[str], rows_of: Rows) -> str:
    lines = [
        (row.case[0], times(value) if row.unit == "×" else f"{value:.3g} {row.unit}")
        for suite in suites
        for row in rows_of(suite)
        for value in row.values.values()
    ]
    return table(("what", "measured"), lines)


TABLES: dict[str, Callable[[Rows], str]] = {
    "gemms": _gemms,
    "gemms-in-brief": _gemms_in_brief,
    "lost-gemms": partial(_lost_rows, "gemm", GEMM_SUITES, "groups if any, M, N, K"),
    "sweep": _sweep,
    "moe": partial(_moe, "moe"),
    "four-bit": partial(_moe, "four-bit"),
    "four-bit-in-brief": _four_bit_in_brief,
    "four-bit-floats": lambda rows_of: _by_tokens(
        _by_name([*rows_of("four-bit.bf16"), *rows_of("four-bit.w4a8")])
    ),
    "int4": _int4,
    "mxfp8": lambda rows_of: _by_tokens({"MXFP8 over 128×128": rows_of("four-bit.mxfp8")}),
    "moe-in-brief": _moe_in_brief,
    "moe-recipes": lambda rows_of: _by_tokens(_by_name(rows_of("moe.recipes"))),
    "gated": _gated,
    "server": _server,
    "server-in-brief": _server_in_brief,
    "steps": partial(_steps, "steps"),
    "sglang": partial(_steps, "sglang"),
    "steps-in-brief": _steps_in_brief,
    "recipes": _recipes,
    "indexer": _indexer,
    "lost-indexer": partial(_lost_rows, "indexer", _INDEXER_SUITES, "sizes"),
    "weight-gradients": _weight_gradients,
    "trained-layers": _trained_layers,
    "lora": _lora,
    "norm": partial(_side_by_side, "K", ("norm.decode", "norm.prefill"), "Inductor"),
    "route": partial(_side_by_side, "router", ("route.decode",), "vLLM"),
    "host": partial(_figures, ("host.calls", "host.linear", "host.others")),
    "costs": partial(_figures, ("costs.first-calls", "costs.kernels", "costs.picks")),
}
