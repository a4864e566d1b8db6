"""A linear layer on a GPU, at any M: `quantize` into scratch memory and then the GEMM, or for a
single token one kernel that does both."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.cuda.launch import is_captured_behind_others
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.formats import scale_shape
from dg_aot.kernel.operands import Strides, token_scale_stride
from dg_aot.kernel.sm_limit import usable_sms
from dg_aot.matmul.launch import GemmLaunch
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.problem import K_MULTIPLE, MAX_SIZE, Problem, step_tops, top_of
from dg_aot.matmul.schedule import DRAM_BOUND_BYTES, DRAM_BOUND_ROWS
from dg_aot.ops.gemm.launch import gemm_launch
from dg_aot.ops.linear.launch import LinearLaunch
from dg_aot.ops.linear.spec import MOST_TOKENS, quantizing_config
from dg_aot.ops.quantize.launch import Prefetch, QuantizeLaunch, QuantizeLayout, quantize_launch
from dg_aot.ops.quantize.spec import Conversion, conversion_for
from dg_aot.sizes import round_up

_STEPS = step_tops("gemm")
_LINE_BYTES = 128

# Plain tuples unpack faster than named ones.
_Quantizing = tuple[QuantizeLaunch, QuantizeLayout, Prefetch | None, int, int]
"""The step that quantises x: its launch and layout, what it may prefetch, where the scales start in
the scratch memory, and that memory's size."""
_Plan = tuple[torch.Size, tuple[int, ...], GemmLaunch, GemmLayout, _Quantizing, LinearLaunch | None]
"""The shapes of x and of the result, the GEMM's launch and layout, the step that quantises x, and
the one launch that can replace both."""


class LinearCall:
    """Keeps a launch for each step of M, and a plan for the last shape of x."""

    def __init__(
        self,
        layout: GemmLayout,
        dtypes: tuple[torch.dtype, torch.dtype],
        pow2_scales: bool,
        is_static: bool,
        gpu: Device,
        stream: Stream,
    ) -> None:
        _, m, self._n, self._k, _, _, self._recipe = layout.problem
        block, self._is_static = layout.problem.format.token_block, is_static
        self._conversion = Conversion.GIVEN if is_static else conversion_for(block)
        is_large = self._n * self._k >= DRAM_BOUND_BYTES
        self._prefetch = Prefetch.of_weights(self._n, self._k, layout.b.row) if is_large else None
        (self._scale_cols,) = scale_shape((self._k,), block)
        self._tokens, self._out = Strides(0, self._k, 1), Strides(0, self._n, 1)
        self._weights_and_types = layout.weights_and_types
        self._x_type, self._pow2_scales = FLOAT_TYPES[dtypes[0]], pow2_scales
        self._x_options = self._x_type, block, pow2_scales
        self._other_dtype = None if dtypes[0] == dtypes[1] else dtypes[1]
        self._gpu, self._stream = gpu, stream
        self._launches: dict[int, tuple[GemmLaunch, QuantizeLaunch, LinearLaunch | None]] = {}
        self._last: _Plan | None = None
        # The first call loads all that its step of M can need, so that a capture loads nothing.
        self._plan(torch.Size((m, self._k)), stream())

    def run(
        self,
        shape: torch.Size,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        static: Tensor | None,
    ) -> Tensor | None:
        """Returns None to leave unusual operands to `quantize` and `gemm`."""
        try:
            at_x, at_weight, at_scale = x.data_ptr(), weight.data_ptr(), scale.data_ptr()
            at_bias = 0 if bias is None else bias.data_ptr()
            at_static = 0 if static is None else static.data_ptr()
        except RuntimeError:  # such as a sparse tensor
            return None
        is_placed = at_x and at_weight and at_scale and (at_bias or bias is None)
        is_placed = is_placed and (at_static or static is None)
        if not is_placed or (at_x | at_weight) % K_MULTIPLE or not x.is_contiguous():
            return None
        stream, plan = self._stream(), self._last
        if (plan is None or plan[0] != shape) and not (plan := self._plan(shape, stream)):
            return None
        _, out_shape, gemm, layout, quantizing, fused = plan
        # torch parses these two ways to allocate fastest.
        if self._other_dtype is None:
            out = x.new_empty(*out_shape)
        else:
            out = x.new_empty(out_shape, dtype=self._other_dtype)
        quantize, quantize_layout, prefetch, scales_at, size_bytes = quantizing
        # In a graph the host's time does not count, and behind a kernel of ours the GEMM starts
        # early enough to prefetch for itself.
        if stream and (fused or prefetch) and is_captured_behind_others(stream):
            fused, quantize_layout = None, quantize_layout._replace(prefetch=prefetch)
        if fused:
            gemm, a, a_scale = fused, at_x, 0
        else:
            # Freeing it early is safe: torch reuses it only for later work on this stream.
            scratch = weight.new_empty(size_bytes)
            a = scratch.data_ptr()
            a_scale = at_static or a + scales_at
            quantize.start(quantize_layout, stream, at_x, a, a_scale, at_weight)
        gemm.start(layout, stream, a, a_scale, at_weight, at_scale, out.data_ptr(), at_bias)
        return out

    def _plan(self, shape: torch.Size, stream: int) -> _Plan | None:
        *rows, k = shape
        if not 0 < (m := math.prod(rows)) <= MAX_SIZE:
            return None
        tokens, scale_stride = self._tokens, 0 if self._is_static else token_scale_stride(m)
        # `_make` takes the host a third less than a call of the class.
        scales = Strides._make((0, int(not self._is_static), scale_stride))
        problem = Problem._make(("gemm", m, self._n, k, 1, 0, self._recipe))
        layout = GemmLayout._make((problem, tokens, scales, self._out, *self._weights_and_types))
        of_x = QuantizeLayout(self._conversion, (1, m, k), tokens, tokens, scales, *self._x_options)
        step, lasting = top_of(m, _STEPS), True
        if not (launches := self._launches.get(step)):
            gemm, lasting = gemm_launch(self._gpu, layout, stream)
            quantize = quantize_launch(self._gpu, of_x._replace(shape=(1, step, k)))
            launches = gemm, quantize, self._fused(gemm, layout) if step == _STEPS[0] else None
        gemm, quantize, fused = launches
        prefetch = self._prefetch if m <= DRAM_BOUND_ROWS else None
        scales_at = round_up(m * k, _LINE_BYTES)
        size_bytes = scales_at + 4 * scale_stride * self._scale_cols
        out_shape, quantizing = (*rows, self._n), (quantize, of_x, prefetch, scales_at, size_bytes)
        plan = shape, out_shape, gemm, layout, quantizing, fused if m <= MOST_TOKENS else None
        if lasting:
            self._launches[step], self._last = launches, plan
        return plan

    def _fused(self, gemm: GemmLaunch, layout: GemmLayout) -> LinearLaunch | None:
        config, gpu = quantizing_config(gemm.config), self._gpu
        if config is None or self._x_type.size_bytes != 2:
            return None
        sms = usable_sms(gpu.sms)
        return LinearLaunch(config, gpu, layout, sms, self._x_type, self._pow2_scales)
