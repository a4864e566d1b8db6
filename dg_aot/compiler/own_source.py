"""Turns a file under kernels/ into a `Source`, which holds the headers that it reaches."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from dg_aot.compiler.source import Source, included_names

PACKAGE = Path(__file__).resolve().parent.parent
IN_CHECKOUT = not (PACKAGE / "kernels").is_dir()


def own_source(file_name: str, prelude: str, arch: str) -> Source:
    text = f'{prelude}\n#line 1 "{file_name}"\n{kernel_files()[file_name]}'
    included = sorted(filter(None, included_names(prelude)))
    return Source(file_name, text, arch, _headers_of(file_name, *included))


@cache
def kernel_files() -> dict[str, str]:
    """Our CUDA sources by their include names."""
    folder = (PACKAGE.parent if IN_CHECKOUT else PACKAGE) / "kernels"
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".cu", ".cuh"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}


@cache
def _headers_of(file_name: str, *of_prelude: str) -> tuple[tuple[str, str], ...]:
    files, reached = kernel_files(), [file_name, *of_prelude]
    for name in reached:
        reached += (files.keys() & included_names(files[name])).difference(reached)
    return tuple((name, files[name]) for name in sorted(reached[1:]))
