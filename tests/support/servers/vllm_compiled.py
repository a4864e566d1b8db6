"""Runs whole models through vLLM's compiler and our pass, with no engine and so no attention.

python -m support.servers.vllm_compiled CASE RANK SCRATCH CHECKPOINT...

It prints the operators that each compiled model calls. Those with experts must come first.
"""

import sys
from pathlib import Path

import torch
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from support import error
from support.servers import vllm_older_torch  # noqa: F401
from support.servers.vllm_process import config_for, device, load
from support.servers.vllm_stand_ins import route_as_on_a_gpu, stand_in_for_its_kernels

_, rank, scratch, *folders = sys.argv[1:]


def values_in_place_of_attention(self, query, key, value, *_, **__):
    """It keeps each token's dependence on the layer's first GEMM."""
    values = value.reshape(len(value), -1)
    return values.repeat(1, query.numel() // values.numel())


def as_an_operator(runner):
    operators = torch.ops.vllm
    return operators.moe_forward_shared if runner.shared_experts else operators.moe_forward


def runner_of(folder, case):
    config = config_for(folder, case, max_model_len=128)
    model = load(config, int(rank), Path(scratch, "ranks"))

    def run(count):
        places = torch.arange(count, device=device)
        with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=count):
            return model(input_ids=3 + places, positions=places)

    return run


Attention.forward = values_in_place_of_attention
if device == "cpu":
    route_as_on_a_gpu()
    stand_in_for_its_kernels()
    MoERunner._select_forward = as_an_operator
    FixFunctionalizationPass.__call__ = lambda *_: None  # it names operators that the CPU lacks
for folder in map(Path, folders):
    compiled, eager = runner_of(folder, "compiled"), runner_of(folder, "one")
    for count in 20, 1, 7:
        rows = [error(*pair) for pair in zip(compiled(count), eager(count), strict=True)]
        assert torch.tensor(rows).median() < 0.08, (count, rows)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(7)
    calls = {each.key: each.count for each in profile.key_averages()}
    ours = (f"{count} {key[8:]}" for key, count in sorted(calls.items()) if "dg_aot::" in key)
    print(f"{folder.name} is right, with {', '.join(ours)}.")
