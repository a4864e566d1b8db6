"""The routers of SGLang's MoE blocks, where the experts are ours.

A block calls its gate and then its `topk`. Our gate hands the tokens on in place of the logits, and
our `topk` calls `route` on them. So the block's own code runs, with its streams and reductions.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe import topk as their_topk
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec
from torch import Tensor, nn

from dg_aot.compat.servers.held import held_by, put_ahead
from dg_aot.compat.servers.options import (
    Call,
    has_hooks,
    is_set,
    unhandled_attribute,
    unhandled_field,
)
from dg_aot.compat.servers.routers import MOST_TOKENS, Router
from dg_aot.compat.servers.sglang_models import (
    BLOCKS,
    first_set,
    first_variable,
    fusion_obstacle,
    kind_of,
)
from dg_aot.compat.servers.startup import Census, is_served

CONFIG = frozenset({
    "top_k", "use_grouped_topk", "topk_group", "num_expert_group", "renormalize", "scoring_func",
    "correction_bias", "routed_scaling_factor", "num_fused_shared_experts", "shared_experts",
    "fused_shared_experts_scaling_factor", "output_format",
    # What picks SGLang's kernel, or serves a setting that keeps the router from us.
    "torch_native", "runner_backend", "routing_method_type", "layer_id",
    "allow_routed_experts_capture",
})  # fmt: skip
"""The fields of `TopKConfig` that we handle."""
SHARED = "fusion_disabled", "num_fused_shared_experts", "appended_by_layer", "unfused_layers"
"""Those of its `shared_experts`, in SGLang 1.0."""
ATTRIBUTES = frozenset({
    "topk_config", "layer_id", "is_draft", "is_fp4_experts", "_runner_backend_bound",
    "_forward_method",
})  # fmt: skip
"""The attributes of `TopK` that we handle."""
_GATE_TENSORS = "weight", "bias", "e_score_correction_bias"
MOVING_OR_RECORDING = (
    "enable_eplb", "ep_dispatch_algorithm", "ep_num_redundant_experts", "enable_paged_experts",
    "expert_distribution_recorder_mode",
)  # fmt: skip


class _Tokens(NamedTuple):
    """What our gate returns. It is no tensor, so that nothing can take it for the logits."""

    x: Tensor


def _gate_arguments(
    self: Any, x: Any, hidden_states: Any, gemm_output_zero_allocator: Any, forward_batch: Any
) -> None:
    """Those that we handle. The first two name the tokens, and the others pick a kernel."""


def _topk_arguments(
    self: Any, hidden_states: Any, router_logits: Any, num_token_non_padded: Any
) -> None:
    """Those that we handle."""


class _Routing:
    """What a block's gate and its `topk` share."""

    def __init__(self, block: Any) -> None:
        known = BLOCKS[kind_of(block)]
        self.gate, self.topk = getattr(block, known.name), block.topk
        self.gate_call = Call(type(self.gate).forward, _gate_arguments)
        self.topk_call = Call(type(self.topk).forward_cuda, _topk_arguments)
        self._logits_dtype, config = known.logits_dtype, self.topk.topk_config
        self.factor: float = block.experts.moe_runner_config.routed_scaling_factor or 1.0
        """We take it over from the experts, so that no kernel lies between `route` and `moe`."""
        older = getattr(config, "num_fused_shared_experts", 0)
        self.slots: int = getattr(config, "num_shared_topk_slots", older)
        """The shared experts that `topk` appends by itself."""
        # Qwen's block appends its own after `topk`, and divides its weight among the ranks.
        is_appended = getattr(block, "enable_shared_expert_fusion", False)
        is_whole = is_appended and block.num_fused_shared_experts == block.experts.moe_ep_size == 1
        self.shared_gate = block.shared_expert_gate if is_whole else None

    def router(self) -> Router:
        config = self.topk.topk_config
        is_grouped, choice_bias = config.use_grouped_topk, config.correction_bias
        # With groups and a bias, SGLang does not ask which function it is.
        scoring = "sigmoid" if is_grouped and choice_bias is not None else config.scoring_func
        return Router(
            *(self.gate.weight, config.top_k - self.slots, scoring, config.renormalize),
            bias=getattr(self.gate, "bias", None),
            choice_bias=choice_bias,
            groups=config.num_expert_group if is_grouped else 1,
            top_groups=config.topk_group if is_grouped else None,
            scale=self.factor,
            logits_dtype=self._logits_dtype,
        )

    def takes(self, x: Any) -> bool:
        if not isinstance(x, Tensor) or x.dim() != 2 or has_hooks(self.gate, self.topk):
            return False
        # One traced graph may serve every number of tokens.
        return torch.compiler.is_compiling() or len(x) <= MOST_TOKENS

    def choose(self, x: Tensor, real_tokens: Tensor | None) -> Any:
        shared: dict[str, Any] = {"shared_experts": self.slots}
        if self.shared_gate is not None and not has_hooks(self.shared_gate):
            shared = {"shared_experts": 1, "shared_gate": self.shared_gate.weight}
        index, weights = self.router().choose(x, **shared)
        if real_tokens is None and hasattr(self.topk, "routing_inputs"):
            real_tokens = self.topk.routing_inputs()[0]
        their_topk._mask_topk_ids_padded_region(index, real_tokens)
        # Their operator for compiled experts wants a tensor for the logits, and never reads it.
        return their_topk.StandardTopKOutput(weights, index, weights.new_empty(0))


