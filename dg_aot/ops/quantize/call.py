"""The prepared calls of `quantize`, `silu_mul_quantize` and `dequantize`."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch import checks
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.call import Call, Run
from dg_aot.dispatch.cpu import scale_for
from dg_aot.dispatch.operands import FLOAT_TYPES, FP8, Quantized, new_quantized, unwrapped
from dg_aot.dispatch.prepared import calls, first_run
from dg_aot.dispatch.weights import check_weights
from dg_aot.errors import InputValueError
from dg_aot.formats import (
    BLOCKS,
    PER_ROW,
    PER_TENSOR,
    TOKEN_BLOCK,
    WEIGHT_BLOCK,
    Block,
    block_of,
    scale_shape,
)
from dg_aot.ops.quantize.both_ways import both_eagerly, empty_both
from dg_aot.ops.quantize.checks import check_shape, conversion_layout
from dg_aot.ops.quantize.launch import QuantizeLayout, quantize_launch
from dg_aot.ops.quantize.reference import convert
from dg_aot.ops.quantize.spec import Conversion, conversion_for
from dg_aot.weights.pieces import CODECS, widen_into
from dg_aot.weights.prepared import PreparedWeights


def empty_quantized(x: Tensor, block: Block, gated: bool) -> Quantized:
    if _is_turned(x, block, gated):
        return Quantized(*empty_both(x.T, None, block, False)[2:])
    return new_quantized(x, (*x.shape[:-1], x.shape[-1] // 2 if gated else x.shape[-1]), block)


def _is_turned(x: Tensor, block: Block, gated: bool) -> bool:
    """Whether x is a transposed view, as a weight gradient's operands are. Those have their own
    kernel."""
    is_view = x.dim() == 2 and x.shape[0] > 1 and x.shape[1] > 1 and x.stride(0) == 1 < x.stride(1)
    return is_view and block in (TOKEN_BLOCK, WEIGHT_BLOCK) and not gated


def quantize_eagerly(x: Any, block: Block, pow2_scales: bool, gated: bool) -> Quantized:
    key: Any
    try:
        key = "quantize", block, pow2_scales, gated, x.shape, x.stride(), x.dtype, x.device
    except (AttributeError, TypeError, RuntimeError):
        key = None
    if call := calls.get(key):
        return call.run(x)  # type: ignore[no-any-return]
    return first_run(key, _quantize_call(block, pow2_scales, gated, x), x)  # type: ignore[no-any-return]


def dequantize_eagerly(q: Any, dtype: Any) -> Tensor:
    if type(q) is PreparedWeights:
        return _widened(q, checks.dtype("dtype", dtype, FLOAT_TYPES))
    try:
        data, scale = q
        call = calls.get(key := _given_scale_key("dequantize", data, scale, dtype))
    except (AttributeError, TypeError, ValueError, RuntimeError):
        key = call = None
    if call:
        return call.run(data, scale)  # type: ignore[no-any-return]
    if (own := unwrapped(q)) is not q:
        return dequantize_eagerly(own, dtype)
    pair, floats = checks.pair("q", q), checks.dtype("dtype", dtype, FLOAT_TYPES)
    return first_run(key, _GivenScaleCall(("q.data", "q.scale"), floats, *pair), *pair)  # type: ignore[no-any-return]


def _widened(weights: PreparedWeights, dtype: torch.dtype) -> Tensor:
    """Prepared weights are widened in plain torch, on any device."""
    checked = check_weights("q", weights)
    out = torch.empty(checked.shape, dtype=dtype, device=checks.same_device(checked.tensors))
    widen_into(CODECS[weights.codec], out, checked.data.detach(), checked.scale.detach())
    return out


def divide_eagerly(x: Tensor, scale: Tensor) -> Tensor:
    """Quantises by a given scale, and returns the FP8 values alone."""
    if call := calls.get(key := _given_scale_key("divide", x, scale, FP8)):
        return call.run(x, scale)  # type: ignore[no-any-return]
    return first_run(key, _GivenScaleCall(("x", "scale"), FP8, x, scale), x, scale)  # type: ignore[no-any-return]


def _given_scale_key(name: str, values: Any, scale: Any, dtype: object) -> Hashable:
    return (
        name, dtype, values.shape, values.stride(), values.dtype, values.device,
        scale.shape, scale.stride(), scale.dtype, scale.device,
    )  # fmt: skip


def conversion_run(layout: QuantizeLayout, gpu: Device, stream: Stream) -> Run:
    launch = quantize_launch(gpu, layout)

    def run(floats: Tensor, fp8: Tensor, scale: Tensor) -> None:
        launch.start(layout, stream(), floats.data_ptr(), fp8.data_ptr(), scale.data_ptr())

    return run


class _Detour(NamedTuple):
    """A call that other prepared calls serve."""

    run: Callable[[Tensor], Quantized]
    lasting: bool = True


def _quantize_call(block: Block, pow2_scales: bool, gated: bool, x: Any) -> _QuantizeCall | _Detour:
    check_shape("x", checks.tensor("x", x, FLOAT_TYPES), block)
    if block == PER_TENSOR and x.numel():
        return _Detour(lambda x: _by_matrices(x.detach(), pow2_scales))
    if _is_turned(x, block, gated):
        return _Detour(lambda x: both_eagerly(x.T, None, block, pow2_scales, False)[1])
    return _QuantizeCall(x, block, pow2_scales, gated)


def _by_matrices(x: Tensor, pow2_scales: bool) -> Quantized:
    """Quantises with one scale for each matrix. Its maximum needs a pass of its own, which torch
    makes."""
    largest = torch.linalg.vector_norm(x, math.inf, (-2, -1)[-x.dim() :], keepdim=True)
    scale = scale_for(largest.float(), pow2_scales).contiguous()
    return Quantized(divide_eagerly(x, scale), scale)


class _ConversionCall(Call):
    def __init__(self, device: torch.device, layout: QuantizeLayout | None) -> None:
        """`layout` is None if there are no values."""
        super().__init__(device, convert, layout)
        self._layout = layout

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        assert self._layout is not None
        return conversion_run(self._layout, gpu, stream)


class _QuantizeCall(_ConversionCall):
    def __init__(self, x: Tensor, block: Block, pow2_scales: bool, gated: bool) -> None:
        if gated and x.shape[-1] % 2:
            raise InputValueError(
                f"x has shape {list(x.shape)}, but its last dimension must be even: the gate's "
                "half, then the other"
            )
        q, layout = empty_quantized(x, block, gated), None
        self._shape = tuple(q.data.shape)
        self._scale_shape, self._scale_strides = tuple(q.scale.shape), q.scale.stride()
        if x.numel():
            kind = conversion_for(block, gated)
            layout = conversion_layout(kind, x, q, block, pow2_scales)
            self._copies = layout is None
            layout = layout or conversion_layout(kind, x.contiguous(), q, block, pow2_scales)
            assert layout is not None
        super().__init__(x.device, layout)

    def run(self, x: Tensor) -> Quantized:
        device = self._device
        data = torch.empty(*self._shape, dtype=FP8, device=device)
        scale = torch.empty_strided(
            self._scale_shape, self._scale_strides, dtype=torch.float32, device=device
        )
        if self._layout is not None:
            if not x.data_ptr() and device.type in checks.ADDRESSED_DEVICES:
                raise checks.no_memory("x", x)
            (self._compute or self._prepare())(x.contiguous() if self._copies else x, data, scale)
        elif scale.numel():  # of an empty row or matrix
            scale.fill_(1)
        return Quantized(data, scale)


class _GivenScaleCall(_ConversionCall):
    """A conversion that reads its scales: to FP8 if `dtype` is that, and else from FP8."""

    def __init__(
        self, names: tuple[str, str], dtype: torch.dtype, values: Tensor, scale: Tensor
    ) -> None:
        device = checks.same_device(dict(zip(names, (values, scale), strict=True)))
        self._names, self._shape, self._dtype = names, values.shape, dtype
        check_shape(names[0], values, PER_TENSOR)
        if not (block := block_of(values.shape, scale.shape, BLOCKS)):
            shapes = dict.fromkeys(str(list(scale_shape(values.shape, each))) for each in BLOCKS)
            raise InputValueError(
                f"{names[1]} has shape {list(scale.shape)}, but data of shape "
                f"{list(values.shape)} needs {' or '.join(shapes)}"
            )
        self._spread = scale_shape(values.shape, PER_ROW) if block == PER_TENSOR else None
        block, layout = PER_ROW if self._spread else block, None
        if values.numel():
            out = torch.empty(self._shape, dtype=dtype, device="meta")
            kind = Conversion.GIVEN if dtype == FP8 else Conversion.DEQUANTIZE
            for self._copies in False, True:
                floats, *q = self._operands(out, values, scale)
                if layout := conversion_layout(kind, floats, Quantized(*q), block, False):
                    break
        super().__init__(device, layout)

    def _operands(self, out: Tensor, values: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        if self._spread:
            scale = (scale.view(()) if scale.numel() == 1 else scale).expand(self._spread)
        if self._copies:
            values, scale = values.contiguous(), scale.contiguous()
        return (values, out, scale) if self._dtype == FP8 else (out, values, scale)

    def run(self, values: Tensor, scale: Tensor) -> Tensor:
        out = torch.empty(*self._shape, dtype=self._dtype, device=self._device)
        if self._layout is not None:
            for name, tensor in zip(self._names, (values, scale), strict=True):
                if not tensor.data_ptr() and self._device.type in checks.ADDRESSED_DEVICES:
                    raise checks.no_memory(name, tensor)
            (self._compute or self._prepare())(*self._operands(out, values, scale))
        return out
