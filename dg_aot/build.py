"""Compiles shape tables, and every operation's generic kernels, into a bundle.

It needs no GPU, nvcc or torch.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from dg_aot import settings
from dg_aot.catalog import generic_specs
from dg_aot.compiler.source import Compiled, digest
from dg_aot.compiler.toolchain import find_compiler
from dg_aot.errors import CompileError, TableError
from dg_aot.gpus import H100, HOPPER, Gpu
from dg_aot.matmul.problem import Signature
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.cost import rank
from dg_aot.matmul.sm90.space import generic_configs, search_space
from dg_aot.matmul.spec import gemm_spec
from dg_aot.store.bundle import write_bundle
from dg_aot.store.cache import Cache
from dg_aot.store.cubins import Cubins
from dg_aot.tables.embedded import Picks, for_the_index
from dg_aot.tables.sharing import share
from dg_aot.tables.tuned import Tables, read_tables

# Cubins of CUDA 12 load on drivers from 525 on; those of CUDA 13 need 580.
_CUDA_MAJOR = 12


def tables_to_build(project: Path) -> Tables:
    """`DG_AOT_SHAPES` replaces the project's shapes, and adds to its tuning results."""
    own = read_tables([project / "shapes"])
    paths = [project / path for path in settings.shape_tables()]
    if not paths:
        return own._replace(is_shipped=True)
    for path in paths:
        if not os.path.exists(path):
            raise TableError(
                f"DG_AOT_SHAPES names {path}, which is missing or cannot be read; give an absolute "
                "path, since a build from the sdist runs in another folder"
            )
    chosen = read_tables(paths)
    return Tables(chosen.shapes, own.tuned + chosen.tuned)


def identity_of(tables: Tables) -> str:
    """Tells wheels with different tables apart."""
    tuned = _tuned_picks(tables)
    named = [(gpu, sorted((s, c.name) for s, c in picks.items())) for gpu, picks in tuned.items()]
    return digest(sorted(tables.signatures()), named, tables.is_shipped)[:10]


def local_version(tables: Tables) -> str:
    """Grows when shapes or tuning results are added, since pip prefers the highest version."""
    wanted = set(tables.signatures())
    results = sum(len(wanted & table.configs.keys()) for table in tables.tuned)
    return f"shapes.{len(wanted)}.{results}.{identity_of(tables)}"


def build_bundle(tables: Tables, folder: Path, report: Callable[[str], None]) -> None:
    """Replaces `folder`, once every kernel has compiled."""
    picks = _all_picks(tables)
    picked = sorted({config for table in picks.values() for config in table.values() if config})
    specs = {spec.name: spec for spec in (*generic_specs(), *map(gemm_spec, picked))}
    sources = {name: spec.source(HOPPER) for name, spec in specs.items()}

    # Whoever asks for nvcc gets the one that they have.
    newest_major = _CUDA_MAJOR if settings.compiler() == "nvrtc" else None
    cubins = Cubins(find_compiler(None, newest_major, pypi_first=True), Cache())
    tool = cubins.compiler.tool
    report(f"shapes: {len(tables.shapes)}; kernels: {len(sources)}; compiler: {tool}")
    if tool.version[0] > _CUDA_MAJOR:
        report(f"these kernels will need a driver for CUDA {tool.version[0]}")
    built: dict[str, Compiled] = {}
    for name, compiled in cubins.get_many(sources):
        if isinstance(compiled, CompileError):
            raise compiled
        if defect := compiled.defect():
            raise CompileError(
                f"the kernel {name} cannot be embedded: with {tool} {defect}; tune again, or "
                f"remove it from the tuned table\n{compiled.log}"
            )
        built[name] = compiled
        report(f"[{len(built)}/{len(sources)}] {name}")

    kernels = ((name, source, built[name]) for name, source in sources.items())
    write_bundle(folder, kernels, tool, identity_of(tables), for_the_index(picks))


def _tuned_picks(tables: Tables) -> dict[Gpu, dict[Signature, Config]]:
    wanted = set(tables.steps())
    picks: dict[Gpu, dict[Signature, Config]] = {}
    for gpu, configs in tables.tuned:
        picks.setdefault(gpu, {}).update({s: configs[s] for s in configs if s in wanted})
    return {gpu: configs for gpu, configs in picks.items() if configs}


def _all_picks(tables: Tables) -> Picks:
    picks = _tuned_picks(tables)
    tuned = {s for gpu, table in picks.items() if gpu.sms == H100.sms for s in table}
    untuned = [step for step in tables.steps() if step not in tuned]
    if tables.is_shipped:
        return picks | {None: dict.fromkeys(untuned)}
    estimates = {
        step: _leaders(rank(search_space(), step.typical_problem(), H100).items())
        for step in untuned
    }
    present = [*generic_configs(), *(c for table in picks.values() for c in table.values())]
    return picks | {None: share(estimates, present)}


def _leaders(ranking: Iterable[tuple[Config, float]]) -> dict[Config, float]:
    return dict(list(ranking)[:16])
