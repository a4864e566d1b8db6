"""Times weight gradients beside DeepGEMM's, and trainable layers beside BF16 ones.

python benchmarks/training.py --out results
"""

from __future__ import annotations

import argparse
import copy
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from contenders import deep_gemm
from printing import table
from suites import normal
from timing import Chain, race
from torch import Tensor, nn

import dg_aot

DENSE = (4096, 7168, 4096), (7168, 2048, 8192), (24576, 4096, 8192)
GROUPED = (8, 4096, 7168, 4096), (16, 7168, 2048, 2048), (32, 1536, 2048, 512)
# Qwen3-32B's q, k, v, o, gate, up and down.
LAYER = (8192, 5120), *[(1024, 5120)] * 2, (5120, 8192), *[(25600, 5120)] * 2, (5120, 25600)
TOKENS = 8192
_TOLERANCE = 2e-3
_Calls = dict[str, Callable[[], Any]]


def dense(m: int, n: int, k: int) -> tuple[_Calls, Tensor]:
    a, b, d = dg_aot.quantize(normal(m, k)), dg_aot.quantize(normal(n, k)), torch.zeros(m, n)
    return {
        "dg_aot": lambda: dg_aot.gemm(a, b, out=d, accumulate=True),
        "DeepGEMM": lambda: deep_gemm().fp8_gemm_nt(a, b, d, d, recipe=(1, 1, 128)),
    }, d


def grouped(groups: int, m: int, n: int, mean_k: int) -> tuple[_Calls, Tensor]:
    """DeepGEMM needs each group's K in whole blocks, and a matrix of its own."""
    draw = random.Random(groups)
    ks = [128 * round(mean_k * draw.uniform(0.7, 1.3) / 128) for _ in range(groups)]
    a, b = (dg_aot.quantize(normal(rows, sum(ks))) for rows in (m, n))
    flat = [(torch.cat([t.flatten() for t in q.data.split(ks, 1)]), q.scale) for q in (a, b)]
    sizes, d = torch.tensor(ks, dtype=torch.int32), torch.zeros(groups, m, n)
    ends = sizes.cumsum(0)
    return {
        "dg_aot": lambda: dg_aot.k_grouped_gemm(a, b, ends, out=d, accumulate=True),
        "DeepGEMM": lambda: deep_gemm().k_grouped_fp8_gemm_nt_contiguous(*flat, d, ks, sizes, d),
    }, d


def time_kernels(calls: _Calls, d: Tensor) -> dict[str, float]:
    ours, theirs = [(d.zero_(), call(), d.clone())[2] for call in calls.values()]
    if not (distance := float((ours - theirs).norm() / theirs.norm())) <= _TOLERANCE:
        raise SystemExit(f"the results are {distance:.1e} apart")
    return race({name: Chain(lambda _, call=call: call(), 4) for name, call in calls.items()})  # type: ignore[misc]


def projection(n: int, k: int) -> tuple[nn.Module, list[Tensor]]:
    return nn.Linear(k, n, False, dtype=torch.bfloat16), [normal(TOKENS, k).requires_grad_()]


class _InTurn(nn.ModuleList):
    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def all_projections() -> tuple[nn.Module, list[Tensor]]:
    """As in a model, the host gets ahead of the small ones while the large ones run."""
    layers, inputs = zip(*(projection(*sizes) for sizes in LAYER), strict=True)
    return _InTurn(layers), [x for (x,) in inputs]


def experts() -> tuple[nn.Module, list[Tensor]]:
    """Qwen3-30B-A3B's, on transformers' grouped GEMMs."""
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    config = qwen.Qwen3MoeConfig(hidden_size=2048, moe_intermediate_size=768, num_experts=128)  # type: ignore[attr-defined]
    config._experts_implementation = "grouped_mm"
    layer = qwen.Qwen3MoeExperts(config).bfloat16()
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.02)
    shares, index = torch.rand(TOKENS, 128).topk(8)
    return layer, [
        normal(TOKENS, 2048).requires_grad_(),
        index,
        shares.bfloat16().requires_grad_(),
    ]


def time_layer(layer: nn.Module, inputs: list[Tensor]) -> dict[str, float]:
    """Forward and backward, eagerly and with the host's time."""
    dg_aot.nn.convert(ours := nn.Sequential(copy.deepcopy(layer)), trainable=True)
    layers, out = {"dg_aot": ours[0], "BF16": layer}, layer(*inputs)
    gradient = list(map(torch.randn_like, out if isinstance(out, list) else [out]))
    times: dict[str, list[float]] = {name: [] for name in layers}
    for _ in range(8):
        for name, each in random.sample(list(layers.items()), len(layers)):
            wanted = [x for x in (*inputs, *each.parameters()) if x.requires_grad]
            time.sleep(0.02)
            started = time.perf_counter()
            for _ in range(3):
                torch.autograd.grad(each(*inputs), wanted, gradient)
            torch.cuda.synchronize()
            times[name].append(1e6 * (time.perf_counter() - started) / 3)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def report(rows: list[dict[str, Any]]) -> str:
    lines = []
    leads: dict[str, list[float]] = {}
    for row in rows:
        ours, peer = row["times_us"].values()
        leads.setdefault(row["suite"], []).append(lead := peer / ours)
        lines.append([row["suite"], row["sizes"], f"{ours:.0f}", f"{peer:.0f}", f"{lead:.2f}×"])
    means = (f"- {suite}: {statistics.geometric_mean(each):.3f}" for suite, each in leads.items())
    header = "suite", "sizes", "dg_aot, µs", "peer, µs", "speed"
    return "\n".join([table(header, lines), "", *means])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a Hopper GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    suites: list[Any] = [(projection, dict.fromkeys(LAYER), time_layer)]
    suites += [(make, [()], time_layer) for make in (all_projections, experts)]
    if deep_gemm():
        suites += [(dense, DENSE, time_kernels), (grouped, GROUPED, time_kernels)]
    rows = []
    for make, all_sizes, measure in suites:
        for sizes in all_sizes:
            with torch.device("cuda"):  # while it holds, each call of torch's takes the host longer
                case = make(*sizes)
            rows.append({"suite": make.__name__, "sizes": sizes, "times_us": measure(*case)})
    (options.out / "training.json").write_text(json.dumps(rows))
    print(torch.cuda.get_device_name(), report(rows), sep="\n")


if __name__ == "__main__":
    main()
