"""`dg-aot shapes`: make and check shape tables."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from dg_aot.cli.meta_model import built_layers
from dg_aot.cli.output import (
    AsJson,
    m_ranges,
    print_json,
    print_rows,
    printable,
    range_text,
    recipe_field,
    step_fields,
)
from dg_aot.errors import TableError
from dg_aot.formats import DEFAULT
from dg_aot.gpus import Gpu
from dg_aot.matmul.problem import K_MULTIPLE, Signature
from dg_aot.matmul.sm90.config import Config
from dg_aot.sizes import round_up
from dg_aot.store.cache import Cache
from dg_aot.tables.embedded import is_in_tables
from dg_aot.tables.models import model_shapes
from dg_aot.tables.shapes import Shape, format_table, merged
from dg_aot.tables.tuned import Tables, TunedTable, format_tables, read_tables
from dg_aot.tuning.results import stored_results

app = typer.Typer(no_args_is_help=True, help="Make and check shape tables.")

TablePaths = Annotated[
    list[Path], typer.Argument(metavar="TABLE...", help="Shape tables, or folders of them.")
]


def spread_tp(arguments: list[str]) -> list[str]:
    """Turns `--tp 1 8` or `--tp=1 8` into `--tp 1 --tp 8`: an option takes one value."""
    spread: list[str] = []
    for argument in arguments:
        if argument.isdecimal() and spread[-2:-1] == ["--tp"]:
            spread.append("--tp")
        spread += argument.split("=", 1) if argument.startswith("--tp=") else [argument]
    return spread


@app.command("from-model")
def from_model(
    config: Annotated[
        Path, typer.Argument(help="A model's folder, config.json, or safetensors file or index.")
    ],
    tp: Annotated[
        list[int] | None, typer.Option(min=1, help="Tensor-parallel sizes, as in --tp 1 8.")
    ] = None,
    ep: Annotated[int, typer.Option(min=1, help="The expert-parallel size.")] = 1,
    unfused: Annotated[
        bool,
        typer.Option("--unfused", help="List the layers as a converted transformers model runs."),
    ] = False,
    backward: Annotated[
        bool, typer.Option("--backward", help="As --unfused, with the backward pass's GEMMs too.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print the shape table of a model."""
    fused = not (unfused or backward)
    shapes = model_shapes(config, tp or [1], ep, fused=fused, build=built_layers, note=_note)
    if backward:
        shapes = merged([*shapes, *_of_gradients(shapes)])
    if as_json:
        print_json({"shapes": [_described(shape) for shape in shapes]})
    else:
        print(format_table(shapes), end="")


@app.command()
def check(tables: TablePaths, as_json: AsJson = False) -> None:
    """Say which entries the installed wheel lacks.

    Exit 0: all are embedded. 1: some are missing. 2: a table is bad, or lists no shape.
    """
    shapes = listed_tables(tables).shapes
    missing = []
    for shape in shapes:
        if buckets := {s.m_bucket for s in shape.signatures() if not is_in_tables(s)}:
            missing.append(shape._replace(m_buckets=tuple(sorted(buckets))))
    if as_json:
        print_json({"shapes": len(shapes), "missing": [_described(shape) for shape in missing]})
    else:
        print_rows(
            (
                "missing:",
                op,
                f"n={n}",
                f"k={k}",
                f"m={range_text(*m_ranges(buckets))}",
                name,
                recipe * (recipe != DEFAULT),
            )
            for op, n, k, buckets, name, recipe in missing
        )
        print(f"{len(shapes) - len(missing)} of {len(shapes)} shapes are embedded")
        if missing:
            print("Build a wheel with DG_AOT_SHAPES set to these tables.")
    raise typer.Exit(bool(missing))


@app.command()
def misses(as_json: AsJson = False) -> None:
    """Print the shapes that ran outside the table, with their tuning results, as one table."""
    cache = Cache()
    results = stored_results(cache)
    signatures = sorted({result.request.signature.bucket for result in results})
    shapes = merged(
        Shape(op, n, k, (bucket,), "", recipe) for op, n, k, bucket, recipe in signatures
    )
    tuned: dict[Gpu, dict[Signature, Config]] = {}
    for request, config, _ in results:
        if config:  # a result with a free K split sorts first
            tuned.setdefault(request.gpu, {}).setdefault(request.signature, config)
    if as_json:
        winners = [
            {"gpu": gpu.name, "sms": gpu.sms, **step_fields(signature), "config": config.name}
            for gpu, configs in tuned.items()
            for signature, config in configs.items()
        ]
        print_json({"shapes": [_described(shape) for shape in shapes], "tuned": winners})
        return
    print(format_tables(Tables(shapes, [TunedTable(*item) for item in tuned.items()])), end="")
    if not shapes:
        _note(f"{cache.folder} records no misses")


def listed_tables(paths: list[Path]) -> Tables:
    if (tables := read_tables(paths)).shapes:
        return tables
    raise TableError(
        f"{', '.join(map(str, paths))}: no shape is listed, so nothing was checked or tuned; give "
        "a shape table, since a tuned table only picks kernels"
    )


def _of_gradients(shapes: list[Shape]) -> Iterator[Shape]:
    """A gradient is multiplied by the transposed weights, which are always in 128×128 blocks."""
    for op, n, k, buckets, name, _ in shapes:
        if op in ("gemm", "batched", "grouped"):
            yield Shape(op, k, round_up(n, K_MULTIPLE), buckets, f"{name}, backward")


def _note(text: str) -> None:
    print(f"dg-aot: {printable(text)}", file=sys.stderr)


def _described(shape: Shape) -> dict[str, Any]:
    fields = {"name": shape.name, "op": shape.op, "n": shape.n, "k": shape.k, "m": shape.m_buckets}
    return fields | recipe_field(shape.recipe)
