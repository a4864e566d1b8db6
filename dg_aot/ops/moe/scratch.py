"""How a mixture of experts divides its scratch memory, and how many tokens it takes at once."""

from __future__ import annotations

from typing import NamedTuple

from dg_aot.formats import scale_shape, token_scales
from dg_aot.ops.moe.params import MoeLayout
from dg_aot.sizes import ceil_div, round_up

MAX_SCRATCH_BYTES = 1_950_000_000
_ALIGNMENT = 128


class Scratch(NamedTuple):
    """Where each part starts. At 0 lie the quantised tokens, and later the experts' results."""

    x_scale: int
    values: int
    """The gated rows, between the two GEMMs."""
    scales: int
    ends: int
    token_of_row: int
    row_of_pair: int
    counts: int
    row_scales: int
    """These two are used only where the first GEMM neither gathers nor gates. Its rows then lie
    behind the quantised tokens."""
    wide: int
    total_bytes: int


def sorting_ctas(pairs: int) -> int:
    return min(ceil_div(pairs, 1024), 64)


def plan_scratch(layout: MoeLayout) -> Scratch:
    routing, hidden, inner = layout.routing, layout.hidden, layout.inner
    first, second = layout.blocks
    unfused_pairs = 1 if layout.is_fused else routing.pairs
    sizes = (
        routing.pairs * hidden * layout.out_type.size_bytes,
        4 * routing.tokens * scale_shape((hidden,), first)[0],
        routing.pairs * inner,
        4 * token_scales(routing.pairs, inner, second).group,
        *(4 * count for count in (routing.experts, routing.pairs, routing.pairs)),
        4 * routing.experts * sorting_ctas(routing.pairs),
        4 * token_scales(unfused_pairs, hidden, first).group,
        unfused_pairs * 2 * inner * layout.out_type.size_bytes,
    )
    ends = [0]
    for size in sizes:
        ends.append(round_up(ends[-1] + size, _ALIGNMENT))
    return Scratch(*ends[1:])


def tokens_at_once(layout: MoeLayout) -> int:
    """More than fit are taken in passes of about equal size."""
    tokens = layout.routing.tokens
    passes = ceil_div(plan_scratch(layout).total_bytes, MAX_SCRATCH_BYTES)
    return ceil_div(tokens, passes)
