"""A linear layer on a GPU: `quantize` into scratch memory and then the GEMM, at any M."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dg_aot.backends.cuda_launches import gemm_launch, quantize_launch
from dg_aot.backends.strides import FLOAT_TYPES
from dg_aot.cuda.driver import Device
from dg_aot.families.gemm.launch import GemmLaunch
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.gemm.problem import K_MULTIPLE, MAX_SIZE, Problem, step_tops, top_of
from dg_aot.families.operands import Strides
from dg_aot.families.quantize.launch import QuantizeLaunch, QuantizeLayout
from dg_aot.families.quantize.spec import Conversion
from dg_aot.families.recipe import token_scale_stride
from dg_aot.sizes import round_up

_STEPS = step_tops("gemm")
_LINE_BYTES = 128

# The shapes of x and of the result, both launches with their layouts, where the scales start in the
# scratch memory, and its size. A plain tuple unpacks faster than a named one.
_Plan = tuple[
    torch.Size, tuple[int, ...], QuantizeLaunch, QuantizeLayout, GemmLaunch, GemmLayout, int, int
]


class CudaLinear:
    """It keeps a launch for each step of M, and of the Ms only the last."""

    def __init__(
        self,
        layout: GemmLayout,
        dtypes: tuple[torch.dtype, torch.dtype],
        pow2_scales: bool,
        gpu: Device,
        stream_of: Callable[[int], int],
    ) -> None:
        self._n, self._k = layout.problem.n, layout.problem.k
        self._k_blocks = layout.problem.k_blocks
        self._tokens, self._out = Strides(0, self._k, 1), Strides(0, self._n, 1)
        self._weights_and_types = layout[4:]
        self._x_type, self._pow2_scales = FLOAT_TYPES[dtypes[0]], pow2_scales
        self._other_dtype = None if dtypes[0] == dtypes[1] else dtypes[1]
        self._gpu, self._stream_of = gpu, stream_of
        self._launches: dict[int, GemmLaunch] = {}
        self._last: _Plan | None = None

    def run(
        self, shape: torch.Size, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None
    ) -> Tensor | None:
        try:
            at_x, at_weight, at_scale = x.data_ptr(), weight.data_ptr(), scale.data_ptr()
            at_bias = 0 if bias is None else bias.data_ptr()
        except RuntimeError:  # such as a sparse tensor
            return None
        is_placed = at_x and at_weight and at_scale and (at_bias or bias is None)
        if not is_placed or at_weight % K_MULTIPLE or not x.is_contiguous():
            return None
        stream, plan = self._stream_of(self._gpu.index), self._last
        if (plan is None or plan[0] != shape) and not (plan := self._plan(shape, stream)):
            return None
        _, out_shape, quantize, quantize_layout, gemm, gemm_layout, scales_at, size_bytes = plan
        # These are the forms of allocation that torch parses fastest. It hands the scratch memory
        # out again only to work that follows on this stream.
        scratch = weight.new_empty(size_bytes)
        if self._other_dtype is None:
            out = x.new_empty(*out_shape)
        else:
            out = x.new_empty(out_shape, dtype=self._other_dtype)
        a = scratch.data_ptr()
        a_scale = a + scales_at
        quantize.start(quantize_layout, stream, at_x, a, a_scale)
        gemm.start(gemm_layout, stream, a, a_scale, at_weight, at_scale, out.data_ptr(), at_bias)
        return out

    def _plan(self, shape: torch.Size, stream: int) -> _Plan | None:
        *rows, k = shape
        if not 0 < (m := math.prod(rows)) <= MAX_SIZE:
            return None
        tokens, scales = self._tokens, Strides(0, 1, token_scale_stride(m))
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
        launches = quantize_launch(self._gpu, quantize_layout), quantize_layout, gemm, gemm_layout
        scales_at = round_up(m * k, _LINE_BYTES)
        size_bytes = scales_at + 4 * scales.col * self._k_blocks
        plan = shape, (*rows, self._n), *launches, scales_at, size_bytes
        if lasting:
            self._launches[step], self._last = gemm, plan
        return plan
