"""The `dg-aot` command. Commands import what is slow to load only when they run."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from dg_aot.cli import bundle, cache, doctor, kernel, plan, quantize, shapes, tune
from dg_aot.errors import Error
from dg_aot.version import __version__

_BAD_INPUT = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(shapes.app, name="shapes")
app.command("plan")(plan.plan)
app.command("quantize")(quantize.quantize)
app.command("tune")(tune.tune)
app.command("list")(bundle.list_kernels)
app.command("verify")(bundle.verify)
app.command("doctor")(doctor.doctor)
app.command("bench")(kernel.bench)
app.command("inspect")(kernel.inspect)
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dg_aot {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """FP8 block-scaled GEMMs for NVIDIA Hopper, compiled ahead of time."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names in tables, in an ASCII locale
    try:
        app(args=shapes.spread_tp(sys.argv[1:]), prog_name="dg-aot")
    except (Error, OSError) as error:
        print(f"dg-aot: {error}", file=sys.stderr)
        sys.exit(_BAD_INPUT)
