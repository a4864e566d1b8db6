"""The eager path of `quantize`, prepared as a GEMM's is."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dg_aot.backends.protocol import Quantized
from dg_aot.backends.runner import runner_for
from dg_aot.dispatch import checks
from dg_aot.dispatch.cpu import scale_for
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.errors import InputValueError
from dg_aot.formats import PER_TENSOR, TOKEN_BLOCK, WEIGHT_BLOCK, Block
from dg_aot.ops.conversion_layout import check_shape, conversion_layout
from dg_aot.ops.given_scales import divide_eagerly
from dg_aot.ops.new_quantized import new_quantized
from dg_aot.ops.quantize.both_ways import both_eagerly, empty_both
from dg_aot.ops.quantize.spec import conversion_for
from dg_aot.recent import calls


def empty_quantized(x: Tensor, block: Block, gated: bool) -> Quantized:
    if _is_turned(x, block, gated):
        return Quantized(*empty_both(x.T, None, block, False)[2:])
    return new_quantized(x, (*x.shape[:-1], x.shape[-1] // 2 if gated else x.shape[-1]), block)


def _is_turned(x: Tensor, block: Block, gated: bool) -> bool:
    """A transposed view, as a weight gradient's operands are, has a kernel of its own."""
    is_view = x.dim() == 2 and x.shape[0] > 1 and x.shape[1] > 1 and x.stride(0) == 1 < x.stride(1)
    return is_view and block in (TOKEN_BLOCK, WEIGHT_BLOCK) and not gated


def quantize_eagerly(x: Any, block: Block, pow2_scales: bool, gated: bool) -> Quantized:
    key: Any
    call: _QuantizeCall | None
    try:
        key = (block, pow2_scales, gated, x.shape, x.stride(), x.dtype, x.device)
        call = calls.get(key)
    except (AttributeError, TypeError, RuntimeError):
        key = call = None
    if call is None:
        check_shape("x", checks.tensor("x", x, FLOAT_TYPES), block)
        if block == PER_TENSOR and x.numel():
            return _by_matrices(x.detach(), pow2_scales)
        if _is_turned(x, block, gated):
            return both_eagerly(x.T, None, block, pow2_scales, False)[1]
        call = _QuantizeCall(x, block, pow2_scales, gated)
        if key is not None:
            calls.remember(key, call)
    return call.run(x)


def _by_matrices(x: Tensor, pow2_scales: bool) -> Quantized:
    """A matrix's maximum needs a pass of its own, which torch makes."""
    largest = torch.linalg.vector_norm(x, math.inf, (-2, -1)[-x.dim() :], keepdim=True)
    scale = scale_for(largest.float(), pow2_scales).contiguous()
    return Quantized(divide_eagerly(x, scale), scale)


class _QuantizeCall:
    def __init__(self, x: Tensor, block: Block, pow2_scales: bool, gated: bool) -> None:
        if gated and x.shape[-1] % 2:
            raise InputValueError(
                f"x has shape {list(x.shape)}, but its last dimension must be even: the gate's "
                "half, then the other"
            )
        runner = runner_for(x.device)
        q = empty_quantized(x, block, gated)
        self._device, self._shape = x.device, tuple(q.data.shape)
        self._scale_shape, self._scale_strides = tuple(q.scale.shape), q.scale.stride()
        self._run = None
        if x.numel():
            kind = conversion_for(block, gated)
            layout = conversion_layout(kind, x, q, block, pow2_scales)
            self._copies = layout is None
            layout = layout or conversion_layout(kind, x.contiguous(), q, block, pow2_scales)
            assert layout is not None
            self._run = runner.prepare_conversion(layout, x.device)

    def run(self, x: Tensor) -> Quantized:
        device = self._device
        data = torch.empty(*self._shape, dtype=checks.FP8, device=device)
        scale = torch.empty_strided(
            self._scale_shape, self._scale_strides, dtype=torch.float32, device=device
        )
        if self._run is not None:
            if not x.data_ptr() and device.type in checks.ADDRESSED_DEVICES:
                raise checks.no_memory("x", x)
            self._run(x.contiguous() if self._copies else x, data, scale)
        elif scale.numel():  # of an empty row or matrix
            scale.fill_(1)
        return Quantized(data, scale)
