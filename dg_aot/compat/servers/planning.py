"""What the plug-ins would do with a model, from its config and their own rules."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dg_aot.compat.servers import rules
from dg_aot.formats import ACTIVATIONS, FORMAT_OF_BLOCK, FORMATS
from dg_aot.gpus import H100
from dg_aot.tables.embedded import is_in_tables, is_tuned
from dg_aot.tables.models import Builder, model_layers, pads_shards
from dg_aot.tables.models.checkpoint import TEXT_PARTS
from dg_aot.tables.models.families import every_layer
from dg_aot.tables.models.layers import Layer, Note
from dg_aot.tables.models.recipes import Declared, declared_in
from dg_aot.tables.models.roles import block_and_child, role_of, tower_of
from dg_aot.tables.models.sharding import Sharding, label_of
from dg_aot.tables.models.tokens import described, weights_of
from dg_aot.tables.reader import Section
from dg_aot.tables.shapes import Shape

Usual = Callable[[str], Mapping[str, Any]]
"""The defaults of a model type's config, as far as they are known."""

_FLOATS = "floats"
_ALWAYS_FLOATS = re.compile(r"(indexer|compressor)\.(wkv|kv_proj|wgate|gate_proj)$|weights_proj$")
"""The servers build these parts of sparse attention with no quantisation, whatever the settings."""
_TOP_K_KEYS = (
    "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts",
    "moe_topk", "moe_top_k", "moe_k", "n_activated_experts",
)  # fmt: skip
_ACTIVATION_KEYS = "mlp_hidden_act", "hidden_act", "hidden_activation"
_ACTIVATIONS = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


class Kind(NamedTuple):
    """Like layers, as one rank holds them."""

    name: str
    n: int
    k: int
    format: str
    """The recipe of a layer that is served, and else how it is stored."""
    obstacle: str | None
    is_in_tables: bool | None = None
    """None where it is not served, as is `is_tuned`."""
    is_tuned: bool | None = None
    """Whether every M has a timed pick, on a GPU with the SMs of an H100 or H200."""


class Plan(NamedTuple):
    counts: dict[Kind, int]
    shares: dict[Kind, float]
    """Of the multiplications of a text token by weights, on all ranks."""

    @property
    def served_share(self) -> float:
        return sum(share for kind, share in self.shares.items() if not kind.obstacle)


