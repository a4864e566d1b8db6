"""The launch that widens FP8 tokens, ahead of a GEMM whose kernels multiply FP16."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.backends import Stream
from dg_aot.kernel.operands import FloatType, Strides
from dg_aot.matmul.params import GemmLayout
from dg_aot.ops.quantize.launch import QuantizeLayout, quantize_launch


class Widening:
    """Takes the layout of a GEMM with FP8 tokens. `gemm_layout` is the same with the wide ones."""

    def __init__(self, layout: GemmLayout, gpu: Device, stream: Stream) -> None:
        problem, self._stream = layout.problem, stream
        shape = problem.row_groups, problem.m, problem.k
        own = QuantizeLayout.of_widening(shape, layout.a, layout.a_scale, FloatType.FP16)
        self._layout = own._replace(count_bytes=layout.routing_bytes)
        self._launch, self._is_ragged = quantize_launch(gpu, own), problem.row_layout.is_ragged
        rows = problem.m * problem.row_layout.has_group_dim
        self.gemm_layout = layout._replace(
            a=Strides(rows * problem.k, problem.k, 1), a_scale=Strides(rows, 1, 0)
        )

    def run(self, a: Tensor, a_scale: Tensor, routing: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the FP16 tokens and their scales. Rows of no group may be left unwritten."""
        groups, m, k = self._layout.shape
        wide = torch.empty(groups, m, k, dtype=torch.float16, device=a.device)
        row_scales = torch.empty(groups, m, dtype=torch.float32, device=a.device)
        counts = 0
        if routing is not None and self._is_ragged:  # each group's count, or the last offset
            counts = routing.data_ptr() + (len(routing) - groups) * self._layout.count_bytes
        addresses = wide.data_ptr(), a.data_ptr(), a_scale.data_ptr(), 0, counts
        self._launch.start(self._layout, self._stream(), *addresses, row_scales.data_ptr())
        return wide, row_scales
