"""The host's time and memory for eager calls, beside torch's."""

from __future__ import annotations

import copy
import ctypes
import gc
import importlib.util
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from contenders import deep_gemm
from suites import normal, weight_copies
from timing import host_us

import dg_aot
from dg_aot.cuda.driver import cuda

Figure = tuple[str, float, str]
"""What was measured, its value and its unit."""

_MOST_ROWS = 8192
_QWEN3_8B: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def calls() -> Iterator[Figure]:
    x, weights, out = normal(16, 7168), weight_copies(576, 7168), normal(16, 576)
    a, b = dg_aot.quantize(x), weights[0]
    turns = iter(weights * 100)
    ours = {
        "`gemm` into `out`": lambda: dg_aot.gemm(a, b, out=out),
        "`gemm`, new result and weights": lambda: dg_aot.gemm(a, next(turns)),
        "`quantize`": lambda: dg_aot.quantize(x),
        "`dequantize`": lambda: dg_aot.dequantize(a),
        "torch's `add_`, for scale": lambda: out.add_(out),
    }
    if peer := deep_gemm():
        pairs = tuple(a), tuple(b)
        ours["DeepGEMM"] = lambda: peer.fp8_gemm_nt(*pairs, out)
    source = Path(__file__).parent.parent / "examples" / "affine.cu"
    with dg_aot.KernelBuilder(source, "affine").build() as kernel:
        packed = dg_aot.pack(False, 0, None, ctypes.c_double(1))
        kernel.launch(packed, 1, 32)
        ((_, launch),) = kernel._prepared.values()
        ours["`Kernel.launch`, packed"] = lambda: kernel.launch(packed, 1, 32)
        ours["the driver's launch of that kernel"] = partial(cuda.cuLaunchKernelEx, *launch._call)
        for name, time_us in host_us(ours).items():
            yield f"Host: {name}", time_us, "µs"


@torch.inference_mode()
def linear_layer() -> Iterator[Figure]:
    plain = torch.nn.Linear(4096, 4096, False, "cuda", torch.bfloat16)
    ours, x = dg_aot.nn.Linear.from_float(plain), normal(_MOST_ROWS, 4096)
    for few in x[:1], x[:16]:
        times = host_us({"ours": partial(ours, few), "plain": partial(plain, few)})
        name = f"Host: `nn.Linear` at M = {len(few)}"
        yield name, times["ours"], "µs"
        yield f"{name}, over torch's BF16 layer", times["ours"] / times["plain"], "×"

    firsts: list[float] = []
    repeats: list[float] = []
    for m in random.Random(0).sample(range(17, _MOST_ROWS), 600):
        rows = x[:m]
        torch.cuda.synchronize()
        ours(few)  # so that neither of the timed calls is the one that follows a wait
        for samples in firsts, repeats:
            start = time.perf_counter()
            ours(rows)
            samples.append(time.perf_counter() - start)
    ratio = statistics.median(firsts) / statistics.median(repeats)
    yield "Host: `nn.Linear` at an M not seen before, over a repeated M", ratio, "×"

    layer = dg_aot.nn.Linear(4096, 6144, False, "cuda")
    tracemalloc.start()
    for m in range(1, _MOST_ROWS + 1):
        layer(x[:m])
    gc.collect()
    kept_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    yield (
        f"Host: memory kept by `nn.Linear` after every M up to {_MOST_ROWS}",
        kept_bytes / 1e6,
        "MB",
    )


@torch.inference_mode()
def eager_decoding() -> Iterator[Figure]:
    if not importlib.util.find_spec("transformers"):
        print("transformers is not installed, so eager decoding is left out")
        return
    import transformers

    config = transformers.Qwen3Config(vocab_size=1024, num_hidden_layers=6, **_QWEN3_8B)
    with torch.device("cuda"):
        plain = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    ours = copy.deepcopy(plain)
    dg_aot.nn.convert(ours)
    rounds = [(_decoding_s(plain), _decoding_s(ours)) for _ in range(9)]
    speed = statistics.median(theirs / mine for theirs, mine in rounds)
    yield "Eager decoding of Qwen3-8B's layers in transformers: speed over BF16's", speed, "×"


def _decoding_s(model: Callable[..., Any]) -> float:
    tokens = torch.zeros(1, 32, dtype=torch.int64, device="cuda")
    cache, token = model(tokens, use_cache=True).past_key_values, tokens[:, :1]
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(20):
        model(token, past_key_values=cache, use_cache=True)
    torch.cuda.synchronize()
    return time.perf_counter() - start
