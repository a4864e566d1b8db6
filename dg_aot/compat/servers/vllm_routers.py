"""vLLM's gate and top-k as one call of `route`, in the MoE blocks whose code we know.

The tokens go to vLLM's router in place of the logits. At many tokens, and for anything that watches
the gate or the choices, the router then calls the gate by itself and goes on as it always does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from dg_aot.compat.servers import vllm_options
from dg_aot.compat.servers.held import put_ahead
from dg_aot.compat.servers.options import has_hooks, parameters, unhandled_attribute
from dg_aot.compat.servers.routers import MOST_TOKENS, Router
from dg_aot.compat.servers.vllm_kernel import name_of
from dg_aot.compat.servers.vllm_shared import SharedExpert

_PASS_TOKENS = (
    "Qwen3MoeSparseMoeBlock",
    "Qwen3NextSparseMoeBlock",
    "DeepseekV2MoE",
    "DeepseekV4MoE",
)
"""These give their runner the gate, and the tokens in place of logits."""
_PASS_LOGITS = ("Qwen2MoeSparseMoeBlock", "Glm4MoE", "MLPBlock", "MiniMaxM2MoE", "MixtralMoE")
"""These only call the gate and then the runner."""
BLOCKS = (*_PASS_TOKENS, *_PASS_LOGITS)
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


def gate_of(block: Any) -> Any:
    return getattr(block, "gate", None) or block.router


def router_obstacle(block: Any) -> str | None:
    runner, gate = block.experts, gate_of(block)
    router, config = runner.router, runner.moe_config
    for part, known in (runner, ("MoERunner",)), (router, _ROUTERS):
        if name_of(part) not in known:
            return f"routers of the kind {type(part).__name__}"
    for part, handled in (runner, vllm_options.RUNNER), (router, vllm_options.ROUTER):
        if name := unhandled_attribute(part, handled):
            return f"routers with {name.lstrip('_')}"
    if new := set(parameters(router.select_experts)) - set(parameters(_Router.select_experts)):
        return f"routers with {min(new)}"
    if getattr(router, "num_fused_shared_experts", 0):
        return "routers with num_fused_shared_experts"
    if config.dp_size > 1 or config.pcp_size > 1 or config.is_sequence_parallel:
        return "routers whose tokens go to other ranks"
    is_float = type(getattr(gate, "quant_method", None)) is UnquantizedLinearMethod
    is_plain = is_float and name_of(gate) in ("GateLinear", "ReplicatedLinear")
    if not (type(gate) is nn.Linear or (is_plain and not gate.skip_bias_add)):
        return f"routers whose gate is a special {type(gate).__name__}"
    experts, hidden = gate.weight.shape
    has_own_gate = runner.gate is (gate if name_of(block) in _PASS_TOKENS else None)
    # The width tells tokens from logits. vLLM ignores groups of one expert.
    is_usual = experts == router.global_num_experts != hidden == config.hidden_dim
    if not (has_own_gate and is_usual and getattr(router, "num_expert_group", 0) < experts):
        return "routers of an unusual shape"
    return _arguments(router, gate).obstacle()


def take_router(block: Any, shared: SharedExpert | None) -> None:
    runner, router = block.experts, block.experts.router
    router.dg_aot_parts = gate_of(block), shared
    put_ahead(_Router, router)
    if runner.gate is None:
        put_ahead(_Block, block)
    else:
        runner.gate = _NoGate()


def _arguments(router: Any, gate: Any) -> Router:
    return Router(
        *(gate.weight, router.top_k, router.scoring_func, router.renormalize, gate.bias),
        choice_bias=getattr(router, "e_score_correction_bias", None),
        groups=getattr(router, "num_expert_group", 1),
        top_groups=getattr(router, "topk_group", 1),
        scale=getattr(router, "routed_scaling_factor", 1.0),
        logits_dtype=getattr(gate, "out_dtype", None),
    )


def _padding(tokens: int) -> Tensor | None:
    """The tokens that only fill a graph's batch. Their experts need not be read."""
    if tokens == 1 or not (envs.VLLM_MOE_SKIP_PADDING and is_forward_context_available()):
        return None
    marks = get_forward_context().is_padding
    return None if marks is None or len(marks) < tokens else marks[:tokens]


class _NoGate(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None


class _Block:
    experts: Any

    def forward(self, x: Tensor) -> Tensor:
        rows = x.view(-1, x.shape[-1])
        return self.experts(hidden_states=rows, router_logits=rows).view(x.shape)  # type: ignore[no-any-return]


class _Router(FusedMoERouter):  # type: ignore[misc]
    dg_aot_parts: tuple[Any, SharedExpert | None]

    def select_experts(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        topk_indices_dtype: torch.dtype | None = None,
        *,
        input_ids: Tensor | None = None,
    ) -> Any:
        """Only hash layers and image tokens' biases read `input_ids`, and those stay vLLM's."""
        (gate, shared), x = self.dg_aot_parts, router_logits
        if x.shape[-1] == gate.weight.shape[1]:
            is_watched = self.capture_fn or self._routing_replay_out is not None or has_hooks(gate)
            if len(x) <= MOST_TOKENS and not is_watched:
                router = _arguments(self, gate)
                router, options = shared.routed_by(router) if shared else (router, {})
                index, weights = router.choose(x, _padding(len(x)), **options)
                return weights, index.to(topk_indices_dtype or index.dtype)
            logits = gate(x.to(gate.weight.dtype) if type(gate) is nn.Linear else x)
            router_logits = logits[0] if isinstance(logits, tuple) else logits
        chosen = super().select_experts(
            hidden_states, router_logits, topk_indices_dtype, input_ids=input_ids
        )
        return shared.appended(hidden_states, *chosen) if shared else chosen
