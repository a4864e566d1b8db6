"""A mixture of experts on a GPU: two launches at a few tokens, and else passes over many."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dg_aot import settings
from dg_aot.cuda.driver import Device
from dg_aot.kernel.sm_limit import usable_sms
from dg_aot.ops.moe.few_tokens import FewTokens, has_few_tokens, pick_configs
from dg_aot.ops.moe.params import MoeLayout
from dg_aot.ops.moe.passes import FusedPass, PlainPass
from dg_aot.ops.moe.scratch import tokens_at_once


class CudaMoe:
    def __init__(self, layout: MoeLayout, gpu: Device, stream_of: Callable[[int], int]) -> None:
        self._gpu, self._stream_of, stream = gpu, stream_of, stream_of(gpu.index)
        routing, self._at_once = layout.routing, tokens_at_once(layout)
        self._tokens, last = routing.tokens, (routing.tokens - 1) % self._at_once + 1
        kind = FusedPass if layout.is_fused else PlainPass
        self._passes = {
            count: kind(layout.with_tokens(count), gpu, stream) for count in (self._at_once, last)
        }
        self.lasting = all(each.lasting for each in self._passes.values())
        # From one token to the next: in x, its scale, the index, the weights and out.
        self._row_bytes = (
            layout.x.row * (layout.x_type.size_bytes if layout.x_type is not None else 1),
            layout.x_scale.row * 4,
            routing.index_strides.row * routing.index_bytes,
            routing.weight_strides.row * routing.weight_type.size_bytes,
            layout.out.row * layout.out_type.size_bytes,
        )
        self._few = None
        # It adds the experts up in another order.
        if has_few_tokens(layout) and not settings.batch_invariant():
            sms = usable_sms(gpu.sms)
            self._few = FewTokens(layout, gpu, sms, pick_configs(layout, sms))

    def run(
        self,
        x: Tensor,
        x_scale: Tensor | None,
        gate_up: tuple[Tensor, Tensor],
        down: tuple[Tensor, Tensor],
        index: Tensor,
        weights: Tensor,
        out: Tensor,
    ) -> None:
        stream, at_x = self._stream_of(self._gpu.index), x.data_ptr()
        at_gate_up = gate_up[0].data_ptr(), gate_up[1].data_ptr()
        at_down = down[0].data_ptr(), down[1].data_ptr()
        rest = index.data_ptr(), weights.data_ptr(), out.data_ptr()
        few = None if at_x % 16 else self._few
        size_bytes = few.scratch_bytes if few else self._passes[self._at_once].scratch.total_bytes
        # torch hands it out again only to work that follows on this stream.
        scratch = torch.empty(size_bytes, dtype=torch.uint8, device=out.device)
        if few:
            few.start(stream, scratch.data_ptr(), at_x, at_gate_up, at_down, *rest)
            return
        starts = at_x, 0 if x_scale is None else x_scale.data_ptr(), *rest
        for first in range(0, self._tokens, self._at_once):
            rows = (at + first * step for at, step in zip(starts, self._row_bytes, strict=True))
            each = self._passes[min(self._at_once, self._tokens - first)]
            each.start(stream, scratch.data_ptr(), at_gate_up, at_down, *rows)
