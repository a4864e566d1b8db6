"""The product ahead of a hyper-connection's norm, which the stand-in for DeepGEMM offers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dg_aot.cuda.driver import Device
from dg_aot.dispatch import checks
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.call import Call, Run, addresses
from dg_aot.dispatch.operators import define, is_traced, operators
from dg_aot.dispatch.prepared import prepared_call
from dg_aot.errors import InputValueError
from dg_aot.kernel.launch import shared_launch
from dg_aot.ops.prenorm.launch import PrenormLaunch, PrenormLayout
from dg_aot.ops.prenorm.reference import multiply_splits
from dg_aot.ops.prenorm.spec import K_STEP

_LOAD_BYTES = 16


def prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, squares: Tensor) -> None:
    """Over each split of K: `d[splits, M, N] = a @ b.T`, and `squares[splits, M]` of a's rows."""
    (operators.prenorm_gemm_out if is_traced() else _prenorm_eagerly)(a, b, d, squares)


def _prenorm_eagerly(a: Any, b: Any, d: Any, squares: Any) -> None:
    prepared_call(_PrenormCall, (), a, b, d, squares)


class _PrenormCall(Call):
    def __init__(self, a: Any, b: Any, d: Any, squares: Any) -> None:
        m, k = checks.shaped("a", checks.tensor("a", a, (torch.bfloat16,)), "MK").shape
        n = len(checks.shaped("b", checks.tensor("b", b, (torch.float32,)), ("N", k)))
        checks.shaped("d", checks.tensor("d", d, (torch.float32,)), ("splits", m, n), (m, n))
        checks.shaped("sqr_sum", checks.tensor("sqr_sum", squares, (d.dtype,)), d.shape[:-1])
        splits = len(d) if d.dim() == 3 else 1
        if k % K_STEP or not (k and n and splits) or max(d.numel(), k) >= 2**31:
            raise InputValueError(
                f"K is {k} and d has shape {list(d.shape)}, but K must be a multiple of {K_STEP}, "
                "only M may be 0, and both must stay below 2**31 values"
            )
        for name, value in ("a", a), ("b", b):
            row, col = value.stride()
            if value.numel() and (col != 1 or row * value.itemsize % _LOAD_BYTES or row >= 2**31):
                raise InputValueError(f"{name} has strides {[row, col]}; call .contiguous()")
        if not (d.is_contiguous() and squares.is_contiguous()):
            raise InputValueError("d and sqr_sum must be contiguous")
        device = checks.same_device({"a": a, "b": b, "d": d, "sqr_sum": squares})
        self._layout = PrenormLayout(m, n, k, splits, a.stride(0), b.stride(0))
        super().__init__(device, multiply_splits, self._layout)

    def run(self, a: Tensor, b: Tensor, d: Tensor, squares: Tensor) -> None:
        if not len(a):
            return
        checks.placed({"a": a, "b": b, "d": d, "sqr_sum": squares}, self._device)
        checks.apart(d, {"a": a, "b": b, "sqr_sum": squares}, self._device, "d")
        checks.apart(squares, {"a": a, "b": b}, self._device, "sqr_sum")
        if (a.data_ptr() | b.data_ptr()) % _LOAD_BYTES:
            raise InputValueError(f"a and b must be aligned to {_LOAD_BYTES} bytes; call .clone()")
        increment_version((d, squares))
        (self._compute or self._prepare())(a, b, d, squares)

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        launch, layout = shared_launch(PrenormLaunch, gpu), self._layout
        return lambda *tensors: launch.start(layout, stream(), *addresses(tensors))


define(
    "prenorm_gemm_out(Tensor a, Tensor b, Tensor(a!) out, Tensor(b!) squares) -> ()",
    _prenorm_eagerly,
)
