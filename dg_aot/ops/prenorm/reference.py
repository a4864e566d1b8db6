"""The product ahead of a norm in plain torch. It has no FP8, so it needs no backend."""

from __future__ import annotations

from torch import Tensor

from dg_aot.dispatch.backends import Backend
from dg_aot.ops.prenorm.launch import PrenormLayout
from dg_aot.ops.prenorm.spec import K_STEP


def multiply_splits(
    _: Backend, layout: PrenormLayout, a: Tensor, b: Tensor, out: Tensor, squares: Tensor
) -> None:
    """Computes in FP64, which autocast leaves alone."""
    out, squares = out.view(layout.splits, layout.m, -1), squares.view(layout.splits, -1)
    splits = (t.unflatten(1, (-1, K_STEP)).tensor_split(layout.splits, 1) for t in (a, b))
    for split, parts in enumerate(zip(*splits, strict=True)):
        rows, cols = (part.flatten(1).double() for part in parts)
        out[split], squares[split] = rows @ cols.T, rows.square().sum(1)
