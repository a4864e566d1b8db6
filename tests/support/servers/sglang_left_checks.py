"""Checks that each norm or router with something that we do not know stays with SGLang.

python -m support.servers.sglang_left_checks FOLDER
"""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from support import error, same_bits
from support.servers import sglang_checkpoints
from support.servers.served_model import HIDDEN
from support.servers.sglang_process import DEVICE, load, rows, start, traced

# isort: split
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.moe.topk import TopK, TopKConfig, TopKOutputFormat
from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_exec, get_flags, get_parallel, get_server_args

from dg_aot.compat.servers import sglang_routers
from dg_aot.compat.servers.options import parameters
from dg_aot.compat.servers.sglang_plugin import share_out

folder = sglang_checkpoints.write("glm4_moe", Path(sys.argv[1]))
start(folder), torch.set_grad_enabled(False)


def judged(change=None, settings=()):
    """The sparse layer, changed before the plug-in sees it, and the log's line for it.

    The model is built without the `settings`, which may need more ranks.
    """
    layer = load(folder).model.layers[1]
    if change:
        change(layer)
    with contextlib.ExitStack() as stack:
        for each in settings:
            stack.enter_context(each)
        return layer, share_out(layer)


def assert_left(reason, change=None, *, settings=(), norms, routers):
    """`norms` and `routers` are those that we still take."""
    layer, line = judged(change, settings)
    own = layer.input_layernorm, layer.post_attention_layernorm, layer.mlp.topk
    taken = [type(module).forward.__module__.startswith("dg_aot.") for module in own]
    assert reason in line and (sum(taken[:2]), taken[2]) == (norms, routers), line
    assert (f"{norms} norms" in line, "1 routers" in line) == (norms > 0, routers), line
    assert (layer.mlp.experts.moe_runner_config.routed_scaling_factor is None) == routers


def setting(path, name, value=True):
    return lambda layer: setattr(layer.get_submodule(path), name, value)


def subclass(path):
    def change(layer):
        module = layer.get_submodule(path)
        module.__class__ = type("Newer", (type(module),), {})

    return change


def configured(**fields):
    return lambda layer: vars(layer.mlp.topk.topk_config).update(fields)


def check_norms():
    variants = {
        "var_hidden_size": 128, "cast_x_before_out_mul": True, "fp32_residual": True,
        "has_weight": False, "override_orig_dtype": torch.float32,
    }  # fmt: skip
    # With these it is the same function on a GPU of NVIDIA's.
    same = "self", "hidden_size", "eps", "weight_dtype", "x_pad_to_multiple", "force_native"
    assert set(parameters(RMSNorm.__init__)) <= {*variants, *same}
    changes = [
        setting("", "input_layernorm", RMSNorm(HIDDEN, **{n: v})) for n, v in variants.items()
    ]
    for change in *changes, setting("input_layernorm", "newer"), subclass("input_layernorm"):
        assert_left("(norms ", change, norms=1, routers=True)
    assert_left("", subclass(""), norms=0, routers=True)
    with patch.object(RMSNorm, "forward_cuda", lambda self, x, residual=None, newer=True: None):
        assert_left("norms with newer", norms=0, routers=True)
    name = "flashinfer_allreduce_fusion_backend"
    fusing = (
        get_exec().comm.override(**{name: "auto"}),
        patch.object(type(get_parallel()), "tp_size", 2, create=True),
    )
    assert_left(name, settings=fusing, norms=0, routers=True)


def check_routers():
    fields = {field.name for field in dataclasses.fields(TopKConfig)} - sglang_routers.CONFIG
    assert "custom_routing_function" in fields
    for name in *fields, "newer":
        assert_left(f"routers with {name}", configured(**{name: True}), norms=1, routers=False)
    vision_bias = torch.nn.Parameter(torch.zeros(16, device=DEVICE))
    for reason, change in (
        ("output_format", configured(output_format=TopKOutputFormat.BYPASSED)),
        ("a softmax and a correction_bias", configured(use_grouped_topk=False)),
        ("unusual weight", configured(fused_shared_experts_scaling_factor=0.5)),
        ("unusual weight", configured(renormalize=False)),
        ("unusual weight", configured(routed_scaling_factor=2.0)),
        ("a router whose groups is 3", configured(num_expert_group=3)),
        ("enable_waterfill", setting("mlp.topk", "enable_waterfill")),
        ("routers with newer", setting("mlp.topk", "newer")),
        ("routers with newer", setting("mlp.gate", "newer", vision_bias)),
        ("modules with hooks", lambda layer: layer.mlp.gate.register_forward_hook(print)),
        *(("a Newer", subclass(path)) for path in ("mlp", "mlp.gate", "mlp.topk")),
    ):
        assert_left(reason, change, norms=1, routers=False)
    if hasattr(TopKConfig, "shared_experts"):
        shared = type(TopKConfig.shared_experts)(use_waterfill=True)
        assert_left("use_waterfill", configured(shared_experts=shared), norms=1, routers=False)
    with patch.object(TopK, "forward_cuda", lambda self, hidden_states, router_logits, newer: None):
        assert_left("routers with newer", norms=1, routers=False)


