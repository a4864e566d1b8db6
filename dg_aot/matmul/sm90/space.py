"""The configs that are worth considering at all, as space.txt lists them."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path

from dg_aot.formats import BLOCKWISE, MXFP8, ROWWISE
from dg_aot.matmul.problem import Problem, Signature
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.matmul.sm90.config import Config


def suits(config: Config, shape: Problem | Signature) -> bool:
    layout = ROW_LAYOUTS[shape.op]
    if config.fusion not in layout.fusions or config.format.name != shape.recipe:
        return False
    if config.is_gated and shape.n % (2 * config.gate_multiple):
        return False
    if config.ctas_per_sm > 1 and not layout.takes_half_sms:
        return False
    # A cluster works for one expert, so it must not straddle two runs of padded rows.
    return layout.row_multiple == 1 or layout.row_multiple % config.cluster_tile_m == 0


@cache
def search_space() -> tuple[Config, ...]:
    listed = [Config.parse(words[0]) for words in _entries()]
    # Row scales take no registers in the main loop, so every plain tile suits them too.
    plain = (config for config in listed if config.format is BLOCKWISE and not config.is_gated)
    rows = (replace(config, format=ROWWISE) for config in plain)
    # MXFP8 has the main loop of 128×128 blocks, but needs more shared memory.
    folded = (replace(config, format=MXFP8) for config in listed if config.format is BLOCKWISE)
    return tuple(dict.fromkeys([*listed, *rows, *(c for c in folded if not c.flaw())]))


@cache
def generic_configs() -> tuple[Config, ...]:
    """The configs that every wheel holds, with which any shape can run without compiling."""
    return tuple(Config.parse(words[0]) for words in _entries() if "generic" in words)


def _entries() -> list[list[str]]:
    lines = Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines()
    return [line.split() for line in lines if line and not line.startswith("#")]
