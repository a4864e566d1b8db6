"""The fields of vLLM's configs that our kernels handle. Any other in use keeps the layer."""

from __future__ import annotations

from typing import Any

from dg_aot.compat.servers.options import unhandled_field
from dg_aot.compat.servers.startup import is_fp8


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LINEAR = _names(
    "weight_quant_key activation_quant_key weight_shape input_dtype out_dtype "
    "activation_scale_ue8m0"
)
QUANT_KEY = _names("dtype scale symmetric")
SCALE = _names("dtype static group_shape")
MOE = _names(
    "activation swiglu_limit swiglu_alpha swiglu_beta in_dtype moe_backend moe_parallel_config "
    "activation_situ_beta activation_situ_linear_beta has_bias "
    # Sizes, which the operands tell too. Padding is zeros in the weights.
    "num_experts num_local_experts num_logical_experts experts_per_token device hidden_dim "
    "hidden_dim_unpadded intermediate_size intermediate_size_per_partition intermediate_pad "
    "intermediate_size_per_partition_unpadded tp_shard_with_padding max_num_tokens "
    "max_capture_size elastic_ep_max_dp_size "
    # What the router and the runner act on, and demands on experts that route by themselves.
    "routing_method router_logits_dtype has_hash_routing shared_expert_prefix "
    "skip_final_all_reduce require_decomposed_backend require_partial_expert_execution "
    "require_routing_replay_capture "
    # A request that the runner also lets experts pass over, by summing their rows as usual.
    "defer_moe_finalize _defer_moe_finalize defer_moe_finalize_max_num_tokens"
)
PARALLEL = _names(
    "tp_size pcp_size dp_size ep_size sp_size tp_rank pcp_rank dp_rank ep_rank use_ep "
    "all2all_backend enable_eplb"
)
ALL_TO_ALLS = _names(
    "naive allgather_reducescatter deepep_high_throughput deepep_low_latency nixl_ep mooncake_ep "
    "alltoall_batched"
)
MOE_QUANT = _names(
    "_a1 _a2 _w1 _w2 gemm1_alpha gemm1_beta gemm1_clamp_limit "
    "is_scale_swizzled mx_alignment"  # read only for FP4 and MX formats
)
MOE_OPERAND = _names("dtype shape scale bias")
TOKENS_META = _names(
    "expert_num_tokens expert_num_tokens_cpu "
    "psum_recv_per_rank rank_expert_offset expert_input_alignment"  # set only by DeepEP v2
)
_LOADED = _names("_already_called_process_weights_after_loading")
NORM = _LOADED | _names(
    "weight variance_epsilon hidden_size has_weight pass_weight pass_weight_add _enforce_enable "
    "_forward_method"
)
RUNNER = _LOADED | _names(
    "layer_name moe_config router routed_experts gate enable_dbo routed_scaling_factor "
    "routed_scale_mode _shared_experts _forward_entry"
)
ROUTER = _LOADED | _names(
    "top_k global_num_experts scoring_func renormalize e_score_correction_bias num_expert_group "
    "topk_group routed_scaling_factor num_fused_shared_experts skip_padding "
    "shared_expert_weight image_sentinel_lo"  # read only with fused shared experts, or bias_vl
)


def _obstacle(kind: str, *holders: tuple[Any, frozenset[str]]) -> str | None:
    name = next(filter(None, (unhandled_field(*each) for each in holders)), None)
    return name and f"{kind} with {name}"


def keys_obstacle(*keys: Any) -> str | None:
    for key in keys:
        if not (is_fp8(key) and key.symmetric):
            return "operands not in symmetric E4M3"
        if obstacle := _obstacle("scales", (key, QUANT_KEY), (key.scale, SCALE)):
            return obstacle
    return None


def linear_obstacle(config: Any) -> str | None:
    keys = config.weight_quant_key, config.activation_quant_key
    return _obstacle("layers", (config, LINEAR)) or keys_obstacle(*keys)


def moe_obstacle(config: Any) -> str | None:
    parallel = config.moe_parallel_config
    is_sent = parallel.use_all2all_kernels or parallel.all2all_backend == "passthrough"
    if is_sent and parallel.all2all_backend not in ALL_TO_ALLS:
        return f"the all-to-all {parallel.all2all_backend}"
    return _obstacle("experts", (config, MOE), (parallel, PARALLEL))


def moe_quant_obstacle(config: Any) -> str | None:
    operands = ((each, MOE_OPERAND) for each in (config._a1, config._a2, config._w1, config._w2))
    return _obstacle("experts", (config, MOE_QUANT), *operands)
