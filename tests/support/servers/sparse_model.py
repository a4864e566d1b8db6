"""A checkpoint with DeepSeek-V3.2's attention and indexer, and prompts of which it skips keys."""

import json

import torch
from safetensors.torch import save_file

from support import FP8

_HIDDEN, _HEADS, _Q_RANK, _KV_RANK, _EXPERTS, _WIDTH, _VOCABULARY = (
    1024,
    32,
    1536,
    512,
    16,
    256,
    512,
)
SELECTED = 2048
PROMPTS = [
    torch.randint(_VOCABULARY, [length], generator=torch.Generator().manual_seed(length)).tolist()
    for length in (40, 3001, 5500)
]
_CONFIG = {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "dtype": "bfloat16",
    "hidden_size": _HIDDEN, "vocab_size": _VOCABULARY, "num_hidden_layers": 3,
    "max_position_embeddings": 8192, "num_attention_heads": _HEADS, "num_key_value_heads": _HEADS,
    "q_lora_rank": _Q_RANK, "kv_lora_rank": _KV_RANK, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "index_n_heads": 64, "index_head_dim": 128,
    "index_topk": SELECTED, "first_k_dense_replace": 1, "intermediate_size": _WIDTH,
    "moe_intermediate_size": _WIDTH, "n_routed_experts": _EXPERTS, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "n_group": 4, "topk_group": 4, "topk_method": "noaux_tc",
    "scoring_func": "sigmoid", "routed_scaling_factor": 0.5, "moe_layer_freq": 1,
    "quantization_config": {
        "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
    },
}  # fmt: skip


def write_checkpoint(folder, sign=1):
    """With a sign of -1 the indexer picks the keys that it would have skipped."""
    torch.manual_seed(0)
    state = {}

    def plain(name, *shape, gain=1):
        values = gain * torch.randn(shape) / shape[-1] ** 0.5 if shape[1:] else torch.ones(shape)
        state[f"{name}.weight"] = values.bfloat16()

    def fp8(name, n, k, gain=1):
        state[f"{name}.weight"] = (32 * torch.randn(n, k)).to(FP8)
        state[f"{name}.weight_scale_inv"] = torch.full((-(-n // 128), k // 128), gain / 32 / k**0.5)

    plain("model.embed_tokens", _VOCABULARY, _HIDDEN, gain=32)
    plain("model.norm", _HIDDEN), plain("lm_head", _VOCABULARY, _HIDDEN)
    for number in range(_CONFIG["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        at, mlps = f"{layer}.self_attn", [f"{layer}.mlp"]
        plain(f"{layer}.input_layernorm", _HIDDEN)
        plain(f"{layer}.post_attention_layernorm", _HIDDEN)
        fp8(f"{at}.q_a_proj", _Q_RANK, _HIDDEN), plain(f"{at}.q_a_layernorm", _Q_RANK)
        fp8(f"{at}.q_b_proj", _HEADS * 192, _Q_RANK, gain=1.5)
        fp8(f"{at}.kv_a_proj_with_mqa", _KV_RANK + 64, _HIDDEN)
        plain(f"{at}.kv_a_layernorm", _KV_RANK), fp8(f"{at}.kv_b_proj", _HEADS * 256, _KV_RANK)
        fp8(f"{at}.o_proj", _HIDDEN, _HEADS * 128, gain=3)
        fp8(f"{at}.indexer.wq_b", 64 * 128, _Q_RANK), fp8(f"{at}.indexer.wk", 128, _HIDDEN)
        plain(f"{at}.indexer.weights_proj", 64, _HIDDEN, gain=sign)
        plain(f"{at}.indexer.k_norm", 128)
        state[f"{at}.indexer.k_norm.bias"] = torch.zeros(128)
        if number:
            plain(f"{layer}.mlp.gate", _EXPERTS, _HIDDEN)
            state[f"{layer}.mlp.gate.e_score_correction_bias"] = torch.zeros(_EXPERTS)
            names = "shared_experts", *(f"experts.{e}" for e in range(_EXPERTS))
            mlps = [f"{layer}.mlp.{name}" for name in names]
        for mlp in mlps:
            fp8(f"{mlp}.gate_proj", _WIDTH, _HIDDEN), fp8(f"{mlp}.up_proj", _WIDTH, _HIDDEN)
            fp8(f"{mlp}.down_proj", _HIDDEN, _WIDTH, gain=0.5)
    folder.mkdir()
    save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    return folder
