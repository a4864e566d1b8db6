"""`dg-aot tune`: time each signature's candidates on this GPU, and write the tuned table."""

from __future__ import annotations

import math
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from dg_aot.cli.output import AsJson, print_json, step_fields
from dg_aot.cli.shapes import TablePaths, listed_tables
from dg_aot.errors import TableError
from dg_aot.gpus import Gpu
from dg_aot.matmul.problem import Signature
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.space import generic_configs
from dg_aot.store.files import write_atomically
from dg_aot.tables.sharing import share
from dg_aot.tables.tuned import TunedTable, file_name, format_tuned, read_tuned

_SAVE_EVERY_S = 10.0


class Ledger:
    """The tuned table in the making. What its file held at the start is kept as it is."""

    def __init__(self, path: Path, gpu: Gpu, others: Iterable[TunedTable]) -> None:
        """A wheel holds the kernels of the `others` anyway, so a pick may share those."""
        self.path = path
        self.earlier = read_tuned(path) if path.exists() else TunedTable(gpu, {})
        if self.earlier.gpu != gpu:
            raise TableError(
                f"{path} was tuned on {self.earlier.gpu.name} with {self.earlier.gpu.sms} SMs, but "
                f"this is {gpu.name} with {gpu.sms}; name another file with --out"
            )
        picked = (c for table in (self.earlier, *others) for c in table.configs.values())
        self._present = {*generic_configs(), *picked}
        self.times_us: dict[Signature, dict[Config, float]] = {}
        self._saved_at = time.monotonic()

    def add(self, times_us: dict[Signature, dict[Config, float]]) -> None:
        self.times_us |= times_us
        if time.monotonic() - self._saved_at > _SAVE_EVERY_S:
            self.save()

    def save(self) -> None:
        gpu, earlier = self.earlier
        picks = share(self.times_us, self._present)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, format_tuned(TunedTable(gpu, earlier | picks)).encode())
        self._saved_at = time.monotonic()


def tune(
    tables: TablePaths,
    out: Annotated[
        Path | None,
        typer.Option(help="The tuned table. By default, tuned/<GPU>.toml beside the first TABLE."),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Time fewer kernels, and drop the slow ones early.")
    ] = False,
    embedded: Annotated[
        bool, typer.Option("--embedded", help="Pick among this wheel's kernels, and compile none.")
    ] = False,
    seconds: Annotated[int | None, typer.Option(min=1, help="Stop after so many seconds.")] = None,
    as_json: AsJson = False,
) -> None:
    """Tune the tables' shapes on this GPU. Run it again to resume; delete its file to redo."""
    from rich.console import Console
    from rich.progress import track

    from dg_aot.cuda.driver import current_device
    from dg_aot.kernel.loading import require_support
    from dg_aot.ops.gated.launch import gated_launch_for
    from dg_aot.tuning.whole_table import by_value, time_buckets

    deadline = time.monotonic() + (seconds or math.inf)
    listed, device = listed_tables(tables), current_device()
    require_support(device)
    folder = tables[0] if tables[0].is_dir() else tables[0].parent
    ledger = Ledger(out or folder / "tuned" / file_name(device.gpu), device.gpu, listed.tuned)
    ledger.save()  # a file that cannot be written fails before the work
    signatures = listed.signatures()
    pending = by_value((s for s in signatures if s not in ledger.earlier.configs), device.gpu)
    console = Console(stderr=True)
    results = time_buckets(
        device, pending, gated_launch_for, is_quick=quick, may_compile=not embedded
    )
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it saves too
    try:
        for signature, times_us in track(results, "Tuning", len(pending), console=console):
            if times_us:
                ledger.add(times_us)
            else:
                print(f"dg-aot: {signature} is left to the cost model", file=sys.stderr)
            if time.monotonic() > deadline:
                break
    finally:
        ledger.save()
        signal.signal(signal.SIGTERM, usual)
    if as_json:
        timings = [
            step_fields(step) | {"times_us": {c.name: round(t, 3) for c, t in times.items()}}
            for step, times in ledger.times_us.items()
        ]
        print_json({"table": str(ledger.path), "gpu": device.name, "timings": timings})
    else:
        tuned, kept = len(ledger.times_us.keys() & pending), len(signatures) - len(pending)
        left = f"; {len(pending) - tuned} are left" * (tuned < len(pending))
        print(f"{ledger.path}: tuned {tuned} signatures, and kept {kept}{left}")
