"""The operations that only a backward pass needs."""

from __future__ import annotations

from torch import Tensor

from dg_aot.backends.protocol import Quantized
from dg_aot.families.gate import Gate
from dg_aot.families.recipe import TOKEN_BLOCK, WEIGHT_BLOCK, Block, checked_block
from dg_aot.ops import checks
from dg_aot.ops.gemm import Operand
from dg_aot.ops.gemm_call import multiply
from dg_aot.ops.operators import operators
from dg_aot.ops.tracing import is_traced
from dg_aot.ops.training_call import both_eagerly, check_both, gate_gradient_eagerly
from dg_aot.ops.wgrad_call import K_GROUPED


def k_grouped_gemm(
    a: Operand, b: Operand, offsets: Tensor, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """`a[M, K] @ b[N, K].T` over each group's range of K, as `[G, M, N]`.

    Both come from `quantize_both(x, offsets=offsets)`, or have plain 1×128 scales. `offsets` holds
    the G ends, which may lie anywhere. An empty group gives zeros. The result is BF16 unless `out`
    says otherwise, and with `accumulate` is added to that.
    """
    if not is_traced():
        return multiply(K_GROUPED, a, b, out, None, None, accumulate, offsets)
    a, b = checks.pair("a", a), checks.pair("b", b)
    dtype = checks.out_dtype(out, None, accumulate)
    if out is None:
        out = a[0].new_empty((offsets.shape[0], a[0].shape[0], b[0].shape[0]), dtype=dtype)
    operators.k_grouped_gemm_out(out, *a, *b, offsets, bool(accumulate))
    return out


def quantize_both(
    x: Tensor, block: Block = (1, 128), *, pow2_scales: bool = False, offsets: Tensor | None = None
) -> tuple[Quantized, Quantized]:
    """`quantize(x)` and `quantize(x.mT)` from one pass over `x[M, K]` or `x[G, M, K]`.

    `block` is `(1, 128)` or `(128, 128)`. The second's rows are padded to 16 bytes.

    With `offsets`, the second is an operand of `k_grouped_gemm` over those same groups of x's rows:
    no scale is shared between groups, and the rows behind the last end count for nothing.
    """
    block = checked_block(block, (TOKEN_BLOCK, WEIGHT_BLOCK))
    return both_ways(x, None, block, pow2_scales, True, offsets)


def both_ways(
    x: Tensor,
    index: Tensor | None,
    block: Block,
    pow2_scales: bool,
    straight: bool,
    ends: Tensor | None = None,
) -> tuple[Quantized, Quantized]:
    """Of `x[index]`, if there is one. Unless `straight`, the first result has no rows."""
    if not is_traced():
        return both_eagerly(x, index, block, bool(pow2_scales), straight, ends)
    check_both(x, block, ends)
    results = operators.quantize_both(x, index, block[0], bool(pow2_scales), straight, ends)
    return Quantized(*results[:2]), Quantized(*results[2:])


def gate_gradient(
    wide: Tensor, of_gated: Tensor, shares: Tensor, count: Tensor, gate: Gate
) -> tuple[Tensor, ...]:
    if not is_traced():
        return gate_gradient_eagerly(wide, of_gated, shares, count, gate)
    return tuple(operators.gate_gradient(wide, of_gated, shares, count, *gate))
