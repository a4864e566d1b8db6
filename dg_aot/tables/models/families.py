"""The layers of the commonest language models, from a config alone."""

from __future__ import annotations

import re
from dataclasses import dataclass

from dg_aot.tables.models.layers import Layer
from dg_aot.tables.reader import Section

_DEEPSEEK_V3 = {"first_k_dense_replace": 3, "n_shared_experts": 1, "q_lora_rank": 1536}
_GLM4_MOE = {"first_k_dense_replace": 1, "n_shared_experts": 1, "num_key_value_heads": 8}

# What each family's config class takes for a key that a file may lack. Where it has no number of
# KV heads or no `head_dim`, these follow from the query heads. Every other key is required.
DEFAULTS: dict[str, dict[str, int]] = {
    "deepseek_v2": {"n_shared_experts": 2, "q_lora_rank": 1536},
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4": {"num_key_value_heads": 2, "head_dim": 128},
    "glm4_moe": _GLM4_MOE,
    "glm4v": {"num_key_value_heads": 2},
    "glm4v_moe": _GLM4_MOE,
    "kimi_k2": _DEEPSEEK_V3,
    "llama": {},
    "mistral": {"num_key_value_heads": 8},
    "mixtral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen2_5_vl": {"num_key_value_heads": 8},
    "qwen2_vl": {"num_key_value_heads": 8},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4},
    "qwen3_vl": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_vl_moe": {"num_key_value_heads": 16},
}
MULTIMODAL = ("glm4v", "glm4v_moe", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe")

_LATENT = ("deepseek_v2", "deepseek_v3", "kimi_k2")
_QWEN_MIXTURES = ("qwen3_moe", "qwen3_vl_moe")
_SHARED_MIXTURES = (*_LATENT, "glm4_moe", "glm4v_moe")
_MOST_BLOCKS = 1024
_FUSED_GATE = ("glm4", "glm4v")
_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")


def family_of(architecture: str) -> str | None:
    """`architecture` is a model type, or a class such as `Qwen3ForCausalLM`."""
    plain = re.sub(r"forcausallm$|_text$|_", "", architecture.strip().lower())
    return next((family for family in DEFAULTS if family.replace("_", "") == plain), None)


def family_layers(config: Section, family: str) -> list[Layer]:
    """One of each kind of layer, named as in transformers."""
    model = _Model(Section(config.place, DEFAULTS[family] | config.values), family)
    attention = model.latent_attention() if family in _LATENT else model.attention()
    heads = config.integer("num_attention_heads")
    return [Layer(f"self_attn.{name}", n, k, heads) for name, n, k in attention] + model.mlps()


def every_layer(config: Section, layers: list[Layer]) -> list[Layer]:
    """Repeats what `family_layers` gave for each of the model's blocks. Other layers pass."""
    kinds = [layer for layer in layers if layer.name.startswith(("self_attn.", "mlp."))]
    if not kinds:
        return layers
    if (depth := config.integer("num_hidden_layers")) > _MOST_BLOCKS:
        config.fail(f"num_hidden_layers is {depth}, over the limit of {_MOST_BLOCKS}")
    has_experts = any(layer.experts for layer in kinds)
    defaults = DEFAULTS.get(family_of(config.text("model_type", "")) or "", {})
    config = Section(config.place, defaults | config.values)
    first = config.integer("first_k_dense_replace", 0, least=0)
    every, step = (config.integer(key, 1) for key in ("moe_layer_freq", "decoder_sparse_step"))
    dense = config.get("mlp_only_layers", [])
    found = []
    for index in range(depth):
        is_sparse = has_experts and index >= first and not index % every + (index + 1) % step
        is_sparse &= not (isinstance(dense, list) and index in dense)
        for layer in kinds:
            if layer.name.startswith("self_attn.") or ("experts" in layer.name) == is_sparse:
                found.append(layer._replace(name=f"model.layers.{index}.{layer.name}"))
    return found


@dataclass(frozen=True)
class _Model:
    config: Section
    family: str

    def attention(self) -> list[tuple[str, int, int]]:
        config = self.config
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        width = config.integer("head_dim", hidden // heads)
        kv = config.integer("num_key_value_heads", heads) * width
        inputs = [("q_proj", heads * width, hidden), ("k_proj", kv, hidden), ("v_proj", kv, hidden)]
        return [*inputs, ("o_proj", hidden, heads * width)]

    def latent_attention(self) -> list[tuple[str, int, int]]:
        config = self.config
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        plain, rotary = config.integer("qk_nope_head_dim"), config.integer("qk_rope_head_dim")
        value, kv_rank = config.integer("v_head_dim"), config.integer("kv_lora_rank")
        q_rank, queries = config.integer("q_lora_rank", 0, least=0), heads * (plain + rotary)
        kv_a = ("kv_a_proj", kv_rank + rotary, hidden)
        if q_rank:
            inputs = [("q_a_proj", q_rank, hidden), kv_a, ("q_b_proj", queries, q_rank)]
        else:
            inputs = [("q_proj", queries, hidden), kv_a]
        kv_b = ("kv_b_proj", heads * (plain + value), kv_rank)
        layers = [*inputs, kv_b, ("o_proj", hidden, heads * value)]
        if q_rank and "index_n_heads" in config:  # servers then run it as DeepSeek-V3.2
            count, width = config.integer("index_n_heads"), config.integer("index_head_dim")
            layers += [("indexer.wq_b", count * width, q_rank), ("indexer.wk", width, hidden)]
            layers += [("indexer.weights_proj", count, hidden)]
        return layers

    def mlps(self) -> list[Layer]:
        config = self.config
        has_dense, has_experts = self._kinds_of_mlp()
        layers = self._mlp("mlp", config.integer("intermediate_size")) if has_dense else []
        if not has_experts:
            return layers
        mixtral = self.family == "mixtral"
        width = config.integer("intermediate_size" if mixtral else "moe_intermediate_size")
        if self.family in _SHARED_MIXTURES and (
            shared := config.integer("n_shared_experts", 0, least=0)
        ):
            layers += self._mlp("mlp.shared_experts", shared * width)
        own = 2 if mixtral else int(self.family in _QWEN_MIXTURES)
        key = next((key for key in _EXPERT_COUNTS if key in config), _EXPERT_COUNTS[own])
        return layers + self._mlp("mlp.experts", width, config.integer(key))

    def _kinds_of_mlp(self) -> tuple[bool, bool]:
        """Whether any layer is dense, and whether any has experts."""
        config = self.config
        if self.family in _SHARED_MIXTURES:
            first = config.integer("first_k_dense_replace", 0, least=0)
            has_dense = first > 0 or config.integer("moe_layer_freq", 1) > 1
            return has_dense, config.integer("num_hidden_layers", first + 1) > first
        if self.family in _QWEN_MIXTURES:
            step = config.integer("decoder_sparse_step", 1)
            has_dense = step > 1 or bool(config.get("mlp_only_layers", []))
            return has_dense, config.integer("num_hidden_layers", step) >= step
        return self.family != "mixtral", self.family == "mixtral"

    def _mlp(self, name: str, width: int, experts: int = 0) -> list[Layer]:
        hidden = self.config.integer("hidden_size")
        inputs = [("gate_proj", width, hidden), ("up_proj", width, hidden)]
        if self.family in _FUSED_GATE:
            inputs = [("gate_up_proj", 2 * width, hidden)]
        projections = [*inputs, ("down_proj", hidden, width)]
        return [Layer(f"{name}.{child}", n, k, experts=experts) for child, n, k in projections]
