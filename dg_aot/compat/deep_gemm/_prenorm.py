"""DeepGEMM's TF32 product for hyper-connections."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.compat.deep_gemm._lacking import checked_call
from dg_aot.dispatch import checks
from dg_aot.ops.prenorm.op import prenorm_gemm

__all__ = ["tf32_hc_prenorm_gemm", "tf32_hc_prenorm_gemm_dual"]


def _multiply(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None) -> None:
    splits = () if num_splits is None else (checks.integer("num_splits", num_splits),)
    checks.shaped("d", checks.tensor("d", d, (torch.float32,)), (*splits, "M", "N"))
    prenorm_gemm(a, b, d, sqr_sum)


@checked_call
def tf32_hc_prenorm_gemm(
    a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None
) -> None:
    """`d = a @ b.T`, and the sum of squares of each row of `a`.

    With `num_splits`, both have a first dimension, which holds that many parts of their sums.
    """
    _multiply(a, b, d, sqr_sum, num_splits)


@checked_call
def tf32_hc_prenorm_gemm_dual(
    a: Tensor,
    b: Tensor,
    b2: Tensor,
    d: Tensor,
    d2: Tensor,
    sqr_sum: Tensor,
    num_splits: int | None = None,
) -> None:
    _multiply(a, b, d, sqr_sum, num_splits)
    _multiply(a, b2, d2, sqr_sum, num_splits)