def check_settings():
    groups = get_exec()
    moving = [name for name in sglang_routers.MOVING_OR_RECORDING if "paged" not in name]
    for group, name, norms in (
        *((groups.moe, name, 1) for name in moving),
        (groups.features, "enable_return_routed_experts", 1),
        (groups.comm, "enable_symm_mem", 0),
        (groups.deterministic, "rl_on_policy_target", 0),
    ):
        on = group.override(**{name: True})
        assert_left(f"the setting {name}", settings=[on], norms=norms, routers=False)
    for name, reason in (
        ("SGLANG_SIMULATE_UNIFORM_EXPERTS", "SIMULATE"),
        ("DG_AOT_BATCH_INVARIANT", "deterministic mode"),
    ):
        assert_left(reason, settings=[patch.dict(os.environ, {name: "1"})], norms=1, routers=False)
    replicas = get_flags().dp.override(enabled=True)
    assert_left("data-parallel attention", settings=[replicas], norms=1, routers=False)
    on_deep_gemm = patch.object(MoeRunnerBackend, "is_deep_gemm", lambda _: True)
    all_to_all = on_deep_gemm, get_flags().moe.override(a2a_backend=MoeA2ABackend.DEEPEP)
    assert_left("the all-to-all deepep", settings=all_to_all, norms=1, routers=False)
    for name, value, reason in ("cpu_offload_gb", 1, "offloaded"), ("forward_hooks", [{}], "hooks"):
        flag = patch.object(
            type(get_server_args()), name, property(lambda _, value=value: value), create=True
        )
        assert_left(reason, settings=[flag], norms=0, routers=False)
    target = "sglang.srt.layers.moe.topk.select_experts"
    with patch.dict(HookRegistry._hooks):
        HookRegistry.register(target, print)
        assert_left(f"another plug-in's hook on {target}", norms=0, routers=False)


def check_calls():
    """What comes after the log's line. The routed factor, which we took over, counts once."""
    (layer, _), x = judged(), rows(5)
    block, norm, attention = layer.mlp, layer.input_layernorm, layer.self_attn
    ours = block(x.clone())

    seen = []
    with block.gate.register_forward_hook(lambda _, __, logits: seen.append(logits)):
        result, ran = traced(block, x.clone())
    assert ran == "m" and seen[0].shape == (5, 16) and error(result, ours.double()) < 0.01

    with patch.object(block.topk, "_forward_method", return_value=block.topk(x, seen[0])) as theirs:
        _, ran = traced(block.topk, x, block.gate(x), newer=True)
    assert not ran and theirs.call_args.kwargs == {"newer": True}
    assert torch.equal(theirs.call_args.args[1], seen[0])

    real = torch.tensor([3], device=DEVICE).int()
    whole = block.topk(x, block.gate(x)).topk_ids
    padded, ran = traced(block.topk, x, block.gate(x), num_token_non_padded=real)
    assert ran == "r" and torch.equal(padded[1][:3], whole[:3]) and (padded[1][3:] == -1).all()

    with patch.object(norm, "_forward_method", return_value="theirs"):
        assert norm(x, newer=True) == norm(x, x.float()) == "theirs"
    expected = attention.qkv_proj(norm(x) * 2)[0]
    with attention.qkv_proj.register_forward_pre_hook(lambda _, given: given[0].mul_(2)):
        assert same_bits(attention.qkv_proj(norm(x))[0], expected)


assert_left("", norms=2, routers=True)
check_norms(), check_routers(), check_settings(), check_calls()
