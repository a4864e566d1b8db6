"""The transpose of FP8 values, by which a backward pass multiplies."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch import checks
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.call import Call, Run
from dg_aot.dispatch.operands import shape_of
from dg_aot.dispatch.prepared import prepared_call
from dg_aot.errors import InputValueError
from dg_aot.kernel.launch import shared_launch
from dg_aot.matmul.problem import K_MULTIPLE, MAX_SIZE
from dg_aot.ops.quantize.launch import TransposeLaunch, TransposeLayout
from dg_aot.ops.quantize.reference import transpose_bytes
from dg_aot.sizes import round_up


def transposed_shape(data: Tensor) -> tuple[int, ...]:
    *groups, rows, cols = data.shape
    return (*groups, cols, round_up(rows, K_MULTIPLE))


def transpose_eagerly(data: Any) -> Tensor:
    return prepared_call(_TransposeCall, (), data)  # type: ignore[no-any-return]


class _TransposeCall(Call):
    def __init__(self, data: Any) -> None:
        checks.shaped("data", checks.tensor("data", data, (checks.FP8,)), "NK", "GNK")
        groups, rows, cols = shape_of(data, data.dim() - 2)
        if cols % K_MULTIPLE or max(rows, cols) > MAX_SIZE:
            raise InputValueError(
                f"data has shape {list(data.shape)}, but K must be a multiple of {K_MULTIPLE}, and "
                f"no side may pass {MAX_SIZE}"
            )
        strides = checks.fp8_strides("data", data, data.dim() - 2)
        self._layout = TransposeLayout(groups, rows, cols, strides.group, strides.row)
        self._shape = transposed_shape(data)
        super().__init__(checks.same_device({"data": data}), transpose_bytes)

    def run(self, data: Tensor) -> Tensor:
        out = torch.empty(self._shape, dtype=checks.FP8, device=self._device)
        if out.numel():
            checks.placed({"data": data}, self._device)
            (self._compute or self._prepare())(data, out)
        return out

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        launch = shared_launch(TransposeLaunch, gpu, self._layout)
        return lambda data, out: launch.start(stream(), data.data_ptr(), out.data_ptr())
