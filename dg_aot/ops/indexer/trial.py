"""Runs each of the indexer's kernels against the reference."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.trials import TOLERANCE, relative_error, uneven
from dg_aot.ops.indexer.op import mqa_logits, paged_mqa_logits
from dg_aot.ops.indexer.spec import CONFIGS, MOST_DEPTH, IndexerConfig
from dg_aot.ops.quantize.op import quantize

_CPU = torch.device("cpu")
_KEYS, _PAGE_KEYS, _SEQUENCES = 1280, 64, 13


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    errors = {name: _error_of(CONFIGS[name], device) for name in names}
    return {name: f"relative error {e:.1e}" for name, e in errors.items() if not e <= TOLERANCE}


def _error_of(config: IndexerConfig, device: Device) -> float:
    rows = _SEQUENCES * config.queries
    q = quantize(uneven((rows, config.heads, MOST_DEPTH), _CPU)).data
    keys, scales = quantize(uneven((_KEYS, MOST_DEPTH), _CPU))
    weights, ends = uneven((rows, config.heads), _CPU), torch.arange(rows) * 389 % _KEYS
    count = _KEYS // _PAGE_KEYS
    parts = [part.flatten().view(torch.uint8).view(count, -1) for part in (keys, scales)]
    cache = torch.cat(parts, 1).view(count, _PAGE_KEYS, -1)
    table = torch.arange(_SEQUENCES * count).view(_SEQUENCES, -1) * 7 % count

    def logits(where: Any) -> Tensor:
        on_q, on_weights, on_ends = q.to(where), weights.to(where), ends.to(where)
        if not config.is_paged:
            k = keys.to(where), scales.to(where)
            return mqa_logits(on_q, k, on_weights, on_ends // 3, on_ends)
        on_q, on_ends = (t.unflatten(0, (_SEQUENCES, -1)) for t in (on_q, on_ends))
        return paged_mqa_logits(on_q, cache.to(where), on_weights, on_ends, table.to(where), _KEYS)

    result, expected = (
        logits(where).cpu().nan_to_num(torch.nan, neginf=1) for where in (device.index, _CPU)
    )
    return relative_error(result, expected)
