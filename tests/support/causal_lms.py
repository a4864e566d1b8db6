"""Small, random models of transformers' families."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAX_PARAMETERS = 30_000_000

_SIZES = {
    128: "hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size embedding_dim "
    "word_embed_proj_dim q_lora_rank kv_lora_rank o_lora_rank moe_intermediate_size lru_width "
    "expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size attention_hidden_size output_embedding_size "
    "input_embedding_size",
    256: "intermediate_size ffn_dim d_ff n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mamba_d_ssm vocab_size "
    "vocab_size_per_layer_input max_position_embeddings n_positions",
    64: "head_dim d_head d_kv v_head_dim qk_head_dim kv_channels index_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim swa_head_dim",
    32: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
    16: "state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size",
    # Every token goes to every expert, so that no rounding changes a choice.
    4: "num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok "
    "num_experts_per_token moe_topk moe_k top_k_experts mamba_n_heads mamba_num_heads",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads num_kv_heads "
    "decoder_attention_heads encoder_attention_heads index_n_heads linear_num_key_heads "
    "linear_num_value_heads swa_num_key_value_heads n_shared_experts num_hidden_layers "
    "num_layers n_layer n_layers decoder_layers "
    "encoder_layers num_decoder_layers num_encoder_layers depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "zero_expert_num num_kv_shared_layers",
}
_SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_NEEDED = {"num_experts_per_tok", "n_routed_experts", "n_shared_experts", "num_key_value_heads"}
_FP32_ONLY = ("xlnet", "xlstm")
_CHANGES = {
    "cpmant": {"init_std": 0.02},  # its default of 1 amplifies any rounding
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": 64},
    "hunyuan_v1_moe": {"head_dim": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "ministral": {"head_dim": 64},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "zamba2": {"n_mamba_heads": 4, "mamba_headdim": 64, "attention_hidden_size": 256},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(values):
    layers, small = values.get("num_hidden_layers"), {}
    for key, value in values.items():
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrunk(value)
        elif key in _SIZES and type(value) is int:
            value = _SIZES[key]
        elif key.endswith("token_id") and type(value) is int:
            value = min(value, 255)
        elif isinstance(value, list) and len(value) == layers and layers > 2:
            other = next((item for item in value if item != value[0]), value[0])
            value = [_SIZES[key]] * 2 if key in _SIZES else [value[0], other]
        small[key] = value
    if "qk_rope_head_dim" in small and small.get("head_dim"):
        small["head_dim"] = small["qk_rope_head_dim"]
    for key in _NEEDED & small.keys():
        small[key] = small[key] or _SIZES[key]
    small.pop("per_layer_config", None)
    return small


def small(kind, dtype=torch.bfloat16, **changes):
    """Raises if the family does not shrink by these rules."""
    full = transformers.AutoConfig.for_model(kind)
    values = _shrunk(full.to_dict()) | _CHANGES.get(kind, {}) | changes
    values.pop("attention_layers", None)  # GPT-Neo derives it
    config = type(full).from_dict(values)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"{kind} keeps {size} parameters")
    torch.manual_seed(0)
    dtype = torch.float32 if kind in _FP32_ONLY else dtype
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def logits(model):
    tokens = torch.arange(3, 35, device=model.device)[None]
    return model(input_ids=tokens, use_cache=False).logits
