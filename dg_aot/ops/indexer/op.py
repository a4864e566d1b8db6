"""The public operations of sparse attention's indexer.

A logit is the sum over the heads of `weights[query, head] * relu(q[query, head] . k[key])`, times
the key's scale. Logits outside a query's range are -inf, or with `clean=False` are not written.
The result is FP32, or `out`, which may be BF16.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dg_aot.dispatch import checks
from dg_aot.dispatch.operators import is_traced
from dg_aot.ops.gemm.op import Operand
from dg_aot.ops.indexer.checks import CACHE_TYPES, LOGIT_TYPES, LogitsOptions
from dg_aot.ops.indexer_call import logits_eagerly
from dg_aot.ops.operators import operators
from dg_aot.sizes import round_up


def mqa_logits(
    q: Tensor,
    k: Operand,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    out: Tensor | None = None,
    clean: bool = True,
) -> Tensor:
    """The logits `[queries, keys]`, for each query from its start up to its end.

    `q[queries, heads, 128]` is FP8, and `k` is FP8 `[keys, 128]` with a scale for each key.
    """
    return logits(False, LogitsOptions(bool(clean)), q, k, weights, starts, ends, out)


def paged_mqa_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    max_length: int,
    *,
    out: Tensor | None = None,
    clean: bool = True,
) -> Tensor:
    """The logits `[batch * queries, max_length]` of `q[batch, queries, heads, 128]`.

    `cache[pages, 64, 1, 132]` is bytes: a page holds its keys' FP8 values, and then their FP32
    scales. `lengths[batch]` is what a sequence's last query sees, and each one before it sees one
    key less. `lengths[batch, queries]` gives each its own. A page that does not exist gives NaN.
    """
    options = LogitsOptions(bool(clean), checks.integer("max_length", max_length))
    return logits(True, options, q, cache, weights, block_table, lengths, out)


def logits(is_paged: bool, options: LogitsOptions, *operands: Any) -> Tensor:
    """The operands are q, k or the cache, the weights, the starts or the table, ends and out."""
    if not is_traced():
        return logits_eagerly(is_paged, options, *operands)
    q, k, weights, places, ends, out = operands
    checks.tensor("q", q, (checks.FP8,))
    keys = (checks.tensor("cache", k, CACHE_TYPES),) if is_paged else checks.pair("k", k)
    if out is None:
        width = keys[0].shape[0] if options.max_length is None else options.max_length
        rows = q.shape[0] * (q.shape[1] if q.dim() == 4 else 1)
        padded = round_up(width, options.row_multiple)
        out = q.new_empty((rows, padded), dtype=options.dtype)[:, :width]
    checks.tensor("out", out, LOGIT_TYPES)
    operator = operators.paged_mqa_logits_out if is_paged else operators.mqa_logits_out
    operator(out, q, *keys, weights, places, ends, options.max_length, options.cleans)
    return out  # type: ignore[no-any-return]
