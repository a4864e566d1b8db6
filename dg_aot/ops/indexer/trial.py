"""Runs each of the indexer's kernels against the reference."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.trials import Sample, uneven, wrong_samples
from dg_aot.ops.indexer.op import mqa_logits, paged_mqa_logits
from dg_aot.ops.indexer.spec import CONFIGS, MOST_DEPTH, IndexerConfig
from dg_aot.ops.quantize.op import quantize

_KEYS, _PAGE_KEYS, _SEQUENCES = 1280, 64, 13


def _inputs(config: IndexerConfig, sequences: int) -> tuple[Any, ...]:
    rows = sequences * config.queries
    q = quantize(uneven((rows, config.heads, MOST_DEPTH))).data
    keys = quantize(uneven((_KEYS, MOST_DEPTH)))
    weights, ends = uneven((rows, config.heads)), torch.arange(rows) * 389 % _KEYS
    if not config.is_paged:
        return q, keys, weights, ends // 3, ends
    count = _KEYS // _PAGE_KEYS
    parts = [part.flatten().view(torch.uint8).view(count, -1) for part in keys]
    cache = torch.cat(parts, 1).view(count, _PAGE_KEYS, -1)
    table = torch.arange(sequences * count).view(sequences, count) * 7 % count
    q, ends = (t.unflatten(0, (sequences, config.queries)) for t in (q, ends))
    return q, cache, weights, ends, table, _KEYS


SAMPLES = tuple(
    Sample(
        name, paged_mqa_logits if c.is_paged else mqa_logits, partial(_inputs, c), takes_out=True
    )
    for name, c in CONFIGS.items()
)


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    failures: dict[str, str] = {}
    for name in names:
        own = (sample for sample in SAMPLES if sample.name == name)
        failures |= wrong_samples(own, device, [name], _SEQUENCES)
    return failures
