"""Hopper GPUs. Kernels start on torch's current stream of the operands' device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dg_aot import settings
from dg_aot.backends.cuda_launches import gemm_launch, quantize_launch, shared_launch
from dg_aot.backends.cuda_linear import CudaLinear
from dg_aot.backends.cuda_moe import CudaMoe
from dg_aot.backends.protocol import Quantized
from dg_aot.backends.runner import (
    ConversionRun,
    GatedRun,
    GemmRun,
    LinearRun,
    LogitsRun,
    MoeRun,
    PrenormRun,
    Run,
    Runner,
)
from dg_aot.backends.strides import FLOAT_TYPES, shape_of, strides_of
from dg_aot.backends.training import tokens_as_rows
from dg_aot.cuda.driver import Device, device_at
from dg_aot.cuda.streams import torch_stream_getter
from dg_aot.families.gate import Gate
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.gemm.problem import Problem
from dg_aot.families.gemm.sm_limit import usable_sms
from dg_aot.families.indexer.launch import IndexerLaunch, IndexerLayout
from dg_aot.families.indexer.spec import config_for
from dg_aot.families.modules import require_support
from dg_aot.families.moe.params import MoeLayout
from dg_aot.families.operands import Strides
from dg_aot.families.prenorm.launch import PrenormLaunch, PrenormLayout
from dg_aot.families.quantize.launch import QuantizeLayout
from dg_aot.families.quantize.spec import Conversion
from dg_aot.families.recipe import SCALE_BLOCK
from dg_aot.families.training.launch import BothWaysLaunch, BothWaysLayout, GateGradientLaunch
from dg_aot.families.wgrad import spec as wgrad
from dg_aot.families.wgrad.launch import WgradLaunch


class CudaBackend(Runner):
    def __init__(self) -> None:
        super().__init__(self)
        self._stream = torch_stream_getter()

    def check_routing(self, problem: Problem, routing: Tensor) -> None:
        index = routing.device.index
        if settings.check_routing() and not device_at(index).is_capturing(self._stream(index)):
            super().check_routing(problem, routing)

    def prepare_gemm(self, layout: GemmLayout, device: torch.device) -> tuple[GemmRun, bool]:
        launch, lasting = gemm_launch(device_at(device.index), layout, self._stream(device.index))
        return self._gemm_run(launch, layout, layout.problem, device.index), lasting

    def prepare_wgrad(self, layout: GemmLayout, device: torch.device) -> GemmRun:
        sms = usable_sms((gpu := _supported(device)).sms)
        launch = shared_launch(WgradLaunch, wgrad.config_for(layout.problem, sms), gpu, layout, sms)
        return self._gemm_run(launch, layout, tokens_as_rows(layout.problem), device.index)

    def _gemm_run(self, launch: Any, layout: GemmLayout, problem: Problem, index: int) -> GemmRun:
        """`problem` is the one whose row layout describes the routing."""
        stream = self._stream
        skipped_bytes = layout.has_first_bound * layout.routing_bytes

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
                routing_address = routing.data_ptr() + skipped_bytes
            launch.start(
                layout,
                stream(index),
                a.data_ptr(),
                a_scale.data_ptr(),
                b.data_ptr(),
                b_scale.data_ptr(),
                out.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                routing_address,
            )

        return run

    def prepare_conversion(self, layout: QuantizeLayout, device: torch.device) -> ConversionRun:
        index, stream = device.index, self._stream
        launch = quantize_launch(device_at(index), layout)

        def run(floats: Tensor, fp8: Tensor, scale: Tensor) -> None:
            launch.start(layout, stream(index), floats.data_ptr(), fp8.data_ptr(), scale.data_ptr())

        return run

    def prepare_gated(
        self, layout: GemmLayout, gate: Gate, pow2_scales: bool, device: torch.device
    ) -> tuple[GatedRun, bool]:
        index, stream = device.index, self._stream
        launch, lasting = gemm_launch(device_at(index), layout, stream(index))
        wide_bytes = 0 if launch.config.kind else 2 * layout.problem.m * layout.problem.n

        def run(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out: Quantized) -> None:
            tensors = a, a_scale, b, b_scale, *out, a.new_empty(wide_bytes) if wide_bytes else a
            launch.start_gated(layout, gate, pow2_scales, stream(index), *_addresses(tensors))

        return run, lasting

    def prepare_moe(self, layout: MoeLayout, device: torch.device) -> tuple[MoeRun, bool]:
        moe = CudaMoe(layout, device_at(device.index), self._stream)
        return moe.run, moe.lasting

    def prepare_logits(self, layout: IndexerLayout, device: torch.device) -> LogitsRun:
        index, stream, gpu = device.index, self._stream, _supported(device)
        config = config_for(layout.heads, layout.queries, bool(layout.page_keys))
        launch = shared_launch(IndexerLaunch, config, gpu, layout.depth, usable_sms(gpu.sms))
        value_bytes = layout.page_keys * layout.depth

        def run(q: Tensor, keys: Tensor, scales: Tensor | None, *others: Tensor) -> None:
            at = keys.data_ptr()
            scales_at = at + value_bytes if scales is None else scales.data_ptr()
            launch.start(layout, stream(index), q.data_ptr(), at, scales_at, *_addresses(others))

        return run

    def prepare_prenorm(self, layout: PrenormLayout, device: torch.device) -> PrenormRun:
        launch, index = shared_launch(PrenormLaunch, _supported(device)), device.index
        return lambda *tensors: launch.start(layout, self._stream(index), *_addresses(tensors))

    def prepare_both_ways(self, layout: BothWaysLayout, device: torch.device) -> Run:
        launch, index = shared_launch(BothWaysLaunch, _supported(device), layout), device.index

        def run(x: Tensor, rows: Tensor | None, ends: Tensor | None, *results: Tensor) -> None:
            if ends is not None:
                self.check_routing(layout.as_rows, ends)
            at = (0 if given is None else given.data_ptr() for given in (rows, ends))
            launch.start(self._stream(index), *at, x.data_ptr(), *_addresses(results))

        return run

    def prepare_gate_gradient(self, gate: Gate, device: torch.device) -> Run:
        launch, index = shared_launch(GateGradientLaunch, _supported(device)), device.index

        def run(*tensors: Tensor) -> None:
            rows, cols = tensors[1].shape
            launch.start(gate, rows, cols, self._stream(index), *_addresses(tensors))

        return run

    def prepare_linear(
        self,
        layout: GemmLayout,
        dtypes: tuple[torch.dtype, torch.dtype],
        pow2_scales: bool,
        is_static: bool,
        device: torch.device,
    ) -> LinearRun:
        gpu = device_at(device.index)
        return CudaLinear(layout, dtypes, pow2_scales, is_static, gpu, self._stream).run

    # The protocol's methods, for a backend that wraps this one.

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
        self.prepare_gemm(layout, out.device)[0](*a, *b, out, bias, None)

    def _convert(
        self, conversion: Conversion, floats: Tensor, q: Quantized, block_rows: int, pow2: bool
    ) -> None:
        strides = _strides(floats), _strides(q.data), _strides(q.scale)
        options = FLOAT_TYPES[floats.dtype], (block_rows, SCALE_BLOCK), pow2
        layout = QuantizeLayout(conversion, shape_of(floats, 1), *strides, *options)
        self.prepare_conversion(layout, floats.device)(floats, *q)


def _supported(device: torch.device) -> Device:
    require_support(gpu := device_at(device.index))
    return gpu


def _addresses(tensors: Iterable[Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


def _strides(tensor: Tensor) -> Strides:
    strides = strides_of(tensor, tensor.dim() - 2)
    assert strides is not None
    return strides
