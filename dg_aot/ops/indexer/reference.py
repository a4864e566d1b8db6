"""The indexer's logits from a backend's GEMM, one query at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dg_aot.dispatch.backends import Backend
from dg_aot.dispatch.operands import Quantized
from dg_aot.formats import SCALE_BLOCK
from dg_aot.ops.indexer.launch import IndexerLayout
from dg_aot.sizes import ceil_div


def write_logits(
    backend: Backend,
    layout: IndexerLayout,
    q: Tensor,
    keys: Tensor,
    scales: Tensor | None,
    weights: Tensor,
    places: Tensor,
    ends: Tensor,
    out: Tensor,
) -> None:
    """Fills `out`. `keys` and `places` are the cache and the block table, or the keys and the
    starts."""
    q, weights = q.view(-1, layout.heads, layout.depth), weights.view(-1, layout.heads)
    if layout.shares_length:
        ends = ends.long()[:, None].clamp(min=0) - torch.arange(layout.queries).flip(0).to(q.device)
    stops = ends.long().clamp(0, layout.keys).flatten().tolist()
    starts = [0] * len(q) if scales is None else places.long().clamp(0, layout.keys).tolist()
    if layout.cleans:
        out.fill_(-math.inf)
    for row, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        if (count := min(stop - start, layout.width)) <= 0:
            continue
        if scales is None:
            k = _from_pages(layout, keys, places[row // layout.queries], count)
        else:
            k = Quantized(keys[start : start + count], scales.view(-1)[start : start + count])
        ones = weights.new_ones(max(layout.heads, ceil_div(count, SCALE_BLOCK)), 1)
        product = weights.new_empty(layout.heads, count)
        heads = Quantized(q[row], ones[: layout.heads])
        blocks = Quantized(k.data, ones[: ceil_div(count, SCALE_BLOCK)])
        backend.gemm(heads, blocks, product, None, False)
        first = 0 if layout.shifts else start
        out[row, first : first + count] = sum(product.relu_() * weights[row, :, None]) * k.scale


def _from_pages(layout: IndexerLayout, cache: Tensor, table: Tensor, count: int) -> Quantized:
    numbers = table[: ceil_div(count, layout.page_keys)].long()
    exists = (numbers >= 0) & (numbers < layout.pages)
    pages = cache.view(torch.uint8).flatten(1)[numbers * exists]
    data, scales = pages.split([layout.page_keys * layout.depth, layout.page_keys * 4], 1)
    scales = scales.contiguous().view(torch.float32).masked_fill_(~exists[:, None], math.nan)
    data = data.reshape(-1, layout.depth).view(torch.float8_e4m3fn)
    return Quantized(data[:count], scales.flatten()[:count])
