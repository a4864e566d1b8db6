"""Finds NVRTC and the CUDA toolkit's programs."""

from __future__ import annotations

import ctypes
import glob
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dg_aot import settings
from dg_aot.errors import CompileError

# What to install for each tool.
TOOLS = {
    "nvrtc": "pip install 'dg_aot[cu12]' or 'dg_aot[cu13]', to match torch's CUDA",
    "nvcc": "install the CUDA toolkit, or pip install nvidia-cuda-nvcc",
    "ptxas": "install the CUDA toolkit, or pip install nvidia-cuda-nvcc",
    "cuobjdump": "install the CUDA toolkit, or pip install nvidia-cuda-cuobjdump",
    "nvdisasm": "install the CUDA toolkit, or pip install nvidia-cuda-nvdisasm",
}
_OLDEST = (12, 6)  # older compilers make some of the GEMM kernels spill
_USUAL_ROOTS = ("/usr/local/cuda", "/opt/cuda", "/usr")


class Tool(NamedTuple):
    name: str
    path: Path
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} {'.'.join(map(str, self.version))}"


def find_tool(name: str, newest_major: int | None = None, *, pypi_first: bool = False) -> Tool:
    """Looks in `DG_AOT_<NAME>_PATH`, `CUDA_HOME`, NVIDIA's PyPI packages, the search paths and
    the usual folders, and passes over releases after CUDA `newest_major`.

    An error's first line stands on its own. The places that were tried follow it.
    """
    variable = f"DG_AOT_{name.upper()}_PATH"
    if override := settings.path(variable):
        inside = _files_in(override, name)
        try:
            return _examine(name, inside[0] if inside else override, newest_major)
        except CompileError as error:
            raise CompileError(
                f"{variable} is {override}, which {error}; fix or unset it"
            ) from None
    tried, unusable = [], []
    for folder in dict.fromkeys(_folders(name, pypi_first)):
        files = _files_in(folder, name)
        if not files:
            tried.append(str(folder))
        for file in files:
            try:
                return _examine(name, file, newest_major)
            except CompileError as error:
                unusable.append(f"{file}, which {error}")
    nearest = f" Passed over {unusable[0]}." if unusable else ""
    places = "".join(f"\n  {place}" for place in unusable[1:] + tried)
    raise CompileError(
        f"found no usable {name}: {TOOLS[name]}, or set {variable}.{nearest}\nTried:{places}"
    )


def toolkit_includes(tool: Tool) -> list[Path]:
    """The folders with the CUDA headers that belong to `tool`, where they are installed."""
    root = tool.path.resolve().parent.parent
    roots = [root, root.parent / "cuda_runtime", root.parent / "cuda_cccl", *_homes()]
    found = (r / "include" for r in roots if r != Path("/usr") and can_enter(r / "include"))
    folders = [f for include in found for f in (include, include / "cccl") if can_enter(f)]
    return list(dict.fromkeys(folders))


def can_enter(folder: Path) -> bool:
    return os.path.isdir(f"{folder}/.")


def _matches(folder: str | Path, pattern: str) -> list[Path]:
    """Unlike `Path.glob` before Python 3.13, it passes over a folder that cannot be read."""
    return sorted(Path(folder, name) for name in glob.glob(pattern, root_dir=folder))


def _homes() -> list[Path]:
    return [home for name in ("CUDA_HOME", "CUDA_PATH") if (home := settings.path(name))]


def _folders(name: str, pypi_first: bool) -> Iterator[Path]:
    is_library = name == "nvrtc"
    subfolders = ("lib64", "lib", f"lib/{os.uname().machine}-linux-gnu") if is_library else ("bin",)
    homes = [home / subfolder for home in _homes() for subfolder in subfolders]
    pattern = "nvidia/cu[d0-9]*/" + ("lib" if is_library else "bin")
    packages = [folder for entry in sys.path if entry for folder in _matches(entry, pattern)]
    yield from packages + homes if pypi_first else homes + packages
    search_path = os.environ.get("LD_LIBRARY_PATH" if is_library else "PATH", "")
    yield from (Path(entry) for entry in search_path.split(os.pathsep) if os.path.isabs(entry))
    roots = [Path(sys.prefix), *map(Path, _USUAL_ROOTS), *_matches("/usr/local", "cuda-*")]
    yield from (root / subfolder for root in roots for subfolder in subfolders)


def _files_in(folder: Path, name: str) -> list[Path]:
    return _matches(folder, "libnvrtc.so.??" if name == "nvrtc" else name)[::-1]


def _examine(name: str, path: Path, newest_major: int | None) -> Tool:
    if not os.path.isfile(path):
        raise CompileError(
            f"holds no {name}" if can_enter(path) else "is missing or cannot be read"
        )
    path = path.absolute()
    tool = Tool(name, path, _library_version(path) if name == "nvrtc" else _version(name, path))
    if tool.version < _OLDEST:
        raise CompileError(f"is {tool}, older than {_OLDEST[0]}.{_OLDEST[1]}")
    if newest_major is not None and tool.version[0] > newest_major:
        raise CompileError(f"is {tool}, whose cubins a CUDA {newest_major} driver cannot load")
    return tool


@cache
def _library_version(path: Path) -> tuple[int, ...]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    try:
        ctypes.CDLL(str(path)).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    except (OSError, AttributeError) as error:
        raise CompileError(f"cannot be loaded as NVRTC ({error})") from None
    return major.value, minor.value


@cache
def _version(name: str, path: Path) -> tuple[int, ...]:
    try:
        done = subprocess.run(
            [path, "--version"], capture_output=True, stdin=subprocess.DEVNULL, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"cannot be run ({error})") from None
    match = re.search(rb"release [\d.]+, V(\d+)\.(\d+)\.(\d+)", done.stdout)
    if done.returncode or not match or name.encode() not in done.stdout:
        raise CompileError(f"does not answer --version as {name} does")
    return tuple(map(int, match.groups()))
