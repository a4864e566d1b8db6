"""`dg-aot plan`: what the plug-ins for vLLM and SGLang would do with a model."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from dg_aot.cli.meta_model import built_layers, config_defaults
from dg_aot.cli.output import AsJson, print_json, print_rows, printable
from dg_aot.compat.servers.planning import Kind, plan_for


def plan(
    model: Annotated[
        Path, typer.Argument(help="A model's folder, config.json, or safetensors file or index.")
    ],
    tp: Annotated[int, typer.Option(min=1, help="The tensor-parallel size.")] = 1,
    ep: Annotated[int, typer.Option(min=1, help="The expert-parallel size.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Say which of a model's layers dg_aot would serve in vLLM or SGLang. It needs no GPU."""
    notes: list[str] = []
    found = plan_for(model, tp, ep, built_layers, config_defaults, notes.append)
    for note in dict.fromkeys(notes):
        print(f"dg-aot: {printable(note)}", file=sys.stderr)
    kinds = [(kind, count, found.shares[kind]) for kind, count in found.counts.items()]
    if as_json:
        layers = [_fields(kind) | {"count": count, "share": share} for kind, count, share in kinds]
        print_json({"tp": tp, "ep": ep, "layers": layers, "served_share": found.served_share})
        return
    rows = [
        (kind.name, count, kind.n, kind.k, kind.format, f"{share:.1%}", _outcome(kind))
        for kind, count, share in kinds
    ]
    print_rows([("layer", "count", "N", "K", "format", "share", "outcome"), *rows])
    print(f"dg_aot serves {found.served_share:.1%} of a token's weight multiplications.")


def _fields(kind: Kind) -> dict[str, object]:
    return {
        "name": kind.name,
        "n": kind.n,
        "k": kind.k,
        "format": kind.format,
        "served": not kind.obstacle,
        "reason": kind.obstacle,
        "in_tables": kind.is_in_tables,
        "tuned": kind.is_tuned,
    }


def _outcome(kind: Kind) -> str:
    if kind.obstacle:
        return f"left to the server: {kind.obstacle}"
    if not kind.is_in_tables:
        return "served, but in no table and not tuned"
    return "served, from this wheel's tables" + ("" if kind.is_tuned else ", but not tuned")
