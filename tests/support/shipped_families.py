"""A tiny float checkpoint of each family in the shipped tables, laid out as its makers' is."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.causal_lms import small

_BIASED = {"topk_method": "noaux_tc"}
_WIDE_HEADS = {"head_dim": 512, "qk_rope_head_dim": 64, "partial_rotary_factor": 0.125}
# With the keys that real configs have, and vLLM needs.
_TEXT_MODELS = {
    **{kind: {} for kind in ("llama", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text")},
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa"), _BIASED),
    "deepseek_v4": _BIASED | _WIDE_HEADS | {
        "o_groups": 2, "num_key_value_heads": 1, "n_shared_experts": 1, "index_head_dim": 128,
    },
    "glm4_moe": {"head_dim": 64},
    "gpt_oss": {},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 64},
}  # fmt: skip
_TOWER = {"hidden_size": 128, "intermediate_size": 256}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
_KIMI_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_WITH_TOWERS = {
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_TOWER}),
    "kimi_k25": ("deepseek_v3", {"vision_config": _KIMI_TOWER, "projection_hidden_size": 128}),
}
FAMILIES = [*_TEXT_MODELS, *_WITH_TOWERS]

# transformers saves these families under names that only it reads.
_MAKERS_NAMES = {
    "deepseek_v4": {
        r"^model\.": "",
        r"^embed_tokens": "embed",
        r"^hc_head\.hc": "hc_head",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    },
    "kimi_k25": {
        r"model\.blocks": "model.layers",
        r"^model\.": "",
        r"encoder\.patch_embed": "patch_embed",
    },
}


def write_family(folder, kind):
    """Returns the model."""
    model = _with_tower(kind) if kind in _WITH_TOWERS else small(kind, **_TEXT_MODELS[kind])
    model.save_pretrained(folder, save_original_format=kind != "qwen3_5_moe")  # it has stacks
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for pattern, own in _MAKERS_NAMES.get(kind, {}).items():
            name = re.sub(pattern, own, name)
        tensors[name] = tensor.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if kind == "deepseek_v4":
        _configure_as_deepseek_does(folder)
    if kind == "kimi_k25":
        name_as_moonshot_does(folder)
    return model


def name_as_moonshot_does(folder):
    """vLLM does not know the name of transformers' class for Kimi-K2.5."""
    config = folder / "config.json"
    config.write_text(config.read_text().replace("Kimi_K25For", "KimiK25For"))


def _with_tower(kind):
    text, keys = _WITH_TOWERS[kind]
    text_config = small(text, **_TEXT_MODELS[text]).config.to_dict()
    keys = keys | {"text_config": text_config, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(kind, **keys)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()


def _configure_as_deepseek_does(folder):
    config = json.loads((folder / "config.json").read_text())
    for key in "layer_types", "mlp_layer_types", "compress_rates", "rope_parameters":
        del config[key]
    config |= {"compress_ratios": [128, 4], "num_hash_layers": 1, "expert_dtype": "fp4"}
    stretch = {"type": "yarn", "factor": 1, "original_max_position_embeddings": 256}
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": stretch}))
