"""Checks the hooks against SGLang's own signatures and types.

python -m support.servers.sglang_options_checks DEVICE
"""

import dataclasses
import inspect
import pkgutil
import sys

import sglang.srt.managers.scheduler  # noqa: F401  # as in the server, layers come before plug-ins
import torch
from sglang.srt.layers.moe.moe_runner import triton
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.plugins import load_plugins

import dg_aot
from dg_aot.compat.servers import sglang_calls
from dg_aot.compat.servers.options import parameters
from dg_aot.compat.servers.sglang_plugin import HOOKED
from support import operand, same_bits, weight

load_plugins()
torch.set_default_device(sys.argv[1])
x, gate_up, down = torch.randn(5, 256).bfloat16(), weight(3, 256, 256), weight(3, 256, 128)
routes, config = StandardTopKOutput(*torch.rand(5, 3).topk(2), None), MoeRunnerConfig(inplace=False)
VALID = {
    "input": x, "weight": gate_up[0][0], "block_size": [128, 128], "weight_scale": gate_up[1][0],
    "hidden_states": x, "w1": gate_up[0], "w2": down[0], "topk_output": routes,
    "moe_runner_config": config, "use_fp8_w8a8": True, "w1_scale": gate_up[1], "w2_scale": down[1],
    "block_shape": [128, 128], "rhs": gate_up, "lhs": operand(128, 256),
    "out": torch.empty(128, 256), "m_indices": torch.zeros(128).int(),
}  # fmt: skip
OWN = {
    sglang_calls.rows: {"weight": gate_up[0][0].T, "weight_scale": torch.ones(1)},
    sglang_calls.masked: {
        "lhs": operand(3, 128, 256), "out": torch.empty(3, 128, 256),
        "masked_m": torch.ones(3).int(), "expected_m": 1,
    },
}  # fmt: skip

for target, (ours, weight_name) in HOOKED.items():
    hooked = pkgutil.resolve_name(f"sglang.srt.layers.{target}")
    assert hasattr(hooked, "__wrapped__"), target
    hook, names = sglang_calls.hook_for(hooked, ours, weight_name, lambda: None), parameters(hooked)
    valid = {name: value for name, value in (VALID | OWN.get(ours, {})).items() if name in names}
    changes = [{name: True} for name in names if name not in parameters(ours)]
    if ours is sglang_calls.experts:
        others = {field.name for field in dataclasses.fields(config)} - sglang_calls.RUNNER_CONFIG
        changes += [{"moe_runner_config": dataclasses.replace(config, **{n: True})} for n in others]
    for change in {}, *changes:
        bound = inspect.signature(hooked).bind(**valid | change)
        bound.apply_defaults()
        result = hook(lambda *_, **__: "left", *bound.args, **bound.kwargs)
        assert isinstance(result, str) == bool(change), (target, change)

# The tokens come in FP8 alone, with padding, through SGLang's own runner.
data, scale = operand(8, 256)
tokens = StandardDispatchOutput(torch.full_like(x, torch.nan), None, routes, (data, scale))
weights = triton.TritonMoeQuantInfo(
    gate_up[0], down[0], use_fp8_w8a8=True, w13_scale=gate_up[1], w2_scale=down[1],
    block_shape=[128, 128],
)  # fmt: skip
result = triton.fused_experts_none_to_triton(tokens, weights, config).hidden_states
assert same_bits(result, dg_aot.moe((data[:5], scale[:5]), gate_up, down, routes[1], routes[0]))
