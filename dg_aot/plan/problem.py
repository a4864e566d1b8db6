"""The sizes of one GEMM, the GPU it runs on, and the signature that kernels are picked by."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from dg_aot.plan.config import SCALE_BLOCK, ceil_div

# The largest M of each bucket; the last also takes all that is larger. A config is tuned at its
# bucket's top, so that no smaller M needs more tiles. Tuned tables store these numbers.
M_BUCKETS = (
    *(8, 16, 32, 48, 64, 80, 96, 128, 192, 256, 384, 512, 640, 768, 1024),
    *(1280, 1536, 2048, 2560, 3072, 4096, 5120, 6144, 8192, 16384),
)

# Coordinates are 32-bit in the kernel, which also computes up to a cluster's span past the edge.
MAX_SIZE = 2**31 - 2**12
K_MULTIPLE = 16  # TMA needs rows of whole 16-byte cells


def bucket_of(m: int) -> int:
    return M_BUCKETS[min(bisect.bisect_left(M_BUCKETS, m), len(M_BUCKETS) - 1)]


class Signature(NamedTuple):
    """What a config is picked for. Output type, bias and accumulation are no part of it."""

    op: str
    n: int
    k: int
    m_bucket: int

    def __str__(self) -> str:
        return f"{self.op} n={self.n} k={self.k} m<={self.m_bucket}"

    def typical_problem(self) -> Problem:
        return Problem(self.op, self.m_bucket, self.n, self.k)


class Problem(NamedTuple):
    op: str
    m: int
    n: int
    k: int
    groups: int = 1

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.k, SCALE_BLOCK)

    @property
    def signature(self) -> Signature:
        return Signature(self.op, self.n, self.k, bucket_of(self.m))


class Gpu(NamedTuple):
    name: str
    sms: int


H100 = Gpu("NVIDIA H100 80GB HBM3", 132)
