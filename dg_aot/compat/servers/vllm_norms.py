"""vLLM's norms ahead of our layers: a pass where vLLM compiles the model, and else a class."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from vllm.compilation.passes.inductor_pass import CallableInductorPass
from vllm.config import CompilationMode, get_current_vllm_config
from vllm.platforms import current_platform

from dg_aot.compat.servers import fusion, norm_fusion
from dg_aot.compat.servers.held import put_ahead
from dg_aot.compat.servers.norms import Reader, fits, normalize
from dg_aot.compat.servers.options import unhandled_attribute
from dg_aot.compat.servers.vllm_kernel import name_of
from dg_aot.compat.servers.vllm_options import NORM
from dg_aot.compiler.source import digest

_PASS = CallableInductorPass(fusion.fuse, digest(*map(inspect.getsource, (fusion, norm_fusion))))

LAYERS = (
    "LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer", "Qwen3MoeDecoderLayer",
    "Qwen3NextDecoderLayer", "Qwen3_5DecoderLayer", "DeepseekV2DecoderLayer",
    "DeepseekV32DecoderLayer", "Glm4MoeDecoderLayer", "MiniMaxM2DecoderLayer", "TransformerBlock",
)  # fmt: skip
"""Decoder layers whose code writes to no norm's floats before these modules read them:"""
READERS = {
    "input_layernorm": (
        "self_attn.qkv_proj", "self_attn.fused_qkv_a_proj", "linear_attn.in_proj_qkvz",
        "attn.qkv_proj",
    ),
    "post_attention_layernorm": ("mlp.gate_up_proj", "mlp.experts", "block_sparse_moe.experts"),
}  # fmt: skip
_WEIGHT_OFFSETS = {"RMSNorm": 0.0, "GemmaRMSNorm": 1.0}


def add_pass() -> bool:
    """Call it while the model is built. Returns whether the pass will run."""
    compilation = get_current_vllm_config().compilation_config
    if compilation.mode != CompilationMode.VLLM_COMPILE:
        return False
    # vLLM has room for one pass, and the user's goes first.
    added = compilation.inductor_compile_config.setdefault(current_platform.pass_key, _PASS)
    return getattr(added, "callable", None) is fusion.fuse


def is_compiled(model: Any) -> bool:
    return not all(vars(module).get("do_not_compile", True) for module in model.modules())


def take_norm(norm: Any, reader: Reader | None) -> bool:
    offset = _WEIGHT_OFFSETS.get(name_of(norm))
    if offset is None or unhandled_attribute(norm, NORM) or "weight" not in norm._parameters:
        return False
    if not all(getattr(norm, flag, True) for flag in ("pass_weight", "pass_weight_add")):
        return False
    norm.dg_aot_terms = offset, reader
    put_ahead(_Norm, norm)
    return True


class _Norm:
    weight: Tensor
    variance_epsilon: float
    dg_aot_terms: tuple[float, Reader | None]

    def forward(self, x: Tensor, residual: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not fits(x, residual, self.weight):
            return super().forward(x, residual, *args, **kwargs)  # type: ignore[misc]
        return normalize(x, residual, self.weight, self.variance_epsilon, *self.dg_aot_terms)
