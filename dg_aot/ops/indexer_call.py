"""The eager path of the indexer, prepared as a GEMM's is."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dg_aot.backends.runner import LogitsRun, runner_for
from dg_aot.dispatch import checks
from dg_aot.dispatch.prepared import prepared_call
from dg_aot.ops.indexer.checks import LogitsOptions, check_logits, check_paged_logits

_NAMES = {
    False: ("q", "k", "weights", "starts", "ends"),
    True: ("q", "cache", "weights", "block_table", "lengths"),
}


def logits_eagerly(is_paged: bool, options: LogitsOptions, *operands: Any) -> Tensor:
    """The operands are those of `_NAMES`, and then `out`."""
    return prepared_call(_LogitsCall, (is_paged, options), *operands)  # type: ignore[no-any-return]


class _LogitsCall:
    lasting = True

    def __init__(self, is_paged: bool, options: LogitsOptions, q: Any, *others: Any) -> None:
        self._layout = (check_paged_logits if is_paged else check_logits)(options, q, *others)
        self._is_paged, self._dtype, self._device = is_paged, options.dtype, q.device
        self._runner = runner_for(self._device)
        self._run: LogitsRun | None = None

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
            self._run = self._run or self._runner.prepare_logits(layout, self._device)
            keys, scales = (k, None) if self._is_paged else k
            self._run(q, keys, scales, weights, places, ends, out)
        elif layout.cleans:
            out.detach().fill_(-math.inf)
        return out
