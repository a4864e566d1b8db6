"""The indexer's operands, and its logits in FP64."""

import math

import torch

from support import FP8, assert_close, operand


def queries(*shape):
    """q and the weights."""
    return (torch.randn(shape) * 40).clamp(-448, 448).to(FP8), torch.randn(shape[:-1])


def prefill(rows, keys, heads=64, depth=128):
    """q, k, the weights, the starts and the ends. About one range in ten is empty."""
    (q, weights), (data, scale) = queries(rows, heads, depth), operand(keys, depth)
    starts, ends = torch.randint(keys + 1, (2, rows), dtype=torch.int32).sort(0).values
    return q, (data, scale[:, 0]), weights, starts, ends.where(torch.rand(rows) > 0.1, starts)


def decode(batch, per_sequence, length, heads=64, page=64, depth=128):
    """q, the cache, the weights, the lengths, the block table and the maximum length."""
    (q, weights), width = queries(batch, per_sequence, heads, depth), -(-length // page)
    pages = batch * width + 1
    parts = (t.flatten().view(torch.uint8).view(pages, -1) for t in operand(pages * page, depth))
    cache = torch.cat(list(parts), 1).view(pages, page, 1, depth + 4)
    table = torch.randperm(pages, dtype=torch.int32)[1:].view(batch, width)
    lengths = torch.randint(length + 1, (batch,), dtype=torch.int32)
    return q, cache, weights.flatten(0, 1), lengths, table, length


def exact(q, k, weights, starts, ends):
    products = (q.double() @ k[0].double().T).relu()
    logits = (products * weights.double()[..., None]).sum(1) * k[1].flatten()
    at = torch.arange(len(k[0]))
    return logits.where((at >= starts[:, None]) & (at < ends[:, None]), -math.inf)


def exact_paged(q, cache, weights, lengths, table, max_length):
    (batch, per_sequence, _, depth), page = q.shape, cache.shape[1]
    if lengths.dim() == 1:
        lengths = lengths[:, None] + torch.arange(1 - per_sequence, 1)
    logits = torch.full((batch, per_sequence, max_length), -math.inf, dtype=torch.float64)
    for i, ends in enumerate(lengths):
        data, scale = cache.flatten(1)[table[i]].split([page * depth, page * 4], 1)
        k = data.reshape(-1, depth).view(FP8), scale.contiguous().view(torch.float32)
        own = exact(q[i], k, weights.view(batch, per_sequence, -1)[i], 0 * ends, ends)
        logits[i, :, : own.shape[1]] = own[:, :max_length]
    return logits.flatten(0, 1)


def assert_logits(result, expected):
    inside = expected.isfinite()
    assert torch.equal(result.isneginf(), ~inside)
    if expected[inside].any():
        assert_close(result[inside], expected[inside])
