"""Times `moe` beside vLLM's layers, and `gated_gemm` beside the two calls that it replaces.

python benchmarks/moe.py --out results [layers] [recipes] [gated]
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from moe_layers import (
    COPIES,
    MODELS,
    OTHER_RECIPES,
    TOKENS,
    Layer,
    Model,
    exact_layer,
    layers,
    routing,
)
from suites import normal, weight_copies
from timing import Chain, race

import dg_aot

_TOLERANCE = 0.07  # the activations are quantised twice
_CHECKED_TOKENS = 64
_MLP = (24576, 4096)  # of Qwen3-8B
_GATED_MS = (1, 8, 16, 32, 64, 100, 128, 200, 256, 300, 512, 700, 1024, 1500, 2048, 4096, 8192)


def measure_layer(model: Model, tokens: int, skewed: bool) -> dict[str, Any]:
    length = 8 if tokens > 1 else 24
    x, routings = (
        normal(tokens, model.hidden),
        [routing(model, tokens, skewed) for _ in range(length)],
    )
    exact = exact_layer(model, *(tensor[-_CHECKED_TOKENS:] for tensor in (x, *routings[0])))

    def call(layer: Layer, place: int) -> torch.Tensor:
        return layer(x, place % COPIES, *routings[place])

    calls = {name: partial(call, layer) for name, layer in layers(model).items()}
    for name, each in calls.items():
        if not (error := (each(0)[-_CHECKED_TOKENS:] - exact).norm() / exact.norm()) <= _TOLERANCE:
            raise SystemExit(f"{name} has a relative error of {error:.1e} at {tokens} on {model}")
    times = race({name: Chain(each, length) for name, each in calls.items()})
    return {"model": model.name, "tokens": tokens, "skewed": skewed, "times_us": times}


def measure_gated(m: int) -> dict[str, Any]:
    a, copies = dg_aot.quantize(normal(m, _MLP[1])), weight_copies(*_MLP)
    calls: dict[str, Callable[[int], Any]] = {
        "dg_aot": lambda place: dg_aot.gated_gemm(a, copies[place % len(copies)]),
        "two_calls": lambda i: dg_aot.silu_mul_quantize(dg_aot.gemm(a, copies[i % len(copies)])),
    }
    fused, apart = (dg_aot.dequantize(call(0)) for call in calls.values())
    if not (error := (fused - apart).norm() / apart.norm()) <= 0.01:
        raise SystemExit(f"gated_gemm has a relative error of {error:.1e} at M = {m}")
    return {"m": m, "times_us": race({name: Chain(call, 9) for name, call in calls.items()})}


def lead(row: dict[str, Any]) -> float:
    times: dict[str, float] = row["times_us"]
    return min(t for name, t in times.items() if name != "dg_aot") / times["dg_aot"]


def report(results: dict[str, Any]) -> str:
    lines = [
        "| model | routing | tokens | dg_aot | Triton | DeepGEMM | speed-up |",
        "|---" * 7 + "|",
    ]
    rows = [row for row in results["layers"] if len(row["times_us"]) > 1]
    for row in rows:
        times, kind = row["times_us"], "skewed" if row["skewed"] else "uniform"
        triton = min(t for name, t in times.items() if name.startswith("triton"))
        cells = " | ".join(
            f"{t:.1f}" for t in (times["dg_aot"], triton, times.get("deep_gemm", math.nan))
        )
        lines.append(f"| {row['model']} | {kind} | {row['tokens']} | {cells} | {lead(row):.2f} |")
    lines.append("")
    for (model, skewed), alike in itertools.groupby(rows, lambda r: (r["model"], r["skewed"])):
        mean = statistics.geometric_mean(map(lead, alike))
        lines.append(f"- {model}, {'skewed' if skewed else 'uniform'}: {mean:.3f}")
    lines += ["", "| M | gated_gemm | two calls | speed-up |", "|---" * 4 + "|"]
    for row in results["gated"]:
        cells = " | ".join(f"{t:.1f}" for t in row["times_us"].values())
        lines.append(f"| {row['m']} | {cells} | {lead(row):.2f} |")
    return "\n".join(lines)


def compile_peers(case: tuple[Model, int]) -> None:
    model, tokens = case
    for layer in layers(model).values():
        layer(normal(tokens, model.hidden), 0, *routing(model, tokens, False))
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help="layers, recipes, gated")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--workers", type=int, default=5, help="that compile the peers' kernels")
    options = parser.parse_args()
    parts = options.parts or ("layers", "recipes", "gated")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a Hopper GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    models = MODELS * ("layers" in parts) + OTHER_RECIPES * ("recipes" in parts)
    if workers := min(options.workers, len(os.sched_getaffinity(0))):
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(compile_peers, itertools.product(models, TOKENS)))
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "layers": [], "gated": []}
    try:
        for model, skewed, tokens in itertools.product(models, (False, True), TOKENS):
            results["layers"].append(row := measure_layer(model, tokens, skewed))
            print(row, flush=True)
        results["gated"] += map(measure_gated, _GATED_MS if "gated" in parts else ())
    finally:
        (options.out / "moe.json").write_text(json.dumps(results))
    print(report(results))


if __name__ == "__main__":
    main()