def plan_for(path: Path, tp: int, ep: int, build: Builder | None, usual: Usual, note: Note) -> Plan:
    """`path` is as for `model_shapes`."""
    place, config, layers = model_layers(path, True, build, note)
    key = next((key for key in TEXT_PARTS if key in config), None)
    text = Section(f"{config.place}: {key}", config.get(key)) if key else config
    text = _completed(text, any(layer.experts for layer in layers), usual, note)
    judge = _Judge(declared_in(config, path), text, ep, pads_shards(config))
    layers = [judge.counted(layer) for layer in every_layer(text, layers)]
    counts: dict[Kind, int] = {}
    work: dict[Kind, int] = {}

    def add(kind: Kind, amount: int) -> None:
        counts[kind], work[kind] = counts.get(kind, 0) + 1, work.get(kind, 0) + amount

    shards: dict[str, Layer] = {}
    for stored in dict.fromkeys(layer.recipes[0] for layer in layers):
        sharding = Sharding(place, tp, ep, True, lambda _: None, stored, judge.pads)
        shards |= {layer.name: layer for layer in sharding.fused_shards(layers)}
    downs = {
        block_and_child(name)[0]: layer
        for name, layer in shards.items()
        if layer.experts and role_of(block_and_child(name)[1]) in ("down", "out_or_down")
    }
    for name, layer in shards.items():
        if layer.work or tower_of(name):  # not a second way to fuse the same layers
            down = downs.get(block_and_child(name)[0], layer) if layer.experts else None
            add(judge.kind_of(layer, down), layer.work)
    for down in downs.values():
        add(_left("router", down.experts, down.n), down.experts * down.n)
    if "vocab_size" in text and "hidden_size" in text:
        words, hidden = text.integer("vocab_size"), text.integer("hidden_size")
        add(_left("output head", -(-words // tp), hidden), words * hidden)
    else:
        note("the output head is not counted, since the config lacks vocab_size or hidden_size")
    total = sum(work.values()) or 1
    return Plan(counts, {kind: amount / total for kind, amount in work.items()})


def _completed(config: Section, has_experts: bool, usual: Usual, note: Note) -> Section:
    """A server takes a count that the file lacks from the config's class."""
    wanted = [("num_hidden_layers",), ("vocab_size",), *[_TOP_K_KEYS] * has_experts]
    lacking = [key for keys in wanted if not any(key in config for key in keys) for key in keys]
    defaults = usual(config.text("model_type", "")) if lacking else {}
    added = {key: defaults[key] for key in lacking if defaults.get(key)}
    for key, value in added.items():
        note(f"the config has no {key}, so it is transformers' default of {value}")
    return Section(config.place, config.values | added)


def _left(name: str, n: int, k: int) -> Kind:
    return Kind(name, n, k, _FLOATS, rules.NOT_FP8)


class _Judge(NamedTuple):
    declared: Declared
    config: Section
    ep: int
    pads: bool

    def counted(self, layer: Layer) -> Layer:
        """With its format, and a token's multiplications."""
        uses = 0 if tower_of(layer.name) else 1
        if layer.experts and uses:
            key = next((key for key in _TOP_K_KEYS if key in self.config), _TOP_K_KEYS[0])
            uses = layer.experts if "shared" in layer.name else self.config.integer(key)
        own = [] if _ALWAYS_FLOATS.search(layer.name) else self.declared.formats_of(layer)
        stored = (*own, _FLOATS)[:1]
        return layer._replace(recipes=stored, work=uses * layer.n * layer.k)

    def kind_of(self, layer: Layer, down: Layer | None) -> Kind:
        """Experts go by their `down` projection, since both of their GEMMs are taken or left."""
        recipe, obstacle = self._verdict(layer, down)
        sizes = layer.n // layer.groups, layer.k
        if obstacle or not recipe:
            formats = " and ".join(dict.fromkeys(weights_of(each)[:60] for each in layer.recipes))
            return Kind(label_of(layer), *sizes, formats, obstacle)
        shape = Shape("batched" if layer.groups > 1 else "gemm", *sizes, recipe=recipe)
        if down:
            shape = Shape("moe", 2 * down.k, down.n, recipe=recipe)
        signatures = shape.signatures()
        known = all(map(is_in_tables, signatures)), all(is_tuned(s, H100) for s in signatures)
        return Kind(label_of(layer), *sizes, recipe, None, *known)

    def _verdict(self, layer: Layer, down: Layer | None) -> rules.Verdict:
        if len(set(layer.recipes)) > 1:
            return rules.Verdict(None, "the parts of a fused layer differ in format")
        stored, weights = layer.recipes[0], weights_of(layer.recipes[0])
        if stored == _FLOATS:
            return rules.Verdict(None, rules.NOT_FP8)
        if stored != stored.lower():
            return rules.Verdict(None, rules.OTHER_FORMAT)
        widths = (down.n, down.k) if down else (layer.k,)
        experts = max(layer.experts // self.ep, 1)
        if weights in FORMATS and not FORMATS[weights].is_prepared:
            verdict = self._fp8_verdict(stored, layer.is_cut, bool(down), widths, experts)
        else:
            settings = self.declared.formats, self.declared.dtype
            verdict = rules.judge_prepared(layer.name, weights, *settings, *widths, experts=experts)
        if down and not verdict.obstacle:
            return verdict._replace(obstacle=self._gate_obstacle(str(verdict.recipe)))
        return verdict

    def _fp8_verdict(
        self, stored: str, is_cut: bool, has_experts: bool, widths: tuple[int, ...], experts: int
    ) -> rules.Verdict:
        if stored not in FORMATS:
            return rules.Verdict(None, described(stored))
        block = FORMATS[stored].weight_block
        if is_cut and has_experts and rules.takes_small_blocks(block, *widths):
            block = rules.SMALL_BLOCK
        elif is_cut:
            return rules.Verdict(None, "a rank's shard ends inside a block of scales")
        obstacle = rules.weight_obstacle(block, *widths, experts=experts)
        return rules.Verdict(FORMAT_OF_BLOCK[block].name, obstacle)

    def _gate_obstacle(self, recipe: str) -> str | None:
        values: Any = self.config.values
        if self.pads:  # gpt-oss, whose config says SiLU
            return None if FORMATS[recipe].is_prepared else rules.INTERLEAVED
        named = str(next((values[key] for key in _ACTIVATION_KEYS if values.get(key)), "silu"))
        name = "swiglu_oai" if values.get("swiglu_alpha") else _ACTIVATIONS.get(named, named)
        offset = ACTIVATIONS[name].up_offset if name in ACTIVATIONS else None
        caps = values.get("activation_situ_beta"), values.get("activation_situ_linear_beta")
        limit = values.get("swiglu_limit")
        numbers = limit if isinstance(limit, (int, float)) else None, values.get("swiglu_alpha")
        gating = rules.gating_of(name, *numbers, offset, caps if name == "situ" else (None, None))
        return None if gating else f"the activation {named[:40]}"
