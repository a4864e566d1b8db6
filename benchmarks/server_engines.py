"""vLLM and SGLang on random weights, behind one interface, and what is measured of them."""

from __future__ import annotations

import importlib.util
import json
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import vllm_engine
from benchmarks.server_probe import Probe, fill_weights
from benchmarks.server_race import answer_calls, reply_from

WORDS, PROMPT = 16384, 4096
_BATCH, _STEPS, _CACHE_TOKENS = 32, 64, 17 << 10
_CONTEXTS = {1: _BATCH, _BATCH: PROMPT // _BATCH}
"""By the batch. Every pass then has 1, 32 or 4096 rows, which spares DeepGEMM other compiles."""
_CACHES = (
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "DG_AOT_CACHE_DIR"),
    *("DG_JIT_CACHE_DIR", "TRTLLM_DG_CACHE_DIR"),
)
# Without these, DeepGEMM's start-up would compile for every M.
_NO_WARM_UP = {"VLLM_DEEP_GEMM_WARMUP": "skip", "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0"}


class Kernels(NamedTuple):
    variables: dict[str, str]
    moe_backend: str = "auto"
    linear_backend: str = "auto"


class Setup(NamedTuple):
    config: dict[str, Any]
    kernels: Kernels
    is_compiled: bool
    is_quick: bool
    """Whether it captures only the graphs that are timed."""
    is_cold: bool
    """Whether it starts with empty caches."""


class Engine(ABC):
    start_s: float

    @abstractmethod
    def __init__(self, folder: Path, setup: Setup) -> None: ...

    @abstractmethod
    def generate(self, prompts: list[list[int]], tokens: int) -> None:
        """Returns once the engine is idle."""

    @abstractmethod
    def probe(self, name: str) -> Any:
        """Calls a method of the `Probe` in the process that runs the model."""


def vllm_options(setup: Setup) -> dict[str, Any]:
    config, kernels = setup.config, setup.kernels
    compilation: dict[str, Any] = {"cudagraph_capture_sizes": [1, _BATCH]} if setup.is_quick else {}
    if not setup.is_compiled:
        compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    heads = config["num_hidden_layers"] * config["num_key_value_heads"]
    return {
        "load_format": "dummy",
        "max_model_len": 2 * PROMPT,
        "max_num_seqs": _BATCH if setup.is_quick else 256,
        "max_num_batched_tokens": PROMPT if setup.is_quick else 2 * PROMPT,
        "kv_cache_memory_bytes": _CACHE_TOKENS * heads * 4 * config["head_dim"],
        "moe_backend": kernels.moe_backend,
        "linear_backend": kernels.linear_backend,
        "enable_flashinfer_autotune": False,  # none of these kernels has anything to tune there
        "compilation_config": compilation,
    }


class Vllm(Engine):
    def __init__(self, folder: Path, setup: Setup) -> None:
        is_fp8 = setup.config["quantization_config"]["quant_method"] == "fp8"
        if is_fp8 and not setup.kernels.variables and not importlib.util.find_spec("flashinfer"):
            raise RuntimeError("a stock vLLM has FlashInfer, which is not installed")
        os.environ.update(vllm_engine.OFFLINE)
        from vllm import ModelRegistry
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
        from vllm.plugins import load_general_plugins

        if not setup.is_cold:  # or a further process would import vLLM, to look at the class
            load_general_plugins()
            (name,) = setup.config["architectures"]
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
        DummyModelLoader.load_weights = lambda _, model, *args, **kwargs: fill_weights(model)
        self._llm, self._probe = vllm_engine.start(folder, **vllm_options(setup)), Probe()

    def generate(self, prompts: list[list[int]], tokens: int) -> None:
        vllm_engine.generate(self._llm, prompts, tokens)
        torch.cuda.synchronize()

    def probe(self, name: str) -> Any:
        return self._probe(name)


