"""DeepGEMM's FP8 GEMMs.

`compiled_dims` and `max_block_n` are hints for its compiler. `disable_ue8m0_cast` acts only on
Blackwell. Whatever `ensure_zero_padding` says, rows marked -1 get zeros. With `use_psum_layout`,
padding rows are multiplied like any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real

from torch import Tensor

from dg_aot.compat.deep_gemm._lacking import checked_call, require, require_none
from dg_aot.compat.deep_gemm._spellings import also_named, spelled
from dg_aot.compat.deep_gemm.utils.layout import (
    GEMM_RECIPES,
    get_mk_alignment_for_contiguous_layout,
)
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES, Operand, as_fp32
from dg_aot.errors import InputTypeError, InputValueError
from dg_aot.matmul.row_layouts import CONTIGUOUS_ROWS
from dg_aot.ops.gemm.op import batched_gemm, contiguous_gemm, gemm, grouped_gemm, masked_gemm

__all__ = [
    "fp8_einsum",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "fp8_m_grouped_gemm_nt_masked",
    "gemm_fp8_fp8_bf16_nt",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
]

_Recipe = Sequence[int] | None


def _check(
    d: Tensor, recipe: _Recipe, recipe_a: _Recipe, recipe_b: _Recipe, epilogue: object
) -> None:
    require_none("epilogue", epilogue)
    if not isinstance(d, Tensor):
        checks.tensor("d", d, FLOAT_TYPES)
    if recipe or recipe_a or recipe_b:
        require("recipe", recipe, None, *GEMM_RECIPES)
        require("recipe_a", recipe_a, None, (1, 128), (1, 32))
        require("recipe_b", recipe_b, None, *(each[1:] for each in GEMM_RECIPES))


@checked_call
def fp8_gemm_nt(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: _Recipe = None,
    recipe_a: _Recipe = None,
    recipe_b: _Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    epilogue: object = None,
) -> None:
    """`d = c + alpha * a @ b.T`."""
    _check(d, recipe, recipe_a, recipe_b, epilogue)
    if alpha is not None:
        if not isinstance(alpha, Real):
            raise InputTypeError(f"alpha is a {type(alpha).__name__}, but must be a float or None")
        data, scale = checks.pair("b", b)
        b = (data, as_fp32(scale) * float(alpha))
    if c is None or c is d:
        gemm(a, b, out=d, accumulate=c is d)
        return
    if checks.tensor("c", c, FLOAT_TYPES).shape != d.shape:
        raise InputValueError(f"c has shape {list(c.shape)}, but needs d's, {list(d.shape)}")
    # Summing elsewhere first leaves `d` as it was if an operand is refused.
    d.copy_(gemm(a, b, out=c.new_empty(c.shape).copy_(c), accumulate=True))


@checked_call
@also_named(m_indices="grouped_layout")
def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: _Recipe = None,
    recipe_a: _Recipe = None,
    recipe_b: _Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: object = None,
) -> None:
    """The layout holds each row's expert or, with `use_psum_layout`, each expert's end row."""
    _check(d, recipe, recipe_a, recipe_b, epilogue)
    check_contiguous(expected_m_for_psum_layout)
    if not use_psum_layout:
        contiguous_gemm(a, b, grouped_layout, out=d)
        return
    checks.tensor("grouped_layout", grouped_layout, checks.INDEX_TYPES)
    grouped_gemm(a, b, padded_ends(grouped_layout, len(d)), out=d)


def check_contiguous(expected_m: object) -> None:
    """The `nn` spellings have their epilogue where the others have `expected_m`."""
    if not isinstance(expected_m, int):
        require_none("epilogue", expected_m)
    require("the alignment", get_mk_alignment_for_contiguous_layout(), CONTIGUOUS_ROWS)


def padded_ends(ends: Tensor, rows: int) -> Tensor:
    """An expert starts at the multiple of 128 that follows the end of the one before."""
    ends = (ends + (CONTIGUOUS_ROWS - 1)).bitwise_and_(-CONTIGUOUS_ROWS)
    return ends.clamp_(max=rows) if rows % CONTIGUOUS_ROWS else ends


@checked_call
def m_grouped_fp8_gemm_nt_masked(
    a: Operand,
    b: Operand,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: _Recipe = None,
    recipe_a: _Recipe = None,
    recipe_b: _Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    epilogue: object = None,
    *,
    max_block_n: int = 256,
    enable_overlap: bool = False,
    signal: Tensor | None = None,
) -> None:
    _check(d, recipe, recipe_a, recipe_b, epilogue)
    if enable_overlap or signal is not None:
        require("enable_overlap", True, False)
    masked_gemm(a, b, masked_m, expected_m, out=d)


@checked_call
def fp8_einsum(
    expr: str,
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: _Recipe = (1, 128, 128),
    epilogue: object = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """Each head's rows of `a` by that head's `b`. Hopper's FP8 can run no other expression."""
    require("expr", expr, "bhr,hdr->bhd")
    require_none("c", c)
    require("use_128x4_sfd_layout", use_128x4_sfd_layout, False)
    _check(d, recipe, None, None, epilogue)
    data, scale = checks.pair("a", a)
    for name, given in ("a.data", data), ("a.scale", scale), ("d", d):
        if given.dim() != 3:
            raise InputValueError(f"{name} has shape {list(given.shape)}, but needs [B, H, ...]")
    batched_gemm((data.transpose(0, 1), scale.transpose(0, 1)), b, out=d.transpose(0, 1))


