"""The host's time and memory for eager calls, beside torch's."""

from __future__ import annotations

import copy
import ctypes
import gc
import itertools
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import dg_aot
from benchmarks.operands import DEVICE, normal, weight_copies
from benchmarks.records import Row, figure
from benchmarks.suite import Options, figures
from benchmarks.timing import host_us

_WIDTH, _MOST_ROWS, _NEW_ROW_COUNTS = 4096, 8192, 600
_QWEN3_8B: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def calls(options: Options) -> Iterator[Row]:
    x, weights, out = normal(16, 7168), weight_copies(576, 7168), normal(16, 576)
    a, b = dg_aot.quantize(x), weights[0]
    turns = itertools.cycle(weights)
    named: dict[tuple[str, str], Callable[[], Any]] = {
        ("dg_aot", "`gemm` into `out`"): lambda: dg_aot.gemm(a, b, out=out),
        ("dg_aot", "`gemm`, new result and weights"): lambda: dg_aot.gemm(a, next(turns)),
        ("dg_aot", "`quantize`"): lambda: dg_aot.quantize(x),
        ("dg_aot", "`dequantize`"): lambda: dg_aot.dequantize(a),
        ("torch", "torch's `add_`, for scale"): lambda: out.add_(out),
    }
    if peer := options.peer("deep_gemm"):
        pairs = tuple(a), tuple(b)
        named["DeepGEMM", "DeepGEMM"] = lambda: peer.fp8_gemm_nt(*pairs, out)
    for (contender, what), time_us in host_us(named).items():
        yield figure(what, time_us, "µs", contender)


def own_kernel(_: Options) -> Iterator[Row]:
    from dg_aot.cuda.driver import cuda

    source = Path(__file__).parent.parent / "examples" / "affine.cu"
    with dg_aot.KernelBuilder(source, "affine").build() as kernel:
        packed = dg_aot.pack(False, 0, None, ctypes.c_double(1))
        kernel.launch(packed, 1, 32)
        (prepared,) = kernel._prepared.values()
        driver = partial(cuda.cuLaunchKernelEx, *prepared[1]._call)
        times = host_us({"ours": lambda: kernel.launch(packed, 1, 32), "driver": driver})
    yield figure("`Kernel.launch`, packed", times["ours"], "µs")
    yield figure("the driver's launch of that kernel", times["driver"], "µs", "driver")


@torch.inference_mode()
def linear_layer(_: Options) -> Iterator[Row]:
    plain = torch.nn.Linear(_WIDTH, _WIDTH, False, DEVICE, torch.bfloat16)
    ours, x = dg_aot.nn.Linear.from_float(plain), normal(_MOST_ROWS, _WIDTH)
    for few in x[:1], x[:16]:
        times = host_us({"ours": partial(ours, few), "plain": partial(plain, few)})
        name = f"`nn.Linear` at M = {len(few)}"
        yield figure(name, times["ours"], "µs")
        yield figure(f"{name}, over torch's BF16 layer", times["ours"] / times["plain"], "×")

    firsts: list[float] = []
    repeats: list[float] = []
    for m in random.Random(0).sample(range(17, _MOST_ROWS), _NEW_ROW_COUNTS):
        rows = x[:m]
        torch.cuda.synchronize()
        ours(few)  # so that neither of the timed calls is the one that follows a wait
        for samples in firsts, repeats:
            start = time.perf_counter()
            ours(rows)
            samples.append(time.perf_counter() - start)
    ratio = statistics.median(firsts) / statistics.median(repeats)
    yield figure("`nn.Linear` at an M not seen before, over a repeated M", ratio, "×")


@torch.inference_mode()
def memory(_: Options) -> Iterator[Row]:
    layer, x = dg_aot.nn.Linear(_WIDTH, _WIDTH * 3 // 2, False, DEVICE), normal(_MOST_ROWS, _WIDTH)
    dg_aot.nn.Linear(_WIDTH, _WIDTH, False, DEVICE)(x[:16])  # what a process sets up only once
    tracemalloc.start()
    for m in range(1, _MOST_ROWS + 1):
        layer(x[:m])
    gc.collect()
    kept_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    what = f"memory kept by `nn.Linear` after every M up to {_MOST_ROWS}"
    yield figure(what, kept_bytes / 1e6, "MB")


@torch.inference_mode()
def eager_decoding(_: Options) -> Iterator[Row]:
    import transformers

    config = transformers.Qwen3Config(vocab_size=1024, num_hidden_layers=6, **_QWEN3_8B)
    with torch.device(DEVICE):
        plain = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    ours = copy.deepcopy(plain)
    dg_aot.nn.convert(ours)
    rounds = [(_decoding_s(plain), _decoding_s(ours)) for _ in range(9)]
    speed = statistics.median(theirs / mine for theirs, mine in rounds)
    what = "eager decoding of Qwen3-8B's layers in transformers: speed over BF16's"
    yield figure(what, speed, "×")


def _decoding_s(model: Callable[..., Any]) -> float:
    tokens = torch.zeros(1, 32, dtype=torch.int64, device=DEVICE)
    cache, token = model(tokens, use_cache=True).past_key_values, tokens[:, :1]
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(20):
        model(token, past_key_values=cache, use_cache=True)
    torch.cuda.synchronize()
    return time.perf_counter() - start


SUITES = {
    "calls": figures(calls),
    "linear": figures(linear_layer),
    "others": figures(own_kernel, memory, eager_decoding, is_quick=False),
}
