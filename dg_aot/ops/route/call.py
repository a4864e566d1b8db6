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
from dg_aot.kernel.operands import FloatType
from dg_aot.ops.route.checks import NAMES, check_operands, check_rule, check_shared_experts
from dg_aot.ops.route.launch import RouteLayout, Rule, route_launch
from dg_aot.ops.route.reference import choose_experts

# Up to either, our product is faster than torch's. That of FP32 has no tensor cores.
_FEW_TOKENS, _FEW_LOGITS, _FP32_FACTOR = 32, 16384, 16
_MOST_SCRATCH_BYTES = 16 << 20  # so that the packets stay in L2


def empty_results(x: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    shape = *x.shape[:-1], columns
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


class RouteCall(Call):
    def __init__(
        self, rule: Rule, logits_dtype: torch.dtype | None, is_constant: bool, *operands: Any
    ) -> None:
        (device, experts), (x, weight, _, choice_bias, gate) = check_operands(*operands), operands
        check_rule(rule, experts, choice_bias is not None)
        check_shared_experts(rule.shared_experts, gate is not None)
        if logits_dtype is None:
            logits_dtype = torch.promote_types(x.dtype, (x if weight is None else weight).dtype)
        wide = 1 if weight is None else LOAD_BYTES
        self._rows = [
            None if operand is None else Rows(name, operand, alignment)
            for name, operand, alignment in zip(
                NAMES, operands, (wide, wide, 1, 1, wide), strict=True
            )
        ]
        x_stride, weight_stride = (rows.stride if rows else 0 for rows in self._rows[:2])
        self._shape, self._is_constant = (*x.shape[:-1], rule.columns), is_constant
        self._layout = RouteLayout(
            *(math.prod(x.shape[:-1]), experts, 0 if weight is None else x.shape[-1], rule),
            (x_stride, weight_stride),
            tuple(FloatType.FP32 if t is None else FLOAT_TYPES[t.dtype] for t in operands),
            FLOAT_TYPES[checks.dtype("logits_dtype", logits_dtype, FLOAT_TYPES)],
        )
        super().__init__(device, choose_experts, self._layout)

    def run(self, *operands: Any) -> tuple[Tensor, Tensor]:
        index = torch.empty(*self._shape, dtype=torch.int32, device=self._device)
        weights = torch.empty(*self._shape, dtype=torch.float32, device=self._device)
        if self._layout.tokens:
            readable = [
                rows and rows.readable(t) for rows, t in zip(self._rows, operands, strict=True)
            ]
            is_constant = self._is_constant and readable[1] is operands[1]  # a copy is brand new
            (self._compute or self._prepare())(is_constant, *readable, index, weights)
        return index, weights

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        layout = self._layout
        if not layout.k:
            return _from_logits(layout, gpu, stream)
        most = max(_FEW_TOKENS, _FEW_LOGITS // layout.size.places)
        most *= _FP32_FACTOR if _needs_fp32(layout) else 1
        if layout.tokens > most and not settings.batch_invariant():
            return _behind_torch(layout, gpu, stream)
        return _with_product(layout, gpu, stream)


def _needs_fp32(layout: RouteLayout) -> bool:
    return not layout.types[0] == layout.types[1] != FloatType.FP32


def _from_logits(layout: RouteLayout, gpu: Device, stream: Stream) -> Run:
    launch = route_launch(gpu, layout, False)
    return lambda _, *tensors: launch.start(layout, stream(), False, *addresses(tensors), 0)


def _behind_torch(layout: RouteLayout, gpu: Device, stream: Stream) -> Run:
    """Many tokens make an ordinary GEMM, which cuBLAS sums and returns in FP32."""
    needs_fp32, launch = _needs_fp32(layout), route_launch(gpu, layout, False)

    def run(_: bool, x: Tensor, weight: Tensor, *others: Tensor | None) -> None:
        logits = x.new_empty((layout.tokens, layout.experts), dtype=torch.float32)
        places = addresses((x, weight, *others, logits))
        x, weight = x.detach().view(-1, layout.k), weight.detach().T
        # With `out`, autocast leaves the product alone.
        if needs_fp32:
            torch.mm(x.float(), weight.float(), out=logits)
        else:
            torch.mm(x, weight, torch.float32, out=logits)
        launch.start(layout, stream(), False, *places)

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
        x, *common, index, weights = addresses(tensors)
        for start in starts:
            own = full if start + full.tokens <= layout.tokens else last
            results = index + start * result_bytes, weights + start * result_bytes
            places = x + start * x_bytes, *common, *results, scratch.data_ptr()
            launch.start(own, stream(), is_constant, *places)

    return run