def _run_scheduler(pipe: Connection, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = fill_weights
    threading.Thread(target=answer_calls, args=(pipe, Probe()), daemon=True).start()
    run_scheduler_process(*args, **kwargs)


class Sglang(Engine):
    """Its model runs in a further process. A step's graph includes the output head."""

    def __init__(self, folder: Path, setup: Setup) -> None:
        os.environ.update(vllm_engine.OFFLINE, SGLANG_HOST_IP="127.0.0.1")
        # The default, a TCP store, looks host names up.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
        from sglang.srt.entrypoints.engine import Engine as Base

        self._pipe, theirs = multiprocessing.Pipe()
        probed = {"run_scheduler_process_func": staticmethod(partial(_run_scheduler, theirs))}
        self._engine = type("Engine", (Base,), probed)(
            model_path=str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            log_level="info",
            # These three need no further library.
            attention_backend="triton",
            sampling_backend="pytorch",
            grammar_backend="none",
            max_total_tokens=_CACHE_TOKENS,
            mem_fraction_static=0.99,  # so that what other engines take meanwhile does not count
            max_running_requests=_BATCH,
            cuda_graph_bs_decode=[1, _BATCH],
            disable_prefill_cuda_graph=True,
            disable_radix_cache=True,
            disable_overlap_schedule=True,  # or it answers with one more step in flight
            sleep_on_idle=True,  # or the scheduler's loop would hold up the probe's thread
        )

    def generate(self, prompts: list[list[int]], tokens: int) -> None:
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        self._engine.generate(input_ids=prompts, sampling_params=sampling)

    def probe(self, name: str) -> Any:
        self._pipe.send(name)
        return reply_from(self._pipe)


def _prompts(count: int, length: int) -> list[list[int]]:
    draw = torch.Generator().manual_seed(length)
    return torch.randint(WORDS, (count, length), generator=draw).tolist()


def _generating_ms(engine: Engine, prompts: list[list[int]], tokens: int) -> float:
    started = time.perf_counter()
    engine.generate(prompts, tokens)
    return 1e3 * (time.perf_counter() - started)


def _graph_ms(engine: Engine, batch: int) -> float:
    """The replay of a decoding step's graph, which leaves out the host."""
    engine.probe("watch_graphs")
    engine.generate(_prompts(batch, _CONTEXTS[batch]), 8)
    return float(engine.probe("graph_us")) / 1e3


def _kernels(engine: Engine, batch: int) -> float:
    _graph_ms(engine, batch)
    return float(engine.probe("list_kernels"))


def _step_ms(engine: Engine, batch: int) -> float:
    """A step as a user sees it: all that `_STEPS` more tokens take."""
    prompts = _prompts(batch, _CONTEXTS[batch])
    short = _generating_ms(engine, prompts, 4)
    return (_generating_ms(engine, prompts, 4 + _STEPS) - short) / _STEPS


def _prefill_ms(engine: Engine, count: int) -> float:
    """For each prompt, where `count` of them arrive together."""
    prompts, rounds = _prompts(count, PROMPT), range(5 if count == 1 else 1)
    return statistics.median(_generating_ms(engine, prompts, 1) for _ in rounds) / count


def _prefill_gpu_ms(engine: Engine) -> float:
    """The time in which some kernel runs for one prompt, which leaves out waits for the host."""
    engine.probe("watch_kernels")
    engine.generate(_prompts(1, PROMPT), 1)
    return float(engine.probe("busy_us")) / 1e3


_Measures = dict[str, tuple[Callable[[Engine], float], str]]
"""Each one's function and unit. Those that attach the profiler come last."""
_GRAPHS: _Measures = {f"graph at {n}": (partial(_graph_ms, batch=n), "ms") for n in _CONTEXTS}
_PROFILED: _Measures = {"prefill on the GPU": (_prefill_gpu_ms, "ms")}
OF_A_STEP: _Measures = {
    **_GRAPHS,
    **_PROFILED,
    **{f"kernels at {n}": (partial(_kernels, batch=n), "kernels") for n in _CONTEXTS},
}
OF_WHOLE_MODELS: _Measures = {
    "start": (lambda engine: engine.start_s, "s"),
    **_GRAPHS,
    **{f"step at {n}": (partial(_step_ms, batch=n), "ms") for n in _CONTEXTS},
    **{f"prefill of {n}": (partial(_prefill_ms, count=n), "ms") for n in (1, 4)},
    **_PROFILED,
}


def start(kind: type[Engine], setup: Setup, scratch: Path) -> Callable[[str], float]:
    """Returns the function that takes a measure. `start_s` runs from the server's import to its
    first token."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "config.json").write_text(json.dumps(setup.config))
    caches = dict.fromkeys(_CACHES, str(folder)) if setup.is_cold else {}
    os.environ.update(caches | _NO_WARM_UP | {"DG_AOT_PLUGIN": "0"} | setup.kernels.variables)
    started = time.perf_counter()
    engine = kind(folder, setup)
    engine.generate([[1]], 1)
    engine.start_s = round(time.perf_counter() - started, 1)
    for batch, length in *_CONTEXTS.items(), (1, PROMPT):
        engine.generate(_prompts(batch, length), 4)
    print(f"Ready after {time.perf_counter() - started:.0f} s", flush=True)
    if os.environ["DG_AOT_PLUGIN"] == "1" and not engine.probe("has_ours"):
        raise RuntimeError("the plug-in serves no layer")
    return lambda name: (OF_A_STEP | OF_WHOLE_MODELS)[name][0](engine)
