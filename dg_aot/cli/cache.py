"""`dg-aot cache`: look at the disk cache, and empty it."""

from __future__ import annotations

from collections import Counter

import typer

from dg_aot.cli.output import AsJson, print_fields
from dg_aot.store.cache import MAX_BYTES, Cache

app = typer.Typer(no_args_is_help=True, help="Look at the disk cache, or empty it.")


@app.command()
def info(as_json: AsJson = False) -> None:
    """Print the cache's folder and what it holds."""
    cache = Cache()
    files = cache.files()
    kinds = Counter(file.kind for file in files)
    fields = {
        "folder": str(cache.folder),
        "cubins": kinds["cubin"],
        "tuning_results": kinds["tuning"],
        "untuned_misses": kinds["miss"],
        "size_bytes": sum(file.size_bytes for file in files),
        "limit_bytes": MAX_BYTES,
        "writable": cache.problem() is None,
    }
    print_fields(fields, as_json)


@app.command()
def clear(as_json: AsJson = False) -> None:
    """Remove the files that dg_aot wrote, tuning results included, and no others."""
    cache = Cache()
    files = cache.clear()
    freed = sum(file.size_bytes for file in files)
    fields = {"folder": str(cache.folder), "removed_files": len(files), "freed_bytes": freed}
    print_fields(fields, as_json)
