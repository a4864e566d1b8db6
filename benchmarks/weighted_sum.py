"""The last step of a peer's MoE layer, in Triton: each token's sum over its experts' results."""
# mypy: ignore-errors
# Triton reads the annotations of a kernel, so they cannot be ordinary types.

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024  # for each program


@triton.jit
def _sum_choices(
    results,
    index,
    weights,
    out,
    width: tl.constexpr,
    top_k: tl.constexpr,
    own_experts: tl.constexpr,
    block: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for choice in tl.static_range(top_k):
        row = token * top_k + choice
        is_read = column < width
        if own_experts > 0:
            is_read = is_read & (tl.load(index + row) < own_experts)
        values = tl.load(results + row * width + column, mask=is_read, other=0.0)
        total += tl.load(weights + row) * values.to(tl.float32)
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), mask=column < width)


def weighted_sum(results: Tensor, index: Tensor, weights: Tensor, own_experts: int = 0) -> Tensor:
    """`results` has a row for each choice. With `own_experts`, later experts' rows are skipped."""
    (tokens, top_k), width = index.shape, results.shape[1]
    out, grid = results.new_empty(tokens, width), (tokens, triton.cdiv(width, _COLUMNS))
    _sum_choices[grid](results, index, weights, out, width, top_k, own_experts, _COLUMNS)
    return out
