"""A model's GEMMs, from its Hugging Face config, as servers fuse and shard them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dg_aot.plan.document import Section, nearest, read_json
from dg_aot.plan.problem import K_MULTIPLE, MAX_SIZE
from dg_aot.plan.table import Shape, merged

_LATENT = ("deepseek_v2", "deepseek_v3", "kimi_k2")
_MIXTURES = (*_LATENT, "glm4_moe", "mixtral", "qwen3_moe")
_FAMILIES = tuple(sorted((*_MIXTURES, "glm4", "llama", "mistral", "qwen2", "qwen3")))
_EXPERT_OPS = ("grouped", "contiguous", "masked")
_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")

# A projection's name, N and K.
_Projection = tuple[str, int, int]


def model_shapes(path: Path, tps: Iterable[int], ep: int = 1, *, fused: bool = True) -> list[Shape]:
    """`path` is a `config.json` or its folder."""
    config = read_json(path / "config.json" if path.is_dir() else path)
    outer = config
    if "text_config" in config:
        config = Section(f"{config.place}: text_config", config.get("text_config"))
    family = _family(config if "model_type" in config or "architectures" in config else outer)
    return merged(s for tp in tps for s in _Model(config, family, tp, ep, fused).shapes())


def _family(config: Section) -> str:
    if "model_type" in config or "architectures" not in config:
        name = config.text("model_type")
    else:
        listed = config.get("architectures")
        name = str(listed[0] if isinstance(listed, list) and listed else listed)
    # A multimodal model's text part has its family's name with marks added.
    plain = re.sub(r"forcausallm$|_text$|_vl|(?<=glm4)v", "", name.strip().lower())
    for family in _FAMILIES:
        if family.replace("_", "") == plain.replace("_", ""):
            return family
    config.fail(
        f"the architecture {name[:60]!r} is unknown, so list its shapes in a table of your own; "
        f"{nearest(plain, _FAMILIES)}"
    )


@dataclass(frozen=True)
class _Model:
    config: Section
    family: str
    tp: int
    ep: int
    fused: bool

    def shapes(self) -> Iterator[Shape]:
        attention = self._latent_attention() if self.family in _LATENT else self._attention()
        dense = [*attention, *self._dense_mlps()]
        ops = [("gemm", p) for p in dense] + [
            (op, p) for p in self._experts() for op in _EXPERT_OPS
        ]
        for op, (name, n, k) in ops:
            if k % K_MULTIPLE or max(n, k) > MAX_SIZE:
                self.config.fail(
                    f"with --tp {self.tp}, {name} has N = {n} and K = {k}, but K must be a "
                    f"multiple of {K_MULTIPLE}, and neither may pass {MAX_SIZE}"
                )
            yield Shape(op, n, k, name=name if self.tp == 1 else f"{name}, TP {self.tp}")

    @property
    def _hidden(self) -> int:
        return self.config.integer("hidden_size")

    def _shard(self, key: str, size: int, ways: int | None = None) -> int:
        if size % (ways or self.tp):
            self.config.fail(f"--tp {self.tp} does not divide {key}, which is {size}")
        return size // (ways or self.tp)

    def _attention(self) -> list[_Projection]:
        config, hidden = self.config, self._hidden
        all_heads = config.integer("num_attention_heads")
        all_kv = config.integer("num_key_value_heads", all_heads)
        heads = self._shard("num_attention_heads", all_heads)
        # With more ranks than KV heads, each head is copied to several.
        kv = 1 if self.tp % all_kv == 0 else self._shard("num_key_value_heads", all_kv)
        width = config.integer("head_dim", hidden // all_heads)
        inputs = [("q_proj", heads * width, hidden), ("k_proj and v_proj", kv * width, hidden)]
        if self.fused:
            inputs = [("qkv_proj", (heads + 2 * kv) * width, hidden)]
        return [*inputs, ("o_proj", hidden, heads * width)]

    def _latent_attention(self) -> list[_Projection]:
        config, hidden = self.config, self._hidden
        heads = self._shard("num_attention_heads", config.integer("num_attention_heads"))
        plain, rotary = config.integer("qk_nope_head_dim"), config.integer("qk_rope_head_dim")
        value, kv_rank = config.integer("v_head_dim"), config.integer("kv_lora_rank")
        q_rank, queries = config.integer("q_lora_rank", 0, least=0), heads * (plain + rotary)
        kv_a = ("kv_a_proj", kv_rank + rotary, hidden)
        if not q_rank:
            inputs = [("q_proj", queries, hidden), kv_a]
        elif self.fused:
            inputs = [("qkv_a_proj", q_rank + kv_a[1], hidden), ("q_b_proj", queries, q_rank)]
        else:
            inputs = [("q_a_proj", q_rank, hidden), kv_a, ("q_b_proj", queries, q_rank)]
        kv_b = ("kv_b_proj", heads * (plain + value), kv_rank)
        return [*inputs, kv_b, ("o_proj", hidden, heads * value)]

    def _mlp(self, prefix: str, width: int, fused: bool) -> list[_Projection]:
        up = ("gate_up_proj", 2 * width) if fused else ("gate_proj and up_proj", width)
        return [(prefix + up[0], up[1], self._hidden), (prefix + "down_proj", self._hidden, width)]

    def _dense_mlps(self) -> list[_Projection]:
        config, mlps = self.config, []
        has_dense_layers = (
            self.family not in _MIXTURES
            or config.integer("first_k_dense_replace", 0, least=0)
            or config.integer("decoder_sparse_step", 1) > 1
            or config.integer("moe_layer_freq", 1) > 1
            or config.get("mlp_only_layers", [])
        )
        if has_dense_layers:
            width = self._shard("intermediate_size", config.integer("intermediate_size"))
            mlps += self._mlp("", width, self.fused)
        if shared := config.integer("n_shared_experts", 0, least=0):
            width = shared * config.integer("moe_intermediate_size")
            mlps += self._mlp(
                "shared ", self._shard("the shared experts' width", width), self.fused
            )
        return mlps

    def _experts(self) -> list[_Projection]:
        config, tp, ep = self.config, self.tp, self.ep
        if self.family not in _MIXTURES:
            if ep > 1:
                config.fail(f"--ep is {ep}, but a {self.family} model has no experts")
            return []
        key = next((key for key in _EXPERT_COUNTS if key in config), _EXPERT_COUNTS[0])
        if config.integer(key) % ep:
            config.fail(f"--ep {ep} does not divide {key}, which is {config.integer(key)}")
        if tp % ep and ep % tp:
            config.fail(f"--ep {ep} and --tp {tp} do not fit: one must divide the other")
        # The ranks that hold the same experts split them as they do any other layer.
        key = "intermediate_size" if self.family == "mixtral" else "moe_intermediate_size"
        return self._mlp("expert ", self._shard(key, config.integer(key), max(1, tp // ep)), True)
