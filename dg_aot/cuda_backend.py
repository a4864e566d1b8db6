"""The backend for Hopper GPUs.

Operations launch their kernels themselves. The protocol's three methods are here for a backend
that wraps this one, as `get_backend("cuda")` allows.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot.dispatch.backends import NativeBackend
from dg_aot.dispatch.operands import FLOAT_TYPES, Quantized, shape_of, strides_of
from dg_aot.dispatch.routing import gemm_run
from dg_aot.formats import SCALE_BLOCK
from dg_aot.kernel.loading import require_support
from dg_aot.kernel.operands import Strides
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.problem import Problem
from dg_aot.ops.gemm.launch import gemm_launch
from dg_aot.ops.quantize.call import conversion_run
from dg_aot.ops.quantize.launch import (
    QuantizeLayout,
)
from dg_aot.ops.quantize.spec import Conversion


class CudaBackend(NativeBackend):
    def quantize(self, x: Tensor, out: Quantized, block_rows: int, pow2_scales: bool) -> None:
        conversion = Conversion.ROWS if block_rows == 1 else Conversion.BLOCKS
        self._convert(conversion, x, out, block_rows, pow2_scales)

    def dequantize(self, q: Quantized, out: Tensor, block_rows: int) -> None:
        self._convert(Conversion.DEQUANTIZE, out, q, block_rows, False)

    def gemm(
        self, a: Quantized, b: Quantized, out: Tensor, bias: Tensor | None, accumulate: bool
    ) -> None:
        layout = GemmLayout(
            Problem("gemm", len(out), *b.data.shape),
            a=_strides(a.data),
            a_scale=_strides(a.scale),
            out=_strides(out),
            b=_strides(b.data),
            b_scale=_strides(b.scale),
            out_type=FLOAT_TYPES[out.dtype],
            bias_type=FLOAT_TYPES[torch.float32 if bias is None else bias.dtype],
            accumulate=accumulate,
        )
        gpu, stream = self.open(out.device)
        launch, _ = gemm_launch(gpu, layout, stream())
        gemm_run(launch, layout, layout.problem, gpu, stream)(*a, *b, out, bias, None)

    def _convert(
        self, conversion: Conversion, floats: Tensor, q: Quantized, block_rows: int, pow2: bool
    ) -> None:
        strides = _strides(floats), _strides(q.data), _strides(q.scale)
        options = FLOAT_TYPES[floats.dtype], (block_rows, SCALE_BLOCK), pow2
        layout = QuantizeLayout(conversion, shape_of(floats, 1), *strides, *options)
        gpu, stream = self.open(floats.device)
        require_support(gpu)
        conversion_run(layout, gpu, stream)(floats, *q)


def _strides(tensor: Tensor) -> Strides:
    strides = strides_of(tensor, tensor.dim() - 2)
    assert strides is not None
    return strides
