"""DeepGEMM's logits for sparse attention.

Our kernels share their work out by themselves, and read no schedule. Releases order the last
arguments differently, so those that come by position are told apart by their types.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from dg_aot.activity import log
from dg_aot.compat import real_deep_gemm
from dg_aot.compat.deep_gemm._lacking import checked_call, require_none
from dg_aot.compat.deep_gemm._spellings import also_named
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


_PAGED_OPERANDS = (
    "q", "kv_cache", "weights", "context_lens", "block_table", "schedule_meta", "max_context_len",
)  # fmt: skip
_OPTIONS = {
    "clean_logits": bool,
    "max_seqlen_k": Integral,
    "logits_dtype": torch.dtype,
    "schedule_meta": Tensor,
}
_PAGED_OPTIONS = {"clean_logits": Integral, "logits_dtype": torch.dtype, "indices": Tensor}
_METADATA = "get_paged_mqa_logits_metadata"
_unscheduled: set[object] = set()
"""The calls for which the real DeepGEMM has failed to make a schedule."""


def _named(types: dict[str, type], values: tuple[Any, ...], **by_name: Any) -> dict[str, Any]:
    """The options that are not None. Each of `values` is the next in `types` that it fits."""
    given, names = {n: value for n, value in by_name.items() if value is not None}, iter(types)
    for value in values:
        if value is None:
            continue
        name = next((name for name in names if isinstance(value, types[name])), None)
        if name is None or name in given:
            raise InputTypeError(
                f"a {type(value).__name__} is out of place among the last arguments; pass "
                f"{', '.join(types)} in that order or by name, and each at most once"
            )
        given[name] = value
    return given


def _unscaled(q: Any) -> Any:
    if isinstance(q, Tensor):
        return q
    if not isinstance(q, (tuple, list)) or len(q) != 2:
        raise InputTypeError(f"q is a {type(q).__name__}, but must be a pair (values, None)")
    require_none("q's scales", q[1])
    return q[0]


def _logits(clean: Any, max_seqlen_k: int, dtype: torch.dtype, *operands: Any) -> Tensor:
    width = checks.integer("max_seqlen_k", max_seqlen_k) or None
    return logits(False, LogitsOptions(bool(clean), width, dtype, _ROW_MULTIPLE), *operands, None)


@checked_call
@also_named(ks="cu_seq_len_k_start", ke="cu_seq_len_k_end")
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
    q: Tensor | tuple[Tensor, None],
    kv: Operand,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    *options: Any,
    clean_logits: bool | None = None,
    max_seqlen_k: int | None = None,
    logits_dtype: torch.dtype | None = None,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    given = _named(
        _OPTIONS, options, clean_logits=clean_logits, max_seqlen_k=max_seqlen_k,
        logits_dtype=logits_dtype, schedule_meta=schedule_meta,
    )  # fmt: skip
    width, dtype = given.get("max_seqlen_k", 0), given.get("logits_dtype", torch.float32)
    operands = _unscaled(q), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end
    return _logits(given.get("clean_logits", not width), width, dtype, *operands)


@checked_call
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """The real DeepGEMM's schedule where that is loaded, since its kernels may be given this.

    Otherwise zeros, from which they would compute nothing. So these are not contiguous, which
    DeepGEMM refuses.
    """
    checks.tensor("context_lens", context_lens, checks.INDEX_TYPES)
    slots = checks.integer("num_sms", num_sms) + 1
    if real_deep_gemm.is_loaded():
        call = context_lens.shape, context_lens.dtype, context_lens.device, block_kv, slots
        if (key := (call, indices is None)) not in _unscheduled:
            try:
                return _real_schedule(context_lens, block_kv, num_sms, indices)
            except Exception as error:  # it needs nvcc, and takes fewer inputs than our logits
                _unscheduled.add(key)
                log.info("the real DeepGEMM makes no schedule for paged logits: %r", error)
    return context_lens.new_zeros(2, slots, dtype=torch.int32).T


def _real_schedule(lengths: Tensor, page: int, sms: int, indices: Tensor | None) -> Tensor:
    more = {} if indices is None else {"indices": indices}
    schedule: Tensor = real_deep_gemm.attribute(_METADATA)(lengths, page, sms, **more)
    return schedule


def _with_real_metadata(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The caller's may be our zeros, or a copy of them."""
    given = dict(zip(_PAGED_OPERANDS, args, strict=False)) | kwargs
    options = args[len(_PAGED_OPERANDS) :]
    indices = next((each for each in options if isinstance(each, Tensor)), given.get("indices"))
    sizes = given["kv_cache"].shape[1], len(given["schedule_meta"]) - 1
    given["schedule_meta"] = _real_schedule(given["context_lens"], *sizes, indices)
    return real(*map(given.pop, _PAGED_OPERANDS), *options, **given)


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
    require_none("indices", indices)
    operands = q, kv_cache, weights, block_table, context_lens
    return _paged_logits(clean_logits, max_context_len, torch.float32, *operands)


@_paged_call
def fp8_fp4_paged_mqa_logits(
    q: Tensor | tuple[Tensor, None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    *options: Any,
    clean_logits: bool | None = None,
    logits_dtype: torch.dtype | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    given = _named(
        _PAGED_OPTIONS, options, clean_logits=clean_logits, logits_dtype=logits_dtype,
        indices=indices,
    )  # fmt: skip
    require_none("indices", given.get("indices"))
    dtype = given.get("logits_dtype", torch.float32)
    operands = _unscaled(q), kv_cache, weights, block_table, context_lens
    return _paged_logits(given.get("clean_logits"), max_context_len, dtype, *operands)
