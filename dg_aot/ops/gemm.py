"""The public GEMMs.

An operand is a `(data, scale)` pair: `float8_e4m3fn` with K innermost, and FP32 or E8M0
scales, whose shapes tell the recipe: by default one for each 1×128 block of `a` and one for each
128×128 block of `b`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dg_aot.ops import checks
from dg_aot.ops.gemm_call import multiply
from dg_aot.ops.operators import operators
from dg_aot.ops.tracing import is_traced

Operand = tuple[Tensor, Tensor]


def gemm(
    a: Operand,
    b: Operand,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """`a[..., K] @ b[N, K].T + bias`, in BF16 unless `out` or `out_dtype` says otherwise.

    With `accumulate` the result is added to what `out` holds.
    """
    if not is_traced():
        return multiply("gemm", a, b, out, out_dtype, bias, accumulate)
    operands = (*checks.pair("a", a), *checks.pair("b", b))
    dtype = checks.out_dtype(out, out_dtype, accumulate)
    if out is None:
        return operators.gemm(*operands, bias, dtype)  # type: ignore[no-any-return]
    operators.gemm_out(out, *operands, bias, bool(accumulate))
    return out


def batched_gemm(a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """`a[G, M, K] @ b[G, N, K].T`, group by group. Rows and groups may have any aligned stride."""
    if is_traced():
        return _traced("batched_gemm", a, b, out)
    return multiply("batched", a, b, out)


def grouped_gemm(a: Operand, b: Operand, offsets: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiplies each expert's rows of `a[M, K]`, packed with no padding, by its `b[G, N, K]`.

    `offsets` holds the G end rows, or G + 1 bounds from 0. Rows past the last are zeros in a
    new result, and are left as they are in `out`.
    """
    if is_traced():
        return _traced("grouped_gemm", a, b, out, offsets)
    return multiply("grouped", a, b, out, None, None, False, offsets)


def contiguous_gemm(
    a: Operand, b: Operand, m_indices: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Multiplies row `i` of `a[M, K]` by expert `m_indices[i]` of `b[G, N, K]`.

    Each expert's rows start at a multiple of 128, and -1 marks the padding, whose rows in the
    result are zeros.
    """
    if is_traced():
        return _traced("contiguous_gemm", a, b, out, m_indices)
    return multiply("contiguous", a, b, out, None, None, False, m_indices)


def masked_gemm(
    a: Operand, b: Operand, masked_m: Tensor, expected_m: int, *, out: Tensor | None = None
) -> Tensor:
    """Multiplies the first `masked_m[g]` rows of `a[G, M_max, K]` by `b[G, N, K]`.

    The other rows are zeros in a new result, and are left as they are in `out`. `expected_m`, the
    usual count, only picks the kernel.
    """
    if is_traced():
        return _traced("masked_gemm", a, b, out, masked_m, expected_m)
    return multiply("masked", a, b, out, None, None, False, masked_m, expected_m)


def _traced(name: str, a: Operand, b: Operand, out: Tensor | None, *routing: Any) -> Tensor:
    operands = (*checks.pair("a", a), *checks.pair("b", b), *routing)
    if out is None:
        return getattr(operators, name)(*operands)  # type: ignore[no-any-return]
    getattr(operators, f"{name}_out")(out, *operands)
    return out
