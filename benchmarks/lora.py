"""Times a LoRA step on converted decoder layers, beside the same step in BF16."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import dg_aot
from benchmarks.operands import DEVICE, normal
from benchmarks.records import Row, ratios
from benchmarks.suite import Case, Options, relative_error, require_close

TOKENS, SEQUENCES, LAYERS, RANK = 4096, 2, 4, 16
# PEFT keeps adapters in FP32 by default, which `Trainer` then runs under autocast.
CASES = [("Qwen3-8B", adapters, 4096, 12288) for adapters in ("BF16", "FP32", "BF16, compiled")]
_HEAD, _ROUNDS, _TOLERANCE = 128, 6, 0.3


def _models(adapters: str, hidden: int, inner: int) -> dict[str, Any]:
    import peft
    import transformers

    heads = hidden // _HEAD
    config = transformers.AutoConfig.for_model(
        "qwen3", hidden_size=hidden, intermediate_size=inner, num_hidden_layers=LAYERS,
        num_attention_heads=heads, num_key_value_heads=max(heads // 4, 1), head_dim=_HEAD,
        vocab_size=16, use_cache=False, initializer_range=0.005,
    )  # fmt: skip
    plain = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    dg_aot.nn.convert(ours := copy.deepcopy(plain))
    models = {}
    for name, model in ("dg_aot", ours), ("BF16", plain):
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=RANK, target_modules="all-linear")
        models[name] = peft.get_peft_model(model, lora, autocast_adapter_dtype=adapters == "FP32")
        for layer in model.layers if adapters.endswith("compiled") else ():
            layer.compile()
    return models


def _step(model: Any, x: Tensor, gradient: Tensor, autocasts: bool) -> tuple[Tensor, ...]:
    with torch.autocast(x.device.type, torch.bfloat16, autocasts):
        out = model(inputs_embeds=x).last_hidden_state
    wanted = [x, *(each for each in model.parameters() if each.requires_grad)]
    return torch.autograd.grad(out, wanted, gradient.to(out.dtype))


def measure(case: Case, options: Options) -> Iterator[Row]:
    """Forward and backward through whole layers, with the host's time."""
    _, adapters, hidden, inner = case
    with torch.device(DEVICE):
        models = _models(adapters, hidden, inner)
        x, gradient = (normal(TOKENS, hidden).view(SEQUENCES, -1, hidden) for _ in range(2))
    inputs = x.requires_grad_(), gradient, adapters == "FP32"
    ours, exact = (
        torch.cat([each.flatten() for each in _step(model, *inputs)[1:]])
        for model in models.values()
    )
    require_close("dg_aot", relative_error(ours, exact.double()), _TOLERANCE)
    times: dict[str, list[float]] = {name: [] for name in models if options.peers or name != "BF16"}
    for _ in range(_ROUNDS):
        for name, found in times.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(2):
                _step(models[name], *inputs)
            torch.cuda.synchronize()
            found.append(1e6 * (time.perf_counter() - started) / 2)
    medians = {name: round(statistics.median(found[1:]), 1) for name, found in times.items()}
    yield Row(case, medians, ratios({"speed": (medians.get("BF16"), medians["dg_aot"])}))
