"""Checks the indexer's operands, and says how they lie in memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dg_aot.backends.strides import FLOAT_TYPES, merged_stride
from dg_aot.errors import InputValueError
from dg_aot.families.gemm.problem import K_MULTIPLE
from dg_aot.families.indexer.launch import IndexerLayout, IndexLayout
from dg_aot.families.indexer.spec import HEADS, MOST_DEPTH, PAGE_KEYS
from dg_aot.ops import checks
from dg_aot.sizes import ceil_div, round_up

LOGIT_TYPES = (torch.float32, torch.bfloat16)
CACHE_TYPES = (torch.uint8, checks.FP8)
_MOST_KEYS, _MOST_ROWS, _MOST_STAGES = 2**30, 2**24, 2**31  # the kernel counts in 32 bits


class LogitsOptions(NamedTuple):
    cleans: bool
    max_length: int | None = None
    """The width of a row. Without pages, a row then starts with its range's first key."""
    dtype: torch.dtype = torch.float32
    row_multiple: int = 1
    """These two are of a new result."""


def check_logits(
    options: LogitsOptions, q: Any, k: Any, weights: Any, starts: Any, ends: Any, out: Any
) -> IndexerLayout:
    data, scale = checks.pair("k", k)
    checks.tensor("k.scale", scale, (torch.float32,), "; convert it with .float()")
    queries, _, depth = checks.shaped("q", checks.tensor("q", q, (checks.FP8,)), "QHD").shape
    keys = len(checks.shaped("k.data", data, ("keys", depth)))
    checks.shaped("k.scale", scale, (keys,), (keys, 1))
    _check_lines("k.data", data)
    if keys > 1 and data.stride(0) < depth:
        raise InputValueError("the rows of k.data overlap in memory; call .contiguous()")
    indices = []
    for name, given in ("starts", starts), ("ends", ends):
        checks.shaped(name, checks.tensor(name, given, checks.INDEX_TYPES), (queries,))
        indices.append(IndexLayout(0, given.stride(0), given.itemsize))
    width = keys if options.max_length is None else options.max_length
    layout = _with_queries(options, q[None], weights, keys, width, out)
    others = {"k.data": data, "k.scale": scale, "starts": starts, "ends": ends}
    checks.same_device({"q": q, "weights": weights, **others, "out": out})
    return layout._replace(
        key_stride=data.stride(0),
        scale_stride=scale.stride(0),
        starts=indices[0],
        ends=indices[1],
        shifts=options.max_length is not None,
    )


def check_paged_logits(
    options: LogitsOptions, q: Any, cache: Any, weights: Any, table: Any, lengths: Any, out: Any
) -> IndexerLayout:
    checks.shaped("q", checks.tensor("q", q, (checks.FP8,)), "BQHD", "BHD")
    q = q if q.dim() == 4 else q[:, None]
    sequences, queries, _, depth = q.shape
    lines = (1, depth + 4), (depth + 4,)
    shapes: list[Any] = [("pages", keys, *line) for keys in PAGE_KEYS[::-1] for line in lines]
    checks.shaped("cache", checks.tensor("cache", cache, CACHE_TYPES), *shapes)
    pages, page_keys = cache.shape[:2]
    overlaps = pages > 1 and cache.stride(0) < cache[0].numel()
    if not cache[:1].is_contiguous() or cache.stride(0) % K_MULTIPLE or overlaps:
        raise InputValueError(
            f"cache has strides {list(cache.stride())}, but each page must be contiguous, "
            f"apart from the others, and start at a multiple of {K_MULTIPLE} bytes; "
            "call .contiguous()"
        )
    checks.tensor("block_table", table, checks.INDEX_TYPES)
    checks.shaped("block_table", table, (sequences, "pages"))
    checks.tensor("lengths", lengths, checks.INDEX_TYPES)
    checks.shaped("lengths", lengths, (sequences,), (sequences, queries))
    width = options.max_length or 0
    keys = min(width, table.shape[1] * page_keys) if pages else 0
    layout = _with_queries(options, q, weights, keys, width, out)
    others = {"cache": cache, "lengths": lengths, "block_table": table}
    checks.same_device({"q": q, "weights": weights, **others, "out": out})
    shares_length = lengths.dim() == 1
    step = 0 if shares_length else lengths.stride(1)
    return layout._replace(
        pages=pages,
        page_keys=page_keys,
        key_stride=cache.stride(0),
        scale_stride=cache.stride(0) // 4,
        ends=IndexLayout(lengths.stride(0), step, lengths.itemsize),
        table=IndexLayout(table.stride(0), table.stride(1), table.itemsize),
        shares_length=shares_length,
    )


def _with_queries(
    options: LogitsOptions, q: Tensor, weights: Any, keys: int, width: int, out: Any
) -> IndexerLayout:
    """All but what concerns the keys and the ranges."""
    sequences, queries, heads, depth = q.shape
    rows = sequences * queries
    if not 0 < heads <= HEADS[-1] or depth % K_MULTIPLE or not 0 < depth <= MOST_DEPTH:
        raise InputValueError(
            f"q has {heads} heads of {depth}, but needs 1 to {HEADS[-1]} heads, whose depth is a "
            f"multiple of {K_MULTIPLE} up to {MOST_DEPTH}; pad the depth with zeros"
        )
    if width < 0:
        raise InputValueError(f"the maximum length is {width}, but must not be negative")
    stages = rows * (ceil_div(keys, 64) + 2)
    if max(keys, width) >= _MOST_KEYS or rows >= _MOST_ROWS or stages >= _MOST_STAGES:
        raise InputValueError(
            f"{rows} queries by {max(keys, width)} keys are too many for one call; split them"
        )
    _check_lines("q", q)
    checks.tensor("weights", weights, (torch.float32,), "; convert it with .float()")
    checks.shaped("weights", weights, (rows, heads), (sequences, queries, heads))
    q_strides = _row_stride("q", q, 2), q.stride(2)
    weight_strides = _row_stride("weights", weights, weights.dim() - 1), weights.stride(-1)
    dtype = checks.dtype("the logits' dtype", options.dtype, LOGIT_TYPES)
    out_stride = round_up(width, options.row_multiple)
    if out is not None:
        checks.shaped("out", checks.tensor("out", out, LOGIT_TYPES), (rows, width))
        dtype, out_stride = out.dtype, out.stride(0)
        if out.numel() and (not out[0].is_contiguous() or (rows > 1 and out_stride < width)):
            raise InputValueError(
                f"out has strides {list(out.stride())}, but its rows must be contiguous and apart"
            )
    return IndexerLayout(
        *(sequences, queries, heads, depth, keys, q_strides, weight_strides),
        *(width, out_stride, FLOAT_TYPES[dtype], options.cleans),
    )


def _row_stride(name: str, value: Tensor, dims: int) -> int:
    if (stride := merged_stride(value.shape[:dims], value.stride()[:dims])) is None:
        raise InputValueError(
            f"{name} has strides {list(value.stride())}, but its queries must be evenly spaced; "
            "call .contiguous()"
        )
    return stride


def _check_lines(name: str, value: Tensor) -> None:
    *steps, last = value.stride()
    is_odd = any(n > 1 and step % K_MULTIPLE for n, step in zip(value.shape, steps, strict=False))
    if value.numel() and (last != 1 or is_odd):
        raise InputValueError(
            f"{name} has strides {list(value.stride())}, but the last must be 1 and the others "
            f"multiples of {K_MULTIPLE}; call .contiguous()"
        )
