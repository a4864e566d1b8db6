"""What a backend supplies for one type of device."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torch import Tensor


class Quantized(NamedTuple):
    """FP8 values, and for each block the factor that multiplies them."""

    data: Tensor
    scale: Tensor


class Backend(Protocol):
    """Each method fills `out`. Operands have been checked, are not empty, and may be strided.

    A block is `block_rows` (1 or 128) by 128. The batched and expert GEMMs call `gemm` once for
    each group.
    """

    def quantize(self, x: Tensor, out: Quantized, block_rows: int, pow2_scales: bool) -> None:
        """`x` is `[groups, rows, cols]`."""

    def dequantize(self, q: Quantized, out: Tensor, block_rows: int) -> None:
        """`q.data` is `[groups, rows, cols]`."""

    def gemm(
        self, a: Quantized, b: Quantized, out: Tensor, bias: Tensor | None, accumulate: bool
    ) -> None:
        """`out[M, N] = a[M, K] @ b[N, K].T + bias`, added to `out` if `accumulate`."""
