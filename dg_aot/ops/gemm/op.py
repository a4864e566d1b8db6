"""The public GEMMs, and their torch operators.

An operand is a `(data, scale)` pair: `float8_e4m3fn` with K innermost, and FP32 or E8M0
scales, whose shapes tell the recipe: by default one for each 1×128 block of `a` and one for each
128×128 block of `b`. `b` may also come from `prepare_weights`. If that was given
`activations="float"`, `a` is a plain BF16 or FP16 tensor, and results have its type.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import Operand, Tokens
from dg_aot.dispatch.operators import OPERANDS_SCHEMA, define, is_traced, operators
from dg_aot.dispatch.weights import (
    Weights,
    from_operator,
    operator_shape,
    schema_of,
    to_operator,
    tokens_for,
)
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.ops.gemm.call import multiply


def gemm(
    a: Tensor | Operand,
    b: Weights,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """`a[..., K] @ b[N, K].T + bias`, in BF16 or in a float `a`'s type.

    `out` or `out_dtype` can name another. With `accumulate` the result is added to `out`.
    """
    if not is_traced():
        return multiply("gemm", a, b, out, out_dtype, bias, accumulate)
    tokens, (weights, form) = tokens_for(b, "a", a), to_operator("b", b)
    dtype = checks.out_dtype(out, out_dtype, accumulate, checks.result_dtype(tokens.data))
    if out is None:
        return operators.gemm(*tokens, *weights, bias, dtype, *form)  # type: ignore[no-any-return]
    operators.gemm_out(out, *tokens, *weights, bias, bool(accumulate), *form)
    return out


def batched_gemm(a: Tensor | Operand, b: Weights, *, out: Tensor | None = None) -> Tensor:
    """`a[G, M, K] @ b[G, N, K].T`, group by group. Rows and groups may have any aligned stride."""
    if is_traced():
        return _traced("batched_gemm", a, b, out)
    return multiply("batched", a, b, out)


def grouped_gemm(
    a: Tensor | Operand, b: Weights, offsets: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Multiplies each expert's rows of `a[M, K]`, packed with no padding, by its `b[G, N, K]`.

    `offsets` holds the G end rows, or G + 1 bounds from 0. Rows past the last are zeros in a
    new result, and are left as they are in `out`.
    """
    if is_traced():
        return _traced("grouped_gemm", a, b, out, offsets)
    return multiply("grouped", a, b, out, None, None, False, offsets)


def contiguous_gemm(
    a: Tensor | Operand, b: Weights, m_indices: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Multiplies row `i` of `a[M, K]` by expert `m_indices[i]` of `b[G, N, K]`.

    Each expert's rows start at a multiple of 128, and -1 marks the padding, whose rows in the
    result are zeros.
    """
    if is_traced():
        return _traced("contiguous_gemm", a, b, out, m_indices)
    return multiply("contiguous", a, b, out, None, None, False, m_indices)


def masked_gemm(
    a: Tensor | Operand, b: Weights, masked_m: Tensor, expected_m: int, *, out: Tensor | None = None
) -> Tensor:
    """Multiplies the first `masked_m[g]` rows of `a[G, M_max, K]` by `b[G, N, K]`.

    The other rows are zeros in a new result, and are left as they are in `out`. `expected_m`, the
    usual count, only picks the kernel.
    """
    if is_traced():
        return _traced("masked_gemm", a, b, out, masked_m, expected_m)
    return multiply("masked", a, b, out, None, None, False, masked_m, expected_m)


def _traced(
    name: str, a: Tensor | Operand, b: Weights, out: Tensor | None, *routing: Any
) -> Tensor:
    tokens, (weights, form) = tokens_for(b, "a", a), to_operator("b", b)
    operands = (*tokens, *weights, *routing, *form)
    if out is None:
        return getattr(operators, name)(*operands)  # type: ignore[no-any-return]
    getattr(operators, f"{name}_out")(out, *operands)
    return out


def _new_out(a: Tensor, b: tuple[Any, ...], dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or checks.result_dtype(a)
    return a.new_empty((*a.shape[:-1], operator_shape(*b)[-2]), dtype=dtype)


def _gemm(a: Tensor, a_scale: Any, b: Tensor, b_scale: Tensor, *rest: Any) -> Tensor:
    bias, dtype, *form = rest
    return multiply(
        "gemm", Tokens(a, a_scale).as_passed(), from_operator(b, b_scale, *form), None, dtype, bias
    )


def _gemm_out(out: Tensor, a: Tensor, a_scale: Any, b: Tensor, b_scale: Tensor, *rest: Any) -> None:
    bias, accumulate, *form = rest
    multiply(
        "gemm",
        Tokens(a, a_scale).as_passed(),
        from_operator(b, b_scale, *form),
        out,
        None,
        bias,
        accumulate,
    )


def _define_grouped(op: str, routing_schema: str) -> None:
    count = routing_schema.count(",")

    def run(out: Any, a: Tensor, a_scale: Any, b: Tensor, b_scale: Tensor, *rest: Any) -> Tensor:
        weights = from_operator(b, b_scale, *rest[count:])
        return multiply(
            op, Tokens(a, a_scale).as_passed(), weights, out, None, None, False, *rest[:count]
        )

    def into(*arguments: Any) -> None:
        run(*arguments)

    operands = f"{OPERANDS_SCHEMA}{routing_schema}, {_FORM}"
    define(
        f"{op}_gemm({operands}) -> Tensor",
        partial(run, None),
        lambda a, _, b, b_scale, *rest: _new_out(a, (b, b_scale, *rest[count:])),
    )
    define(f"{op}_gemm_out(Tensor(a!) out, {operands}) -> ()", into)


_FORM = schema_of("b")
define(
    f"gemm({OPERANDS_SCHEMA}, Tensor? bias, ScalarType out_dtype, {_FORM}) -> Tensor",
    _gemm,
    lambda a, a_scale, b, b_scale, bias, dtype, *form: _new_out(a, (b, b_scale, *form), dtype),
)
define(
    f"gemm_out(Tensor(a!) out, {OPERANDS_SCHEMA}, Tensor? bias, bool accumulate, {_FORM}) -> ()",
    _gemm_out,
)
for _rows in ROW_LAYOUTS.values():
    if not _rows.is_dense and not _rows.plain_op:
        _define_grouped(_rows.op, _rows.routing_schema)
