"""The eager path of `quantize` and `dequantize`, prepared as a GEMM's is."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dg_aot.backends import prepared
from dg_aot.backends.protocol import Quantized
from dg_aot.backends.runner import runner_for
from dg_aot.backends.strides import FLOAT_TYPES, shape_of, strides_of
from dg_aot.errors import InputValueError
from dg_aot.ops import checks
from dg_aot.plan.problem import MAX_SIZE
from dg_aot.plan.sizes import SCALE_BLOCK, round_up
from dg_aot.runtime.quantize import Conversion, QuantizeLayout

_calls = prepared.calls
_SCALE_ROWS_MULTIPLE = 4  # 16 bytes, which DeepGEMM and cuBLASLt also ask of a column of scales


def empty_quantized(x: Tensor, block_rows: int, gated: bool) -> Quantized:
    """On a GPU a GEMM reads 1×128 scales fastest with all rows of a K block side by side."""
    shape = (*x.shape[:-1], x.shape[-1] // 2 if gated else x.shape[-1])
    data = x.new_empty(shape, dtype=checks.FP8)
    scales = checks.scale_shape(shape, block_rows)
    if block_rows > 1 or x.device.type != "cuda":
        return Quantized(data, x.new_empty(scales, dtype=torch.float32))
    rows = shape[:-1]
    strides = [math.prod(rows[dim + 1 :]) for dim in range(len(rows))]
    strides.append(round_up(math.prod(rows), _SCALE_ROWS_MULTIPLE))
    return Quantized(data, x.new_empty_strided(scales, strides, dtype=torch.float32))


def narrow(x: Any, block_rows: int, pow2_scales: bool, gated: bool) -> Quantized:
    key: Any
    call: _QuantizeCall | None
    try:
        key = (block_rows, pow2_scales, gated, x.shape, x.stride(), x.dtype, x.device)
        call = _calls.get(key)
    except (AttributeError, TypeError, RuntimeError):
        key = call = None
    if call is None:
        call = _QuantizeCall(checks.tensor("x", x, FLOAT_TYPES), block_rows, pow2_scales, gated)
        if key is not None:
            prepared.remember(key, call)
    return call.run(x)


class _QuantizeCall:
    def __init__(self, x: Tensor, block_rows: int, pow2_scales: bool, gated: bool) -> None:
        _check_shape("x", x, block_rows)
        if gated and x.shape[-1] % 2:
            raise InputValueError(
                f"x has shape {list(x.shape)}, but its last dimension must be even: the gate's "
                "half, then the other"
            )
        runner = runner_for(x.device)
        q = empty_quantized(x, block_rows, gated)
        self._device, self._shape = x.device, tuple(q.data.shape)
        self._scale_shape, self._scale_strides = tuple(q.scale.shape), q.scale.stride()
        self._run = None
        if x.numel():
            kind = Conversion.ROWS if block_rows == 1 else Conversion.SQUARES
            kind = Conversion.GATED if gated else kind
            layout = _layout(kind, x, q, block_rows, pow2_scales)
            self._copies = layout is None
            layout = layout or _layout(kind, x.contiguous(), q, block_rows, pow2_scales)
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
        return Quantized(data, scale)


def widen(given: object, dtype: object) -> Tensor:
    q = checks.pair("q", given)
    device = checks.same_device({"q.data": q.data, "q.scale": q.scale})
    runner = runner_for(device)
    _check_shape("q.data", q.data, 1)
    forms = {checks.scale_shape(q.data.shape, rows): rows for rows in (SCALE_BLOCK, 1)}
    if q.scale.shape not in forms:
        raise InputValueError(
            f"q.scale has shape {list(q.scale.shape)}, but data of shape {list(q.data.shape)} "
            f"needs {' or '.join(str(list(form)) for form in forms)}"
        )
    out = q.data.new_empty(q.data.shape, dtype=checks.dtype("dtype", dtype, FLOAT_TYPES))
    if not out.numel():
        return out
    for name, tensor in zip(("q.data", "q.scale"), q, strict=True):
        if not tensor.data_ptr() and device.type in checks.ADDRESSED_DEVICES:
            raise checks.no_memory(name, tensor)
    block_rows = forms[q.scale.shape]
    layout = _layout(Conversion.DEQUANTIZE, out, q, block_rows, False)
    if layout is None:
        return widen((q.data.contiguous(), q.scale.contiguous()), dtype)
    runner.prepare_conversion(layout, device)(out, *q)
    return out


def _check_shape(name: str, x: Tensor, block_rows: int) -> None:
    dims = "..., K" if block_rows == 1 else "..., N, K"
    if x.dim() < dims.count(","):
        raise InputValueError(f"{name} has shape {list(x.shape)}, but must be [{dims}]")
    if x.shape[-1] > MAX_SIZE:
        raise InputValueError(
            f"{name} has shape {list(x.shape)}, but K can be at most {MAX_SIZE}; reshape it"
        )


def _layout(
    conversion: Conversion, wide: Tensor, q: Quantized, block_rows: int, pow2_scales: bool
) -> QuantizeLayout | None:
    """Takes the fewest groups that the strides allow. None if no split into groups does."""
    most = max(wide.dim() - 2, 0)
    for group_dims in range(most + 1) if block_rows == 1 else (most,):
        wide_strides, narrow_strides, scale_strides = (
            strides_of(tensor, group_dims) for tensor in (wide, *q)
        )
        if wide_strides and narrow_strides and scale_strides:
            return QuantizeLayout(
                conversion,
                shape_of(q.data, group_dims),
                *(wide_strides, narrow_strides, scale_strides),
                FLOAT_TYPES[wide.dtype],
                block_rows,
                pow2_scales,
            )
    return None
