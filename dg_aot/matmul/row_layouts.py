"""The row layouts: how each operation shares the rows of `a` out among the groups of `b`.

All that the host knows of a layout is in its class. kernels/gemm/row_layouts.cuh is the GPU's side.
"""

from __future__ import annotations

import itertools
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from dg_aot.errors import RoutingError
from dg_aot.sizes import ceil_div, round_up

if TYPE_CHECKING:
    from dg_aot.matmul.problem import Problem

CONTIGUOUS_ROWS = 128  # what the contiguous layout pads each expert's rows to


class Fusion(IntEnum):
    """What a GEMM kernel does beside multiplying. It is independent of the weights' format."""

    PLAIN = 0
    GATED = 1
    """The epilogue applies the gate, and quantises the result."""
    MOE = 2
    """As `GATED`, and the loader gathers each expert's tokens."""


class Rows(NamedTuple):
    group: int
    start: int
    stop: int


class RowLayout:
    """The base of the row layouts, and itself the batched one: each group has `m` rows of its
    own."""

    op = "batched"
    code = 0
    """`RowLayout` in kernels/gemm/params.cuh."""
    a_dims, b_dims = "G, M, K", "G, N, K"
    b_name = "b"
    is_dense = False
    has_group_dim = True
    """Whether `a` and `out` have a leading dimension of groups."""
    is_ragged = False
    """Whether the number of tiles depends on the routing, so that only the kernel can count
    them."""
    row_multiple = 1
    """What each group's rows are padded to. A cluster tile must not straddle two groups."""
    routing = routing_meaning = ""
    """The argument that says, on the GPU, which rows belong to which group."""
    routing_schema = ""
    """The routing and the arguments after it, as the torch operator's schema spells them."""
    fusions: tuple[Fusion, ...] = (Fusion.PLAIN,)
    """The fusions of the configs that can serve the operation."""
    reported_as = ""
    """The public function that a fault in the routing names. None is looked for without one."""
    plain_op = ""
    """The operation with the same product, whose tables cover this one too."""
    is_routed_early = False
    """Whether the preceding kernel lets this one start only once the routing is written."""
    takes_half_sms = True
    n_multiple = 1
    most_typical_groups = 32

    @property
    def is_gated(self) -> bool:
        return self.fusions != (Fusion.PLAIN,)

    def sizes_for(self, groups: int, rows: int) -> tuple[int, int]:
        """`m` and `expected_m`, where groups have `rows` rows on average."""
        return rows, 0

    def group_rows(self, problem: Problem) -> int:
        return problem.m

    def typical_rows(self, problem: Problem) -> list[int]:
        """Each group's rows, as a router might give them."""
        return [problem.m] * problem.groups

    def most_tiles_m(self, problem: Problem, tile_m: int) -> int:
        """The rows of tiles that can be needed to cover all groups."""
        return ceil_div(problem.m, tile_m) * problem.row_groups

    def box_heights(self, problem: Problem, box_rows: int) -> tuple[int, int]:
        """The heights of TMA's two boxes of tokens.

        The first is the full box, or 0 if no tile needs it. The second is the short box, which the
        kernel takes for the last tokens if they fit in it.
        """
        rest = problem.m % box_rows or (box_rows // 2 if self.routing else box_rows)
        return box_rows * (problem.m >= box_rows), rest

    def routing_lengths(self, problem: Problem) -> tuple[int, ...]:
        """The lengths that the routing may have. A longer one begins with the first group's
        start."""
        return (problem.groups,)

    def routing_for(self, rows: list[int]) -> list[int]:
        return rows

    def read(self, problem: Problem, routing: list[int]) -> list[Rows]:
        """The runs of rows that count. Raises at the first value that is out of range."""
        return [Rows(group, 0, problem.m) for group in range(problem.groups)]

    @staticmethod
    def refusal(index: int, value: int, low: int, high: int) -> str:
        """Words a bad entry of the routing, whether the host or a kernel found it."""
        raise NotImplementedError


class _Dense(RowLayout):
    op = "gemm"
    a_dims, b_dims = "..., K", "N, K"
    is_dense, has_group_dim = True, False


class _Masked(RowLayout):
    op, code, reported_as = "masked", 1, "masked_gemm"
    a_dims = "G, M_max, K"
    is_ragged = True
    routing, routing_meaning = "masked_m", "a count for each group"
    routing_schema = ", Tensor masked_m, SymInt expected_m"

    def sizes_for(self, groups: int, rows: int) -> tuple[int, int]:
        return round_up(2 * rows, 8), rows

    def group_rows(self, problem: Problem) -> int:
        return max(1, min(problem.expected_m, problem.m))

    def typical_rows(self, problem: Problem) -> list[int]:
        rows = self.group_rows(problem)
        return [min(round(share * rows), problem.m) for share in _shares(problem.groups)]

    def read(self, problem: Problem, routing: list[int]) -> list[Rows]:
        for group, count in enumerate(routing):
            if not 0 <= count <= problem.m:
                raise RoutingError(self.refusal(group, count, 0, problem.m))
        return [Rows(group, 0, count) for group, count in enumerate(routing)]

    @staticmethod
    def refusal(index: int, value: int, low: int, high: int) -> str:
        return (
            f"masked_m[{index}] is {value}, but must be from {low} to {high}, the rows that `a` "
            "holds for each group"
        )


class _Packed(RowLayout):
    """All groups lie in one matrix of `m` rows."""

    a_dims = "M, K"
    has_group_dim = False

    def _shares(self, groups: int) -> list[float]:
        return _shares(groups)

    def sizes_for(self, groups: int, rows: int) -> tuple[int, int]:
        return round_up(rows, self.row_multiple) * groups, 0

    def group_rows(self, problem: Problem) -> int:
        return round_up(ceil_div(problem.m, problem.groups), self.row_multiple)

    def typical_rows(self, problem: Problem) -> list[int]:
        m, unit = problem.m, self.row_multiple
        sums = list(itertools.accumulate(self._shares(problem.groups)))
        ends = [min(round(m * total / sums[-1] / unit) * unit, m) for total in sums]
        return [end - start for start, end in itertools.pairwise([0, *ends])]


class _Grouped(_Packed):
    op, code, reported_as = "grouped", 2, "grouped_gemm"
    is_ragged = True
    routing, routing_meaning = "offsets", "each group's end row, or bounds that start at 0"
    routing_schema = ", Tensor offsets"

    def most_tiles_m(self, problem: Problem, tile_m: int) -> int:
        return ceil_div(problem.m, tile_m) + problem.groups - 1

    def box_heights(self, problem: Problem, box_rows: int) -> tuple[int, int]:
        # Its tiles start anywhere, so the tensor's last rows come in several short boxes. Each must
        # start on a swizzle atom of 8 rows.
        return box_rows, min(problem.m, max(8, box_rows // 32 * 8))

    def routing_lengths(self, problem: Problem) -> tuple[int, ...]:
        return problem.groups, problem.groups + 1

    def routing_for(self, rows: list[int]) -> list[int]:
        return list(itertools.accumulate(rows))

    def read(self, problem: Problem, routing: list[int]) -> list[Rows]:
        has_start = len(routing) > problem.groups
        if has_start and routing[0] != 0:
            raise RoutingError(self.refusal(0, routing[0], 0, 0))
        for index, (before, end) in enumerate(itertools.pairwise([0, *routing])):
            if not before <= end <= problem.m:
                raise RoutingError(self.refusal(index, end, before, problem.m))
        bounds = routing if has_start else [0, *routing]
        return [Rows(group, *pair) for group, pair in enumerate(itertools.pairwise(bounds))]

    @staticmethod
    def refusal(index: int, value: int, low: int, high: int) -> str:
        return (
            f"offsets[{index}] is {value}, but must be from {low} to {high}: offsets never fall, "
            "and never pass the number of tokens. They are the running sum of the groups' counts, "
            "and G + 1 bounds must start at 0"
        )


class _Contiguous(_Packed):
    op, code, reported_as = "contiguous", 3, "contiguous_gemm"
    row_multiple = CONTIGUOUS_ROWS
    routing, routing_meaning = "m_indices", "an expert for each row of `a`"
    routing_schema = ", Tensor m_indices"

    def routing_lengths(self, problem: Problem) -> tuple[int, ...]:
        return (problem.m,)

    def routing_for(self, rows: list[int]) -> list[int]:
        return [group for group, count in enumerate(rows) for _ in range(count)]

    def read(self, problem: Problem, routing: list[int]) -> list[Rows]:
        runs: list[Rows] = []
        stop, block = 0, self.row_multiple
        for expert, rows in itertools.groupby(routing):
            start, stop = stop, stop + len(list(rows))
            if expert == -1:
                continue
            shares_block = runs and (runs[-1].stop - 1) // block == start // block
            other = runs[-1].group if shares_block else -1
            if not 0 <= expert < problem.groups or other not in (-1, expert):
                raise RoutingError(self.refusal(start, expert, other, problem.groups - 1))
            runs.append(Rows(expert, start, stop))
        return runs

    @staticmethod
    def refusal(index: int, value: int, low: int, high: int) -> str:
        """`low` is the expert that the entry's block already has."""
        if not 0 <= value <= high:
            return (
                f"m_indices[{index}] is {value}, but must be an expert from 0 to {high}, or -1 "
                "for padding"
            )
        return (
            f"m_indices[{index}] is {value}, in a block of {CONTIGUOUS_ROWS} rows that has expert "
            f"{low}; pad each expert's rows to {CONTIGUOUS_ROWS} with -1, or use grouped_gemm"
        )


class _Gated(_Dense):
    """A dense GEMM whose `b` is a gate and then an up projection. Behind a plain config, a second
    launch applies the gate."""

    op, plain_op, n_multiple = "gated", "gemm", 2
    fusions = Fusion.GATED, Fusion.PLAIN
    b_name, b_dims = "gate_up", "2 I, K"


class _MoeDown(_Grouped):
    """The second GEMM of `moe`, which is tuned on more experts and less even rows."""

    op, plain_op, reported_as = "moe_down", "grouped", ""
    most_typical_groups = 128
    # It starts as the first GEMM's CTAs end. With two CTAs for each SM, they would pile up on the
    # SMs that free first.
    takes_half_sms = False
    is_routed_early = True

    def group_rows(self, problem: Problem) -> int:
        return problem.expected_m or super().group_rows(problem)

    def _shares(self, groups: int) -> list[float]:
        return [share**2 for share in _shares(groups)]


class _Moe(_MoeDown):
    """The first GEMM of `moe`."""

    op, fusions, n_multiple = "moe", (Fusion.MOE,), 32
    is_routed_early = False


def _shares(groups: int) -> list[float]:
    """Each group's relative number of rows, from 0.7 to 1.3.

    Steps of the golden ratio cover that range evenly for any number of groups.
    """
    return [0.7 + 0.6 * ((0.3 + group * 0.618034) % 1) for group in range(groups)]


ROW_LAYOUTS = {
    kind.op: kind()
    for kind in (_Dense, RowLayout, _Grouped, _Contiguous, _Masked, _Gated, _Moe, _MoeDown)
}
