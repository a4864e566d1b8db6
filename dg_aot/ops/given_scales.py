"""The eager conversions that read their scales: `dequantize`, and `quantize(scale=)`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dg_aot.backends.protocol import Quantized
from dg_aot.backends.runner import runner_for
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.errors import InputValueError
from dg_aot.formats import BLOCKS, PER_ROW, PER_TENSOR, block_of, scale_shape
from dg_aot.ops.conversion_layout import check_shape, conversion_layout
from dg_aot.ops.quantize.spec import Conversion
from dg_aot.recent import calls


def dequantize_eagerly(q: Any, dtype: Any) -> Tensor:
    key: Any
    call: _Call | None
    try:
        data, scale = q
        call = calls.get(key := _key(data, scale, dtype))
    except (AttributeError, TypeError, ValueError, RuntimeError):
        key = call = None
    if call is None:
        data, scale = checks.pair("q", q)
        call = _Call(("q.data", "q.scale"), data, scale, checks.dtype("dtype", dtype, FLOAT_TYPES))
        if key is not None:
            calls.remember(key, call)
    return call.run(data, scale)


def divide_eagerly(x: Tensor, scale: Tensor) -> Tensor:
    """The FP8 values alone."""
    key = _key(x, scale, None)
    call = calls.get(key) or calls.remember(key, _Call(("x", "scale"), x, scale, checks.FP8))
    return call.run(x, scale)


def _key(values: Any, scale: Any, dtype: object) -> tuple[object, ...]:
    return (
        dtype, values.shape, values.stride(), values.dtype, values.device,
        scale.shape, scale.stride(), scale.dtype, scale.device,
    )  # fmt: skip


class _Call:
    def __init__(
        self, names: tuple[str, str], values: Tensor, scale: Tensor, dtype: torch.dtype
    ) -> None:
        self._device = checks.same_device(dict(zip(names, (values, scale), strict=True)))
        self._names, self._shape, self._dtype = names, values.shape, dtype
        runner = runner_for(self._device)
        check_shape(names[0], values, PER_ROW)
        if not (block := block_of(values.shape, scale.shape, BLOCKS)):
            forms = dict.fromkeys(str(list(scale_shape(values.shape, each))) for each in BLOCKS)
            raise InputValueError(
                f"{names[1]} has shape {list(scale.shape)}, but data of shape "
                f"{list(values.shape)} needs {' or '.join(forms)}"
            )
        self._spread = scale_shape(values.shape, PER_ROW) if block == PER_TENSOR else None
        self._block, self._run = PER_ROW if self._spread else block, None
        if values.numel():
            out = torch.empty(self._shape, dtype=dtype, device="meta")
            kind = Conversion.GIVEN if dtype == checks.FP8 else Conversion.DEQUANTIZE
            for self._copies in False, True:
                floats, *q = self._operands(out, values, scale)
                if layout := conversion_layout(kind, floats, Quantized(*q), self._block, False):
                    self._run = runner.prepare_conversion(layout, self._device)
                    break

    def _operands(self, out: Tensor, values: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        if self._spread:
            scale = (scale.view(()) if scale.numel() == 1 else scale).expand(self._spread)
        if self._copies:
            values, scale = values.contiguous(), scale.contiguous()
        return (values, out, scale) if self._dtype == checks.FP8 else (out, values, scale)

    def run(self, values: Tensor, scale: Tensor) -> Tensor:
        out = torch.empty(*self._shape, dtype=self._dtype, device=self._device)
        if self._run is not None:
            for name, tensor in zip(self._names, (values, scale), strict=True):
                if not tensor.data_ptr() and self._device.type in checks.ADDRESSED_DEVICES:
                    raise checks.no_memory(name, tensor)
            self._run(*self._operands(out, values, scale))
        return out
