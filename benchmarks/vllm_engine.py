"""A real vLLM engine in this process, on a machine with no network, and its timings."""

from __future__ import annotations

import math
import os
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

PROMPT, CONTEXT, STEPS = 4096, 128, 64
_OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it compiles with nvcc
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
}


def start(folder: Path, **options: Any) -> Any:
    """With an empty cache of compiled graphs."""
    scratch = tempfile.mkdtemp(dir=folder)
    os.environ.update(_OFFLINE, VLLM_CACHE_ROOT=scratch)
    from vllm import LLM
    from vllm.v1.executor import uniproc_executor

    # The default, a TCP store, looks host names up.
    uniproc_executor.get_distributed_init_method = lambda *_: f"file://{scratch}/store"
    if options.get("load_format") == "dummy":
        _load_random_weights()
    # The second option lets engines share a GPU.
    options = {"kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.05} | options
    return LLM(str(folder), skip_tokenizer_init=True, enable_prefix_caching=False, **options)


def generate(llm: Any, prompts: list[list[int]], tokens: int, **options: Any) -> Any:
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
    )
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)


def _load_random_weights() -> None:
    """In place of vLLM's dummy ones, which are zero in FP8 and in four bits. That saves power, and
    sends all tokens to the same experts. Each choice of kernels then repacks the same weights."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    DummyModelLoader.load_weights = lambda _, model, *args, **kwargs: fill_weights(model)


def fill_weights(model: torch.nn.Module) -> None:
    """For weights in the checkpoint's layout."""
    for name, parameter in model.named_parameters():
        weight = parameter.data
        torch.manual_seed(zlib.crc32(name.encode()))
        if "_scale" in name and weight.dim() > 1:
            # Small terms keep the tokens apart in the residual stream.
            is_term = any(part in name for part in ("o_proj", "down_proj", "w2_"))
            power = (-8 if is_term else -6) - 2 * (weight.dtype != torch.float32)  # four bits
            weight.fill_(127 + power if weight.dtype == torch.uint8 else 2.0**power)
        elif "norm" in name:
            weight.fill_(1)
        elif "bias" in name or "sinks" in name:
            weight.zero_()
        elif weight.dim() > 1 and not weight.is_floating_point():
            # Neither kind of nibble has a mean, once INT4's -8 is left out.
            for part in weight.view(torch.uint8).chunk(16):
                low, high = (torch.randint_like(part, int(weight.itemsize > 1), 16) for _ in "lh")
                part.copy_(low + 16 * high)
        elif weight.dim() > 1:
            spread = 1 if weight.itemsize == 1 or "embed" in name else 2.0**-6
            for part in weight.chunk(16):  # engines that share a GPU leave little of it free
                part.copy_(torch.randn_like(part, dtype=torch.bfloat16).mul_(spread))


def _prompts(count: int, length: int) -> list[list[int]]:
    return torch.randint(100_000, (count, length), generator=torch.manual_seed(length)).tolist()


def _median_s(call: Callable[[], Any], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        started = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def step_us(llm: Any, batch: int) -> float:
    """The replay of a decoding step's graph, which leaves out the host and the output head."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay

    def record(graph: torch.cuda.CUDAGraph) -> None:
        graphs.append(graph)
        replay(graph)

    with patch.object(torch.cuda.CUDAGraph, "replay", record):
        generate(llm, _prompts(batch, CONTEXT), 8)
    if graphs[-1] is not graphs[-2]:
        raise RuntimeError("a decoding step is not one graph")
    return 1e6 * _median_s(lambda: list(map(replay, graphs[-1:] * 10)), 3) / 10


def decode_us(llm: Any, batch: int) -> float:
    """A step as a user sees it: all that `STEPS` more tokens take."""
    prompts = _prompts(batch, CONTEXT)
    short = _median_s(lambda: generate(llm, prompts, 4), 1)
    return 1e6 * (_median_s(lambda: generate(llm, prompts, 4 + STEPS), 1) - short) / STEPS


def prefill_us(llm: Any, count: int) -> float:
    """For each prompt, where `count` of them arrive together."""
    prompts = _prompts(count, PROMPT)
    return 1e6 * _median_s(lambda: generate(llm, prompts, 1), 5 if count == 1 else 1) / count


def prefill_gpu_us(llm: Any) -> float:
    """The time in which some kernel runs for one prompt, which leaves out waits for the host."""
    prompts = _prompts(1, PROMPT)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(llm, prompts, 1)
        torch.cuda.synchronize()
    on_gpu = (each for each in profile.events() if each.device_type.name == "CUDA")
    return covered((each.time_range.start, each.time_range.end) for each in on_gpu)


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union. Kernels overlap on several streams, and where one starts early."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total
