"""A model's weight matrices, as every source of them gives them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dg_aot.plan.models.roles import role_of

Note = Callable[[str], None]
"""Tells the user what a table lacks or assumes."""

HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")

_NO_GEMM = re.compile(
    r"(^|\.)(lm_head|head|embed_out|gate|(shared_)?expert_gate|\w*router\w*(\.\w+)*)$|^output$"
)


class Layer(NamedTuple):
    """An `[n, k]` weight on one GPU, under its module's dotted name."""

    name: str
    n: int
    k: int
    heads: int = 0
    """The query heads of the attention that it may be part of, or 0 if they are unknown."""
    experts: int = 0
    """How many routed experts have such a weight."""
    groups: int = 1
    """The weight is block-diagonal, and `n` counts the rows of all its blocks."""


def starred(name: str) -> str:
    """The name with `*` for each number, so that one note covers a model's like layers."""
    return re.sub(r"\.\d+(?=\.)", ".*", name)


def is_head_or_router(name: str) -> bool:
    """Servers keep both out of FP8."""
    return bool(_NO_GEMM.search(name))


def stacked_experts(stacks: Mapping[str, Sequence[int]], hidden: object) -> Iterator[Layer]:
    """Picks the experts out of a model's 3-D weights. They are `[E, N, K]` or `[E, K, N]`."""
    blocks: dict[str, dict[str, str]] = {}
    for name, shape in stacks.items():
        if min(shape[1:]) >= 16:  # a convolution's last size is that of its window
            parent, _, child = name.rpartition(".")
            blocks.setdefault(parent, {})[role_of(child)] = name
    for block in blocks.values():
        if "down" not in block:
            continue
        experts, rows, columns = stacks[block["down"]]
        if "gate_up" in block:
            transposed = tuple(stacks[block["gate_up"]][1:]) == (columns, 2 * rows)
        else:
            transposed = columns == hidden != rows
        for role in ("gate_up", "gate", "up", "down"):
            if role in block:
                n, k = stacks[block[role]][1:]
                yield Layer(block[role], *((k, n) if transposed else (n, k)), experts=experts)


def joined_experts(layers: list[Layer]) -> list[Layer]:
    """Makes one layer of the same projection of `experts.0`, `experts.1` and so on."""
    joined: dict[tuple[str, int, int], Layer] = {}
    for layer in layers:
        name, is_expert = re.subn(r"(?<=\bexperts)\.(expert_)?\d+(?=\.)", "", layer.name)
        first = joined.get(key := (name, layer.n, layer.k), layer._replace(name=name))
        joined[key] = first._replace(experts=first.experts + is_expert)
    return list(joined.values())
