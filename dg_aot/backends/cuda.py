"""Hopper GPUs: each call is one launch on torch's current stream of the operands' device."""

from __future__ import annotations

import torch
from torch import Tensor

from dg_aot import settings
from dg_aot.backends.protocol import Quantized
from dg_aot.backends.runner import ConversionRun, GemmRun, Runner
from dg_aot.backends.strides import FLOAT_TYPES, shape_of, strides_of
from dg_aot.plan.problem import Problem
from dg_aot.runtime import library
from dg_aot.runtime.driver import device_at
from dg_aot.runtime.gemm_launch import GemmLaunch, GemmLayout
from dg_aot.runtime.loader import find_kernel
from dg_aot.runtime.quantize import Conversion, QuantizeLaunch, QuantizeLayout
from dg_aot.runtime.sm_limit import usable_sms
from dg_aot.runtime.views import Strides


def _public_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The private function, which torch.compile's own code calls, saves several µs.
_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)


class CudaBackend(Runner):
    def __init__(self) -> None:
        super().__init__(self)

    def check_routing(self, problem: Problem, routing: Tensor) -> None:
        index = routing.device.index
        if settings.check_routing() and not device_at(index).is_capturing(_stream(index)):
            super().check_routing(problem, routing)

    def prepare_gemm(self, layout: GemmLayout, device: torch.device) -> tuple[GemmRun, bool]:
        gpu, index, problem = device_at(device.index), device.index, layout.problem
        sms = usable_sms(gpu.sms)
        kernel, lasting = find_kernel(
            gpu, problem.signature, sms, _stream(index), problem.busy_groups
        )
        launch = GemmLaunch(kernel, gpu, layout, sms)

        def run(
            a: Tensor,
            a_scale: Tensor,
            b: Tensor,
            b_scale: Tensor,
            out: Tensor,
            bias: Tensor | None,
            routing: Tensor | None,
        ) -> None:
            routing_address = 0
            if routing is not None:
                if settings.check_routing():
                    self.check_routing(problem, routing)
                routing_address = routing.data_ptr()
                if problem.op == "grouped":  # the kernel reads the G ends
                    routing_address += (routing.numel() - problem.groups) * layout.routing_bytes
            launch(
                _stream(index),
                a.data_ptr(),
                a_scale.data_ptr(),
                b.data_ptr(),
                b_scale.data_ptr(),
                out.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                routing_address,
            )

        return run, lasting

    def prepare_conversion(self, layout: QuantizeLayout, device: torch.device) -> ConversionRun:
        gpu, index = device_at(device.index), device.index
        library.require_support(gpu)
        layout = layout.fitted()
        kernel = library.small_kernel(layout.conversion.symbol)
        launch = QuantizeLaunch(kernel.function(gpu), layout)

        def run(wide: Tensor, narrow: Tensor, scale: Tensor) -> None:
            launch(_stream(index), wide.data_ptr(), narrow.data_ptr(), scale.data_ptr())

        return run

    # The protocol's methods, for a backend that wraps this one.

    def quantize(self, x: Tensor, out: Quantized, block_rows: int, pow2_scales: bool) -> None:
        conversion = Conversion.ROWS if block_rows == 1 else Conversion.SQUARES
        self._convert(conversion, x, out, block_rows, pow2_scales)

    def dequantize(self, q: Quantized, out: Tensor, block_rows: int) -> None:
        self._convert(Conversion.DEQUANTIZE, out, q, block_rows, False)

    def gemm(
        self, a: Quantized, b: Quantized, out: Tensor, bias: Tensor | None, accumulate: bool
    ) -> None:
        layout = GemmLayout(
            Problem("gemm", len(out), *b.data.shape),
            *(_strides(a.data), _strides(a.scale), _strides(b.data), _strides(b.scale)),
            out=_strides(out),
            out_type=FLOAT_TYPES[out.dtype],
            bias_type=FLOAT_TYPES[torch.float32 if bias is None else bias.dtype],
            accumulate=accumulate,
        )
        self.prepare_gemm(layout, out.device)[0](*a, *b, out, bias, None)

    def _convert(
        self, conversion: Conversion, wide: Tensor, q: Quantized, block_rows: int, pow2: bool
    ) -> None:
        strides = _strides(wide), _strides(q.data), _strides(q.scale)
        layout = QuantizeLayout(
            conversion, shape_of(wide, 1), *strides, FLOAT_TYPES[wide.dtype], block_rows, pow2
        )
        self.prepare_conversion(layout, wide.device)(wide, *q)


def _strides(tensor: Tensor) -> Strides:
    strides = strides_of(tensor, tensor.dim() - 2)
    assert strides is not None
    return strides
