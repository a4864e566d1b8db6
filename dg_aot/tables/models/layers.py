"""A model's weight matrices, as every source of them gives them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

Note = Callable[[str], None]
"""Tells the user what a table lacks or assumes."""

HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")


class Layer(NamedTuple):
    """An `[n, k]` weight on one GPU, under its module's dotted name."""

    name: str
    n: int
    k: int
    heads: int = 0  # the query heads of the attention that it may be part of, or 0 if unknown
    experts: int = 0  # how many routed experts have such a weight
    groups: int = 1  # the blocks of a block-diagonal weight; `n` counts the rows of all
    recipes: tuple[str, ...] = ()  # those of the layers that it stands for, once they are known
    work: int = 0  # a token's multiplications in the whole layer, where they are counted
    is_cut: bool = False  # whether this shard ends inside a block of scales


def starred(name: str) -> str:
    """The name with `*` for each number, so that one note covers a model's like layers."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)
