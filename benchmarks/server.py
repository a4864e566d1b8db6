"""Times whole models in vLLM, with the plug-in and with each of vLLM's own choices of kernels."""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import vllm_engine
from benchmarks.records import OURS, Row, ratios
from benchmarks.suite import Case, Options, Suite, UsageError

_FP8 = {
    "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
    "modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(48)],
}  # fmt: skip
_QWEN3 = {
    "num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "dtype": "bfloat16",
    "max_position_embeddings": 40960, "quantization_config": _FP8,
}  # fmt: skip
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-8B": _QWEN3 | {
        "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 36,
        "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": _QWEN3 | {
        "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"],
        "num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}  # fmt: skip
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True}
MODELS["Qwen3-8B in INT4"] = MODELS["Qwen3-8B"] | {
    "quantization_config": {
        "quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
    },
}  # fmt: skip
MODELS["gpt-oss-20b"] = {
    "model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "num_hidden_layers": 24,
    "hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32, "head_dim": 64,
    "num_experts_per_tok": 4, "num_attention_heads": 64, "num_key_value_heads": 8,
    "vocab_size": 201088, "dtype": "bfloat16", "quantization_config": {"quant_method": "mxfp4"},
}  # fmt: skip


class Kernels(NamedTuple):
    variables: dict[str, str]
    moe_backend: str = "auto"
    linear_backend: str = "auto"


# Without the skip, DeepGEMM's start-up would also compile for every M.
_DEEP_GEMM = {"VLLM_DEEP_GEMM_WARMUP": "skip"}
KERNELS = {
    "dg_aot": Kernels({"DG_AOT_PLUGIN": "1"}),
    "DeepGEMM": Kernels(_DEEP_GEMM),
    "CUTLASS": Kernels({"VLLM_USE_DEEP_GEMM": "0"}),
    "DeepGEMM experts": Kernels(_DEEP_GEMM, "deep_gemm"),
    "dg_aot, FP8 tokens": Kernels({"DG_AOT_PLUGIN": "1", "DG_AOT_ACTIVATIONS": "fp8"}),
    "default": Kernels({}),
    "Marlin": Kernels({}, "marlin", "marlin"),
    "Humming": Kernels({}, "humming", "humming"),
}
_FOR_FP8 = OURS, "DeepGEMM", "CUTLASS"
CHOICES = {
    "Qwen3-8B": _FOR_FP8,
    "Qwen3-30B-A3B": (*_FOR_FP8, "DeepGEMM experts"),
    "Qwen3-8B in INT4": (OURS, "default", "Marlin", "Humming"),
    "gpt-oss-20b": (OURS, "dg_aot, FP8 tokens", "default", "Marlin", "Humming"),
}
"""Each model's kernels. A stock vLLM has "default", which for FP8 is "DeepGEMM"."""
MEASURES: dict[str, Callable[[Any], float]] = {
    "graph at 1": partial(vllm_engine.step_us, batch=1),
    "graph at 32": partial(vllm_engine.step_us, batch=32),
    "step at 1": partial(vllm_engine.decode_us, batch=1),
    "step at 32": partial(vllm_engine.decode_us, batch=32),
    "prefill of 1": partial(vllm_engine.prefill_us, count=1),
    "prefill of 4": partial(vllm_engine.prefill_us, count=4),
    "prefill on the GPU": vllm_engine.prefill_gpu_us,
}
_CACHE_TOKENS = 17 << 10

_engine: Any = None


def start(config: dict[str, Any], kernels: Kernels, folder: Path, quick: bool) -> float:
    """Seconds from the import of vLLM to its first token, with nothing cached."""
    global _engine
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    caches = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "DG_AOT_CACHE_DIR"
    os.environ.update(dict.fromkeys(caches, str(folder)), DG_AOT_PLUGIN="0")
    os.environ.update(kernels.variables)
    heads = config["num_hidden_layers"] * config["num_key_value_heads"]
    started = time.perf_counter()
    try:
        _engine = vllm_engine.start(
            folder,
            load_format="dummy",
            max_model_len=8192,
            max_num_seqs=256,
            max_num_batched_tokens=8192,
            kv_cache_memory_bytes=_CACHE_TOKENS * heads * 4 * config["head_dim"],
            moe_backend=kernels.moe_backend,
            linear_backend=kernels.linear_backend,
            compilation_config={"cudagraph_capture_sizes": [1, 32]} if quick else {},
        )
    except Exception:  # the compiler's errors cannot be pickled
        raise RuntimeError(traceback.format_exc()) from None
    vllm_engine.generate(_engine, [[1]], 1)
    start_s = time.perf_counter() - started
    for name in MEASURES:
        measure(name)
    return start_s


def measure(name: str) -> float:
    return MEASURES[name](_engine)


def race(model: str, cases: list[str], options: Options) -> dict[str, dict[str, float]]:
    """An engine for each choice of kernels. They start together, and are timed in random turns."""
    with ExitStack() as stack:
        scratch, engines, starts = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}, {}
        for number, case in enumerate(cases):
            depth = {"num_hidden_layers": options.layers} if options.layers else {}
            setup = MODELS[model] | depth, KERNELS[case], scratch / str(number), options.quick
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            engines[case] = stack.enter_context(pool)
            starts[case] = pool.submit(start, *setup)
        for case in [case for case in cases if starts[case].exception()]:
            print(f"{model} on {case} did not start: {starts.pop(case).exception()}", flush=True)
        times: dict[Any, list[float]] = {(case, name): [] for case in starts for name in MEASURES}
        for _ in range(options.rounds):
            for case, name in random.sample(list(times), len(times)):
                times[case, name].append(engines[case].submit(measure, name).result())
        return {
            case: {"start": started.result()}
            | {name: statistics.median(times[case, name]) / 1e3 for name in MEASURES}
            for case, started in starts.items()
        }


def _speeds(times: dict[str, float]) -> dict[str, float]:
    """Over the best of vLLM's kernels, and over those of a stock install."""
    best = min((ms for kernels, ms in times.items() if OURS not in kernels), default=None)
    stock = times.get("default", times.get("DeepGEMM"))
    return ratios({
        "speed": (best, times.get(OURS)),
        "over the default": (stock, times.get(OURS)),
        "with FP8 tokens, over the default": (stock, times.get("dg_aot, FP8 tokens")),
    })  # fmt: skip


def _measure_model(case: Case, options: Options) -> Iterator[Row]:
    (model,), wanted = case, options.kernels or (KERNELS if options.peers else [OURS])
    if unknown := set(wanted) - set(KERNELS):
        raise UsageError(f"--kernels {', '.join(unknown)} is none of {', '.join(KERNELS)}")
    choices = [name for name in wanted if name in CHOICES[model]]
    found: dict[str, dict[str, float]] = {}
    for first in range(0, len(choices), options.at_once):
        found |= race(model, choices[first : first + options.at_once], options)
    note = f"{options.layers} layers" if options.layers else ""
    if found:
        starts = {kernels: round(each["start"], 1) for kernels, each in found.items()}
        yield Row((model, "start"), starts, unit="s", note=note)
        for name in MEASURES:
            times = {kernels: round(each[name], 3) for kernels, each in found.items()}
            yield Row((model, name), times, _speeds(times), "ms", note)
    if missing := [name for name in choices if name not in found]:
        raise RuntimeError(f"vLLM did not start on {', '.join(missing)}")


SUITES = {"models": Suite([(model,) for model in MODELS], _measure_model)}
