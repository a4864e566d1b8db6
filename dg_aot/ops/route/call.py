"""The prepared call of `route`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dg_aot import settings
from dg_aot.cuda.driver import Device
from dg_aot.dispatch import checks
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.call import Call, Run, addresses
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.dispatch.rows import LOAD_BYTES, Rows
from dg_aot.kernel.launch import shared_launch
from dg_aot.kernel.operands import FloatType
from dg_aot.ops.route.checks import NAMES, check_operands, check_rule, check_shared_experts
from dg_aot.ops.route.launch import ProductLaunch, RouteLayout, Rule, route_launch
from dg_aot.ops.route.reference import choose_experts

_FEW_TOKENS, _FEW_LOGITS = 32, 16384  # up to either, one launch multiplies and chooses
_MOST_SCRATCH_BYTES = 16 << 20  # so that the packets stay in L2


def empty_results(x: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    shape = *x.shape[:-1], columns
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


class RouteCall(Call):
    def __init__(
        self, rule: Rule, logits_dtype: torch.dtype | None, is_constant: bool, *operands: Any
    ) -> None:
        (device, experts), floats = check_operands(*operands), operands[:-1]
        x, weight, _, choice_bias, gate = floats
        check_rule(rule, experts, choice_bias is not None)
        check_shared_experts(rule.shared_experts, gate is not None)
        if logits_dtype is None:
            logits_dtype = torch.promote_types(x.dtype, (x if weight is None else weight).dtype)
        wide = 1 if weight is None else LOAD_BYTES
        self._rows = [
            None if operand is None else Rows(name, operand, alignment)
            for name, operand, alignment in zip(
                NAMES, floats, (wide, wide, 1, 1, wide), strict=True
            )
        ]
        x_stride, weight_stride = (rows.stride if rows else 0 for rows in self._rows[:2])
        self._shape, self._is_constant = (*x.shape[:-1], rule.columns), is_constant
        self._layout = RouteLayout(
            *(math.prod(x.shape[:-1]), experts, 0 if weight is None else x.shape[-1], rule),
            (x_stride, weight_stride),
            tuple(FloatType.FP32 if t is None else FLOAT_TYPES[t.dtype] for t in floats),
            FLOAT_TYPES[checks.dtype("logits_dtype", logits_dtype, FLOAT_TYPES)],
        )
        super().__init__(device, choose_experts, self._layout)

    def run(self, *operands: Any) -> tuple[Tensor, Tensor]:
        index = torch.empty(*self._shape, dtype=torch.int32, device=self._device)
        weights = torch.empty(*self._shape, dtype=torch.float32, device=self._device)
        if self._layout.tokens:
            *floats, padding = operands
            readable = [
                rows and rows.readable(t) for rows, t in zip(self._rows, floats, strict=True)
            ]
            if padding is not None:
                checks.placed({"padding": padding}, self._device)
                padding = padding.contiguous()
            is_constant = self._is_constant and readable[1] is operands[1]  # a copy is brand new
            (self._compute or self._prepare())(is_constant, *readable, padding, index, weights)
        return index, weights

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        layout = self._layout
        if not layout.k:
            return _from_logits(layout, gpu, stream)
        most = max(_FEW_TOKENS, _FEW_LOGITS // layout.size.places)
        if layout.tokens > most and layout.suits_tma and not settings.batch_invariant():
            return _behind_product(layout, gpu, stream)
        return _with_product(layout, gpu, stream)


def _from_logits(layout: RouteLayout, gpu: Device, stream: Stream) -> Run:
    launch = route_launch(gpu, layout, False)
    return lambda _, *tensors: launch.start(layout, stream(), False, *addresses(tensors), 0)


def _behind_product(layout: RouteLayout, gpu: Device, stream: Stream) -> Run:
    """Two launches: a product for many tokens, and the choice, which adds its splits."""
    product, choice = shared_launch(ProductLaunch, gpu, layout.k), route_launch(gpu, layout, False)
    words = math.prod(layout.sums_shape(gpu.sms))

    def run(_: bool, *tensors: Any) -> None:
        sums = tensors[-1].new_empty(words)
        places, current = addresses((*tensors, sums)), stream()
        product.start(layout, current, places[0], places[1], places[-1])
        choice.start(layout, current, False, *places)

    return run


def _with_product(layout: RouteLayout, gpu: Device, stream: Stream) -> Run:
    """One launch, or several that share their scratch memory."""
    launch = route_launch(gpu, layout, True)
    most = _MOST_SCRATCH_BYTES // layout._replace(tokens=1).scratch_bytes
    full = layout._replace(tokens=min(layout.tokens, most))
    last = layout._replace(tokens=layout.tokens % full.tokens)
    x_bytes, result_bytes = layout.strides[0] * layout.types[0].size_bytes, 4 * layout.rule.columns
    starts, words = range(0, layout.tokens, full.tokens), full.scratch_bytes // 4

    def run(is_constant: bool, *tensors: Any) -> None:
        # Freeing it early is safe: torch reuses it only for later work on this stream.
        scratch = tensors[-1].new_empty(words)
        x, *common, padding, index, weights = addresses(tensors)
        for start in starts:
            own = full if start + full.tokens <= layout.tokens else last
            results = index + start * result_bytes, weights + start * result_bytes
            places = (
                x + start * x_bytes,
                *common,
                padding and padding + start,
                *results,
                scratch.data_ptr(),
            )
            launch.start(own, stream(), is_constant, *places)

    return run
