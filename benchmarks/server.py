"""Times models in vLLM and SGLang, with the plug-in and with the server's own kernels."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import server_engines
from benchmarks.records import OURS, Row, ratios
from benchmarks.server_engines import Engine, Kernels, Setup, Sglang, Vllm
from benchmarks.server_race import race
from benchmarks.suite import Case, Options, Suite, UsageError
from dg_aot.sizes import round_up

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

_DEFAULT, _FP8_TOKENS = "default", "dg_aot, FP8 tokens"
_NO_FLASHINFER = {"VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0"}
KERNELS = {
    OURS: Kernels({"DG_AOT_PLUGIN": "1"}),
    _FP8_TOKENS: Kernels({"DG_AOT_PLUGIN": "1", "DG_AOT_ACTIVATIONS": "fp8"}),
    _DEFAULT: Kernels({}),
    "DeepGEMM": Kernels(_NO_FLASHINFER),
    "CUTLASS": Kernels(_NO_FLASHINFER | {"VLLM_USE_DEEP_GEMM": "0"}),
    "DeepGEMM experts": Kernels({}, "deep_gemm"),
    "Marlin": Kernels({}, "marlin", "marlin"),
    "Humming": Kernels({}, "humming", "humming"),
    "no DeepGEMM": Kernels({"SGLANG_ENABLE_JIT_DEEPGEMM": "0"}),
}
"""A stock install has "default", which in vLLM runs FP8 on FlashInfer and DeepGEMM."""
_FOR_FP8 = OURS, _DEFAULT, "DeepGEMM", "CUTLASS"
_IN_VLLM = {
    "Qwen3-8B": _FOR_FP8,
    "Qwen3-30B-A3B": (*_FOR_FP8, "DeepGEMM experts"),
    "Qwen3-8B in INT4": (OURS, _DEFAULT, "Marlin", "Humming"),
    "gpt-oss-20b": (OURS, _FP8_TOKENS, _DEFAULT, "Marlin", "Humming"),
}
_FEW_LAYERS = 6


class _Contest(NamedTuple):
    """A model in a server, and the kernels that compete there."""

    model: str
    choices: Sequence[str]
    engine: type[Engine] = Vllm
    is_compiled: bool = True


_COMPILED = {model: _Contest(model, choices) for model, choices in _IN_VLLM.items()}
_UNCOMPILED = {
    f"{model}, not compiled": each._replace(is_compiled=False) for model, each in _COMPILED.items()
}
_IN_SGLANG = {
    f"{model} in SGLang": _Contest(model, (OURS, _DEFAULT, "no DeepGEMM"), Sglang)
    for model in ("Qwen3-8B", "Qwen3-30B-A3B")
}


def cut_to(config: dict[str, Any], layers: int | None) -> dict[str, Any]:
    """The vocabulary shrinks with the layers, so that the output head keeps its share."""
    if not layers:
        return config
    words = round_up(config["vocab_size"] * layers // config["num_hidden_layers"], 128)
    return config | {"num_hidden_layers": layers, "vocab_size": max(words, server_engines.WORDS)}


def _speeds(times: dict[str, float]) -> dict[str, float]:
    """Over the best of the server's kernels, and over those of a stock install."""
    best = min((ms for kernels, ms in times.items() if OURS not in kernels), default=None)
    return ratios({
        "speed": (best, times.get(OURS)),
        "over the default": (times.get(_DEFAULT), times.get(OURS)),
        "with FP8 tokens, over the default": (times.get(_DEFAULT), times.get(_FP8_TOKENS)),
    })  # fmt: skip


class _Races:
    """A suite. Up to `--at-once` engines start together, of as many cases as fit whole."""

    def __init__(self, contests: Mapping[str, _Contest], is_whole: bool = False) -> None:
        self._contests, self._is_whole = contests, is_whole
        self._measures = server_engines.OF_WHOLE_MODELS if is_whole else server_engines.OF_A_STEP
        self._waves: list[list[tuple[str, str]]] = []
        self._found: dict[tuple[str, str], dict[str, float]] = {}

    def suite(self) -> Suite:
        return Suite([(name,) for name in self._contests], self._measure, prepare=self._plan)

    def _layers(self, options: Options) -> int | None:
        return options.layers or (None if self._is_whole else _FEW_LAYERS)

    def _entrants(self, name: str, options: Options) -> list[tuple[str, str]]:
        wanted = options.kernels or (KERNELS if options.peers else [OURS])
        return [(name, each) for each in self._contests[name].choices if each in wanted]

    def _plan(self, cases: Sequence[Case], options: Options) -> None:
        if unknown := set(options.kernels) - set(KERNELS):
            raise UsageError(f"--kernels {', '.join(unknown)} is none of {', '.join(KERNELS)}")
        self._waves, self._found = [[]], {}
        for (name,) in cases:
            entrants = self._entrants(name, options)
            for first in range(0, len(entrants), options.at_once):
                part = entrants[first : first + options.at_once]
                if len(self._waves[-1]) + len(part) > options.at_once:
                    self._waves.append([])
                self._waves[-1] += part

    def _race(self, wave: list[tuple[str, str]], options: Options, scratch: Path) -> None:
        (logs := options.out / "logs").mkdir(parents=True, exist_ok=True)
        starts = {}
        for name, kernels in wave:
            model, _, engine, is_compiled = self._contests[name]
            config = cut_to(MODELS[model], self._layers(options))
            is_quick = options.quick or not self._is_whole
            setup = Setup(config, KERNELS[kernels], is_compiled, is_quick, is_cold=self._is_whole)
            log = logs / (re.sub(r"\W+", "-", f"{name} on {kernels}") + ".log")
            starts[name, kernels] = partial(server_engines.start, engine, setup, scratch), log
        self._found |= race(starts, list(self._measures), options.rounds, options.start_limit)

    def _measure(self, case: Case, options: Options) -> Iterator[Row]:
        (name,), layers = case, self._layers(options)
        entrants = self._entrants(name, options)
        while self._waves and set(entrants) & set(self._waves[0]):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                self._race(self._waves.pop(0), options, Path(scratch))
        found = {kernels: self._found.get((name, kernels), {}) for _, kernels in entrants}
        for measure, (_, unit) in self._measures.items():
            values = {k: round(each[measure], 4) for k, each in found.items() if measure in each}
            if values:
                speeds = _speeds(values) if unit == "ms" else {}
                yield Row((name, measure), values, speeds, unit, f"{layers} layers" * bool(layers))
        if failed := [k for k, each in found.items() if len(each) < len(self._measures)]:
            raise RuntimeError(f"times are missing for {', '.join(failed)}; see their logs")


SUITES = {
    "models": _Races(_COMPILED, is_whole=True).suite(),
    "steps": _Races(_COMPILED | _UNCOMPILED).suite(),
    "sglang": _Races(_IN_SGLANG).suite(),
}
