"""Finds a model's routed experts, whether they are stacked or each has layers of its own."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from dg_aot.tables.models.layers import Layer
from dg_aot.tables.models.roles import role_of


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
    joined: dict[tuple[object, ...], Layer] = {}
    for layer in layers:
        name, is_expert = re.subn(r"(?<=\bexperts)\.(expert_)?\d+(?=\.)", "", layer.name)
        first = joined.get(
            key := (name, layer.n, layer.k, layer.recipes), layer._replace(name=name)
        )
        joined[key] = first._replace(experts=first.experts + is_expert)
    return list(joined.values())
