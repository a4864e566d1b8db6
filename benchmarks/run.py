"""Times dg_aot beside DeepGEMM and cuBLASLt in one run, and writes the tables and the plots.

python benchmarks/run.py --out results [SUITE...]
"""

from __future__ import annotations

import argparse
import importlib.metadata
import itertools
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import costs
import report
import torch
from contenders import Lineup, deep_gemm, lineup
from suites import SUITES, SWEEPS, Case
from timing import Chain, race

import dg_aot

_TOLERANCE = 2e-3
_TIMED_ALONE = ("dg_aot", "deep_gemm", "deep_gemm_pdl")
_SWEPT = (*_TIMED_ALONE, "cublaslt")
_PARTS = (*SUITES, "sweep", "costs")


def _checked_lineup(case: Case) -> Lineup:
    contenders, copies = lineup(case)
    for name, (call, error_of) in contenders.items():
        if error_of and not (error := error_of(call(0))) <= _TOLERANCE:
            raise SystemExit(f"{name} has a relative error of {error:.1e} on {case}")
    return Lineup(contenders, copies)


def measure(case: Case) -> dict[str, Any]:
    contenders, copies = _checked_lineup(case)
    length = max(copies, 24 if case.suite == "decode" else 8)
    times = race({name: Chain(call, length) for name, (call, _) in contenders.items()})
    calls = {name: contenders[name].call for name in _TIMED_ALONE if name in contenders}
    alone = race({name: Chain(call, 1, alone=True) for name, call in calls.items()}, 0.002)
    return case._asdict() | {"rows": sum(case.rows()), "times_us": times, "alone_us": alone}


def sweep(cases: list[Case]) -> list[dict[str, Any]]:
    """All of one shape's Ms take turns together, so that they can be compared with each other."""
    lineups = {case: _checked_lineup(case) for case in cases}
    chains = {
        (case, name): Chain(contenders[name].call, max(copies, 8))
        for case, (contenders, copies) in lineups.items()
        for name in _SWEPT
        if name in contenders
    }
    times = race(chains, 0.003)
    return [
        case._asdict() | {"times_us": {name: t for (of, name), t in times.items() if of == case}}
        for case in cases
    ]


def _compile_peer(case: Case) -> None:
    lineup(case).contenders["deep_gemm"].call(0)
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(_PARTS))
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    options = parser.parse_args()
    chosen = options.suites or _PARTS
    if unknown := set(chosen) - set(_PARTS):
        parser.error(f"unknown suites: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a Hopper GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    cases = [case for suite in chosen for case in SUITES.get(suite, ())]
    sweeps = SWEEPS if "sweep" in chosen else []

    if deep_gemm():  # it compiles for seconds on each shape, into a cache on disk
        workers = min(12, len(os.sched_getaffinity(0)))
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(_compile_peer, itertools.chain(cases, *sweeps), chunksize=4))
    else:
        print("DeepGEMM is not installed, so it sits this run out")

    peer_version = deep_gemm() and getattr(deep_gemm(), "__version__", "unknown")
    versions = {"torch": torch.__version__, "dg_aot": importlib.metadata.version("dg_aot")}
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name()}
    results |= {"rows": [], "sweeps": [], "costs": []}
    results["versions"] = versions | {"DeepGEMM": peer_version}
    try:
        for case in cases:
            results["rows"].append(row := measure(case))
            print(*case, row["times_us"], flush=True)
        results["stats"] = dg_aot.stats()
        results["sweeps"] += map(sweep, sweeps)
        for part in costs.PARTS if "costs" in chosen else ():
            results["costs"] += part()
    finally:
        (options.out / "results.json").write_text(json.dumps(results))
    print(report.write(results, options.out))


if __name__ == "__main__":
    main()
