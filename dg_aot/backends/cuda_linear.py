"""A linear layer on a GPU: `quantize` into scratch memory and then the GEMM, at any M."""

from __future__ import annotations

from collections.abc import Callable

import torch

from dg_aot.backends.cuda_launches import gemm_launch, quantize_launch
from dg_aot.cuda.driver import Device
from dg_aot.families.gemm.launch import GemmLaunch
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.gemm.problem import Problem, step_tops, top_of
from dg_aot.families.operands import FloatType, Strides
from dg_aot.families.quantize.launch import QuantizeLaunch, QuantizeLayout
from dg_aot.families.quantize.spec import Conversion
from dg_aot.families.recipe import token_scale_stride
from dg_aot.sizes import round_up

_STEPS = step_tops("gemm")
_LINE_BYTES = 128

# M, both launches with their layouts, where the scales start in the scratch memory, and its size.
# A plain tuple unpacks faster than a named one.
_Plan = tuple[int, QuantizeLaunch, QuantizeLayout, GemmLaunch, GemmLayout, int, int]


class CudaLinear:
    """It keeps a launch for each step of M, and of the Ms only the last."""

    def __init__(
        self,
        layout: GemmLayout,
        x_type: FloatType,
        pow2_scales: bool,
        device: torch.device,
        gpu: Device,
        stream_of: Callable[[int], int],
    ) -> None:
        self._n, self._k = layout.problem.n, layout.problem.k
        self._k_blocks = layout.problem.k_blocks
        self._tokens, self._out = Strides(0, self._k, 1), Strides(0, self._n, 1)
        self._weights_and_types = layout[4:]
        self._x_type, self._pow2_scales = x_type, pow2_scales
        self._device, self._gpu, self._stream_of = device, gpu, stream_of
        self._launches: dict[int, GemmLaunch] = {}
        self._last: _Plan | None = None

    def run(self, m: int, x: int, weight: int, scale: int, bias: int, out: int) -> None:
        stream, plan = self._stream_of(self._gpu.index), self._last
        if plan is None or plan[0] != m:
            plan = self._plan(m, stream)
        _, quantize, quantize_layout, gemm, gemm_layout, scales_at, size_bytes = plan
        # torch hands it out again only to work that follows on this stream.
        scratch = torch.empty(size_bytes, dtype=torch.uint8, device=self._device)
        a = scratch.data_ptr()
        quantize.start(quantize_layout, stream, x, a, a + scales_at)
        gemm.start(gemm_layout, stream, a, a + scales_at, weight, scale, out, bias)

    def _plan(self, m: int, stream: int) -> _Plan:
        k, tokens, scales = self._k, self._tokens, Strides(0, 1, token_scale_stride(m))
        quantize_layout = QuantizeLayout(
            Conversion.ROWS, (1, m, k), tokens, tokens, scales, self._x_type, 1, self._pow2_scales
        )
        problem = Problem("gemm", m, self._n, k)
        gemm_layout = GemmLayout._make(
            (problem, tokens, scales, self._out, *self._weights_and_types)
        )
        step, lasting = top_of(m, _STEPS), True
        if not (gemm := self._launches.get(step)):
            gemm, lasting = gemm_launch(self._gpu, gemm_layout, stream)
        quantize = quantize_launch(self._gpu, quantize_layout)
        scales_at = round_up(m * k, _LINE_BYTES)
        size_bytes = scales_at + 4 * scales.col * self._k_blocks
        plan = m, quantize, quantize_layout, gemm, gemm_layout, scales_at, size_bytes
        if lasting:
            self._launches[step], self._last = gemm, plan
        return plan
