"""Runs suites, and prints and stores each row as soon as it is measured."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import multiprocessing
import os
import re
import sys
import time
import traceback
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from benchmarks import printing, records
from benchmarks.suite import Case, Options, Precompiler, Suite, UsageError

OPERATIONS = (
    *("gemm", "moe", "four-bit", "recipes", "indexer", "training", "norm", "route"),
    *("host", "costs", "server"),
)
"""Each is a module of this package with `SUITES`."""

# The distribution that a peer's name stands for, by its module.
_PEERS = {
    "deep_gemm": ("DeepGEMM", "sgl-deep-gemm"),
    "humming": ("Humming", "humming-kernels"),
    "vllm": ("vLLM", "vllm"),
    "sglang": ("SGLang", "sglang"),
    "transformers": ("transformers", "transformers"),
}

Plan = Mapping[str, Suite]
"""Suites by their full names, such as "gemm.decode", with only the cases to run."""


def _cases(suite: Suite, options: Options) -> list[Case]:
    if options.tokens and suite.ends_in_tokens:
        starts = dict.fromkeys(case[:-1] for case in suite.cases)
        return [(*start, tokens) for start in starts for tokens in options.tokens]
    return [case for case in suite.cases if not options.quick or suite.is_quick(case)]


def plan(names: Sequence[str], options: Options) -> Plan:
    chosen = {}
    for name in names:
        operation, _, wanted = name.partition(".")
        if operation not in OPERATIONS:
            raise UsageError(f"{operation!r} is none of {', '.join(OPERATIONS)}")
        suites = importlib.import_module(f"benchmarks.{operation.replace('-', '_')}").SUITES
        if wanted and wanted not in suites:
            raise UsageError(f"{operation} has no suite {wanted!r}, only {', '.join(suites)}")
        for each in [wanted] if wanted else suites:
            full_name, suite = f"{operation}.{each}", suites[each]
            cases = [
                case
                for case in _cases(suite, options)
                if re.search(options.only or "", printing.label((full_name, *case)))
            ]
            if cases:
                chosen[full_name] = replace(suite, cases=cases)
    if not chosen:
        raise UsageError("--only and --quick leave no case; --list without them prints all")
    return chosen


def lines_of(suites: Plan) -> list[str]:
    return [printing.label((name, *case)) for name, suite in suites.items() for case in suite.cases]


def _precompile(suites: Plan, options: Options) -> None:
    work: dict[Precompiler, list[Case]] = {}
    for suite in suites.values():
        if suite.precompiler and options.has_peer(suite.precompiler.module):
            work.setdefault(suite.precompiler, []).extend(suite.cases)
    for precompiler, cases in work.items():
        wanted = precompiler.workers if options.workers is None else options.workers
        if workers := min(wanted, len(cases), len(os.sched_getaffinity(0))):
            with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
                # A case that fails here fails again when it is timed, and is reported then.
                for case in cases:
                    pool.submit(precompiler.compile, case)


def _versions(options: Options) -> dict[str, str]:
    import torch

    import dg_aot

    found = {"torch": str(torch.__version__), "dg_aot": dg_aot.__version__}
    for module, (name, distribution) in _PEERS.items():
        if options.has_peer(module):
            found[name] = "of an unknown version"
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[name] = importlib.metadata.version(distribution)
    return found


def run(suites: Plan, options: Options) -> int:
    """Returns the exit status, which is 1 if a case failed. The other cases still run."""
    import torch

    import dg_aot

    if not torch.cuda.is_available():
        raise UsageError("the benchmarks need a Hopper GPU, and torch finds none")
    options.out.mkdir(parents=True, exist_ok=True)
    gpu, versions = torch.cuda.get_device_name(), _versions(options)
    print(f"{records.Results(gpu, versions).origin()}; dg_aot is {dg_aot.__file__}", flush=True)
    _precompile(suites, options)
    measured, failed = {name: records.Results(gpu, versions) for name in suites}, []
    for name, suite in suites.items():
        started = time.perf_counter()
        if suite.prepare:
            suite.prepare(suite.cases, options)
            print(f"{name} was ready in {time.perf_counter() - started:.1f} s", flush=True)
        for case in suite.cases:
            # With one seed for all, tokens would equal the rows of weights that a suite has cached.
            torch.manual_seed(zlib.crc32(printing.label((name, *case)).encode()))
            try:
                for row in suite.measure(case, options):
                    print(printing.line(name, row), flush=True)
                    measured[name].rows.append(row)
                    records.save(options.out, name, measured[name])
            except Exception:
                failed.append(printing.label((name, *case)))
                print(f"{failed[-1]} failed:\n{traceback.format_exc()}", file=sys.stderr)
        torch.cuda.empty_cache()
        print(f"{name} took {time.perf_counter() - started:.1f} s", flush=True)
    print(printing.summary(measured), f"dg_aot.stats(): {dg_aot.stats()}", sep="\n\n")
    if failed:
        print("These cases failed:", *failed, sep="\n  ", file=sys.stderr)
    return int(bool(failed))
