"""DeepGEMM's logits for sparse attention.

Our kernels share their work out by themselves, so the metadata is only a tensor of the right shape.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dg_aot.compat import real_deep_gemm
from dg_aot.compat.deep_gemm._lacking import checked_call, require
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import Operand
from dg_aot.errors import InputTypeError
from dg_aot.ops.indexer.checks import LogitsOptions
from dg_aot.ops.indexer.op import logits

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
]

_ROW_MULTIPLE = 256  # the servers' top-k kernels read whole vectors of a row


def _unscaled(q: Any) -> Any:
    if not isinstance(q, (tuple, list)) or len(q) != 2:
        raise InputTypeError(f"q is a {type(q).__name__}, but must be a pair (values, None)")
    require("q's scales", None if q[1] is None else "a tensor", None)
    return q[0]


def _logits(clean: Any, max_seqlen_k: int, dtype: torch.dtype, *operands: Any) -> Tensor:
    width = checks.integer("max_seqlen_k", max_seqlen_k) or None
    return logits(False, LogitsOptions(bool(clean), width, dtype, _ROW_MULTIPLE), *operands, None)


@checked_call
def fp8_mqa_logits(
    q: Tensor,
    kv: Operand,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """With `max_seqlen_k`, a row has that width and starts with its range's first key."""
    operands = q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end
    return _logits(clean_logits, max_seqlen_k, torch.float32, *operands)


@checked_call
def fp8_fp4_mqa_logits(
    q: tuple[Tensor, None],
    kv: Operand,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool | int = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Newer releases have no `clean_logits`, so a number in its place is `max_seqlen_k`."""
    if not isinstance(clean_logits, bool):
        clean_logits, max_seqlen_k = False, max_seqlen_k or clean_logits
    operands = _unscaled(q), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end
    return _logits(clean_logits, max_seqlen_k, logits_dtype, *operands)


@checked_call
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    checks.tensor("context_lens", context_lens, checks.INDEX_TYPES)
    return context_lens.new_zeros(checks.integer("num_sms", num_sms) + 1, 2, dtype=torch.int32)


def _with_real_metadata(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With ours, the real kernel would compute nothing."""
    names = "q", "kv_cache", "weights", "context_lens", "block_table", "schedule_meta"
    given = dict(zip(names, args, strict=False)) | kwargs
    sizes = given["kv_cache"].shape[1], len(given["schedule_meta"]) - 1
    more = {} if kwargs.get("indices") is None else {"indices": kwargs["indices"]}
    schedule = real_deep_gemm.attribute(get_paged_mqa_logits_metadata.__name__)
    given["schedule_meta"] = schedule(given["context_lens"], *sizes, **more)
    return real(*map(given.pop, names), *args[len(names) :], **given)


def _paged_call(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return checked_call(function, _with_real_metadata)


def _paged_logits(clean: Any, width: int, dtype: torch.dtype, *operands: Any) -> Tensor:
    width = checks.integer("max_context_len", width)
    return logits(True, LogitsOptions(bool(clean), width, dtype, _ROW_MULTIPLE), *operands, None)


@_paged_call
def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    require("indices", None if indices is None else "a tensor", None)
    operands = q, kv_cache, weights, block_table, context_lens
    return _paged_logits(clean_logits, max_context_len, torch.float32, *operands)


@_paged_call
def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    require("indices", None if indices is None else "a tensor", None)
    operands = _unscaled(q), kv_cache, weights, block_table, context_lens
    return _paged_logits(clean_logits, max_context_len, logits_dtype, *operands)
