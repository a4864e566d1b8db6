"""Figures beside the suites: first calls, conversions, whole layers and the picks' quality."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch

import dg_aot
from benchmarks.gemm import DENSE
from benchmarks.operands import DEVICE, normal, weight_copies
from benchmarks.records import Row, figure
from benchmarks.suite import Options, figures
from benchmarks.timing import Chain, race

_QWEN3_32B = ((10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600))

_FIRST_CALLS = """
import json, time, torch, dg_aot
times = []
for m, n, k in (16, 7168, 2048), (4096, 2112, 7168), (77, 3328, 4352), (3000, 5888, 3328):
    a = torch.zeros(m, k, device="cuda").to(torch.float8_e4m3fn), torch.ones(m, k // 128).cuda()
    b = torch.zeros(n, k, device="cuda").to(a[0].dtype), torch.ones(-(-n // 128), k // 128).cuda()
    torch.cuda.synchronize()
    start = time.perf_counter()
    dg_aot.gemm(a, b)
    torch.cuda.synchronize()
    times.append(time.perf_counter() - start)
print(json.dumps(times))
"""


def first_calls(_: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"DG_AOT_CACHE_DIR": folder}
        command = [sys.executable, "-c", _FIRST_CALLS]
        times = json.loads(subprocess.check_output(command, env=environment, cwd=folder))
    yield figure("A process's first call, on a table shape", 1e3 * times[0], "ms")
    yield figure("The first call on a second table shape", 1e3 * times[1], "ms")
    name = "The first call on an unseen shape, tuning included (slower of two)"
    yield figure(name, max(times[2:]), "s")


def conversions(_: Options) -> Iterator[Row]:
    x = normal(32768, 7168)
    chains = {
        "`quantize`, 1×128": Chain(lambda _: dg_aot.quantize(x), 8),
        "`quantize`, 128×128": Chain(lambda _: dg_aot.quantize(x, (128, 128)), 8),
        "`silu_mul_quantize`": Chain(lambda _: dg_aot.silu_mul_quantize(x), 8),
    }
    for name, time_us in race(chains).items():
        moved = x.numel() * (2.5 if "silu" in name else 3)
        yield figure(f"{name}, of 32768×7168 in BF16", moved / time_us / 1e6, "TB/s")
    ratios = [_fused_speed(1, n, k) for n, k in DENSE]
    name = "`nn.Linear` at M = 1: speed over `quantize` and `gemm`"
    yield figure(f"{name}, mean", statistics.geometric_mean(ratios), "×")
    yield figure(f"{name}, least", min(ratios), "×")
    for m in (16, 256):
        extra = [_quantize_ahead_us(m, n, k) for n, k in DENSE]
        yield figure(f"`quantize` ahead of `gemm` at M = {m}: mean", statistics.mean(extra), "µs")
        yield figure(f"`quantize` ahead of `gemm` at M = {m}: most", max(extra), "µs")


def _fused_speed(m: int, n: int, k: int) -> float:
    from dg_aot.ops.linear.op import linear

    x, b = normal(m, k), weight_copies(n, k)
    length = max(len(b), 24)
    one = Chain(lambda place: linear(x, *b[place % len(b)], None, False), length)
    two = Chain(lambda place: dg_aot.gemm(dg_aot.quantize(x), b[place % len(b)]), length)
    times = race({"one": one, "two": two})
    return times["two"] / times["one"]


def _quantize_ahead_us(m: int, n: int, k: int) -> float:
    x, b = normal(m, k), weight_copies(n, k)
    a, length = dg_aot.quantize(x), max(len(b), 24)
    alone = Chain(lambda place: dg_aot.gemm(a, b[place % len(b)]), length)
    both = Chain(lambda place: dg_aot.gemm(dg_aot.quantize(x), b[place % len(b)]), length)
    times = race({"alone": alone, "both": both})
    return times["both"] - times["alone"]


def batched(_: Options) -> Iterator[Row]:
    groups, m, n, k = 4, 4096, 4096, 7168
    a, b = dg_aot.quantize(normal(groups, m, k)), weight_copies(groups, n, k)[0]
    first, out = (b.data[0], b.scale[0]), normal(groups, m, n)
    chains = {
        "batched": Chain(lambda _: dg_aot.batched_gemm(a, b, out=out), 8),
        "dense": Chain(lambda _: dg_aot.gemm(a, first, out=out), 8),
    }
    times = race(chains)
    name = "`batched_gemm` of 4×4096×4096×7168: time over one dense GEMM's"
    yield figure(name, times["batched"] / times["dense"], "×")


def batch_invariance(_: Options) -> Iterator[Row]:
    for m in (16, 512, 4096):
        ratios = [_invariant_ratio(m, n, k) for n, k in DENSE]
        name = f"`DG_AOT_BATCH_INVARIANT=1` at M = {m}: time over the default's"
        yield figure(f"{name}, mean", statistics.geometric_mean(ratios), "×")
        yield figure(f"{name}, most", max(ratios), "×")


def _invariant_ratio(m: int, n: int, k: int) -> float:
    a, b, out = dg_aot.quantize(normal(m, k)), weight_copies(n, k), normal(m, n)
    chains = {}
    for setting in "01":
        with patch.dict(os.environ, DG_AOT_BATCH_INVARIANT=setting):
            chains[setting] = Chain(
                lambda i: dg_aot.gemm(a, b[i % len(b)], out=out), max(len(b), 8)
            )
    times = race(chains)
    return times["1"] / times["0"]


@torch.inference_mode()
def decoder_layer(_: Options) -> Iterator[Row]:
    plain = [torch.nn.Linear(k, n, False, DEVICE, torch.bfloat16) for n, k in _QWEN3_32B]
    ours = [dg_aot.nn.Linear.from_float(layer) for layer in plain]

    def chain(layers: list[Any], tokens: int) -> Chain:
        inputs = [normal(tokens, layer.in_features) for layer in layers]
        kept.append(inputs)
        return Chain(lambda place: layers[place % 4](inputs[place % 4]), 8)

    kept: list[object] = []
    for tokens in (16, 4096):
        times = race({"plain": chain(plain, tokens), "ours": chain(ours, tokens)})
        name = f"Qwen3-32B's four projections at {tokens} tokens: speed over BF16's"
        yield figure(name, times["plain"] / times["ours"], "×")


def picks(_: Options) -> Iterator[Row]:
    from benchmarks.picks import pick_quality

    yield from pick_quality()


SUITES = {
    "first-calls": figures(first_calls, is_quick=False),
    "kernels": figures(conversions, batched, batch_invariance, decoder_layer),
    "picks": figures(picks, is_quick=False),
}
