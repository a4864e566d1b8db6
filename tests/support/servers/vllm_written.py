"""Loads checkpoints that dg_aot wrote with vLLM's own loader, and runs them on the CPU.

python -m support.servers.vllm_written FLOAT_CHECKPOINT CHECKPOINT...

The layers are held against those that the same loader makes of the float checkpoint, and the logits
against those of `dg_aot.nn.from_pretrained`.
"""

import sys
from pathlib import Path

import torch
from torch.nn.functional import linear, silu
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import base_loader

import dg_aot
from support import FP8, error
from support.causal_lms import logits
from support.servers.vllm_plain_attention import attend_plainly
from support.servers.vllm_process import config_for, load
from support.servers.vllm_stand_ins import route_as_on_a_gpu, stand_in_for_its_kernels

source, *folders = map(Path, sys.argv[1:])


def is_fp8(layer):
    return any(each.dtype == FP8 for each in layer.parameters(recurse=False))


def prepare(model, *_):
    """The float experts' own kernels for CPUs are compiled, and would repack the weights."""
    for layer in model.modules():
        is_linear = isinstance(layer, (LinearBase, ParallelLMHead))
        if is_linear or (hasattr(layer, "w2_weight") and is_fp8(layer)):
            layer.quant_method.process_weights_after_loading(layer)


def float_experts(_, layer, x, topk_weights, topk_ids, *_rest, **_named):
    total = torch.zeros_like(x)
    for at, (first, second) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
        if hasattr(layer, "w13_bias"):  # gpt-oss
            both = linear(x, first, layer.w13_bias[at])
            gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
            out = linear(gate * (1.702 * gate).sigmoid() * (up + 1), second, layer.w2_bias[at])
        else:
            gate, up = linear(x, first).chunk(2, 1)
            out = linear(silu(gate) * up, second)
        total += out * (topk_weights * (topk_ids == at)).sum(1, keepdim=True)
    return total


def error_of(layer, exact):
    if getattr(layer, "is_bmm", False):  # DeepSeek-V4 multiplies by `wo_a` itself
        scale = getattr(layer, "weight_scale_inv", getattr(layer, "weight_scale", None))
        return error(dg_aot.dequantize((layer.weight, scale)).flatten(0, -2), exact.weight)
    if isinstance(layer, LinearBase):
        x = torch.randn(5, exact.weight.shape[1], dtype=torch.bfloat16)
        return error(layer.quant_method.apply(layer, x), x @ exact.weight.T)
    x = torch.randn(5, exact.w2_weight.shape[1], dtype=torch.bfloat16)
    given = x, torch.ones(5, 1), torch.ones(5, 1, dtype=torch.int32), None, None
    return error(layer.quant_method.apply(layer, *given), float_experts(None, exact, *given))


def loaded(folder):
    """The layers and the logits. DeepSeek-V4's attention runs only in compiled kernels."""
    config, places = config_for(folder, "one", max_model_len=128), torch.arange(32)
    model = load(config, 0, f"{folder}.ranks")
    if config.model_config.hf_config.model_type == "deepseek_v4":
        return dict(model.named_modules()), None
    with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=32):
        states = model(input_ids=3 + places, positions=places)
        return dict(model.named_modules()), model.compute_logits(states)


# These come first, since vLLM gives transformers its own configs for some families.
ours = {folder: logits(dg_aot.nn.from_pretrained(folder))[0] for folder in folders}
attend_plainly()
route_as_on_a_gpu()
stand_in_for_its_kernels()
base_loader.process_weights_after_loading = prepare
UnquantizedFusedMoEMethod.apply, UnquantizedFusedMoEMethod.is_monolithic = float_experts, False
floats, _ = loaded(source)
for folder in folders:
    (layers, theirs), count = loaded(folder), 0
    for name, layer in layers.items():
        own, exact = dict(layer.named_parameters(recurse=False)), floats.get(name, layer)
        if is_fp8(layer):
            assert error_of(layer, exact) < 0.1, (folder, name)
            count += 1
            continue
        for key in own.keys() & dict(exact.named_parameters(recurse=False)).keys():
            assert error(own[key], getattr(exact, key)) < 0.05 or not own[key].any(), (name, key)
    print(f"{folder}: {count} FP8 layers are right")
    if theirs is not None:
        found = error(theirs, ours[folder])
        assert found < 0.1, (folder, found)
        print(f"{folder}: the logits are right, {found:.1%} from ours")