class _Gate(nn.Module):
    dg_aot_routing: _Routing

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        routing = self.dg_aot_routing
        given = routing.gate_call.by_name((self, *args), kwargs)
        x: Any = given.get("x", given.get("hidden_states"))
        if routing.gate_call.unhandled(given) or not routing.takes(x):
            return super().forward(*args, **kwargs)
        return (_Tokens(x), None) if isinstance(self, LinearBase) else _Tokens(x)

    def logits(self, x: Tensor) -> Any:
        result = super().forward(x)
        return result[0] if isinstance(self, LinearBase) else result


class _TopK(nn.Module):
    dg_aot_routing: _Routing

    def forward(self, hidden_states: Any, router_logits: Any, *args: Any, **kwargs: Any) -> Any:
        routing = self.dg_aot_routing
        if isinstance(router_logits, _Tokens):
            given = routing.topk_call.by_name((self, hidden_states, router_logits, *args), kwargs)
            if not routing.topk_call.unhandled(given):
                return routing.choose(router_logits.x, given.get("num_token_non_padded"))
            router_logits = routing.gate.logits(router_logits.x)
        chosen = super().forward(hidden_states, router_logits, *args, **kwargs)
        if routing.factor == 1:
            return chosen
        return chosen._replace(topk_weights=chosen.topk_weights * routing.factor)


class _QwenBlock(nn.Module):
    topk: Any

    def _append_shared_to_topk_output(self, topk_output: Any, *args: Any, **kwargs: Any) -> Any:
        if topk_output.topk_ids.shape[-1] > self.topk.topk_config.top_k:  # `route` has done it
            return topk_output
        return super()._append_shared_to_topk_output(topk_output, *args, **kwargs)  # type: ignore[misc]


def is_our_gate(layer: object) -> bool:
    return isinstance(layer, _Gate)


def has_our_router(block: object) -> bool:
    return isinstance(getattr(block, "topk", None), _TopK)


def take_router(census: Census, name: str, block: Any) -> None:
    """`block` is any module of the model. Its experts have been judged."""
    experts, topk = getattr(block, "experts", None), getattr(block, "topk", None)
    is_ours = held_by(experts) or is_served(getattr(experts, "w2_weight", None))
    if not (is_ours and isinstance(topk, nn.Module)):
        return
    if block.experts.moe_runner_config.num_fused_shared_experts:
        census.fuse("shared experts")  # SGLang has stacked them with the routed ones
    if obstacle := _class_obstacle(block) or _obstacle(routing := _Routing(block)):
        return census.leave(f"{name}.topk", obstacle)
    routing.gate.dg_aot_routing = routing.topk.dg_aot_routing = routing
    put_ahead(_Gate, routing.gate)
    put_ahead(_TopK, routing.topk)
    if routing.shared_gate is not None:
        put_ahead(_QwenBlock, block)
    if routing.factor != 1:
        block.experts.moe_runner_config.routed_scaling_factor = None
    return census.fuse("routers")


def _class_obstacle(block: Any) -> str | None:
    if not (known := BLOCKS.get(kind_of(block))):
        return f"routers in a {type(block).__name__}"
    gate = getattr(block, known.name)
    for module, kind in (gate, known.kind), (block.topk, "layers.moe.topk.TopK"):
        if kind_of(module) != kind:
            return f"routers with a {type(module).__name__}"
    return None


def _obstacle(routing: _Routing) -> str | None:
    if option := _unhandled_option(routing):
        return f"routers with {option}"
    if has_hooks(routing.gate, routing.topk):
        return "modules with hooks"
    if not (all_to_all := get_moe_a2a_backend()).is_none():
        return f"routers ahead of the all-to-all {all_to_all.value}"
    if is_dp_attention_enabled():  # SGLang masks each rank's padding as it routes
        return "routers under data-parallel attention"
    return (
        fusion_obstacle()
        or first_set(get_exec().moe, *MOVING_OR_RECORDING)
        or first_set(get_exec().features, "enable_return_routed_experts")
        or first_variable("SGLANG_SIMULATE_UNIFORM_EXPERTS", "SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS")
        or routing.router().obstacle()
    )


def _unhandled_option(routing: _Routing) -> str | None:
    gate, config = routing.gate, routing.topk.topk_config
    shared = getattr(config, "shared_experts", None)
    others = [name for name in getattr(shared, "__struct_fields__", ()) if name not in SHARED]
    if option := (
        routing.gate_call.always_unhandled
        or routing.topk_call.always_unhandled
        or unhandled_field(config, CONFIG)
        or unhandled_attribute(routing.topk, ATTRIBUTES)
        or next((name for name in others if is_set(getattr(shared, name))), None)
        or next((name for name, _ in gate.named_parameters() if name not in _GATE_TENSORS), None)
        or next((name for name in ("forward", "skip_bias_add") if vars(gate).get(name)), None)
    ):
        return option
    if config.output_format not in (None, their_topk.TopKOutputFormat.STANDARD):
        return "output_format"
    scoring = routing.router().scoring
    if scoring == "softmax" and config.correction_bias is not None:  # SGLang's kernels disagree
        return "a softmax and a correction_bias"
    # Only so do all of SGLang's kernels give a shared expert the weight 1 in the end.
    is_usual = (
        routing.slots == 1
        and config.renormalize
        and config.fused_shared_experts_scaling_factor in (None, 1)
        and (config.routed_scaling_factor or 1.0) == routing.factor
        and (config.use_grouped_topk or scoring == "sqrtsoftplus")
    )
    return "shared experts of an unusual weight" if routing.slots and not is_usual else None
