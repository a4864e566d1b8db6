"""The classes of SGLang's models whose norms and routers we know, and when we leave them all.

A class is listed once its code has been read in each supported release. A subclass is not known.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_exec, get_server_args

_QKV = "self_attn.qkv_proj"
_LINEAR_ATTENTION = "linear_attn.in_proj_qkvz"
DECODER_LAYERS = {
    "deepseek_v2.DeepseekV2DecoderLayer": "self_attn.fused_qkv_a_proj_with_mqa",
    "glm4_moe.Glm4MoeDecoderLayer": _QKV,
    "gpt_oss.GptOssDecoderLayer": _QKV,
    "llama.LlamaDecoderLayer": _QKV,
    "minimax_m2.MiniMaxM2DecoderLayer": _QKV,
    "qwen2.Qwen2DecoderLayer": _QKV,
    "qwen2_moe.Qwen2MoeDecoderLayer": _QKV,
    "qwen3.Qwen3DecoderLayer": _QKV,
    "qwen3_5.Qwen3_5AttentionDecoderLayer": "qkv_proj",
    "qwen3_5.Qwen3_5LinearDecoderLayer": _LINEAR_ATTENTION,
    "qwen3_moe.Qwen3MoeDecoderLayer": _QKV,
    "qwen3_next.Qwen3HybridAttentionDecoderLayer": "qkv_proj",
    "qwen3_next.Qwen3HybridLinearDecoderLayer": _LINEAR_ATTENTION,
}
"""For each, the linear layer that reads its first norm.

None of them writes into a norm's result before that is read. Where ranks exchange it, the linear
layer gets another tensor, and quantises that by itself.
"""


class Gate(NamedTuple):
    name: str
    kind: str
    logits_dtype: torch.dtype | None = None
    """As SGLang computes them on a GPU."""


_LINEAR_GATE = Gate("gate", "layers.linear.ReplicatedLinear")
BLOCKS = {
    "deepseek_v2.DeepseekV2MoE": Gate("gate", "deepseek_v2.MoEGate", torch.float32),
    "glm4_moe.Glm4MoeSparseMoeBlock": Gate("gate", "glm4_moe.Glm4MoeGate", torch.float32),
    "gpt_oss.GptOssSparseMoeBlock": Gate("router", "gpt_oss.TinyGemmLinear"),
    "minimax_m2.MiniMaxM2MoE": _LINEAR_GATE,
    "qwen2_moe.Qwen2MoeSparseMoeBlock": _LINEAR_GATE,
    "qwen3_moe.Qwen3MoeSparseMoeBlock": _LINEAR_GATE,
}
"""Each hands its gate's result to its `topk` alone, and gives its experts only what that chose."""

_HOOKED_PACKAGES = "sglang.srt.layers.", "sglang.srt.models.", "sglang.kernels."


def kind_of(module: object) -> str:
    """Its class, as the tables above name it."""
    kind = type(module)
    return f"{kind.__module__}.{kind.__name__}".removeprefix("sglang.srt.").removeprefix("models.")


def method_of(layer: Any) -> Any:
    """compressed-tensors' layers have a scheme."""
    return getattr(layer, "scheme", None) or layer.quant_method


def is_offloaded() -> bool:
    settings = get_server_args()
    return bool(settings.cpu_offload_gb > 0 or settings.offload_group_size > 0)


def first_set(group: Any, *names: str) -> str | None:
    """The obstacle, if one of these settings is in use. A release may lack some."""
    return next((f"the setting {name}" for name in names if getattr(group, name, None)), None)


def first_variable(*names: str) -> str | None:
    """The same for SGLang's environment variables."""
    return next((name for name in names if hasattr(envs, name) and getattr(envs, name).get()), None)


def fusion_obstacle() -> str | None:
    """What keeps both the norms and the routers with SGLang."""
    for target, hooks in HookRegistry._hooks.items():
        owners = (str(getattr(hook, "__module__", "")) for _, hook, _ in hooks)
        if target.startswith(_HOOKED_PACKAGES) and not all(o.startswith("dg_aot.") for o in owners):
            return f"another plug-in's hook on {target}"
    if is_offloaded():
        return "weights that are offloaded"
    return (
        first_set(get_server_args(), "forward_hooks")
        or first_set(get_exec().comm, "enable_symm_mem")  # our results would lie outside of it
        or first_set(get_exec().deterministic, "rl_on_policy_target")
        or first_variable("SGLANG_FORCE_FUSED_OP_BACKEND")
    )
