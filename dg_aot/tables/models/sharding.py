"""From a model's layers to the GEMMs of one GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from dg_aot.errors import TableError
from dg_aot.formats import DEFAULT, FORMATS, NARROW_BLOCK
from dg_aot.matmul.problem import K_MULTIPLE, MAX_SIZE
from dg_aot.sizes import ceil_div
from dg_aot.tables.models.layers import Layer, Note, starred
from dg_aot.tables.models.roles import (
    FUSIONS,
    VLLM_FUSIONS,
    Split,
    block_and_child,
    role_of,
    split_of,
    tower_of,
)
from dg_aot.tables.shapes import Shape

_EXPERT_OPS = ("grouped", "contiguous", "masked")

# An attention's or an MLP's layers, by role.
_Block = dict[str, Layer]


class _Uneven(TableError):
    """The ranks cannot have equal shares."""


@dataclass(frozen=True)
class Sharding:
    place: str
    tp: int
    ep: int
    fused: bool
    note: Note
    recipe: str = DEFAULT
    pads: bool = False
    """Whether a rank's share of prepared experts is padded to whole groups."""

    def shapes(self, layers: list[Layer]) -> Iterator[Shape]:
        return (shape for layer in self.fused_shards(layers) for shape in self.gemms(layer))

    def fused_shards(self, layers: list[Layer]) -> Iterator[Layer]:
        """One rank's layers that have this recipe, which may be one that dg_aot lacks."""
        self._check_experts(layers)
        for tower, blocks in _towers(layers).items():
            for block_shards in self._shards(tower, list(blocks.values())):
                for layer in self._fuse(block_shards):
                    if self.recipe in layer.recipes:
                        yield layer

    def _check_experts(self, layers: list[Layer]) -> None:
        tp, ep = self.tp, self.ep
        counts = {x.experts for x in layers if x.experts and "shared" not in x.name}
        if ep > 1 and not counts:
            raise TableError(f"{self.place}: --ep is {ep}, but no experts go into the table")
        for count in counts:
            if count % ep:
                raise TableError(
                    f"{self.place}: --ep {ep} does not divide num_experts, which is {count}"
                )
        if tp % ep and ep % tp:
            raise TableError(f"--ep {ep} and --tp {tp} do not fit: one must divide the other")

    def _shards(self, tower: str, blocks: list[_Block]) -> list[_Block]:
        try:
            return [{role: self._shard(block, role) for role in block} for block in blocks]
        except _Uneven as error:
            if not tower:
                raise TableError(f"{self.place}: {error}") from None
            self.note(f"the {tower} layers are listed whole, since {error}")
            return blocks

    def _shard(self, block: _Block, role: str) -> Layer:
        layer = block[role]
        # The ranks that hold the same experts split them as they do any other layer.
        ways = max(1, self.tp // self.ep) if layer.experts else self.tp
        if ways == 1 or layer.k % K_MULTIPLE:
            return layer
        split = split_of(layer.name, role, block)
        parts = self._parts(block, layer, split, ways) if split else None
        if parts is None:
            self.note(f"{starred(layer.name)} is listed whole, since its sharding is unknown")
            return layer
        if not parts:
            return layer
        own = FORMATS.get(self.recipe) if self.recipe in layer.recipes else None
        if self.pads and layer.experts and not (own and not own.is_prepared):
            per = 2 if split is Split.HALVES else 1
            size = per * ceil_div(parts[0][0], NARROW_BLOCK) * NARROW_BLOCK
            return layer._replace(k=size) if split is Split.INPUTS else layer._replace(n=size)
        side = (own and own.weight_block[split is Split.INPUTS]) or 1
        if cut := [size for size, whole in parts if size != whole and size % side]:
            self.note(
                f"--tp {self.tp} cuts {starred(layer.name)} into shards of {cut[0]}, through its "
                f"{side}-wide scale blocks"
            )
        size, layer = sum(size for size, _ in parts), layer._replace(is_cut=bool(cut))
        if split is Split.INPUTS:
            if size % K_MULTIPLE and not tower_of(layer.name):
                raise _Uneven(
                    f"with --tp {self.tp}, {starred(layer.name)} has N = {layer.n} and K = {size}, "
                    f"but K must be a multiple of {K_MULTIPLE}"
                )
            return layer._replace(k=size)
        return layer._replace(n=size, groups=max(1, layer.groups // ways))

    def _parts(
        self, block: _Block, layer: Layer, split: Split, ways: int
    ) -> list[tuple[int, int]] | None:
        """For each part of the weight that is split by itself, a rank's size and the whole."""

        def share(what: str, size: int) -> int:
            if size % ways:
                raise _Uneven(f"--tp {self.tp} does not divide {what}, which is {size}")
            return size // ways

        def even(size: int, side: str = "N") -> tuple[int, int]:
            return share(f"the {side} of {starred(layer.name)}", size), size

        if split is Split.WHOLE:
            return []
        out = block.get("out") or block.get("out_or_down")
        if layer.heads and out and block.keys() & {"q", "q_b", "qkv"}:
            share("num_attention_heads", layer.heads)
        if split is Split.INPUTS:
            return [even(layer.k, "K")]
        if split is Split.HALVES:
            return [even(layer.n // 2)] * 2
        if split is Split.GROUPS:
            share(f"the groups of {starred(layer.name)}", layer.groups)
        if split in (Split.OUTPUTS, Split.GROUPS) or not out:
            return [even(layer.n)]

        # The output projection takes one value for each query head, so it tells the heads' width.
        values = (layer.n - out.k) // 2 if split is Split.QKV else block.get("v", layer).n
        if values == out.k:
            kv = even(values if split is Split.QKV else layer.n)
        elif not layer.heads:
            raise TableError(
                f"{self.place}: --tp {self.tp} needs num_attention_heads to split "
                f"{starred(layer.name)}; add it to the model's config.json"
            )
        else:
            kv_heads, rest = divmod(values * layer.heads, out.k)
            whole = values if split is Split.QKV else layer.n
            if rest or not 0 < kv_heads < layer.heads or whole % kv_heads:
                return None
            # With more ranks than KV heads, each head is copied to several.
            mine = 1 if ways % kv_heads == 0 else share("num_key_value_heads", kv_heads)
            kv = whole // kv_heads * mine, whole
        return [even(out.k), kv, kv] if split is Split.QKV else [kv]

    def _fuse(self, block: _Block) -> list[Layer]:
        path, _ = block_and_child(next(iter(block.values())).name)
        running = {role: [layer] for role, layer in block.items()}
        for name, roles in _fusions(block):
            parts = [block[role] for role in roles]
            if not (self.fused or parts[0].experts):
                continue
            for role in set(roles) if (name, roles) in FUSIONS else ():
                running[role].remove(block[role])
            recipes = tuple(recipe for part in parts for recipe in part.recipes)
            joined = parts[0]._replace(
                name=f"{path}.{name}",
                n=sum(x.n for x in parts),
                recipes=recipes,
                work=sum(x.work for x in set(parts)) if (name, roles) in FUSIONS else 0,
                is_cut=any(x.is_cut for x in parts),
            )
            running[roles[0]].append(joined)
        return [layer for layers in running.values() for layer in layers]

    def gemms(self, layer: Layer) -> Iterator[Shape]:
        n, k = layer.n // layer.groups, layer.k
        if max(n, k) > MAX_SIZE:
            raise TableError(
                f"{self.place}: {starred(layer.name)} has N = {n} and K = {k}, but neither "
                f"may pass {MAX_SIZE}"
            )
        multiple = NARROW_BLOCK if FORMATS[self.recipe].is_prepared else K_MULTIPLE
        if k % multiple or not n * k:
            self.note(
                f"{starred(layer.name)} is left out: its K, {k}, is no multiple of {multiple}"
            )
            return
        name = label_of(layer) + ("" if self.tp == 1 else f", TP {self.tp}")
        dense = ("batched" if layer.groups > 1 else "gemm",)
        for op in _EXPERT_OPS if layer.experts else dense:
            yield Shape(op, n, k, name=name, recipe=self.recipe)
        is_gated = layer.experts and block_and_child(layer.name)[1] == "gate_up_proj"
        if is_gated and not n % (2 * multiple):
            yield Shape("moe", n, k, name=name, recipe=self.recipe)


def fused_groups(layers: list[Layer]) -> Iterator[list[Layer]]:
    """The layers that some server makes one matrix of. Groups may overlap."""
    for blocks in _towers(layers).values():
        for block in blocks.values():
            yield from ([block[role] for role in roles] for _, roles in _fusions(block))


def _towers(layers: list[Layer]) -> dict[str, dict[str, _Block]]:
    towers: dict[str, dict[str, _Block]] = {"": {}}
    for layer in layers:
        block, child = block_and_child(layer.name)
        blocks = towers.setdefault(tower_of(layer.name), {})
        role = role_of(child)
        if role in blocks.setdefault(block, {}):  # a second of its kind is no sibling
            block = f"{block}.{child}.{layer.n}.{layer.k}"
        blocks.setdefault(block, {})[role] = layer
    return towers


def _fusions(block: _Block) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The name and the roles of each fused layer that the block has all the parts of."""
    path, _ = block_and_child(next(iter(block.values())).name)
    free = {role for role, layer in block.items() if split_of(layer.name, role, block)}
    if re.search(r"cross|encoder_attn|EncDec", path):
        free.discard("q")  # its input is not that of the keys
    for name, roles in (*VLLM_FUSIONS, *FUSIONS):
        parts = [block[role] for role in roles if role in free]
        if len(parts) == len(roles) and len({(x.k, x.experts) for x in parts}) == 1:
            free -= set(roles) if (name, roles) in FUSIONS else set()
            yield name, roles


def label_of(layer: Layer) -> str:
    block, child = block_and_child(layer.name)
    if child.isdecimal():
        child = f"{block.rpartition('.')[2]}.{child}"
    kinds = re.findall(r"shared(?=_)|indexer|compressor", block)
    words = tower_of(layer.name), *kinds[-1:], "expert" if layer.experts else "", child
    return " ".join(filter(None, words))
