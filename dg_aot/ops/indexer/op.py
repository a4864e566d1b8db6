"""The public operations of sparse attention's indexer.

A logit is the sum over the heads of `weights[query, head] * relu(q[query, head] . k[key])`, times
the key's scale. Logits outside a query's range are -inf, or with `clean=False` are not written.
The result is FP32, or `out`, which may be BF16.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dg_aot.cuda.driver import Device
from dg_aot.dispatch import checks
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.call import Call, Run, addresses
from dg_aot.dispatch.operands import Operand
from dg_aot.dispatch.operators import define, is_traced, operators
from dg_aot.dispatch.prepared import prepared_call
from dg_aot.kernel.launch import shared_launch
from dg_aot.kernel.sm_limit import usable_sms
from dg_aot.ops.indexer.checks import (
    CACHE_TYPES,
    LOGIT_TYPES,
    LogitsOptions,
    check_logits,
    check_paged_logits,
)
from dg_aot.ops.indexer.launch import IndexerLaunch
from dg_aot.ops.indexer.reference import write_logits
from dg_aot.ops.indexer.spec import config_for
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


_NAMES = {
    False: ("q", "k", "weights", "starts", "ends"),
    True: ("q", "cache", "weights", "block_table", "lengths"),
}


def logits_eagerly(is_paged: bool, options: LogitsOptions, *operands: Any) -> Tensor:
    """The operands are those of `_NAMES`, and then `out`."""
    return prepared_call(_LogitsCall, (is_paged, options), *operands)  # type: ignore[no-any-return]


class _LogitsCall(Call):
    def __init__(self, is_paged: bool, options: LogitsOptions, q: Any, *others: Any) -> None:
        self._layout = (check_paged_logits if is_paged else check_logits)(options, q, *others)
        self._is_paged, self._dtype = is_paged, options.dtype
        super().__init__(q.device, write_logits, self._layout)

    def run(
        self, q: Tensor, k: Any, weights: Tensor, places: Tensor, ends: Tensor, out: Tensor | None
    ) -> Tensor:
        layout = self._layout
        rows = layout.sequences * layout.queries
        if has_work := rows and layout.keys and layout.width:
            names = _NAMES[self._is_paged]
            inputs = dict(zip(names, (q, k, weights, places, ends), strict=True))
            typed = {"cache": k.view(checks.FP8)} if self._is_paged else {}  # which must be aligned
            checks.placed({**inputs, **typed, "out": out}, self._device)
            if out is not None:
                checks.apart(out, inputs, self._device)
        if out is None:
            out = torch.empty(rows, layout.out_stride, dtype=self._dtype, device=self._device)
            out = out if layout.out_stride == layout.width else out[:, : layout.width]
        else:
            increment_version(out)
        if has_work:
            keys, scales = (k, None) if self._is_paged else k
            (self._compute or self._prepare())(q, keys, scales, weights, places, ends, out)
        elif layout.cleans:
            out.detach().fill_(-math.inf)
        return out

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        layout = self._layout
        config = config_for(layout.heads, layout.queries, bool(layout.page_keys))
        launch = shared_launch(IndexerLaunch, config, gpu, layout.depth, usable_sms(gpu.sms))
        value_bytes = layout.page_keys * layout.depth

        def run(q: Tensor, keys: Tensor, scales: Tensor | None, *others: Tensor) -> None:
            at = keys.data_ptr()
            scales_at = at + value_bytes if scales is None else scales.data_ptr()
            launch.start(layout, stream(), q.data_ptr(), at, scales_at, *addresses(others))

        return run


def _logits(out: Tensor, q: Tensor, *rest: Any) -> None:
    *keys, weights, places, ends, max_length, clean = rest
    is_paged, options = len(keys) == 1, LogitsOptions(clean, max_length)
    logits_eagerly(is_paged, options, q, keys[0] if is_paged else keys, weights, places, ends, out)


define(
    "mqa_logits_out(Tensor(a!) out, Tensor q, Tensor k, Tensor k_scale, Tensor weights, "
    "Tensor starts, Tensor ends, SymInt? max_length, bool clean) -> ()",
    _logits,
)
define(
    "paged_mqa_logits_out(Tensor(a!) out, Tensor q, Tensor cache, Tensor weights, "
    "Tensor block_table, Tensor lengths, SymInt max_length, bool clean) -> ()",
    _logits,
)
