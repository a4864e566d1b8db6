"""The sizes of one GEMM, and the signature that kernels are picked by."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from dg_aot.formats import DEFAULT, FORMAT_NAMED, Format
from dg_aot.matmul.row_layouts import ROW_LAYOUTS, RowLayout
from dg_aot.sizes import ceil_div

TILE_K = 128  # a block of K, which one stage holds


# The largest M of each bucket; the last also takes all that is larger. Tables store these numbers.
M_BUCKETS = (
    *(8, 16, 32, 48, 64, 80, 96, 128, 192, 256, 384, 512, 640, 768, 1024),
    *(1280, 1536, 2048, 2560, 3072, 4096, 5120, 6144, 8192, 16384),
)
# A dense GEMM's buckets are cut into steps, where fewer rows suit other tiles. A config is tuned at
# its step's top, so that no smaller M needs more tiles.
_INNER_STEPS = (
    *(160, 288, 320, 448, 576, 704, 896, 1152, 1408, 1664, 1792, 1920),
    *(2304, 2816, 3328, 3584, 3840),
)
_M_STEPS = tuple(sorted(M_BUCKETS + _INNER_STEPS))

# Coordinates are 32-bit in the kernel, which also computes up to a cluster tile past the edge.
MAX_SIZE = 2**31 - 2**12
K_MULTIPLE = 16  # TMA needs rows of whole 16-byte cells
MAX_GROUPS = 1024

OPS = tuple(ROW_LAYOUTS)

_TYPICAL_ROWS = 32768
_TYPICAL_WEIGHT_BYTES = 448 << 20


def step_tops(op: str) -> tuple[int, ...]:
    return _M_STEPS if ROW_LAYOUTS[op].is_dense else M_BUCKETS


def top_of(m: int, tops: tuple[int, ...]) -> int:
    return tops[min(bisect.bisect_left(tops, m), len(tops) - 1)]


def bucket_of(m: int) -> int:
    return top_of(m, M_BUCKETS)


class Signature(NamedTuple):
    """What a config is picked for. `m_bucket` is the top of a bucket or of one of its steps, and
    counts the rows of one group.

    Output type, bias, accumulation and the number of groups are no part of it.
    """

    op: str
    n: int
    k: int
    m_bucket: int
    recipe: str = DEFAULT
    """The name of the weights' `Format`."""

    def __str__(self) -> str:
        recipe = "" if self.recipe == DEFAULT else f" recipe={self.recipe}"
        return f"{self.op} n={self.n} k={self.k} m<={self.m_bucket}{recipe}"

    @property
    def format(self) -> Format:
        return FORMAT_NAMED[self.recipe]

    @property
    def without_m(self) -> tuple[str, int, int, str]:
        return self.op, self.n, self.k, self.recipe

    @property
    def order(self) -> tuple[object, ...]:
        """Sorts the steps of one shape together."""
        return self.recipe != DEFAULT, *self.without_m, self.m_bucket

    @property
    def bucket(self) -> Signature:
        return self._replace(m_bucket=bucket_of(self.m_bucket))

    def steps(self) -> list[Signature]:
        """The steps of this signature's bucket, in rising order. The last is the bucket itself."""
        bucket = bucket_of(self.m_bucket)
        tops = (top for top in step_tops(self.op) if bucket_of(top) == bucket)
        return [self._replace(m_bucket=top) for top in tops]

    def typical_problem(self) -> Problem:
        """The problem that stands for the signature in estimates and in tuning."""
        op, n, k, rows, recipe = self
        if ROW_LAYOUTS[op].is_dense:
            return Problem(op, rows, n, k, recipe=recipe)
        most = ROW_LAYOUTS[op].most_typical_groups
        most = min(
            _TYPICAL_WEIGHT_BYTES // self.format.weight_bytes(n * k), _TYPICAL_ROWS // rows, most
        )
        # A GPU's number of experts is mostly a power of two, and that decides how full waves are.
        return Problem.of_groups(op, 1 << max(most, 2).bit_length() - 1, rows, n, k, recipe)


class Problem(NamedTuple):
    """The sizes of one GEMM. `m` counts the rows of `a`: of each group if batched or masked, and
    else of all groups."""

    op: str
    m: int
    n: int
    k: int
    groups: int = 1
    expected_m: int = 0
    """The caller's guess at a group's rows that count, in a masked GEMM or in `moe`."""
    recipe: str = DEFAULT
    """The name of the weights' `Format`."""

    @classmethod
    def of_groups(
        cls, op: str, groups: int, rows: int, n: int, k: int, recipe: str = DEFAULT
    ) -> Problem:
        """A problem whose groups have `rows` rows on average, padding included."""
        m, expected_m = ROW_LAYOUTS[op].sizes_for(groups, rows)
        return cls(op, m, n, k, groups, expected_m, recipe)

    @property
    def format(self) -> Format:
        return FORMAT_NAMED[self.recipe]

    @property
    def row_layout(self) -> RowLayout:
        return ROW_LAYOUTS[self.op]

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.k, self.format.tile_k)

    @property
    def row_groups(self) -> int:
        """The leading dimension of `a` and `out`."""
        return self.groups if self.row_layout.has_group_dim else 1

    @property
    def group_rows(self) -> int:
        """The rows that a group is expected to have."""
        return self.row_layout.group_rows(self)

    @property
    def busy_groups(self) -> int:
        """How many groups can have rows, rounded up to a power of two where that is not all."""
        layout = self.row_layout
        most = self.groups if layout.has_group_dim else ceil_div(self.m, layout.row_multiple)
        return min(self.groups, 1 << (most - 1).bit_length())

    @property
    def signature(self) -> Signature:
        """The signature of the step of M that this problem falls in."""
        top = top_of(self.group_rows, step_tops(self.op))
        return Signature(self.op, self.n, self.k, top, self.recipe)