_contiguous, _masked = m_grouped_fp8_gemm_nt_contiguous, m_grouped_fp8_gemm_nt_masked
fp8_gemm_nn = spelled("fp8_gemm_nn", fp8_gemm_nt, "b")
fp8_gemm_tn = spelled("fp8_gemm_tn", fp8_gemm_nt, "ab")
fp8_gemm_tt = spelled("fp8_gemm_tt", fp8_gemm_nt, "a")
fp8_fp4_gemm_nt = spelled("fp8_fp4_gemm_nt", fp8_gemm_nt)
fp8_fp4_gemm_nn = spelled("fp8_fp4_gemm_nn", fp8_gemm_nt, "b")
fp8_fp4_gemm_tn = spelled("fp8_fp4_gemm_tn", fp8_gemm_nt, "ab")
fp8_fp4_gemm_tt = spelled("fp8_fp4_gemm_tt", fp8_gemm_nt, "a")
m_grouped_fp8_gemm_nn_contiguous = spelled("m_grouped_fp8_gemm_nn_contiguous", _contiguous, "b")
m_grouped_fp8_fp4_gemm_nt_contiguous = spelled("m_grouped_fp8_fp4_gemm_nt_contiguous", _contiguous)
m_grouped_fp8_fp4_gemm_nn_contiguous = spelled(
    "m_grouped_fp8_fp4_gemm_nn_contiguous", _contiguous, "b"
)
m_grouped_fp8_fp4_gemm_nt_masked = spelled("m_grouped_fp8_fp4_gemm_nt_masked", _masked)
fp8_m_grouped_gemm_nt_masked = spelled("fp8_m_grouped_gemm_nt_masked", _masked)


# DeepGEMM 1's names.


@checked_call
def gemm_fp8_fp8_bf16_nt(lhs: Operand, rhs: Operand, out: Tensor) -> None:
    fp8_gemm_nt(lhs, rhs, out)


@checked_call
def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
    lhs: Operand, rhs: Operand, out: Tensor, m_indices: Tensor
) -> None:
    m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, m_indices)


@checked_call
def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Operand, rhs: Operand, out: Tensor, masked_m: Tensor, expected_m: int
) -> None:
    m_grouped_fp8_gemm_nt_masked(lhs, rhs, out, masked_m, expected_m)
