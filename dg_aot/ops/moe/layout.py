"""How a mixture of experts' operands lie in memory, and how it divides its scratch memory."""

from __future__ import annotations

from typing import NamedTuple

from dg_aot.formats import BLOCKWISE, PER_ROW, TOKEN_BLOCK, Block, Format, Gate, scale_shape
from dg_aot.kernel.operands import FloatType, Strides, token_scales
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.problem import Problem
from dg_aot.sizes import ceil_div, round_up

MAX_SCRATCH_BYTES = 1_950_000_000
_ALIGNMENT = 128
_MOST_EXPERTS_OF_A_RANK = 64


Stack = tuple[int, int, int]
"""The addresses of a stack's values, its scales, and its bias or 0."""


class Routing(NamedTuple):
    """How the router's choices lie in memory."""

    tokens: int
    top_k: int
    experts: int
    index_strides: Strides
    index_bytes: int
    weight_strides: Strides
    weight_type: FloatType
    total_experts: int = 0
    """Those of all ranks, or 0 if the caller has not said."""

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k

    @property
    def choosable(self) -> int:
        """The experts that the router picks among, as far as that is known."""
        return self.total_experts or self.experts

    @property
    def may_be_a_share(self) -> bool:
        """Few experts are often one rank's share, and most choices then lie elsewhere."""
        return not self.total_experts and self.experts <= _MOST_EXPERTS_OF_A_RANK

    @property
    def expected_rows(self) -> int:
        """The pairs of one expert."""
        return ceil_div(self.pairs, self.choosable)


class MoeLayout(NamedTuple):
    """All that the launches must know of `moe`'s operands, except their addresses."""

    routing: Routing
    hidden: int
    inner: int
    x: Strides
    x_type: FloatType | None
    """The type of x, or None if x is quantised. Only then is `x_scale` valid."""
    x_scale: Strides
    gate_up: tuple[Strides, Strides]
    """The strides of gate_up's values and of its scales. `down` has the same pair."""
    down: tuple[Strides, Strides]
    out: Strides
    out_type: FloatType
    gate: Gate
    pow2_scales: bool
    formats: tuple[Format, Format] = (BLOCKWISE, BLOCKWISE)
    """The formats whose kernels serve gate_up and down."""
    e8m0: tuple[bool, bool] = (False, False)
    """Whether their scales have that type."""
    bias_types: tuple[FloatType | None, FloatType | None] = (None, None)
    """The types of the contiguous biases of gate_up and of down, where they have one."""

    @property
    def row_type(self) -> FloatType:
        """What each expert's result is rounded to. In FP16 it could overflow where the weighted
        sum does not."""
        return FloatType.BF16 if self.out_type is FloatType.FP16 else self.out_type

    @property
    def gate_type(self) -> FloatType:
        return self.out_type.for_gates

    @property
    def blocks(self) -> tuple[Block, Block]:
        """The scale blocks of the two GEMMs' inputs. What `moe` itself quantises for a format that
        is promoted is 1×128."""
        first, second = (TOKEN_BLOCK if own.is_promoted else PER_ROW for own in self.formats)
        return self.formats[0].token_block if self.x_type is None else first, second

    @property
    def widens_x(self) -> bool:
        """Whether x is FP8, but the kernels multiply floats. They then get `as_multiplied`."""
        return self.x_type is None and self.formats[0].has_float_tokens

    @property
    def as_multiplied(self) -> MoeLayout:
        """The layout once x has been widened to BF16, if it is."""
        if not self.widens_x:
            return self
        wide, none = Strides(0, self.hidden, 1), Strides(0, 0, 0)
        return self._replace(x=wide, x_type=FloatType.BF16, x_scale=none)

    def gemm(self, turn: int, op: str, m: int, *strides: Strides) -> GemmLayout:
        """The first or the second GEMM, given the strides of its `a`, a's scales and `out`."""
        n, k = ((2 * self.inner, self.hidden), (self.hidden, self.inner))[turn]
        own, has_gate = self.formats[turn], bool(turn) or self.gate.has_gate
        (a, a_scale, out), (b, b_scale) = strides, (self.gate_up, self.down)[turn]
        return GemmLayout(
            Problem(op, m, n, k, self.routing.experts, self.routing.expected_rows, own.name),
            *(a, a_scale, out, b, b_scale),
            out_type=(self.gate_type, self.row_type)[turn],
            bias_type=self.bias_types[turn] or FloatType.BF16,
            e8m0=(False, self.e8m0[turn]),
            has_gate=has_gate,
            has_wide_blocks=self.blocks[turn] != own.token_block,
            bias_group=n if has_gate else n // 2,
        )

    def with_tokens(self, tokens: int) -> MoeLayout:
        return self._replace(routing=self.routing._replace(tokens=tokens))


class Scratch(NamedTuple):
    """Where each part of the scratch memory starts. At 0 lie the quantised or widened tokens, and
    later the experts' results."""

    x_scale: int
    floats: int
    """The gated rows in BF16, if the first GEMM is not promoted."""
    values: int
    """The gated rows in FP8, unless the second GEMM takes floats."""
    scales: int
    ends: int
    token_of_row: int
    row_of_pair: int
    counts: int
    total_bytes: int


def sorting_ctas(pairs: int) -> int:
    return min(ceil_div(pairs, 1024), 64)


def plan_scratch(layout: MoeLayout) -> Scratch:
    routing, hidden, inner = layout.routing, layout.hidden, layout.inner
    (first, second), is_quantized = layout.blocks, not layout.formats[1].has_float_tokens
    sizes = (
        routing.pairs * hidden * layout.out_type.size_bytes,
        4 * routing.tokens * scale_shape((hidden,), first)[0],
        routing.pairs * inner * 2 * (not layout.formats[0].is_promoted),
        routing.pairs * inner * is_quantized,
        4 * token_scales(routing.pairs, inner, second).group * is_quantized,
        *(4 * count for count in (routing.experts, routing.pairs, routing.pairs)),
        4 * routing.experts * sorting_ctas(routing.pairs),
    )
    ends = [0]
    for size in sizes:
        ends.append(round_up(ends[-1] + size, _ALIGNMENT))
    return Scratch(*ends[1:])


def tokens_at_once(layout: MoeLayout) -> int:
    """The tokens of one pass. If the scratch memory cannot hold all, they take passes of about
    equal size."""
    tokens = layout.routing.tokens
    passes = ceil_div(plan_scratch(layout).total_bytes, MAX_SCRATCH_BYTES)
    return ceil_div(tokens, passes)
