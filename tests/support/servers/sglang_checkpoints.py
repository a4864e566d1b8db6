"""Small FP8 checkpoints of the models whose norms and routers the SGLang plug-in takes."""

import torch
import transformers

import dg_aot
from support.servers.served_model import EXPERTS, HIDDEN, TOP_K, VOCABULARY

_SIZES = {
    "hidden_size": HIDDEN, "vocab_size": VOCABULARY, "num_hidden_layers": 2, "head_dim": 128,
    "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 256,
    "max_position_embeddings": 1024, "initializer_range": 0.03, "tie_word_embeddings": False,
    "bos_token_id": 0, "eos_token_id": 1,
}  # fmt: skip
_SPARSE = {"moe_intermediate_size": 128, "num_experts_per_tok": TOP_K}
_QWEN = _SPARSE | {"num_experts": EXPERTS, "shared_expert_intermediate_size": 128}
_HYBRID = _QWEN | {
    "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
_GROUPED = _SPARSE | {
    "n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1, "n_shared_experts": 1, "norm_topk_prob": True,
}  # fmt: skip
MODELS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen2_moe": _QWEN | {"norm_topk_prob": False},
    "qwen3_moe": _SPARSE | {"num_experts": EXPERTS, "norm_topk_prob": True},
    "qwen3_next": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "glm4_moe": _GROUPED,
    "minimax_m2": {
        "num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K, "scoring_func": "sigmoid",
        "use_routing_bias": True, "use_qk_norm": True, "qk_norm_type": "per_layer",
        "rotary_dim": 128,
    },
    "deepseek_v3": _GROUPED | {
        "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64, "q_lora_rank": 128,
        "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": 1024,
            "rope_theta": 10000.0,
        },
    },
}  # fmt: skip


def write(kind, parent):
    """Its norms' weights and its routers' biases are random, so that an error in those shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, value in model.state_dict().items():
        if name.endswith(("layernorm.weight", "correction_bias")):
            value += (torch.rand(value.shape) - 0.5) * (0.2 if name.endswith("bias") else 1)
    # SGLang's Llama loads no scales for blocks.
    dg_aot.nn.convert(model, block=(1, None) if kind == "llama" else None)
    model.save_pretrained(parent / kind)
    dg_aot.nn.dequantize(model)
    model.save_pretrained(parent / kind / "exact")
    return parent / kind
