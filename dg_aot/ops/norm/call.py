"""The prepared call of `rms_norm_quantize`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch import checks
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.call import Call, Run, addresses
from dg_aot.dispatch.operands import FLOAT_TYPES, FP8, new_scales, strides_of
from dg_aot.dispatch.rows import LOAD_BYTES, Rows, finite
from dg_aot.errors import InputValueError
from dg_aot.formats import NARROW_BLOCK, PER_ROW, TOKEN_BLOCK, Block
from dg_aot.matmul.problem import MAX_SIZE
from dg_aot.matmul.schedule import DRAM_BOUND_BYTES, DRAM_BOUND_ROWS
from dg_aot.ops.norm.launch import NormLayout, norm_launch
from dg_aot.ops.norm.reference import normalize
from dg_aot.ops.norm.spec import MOST_COLS, VECTOR, Scales
from dg_aot.ops.quantize.launch import Prefetch

BLOCKS: dict[Scales, Block] = {
    Scales.BLOCKS: TOKEN_BLOCK,
    Scales.NARROW_BLOCKS: (1, NARROW_BLOCK),
    Scales.ROWS: PER_ROW,
}

Results = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
"""The FP8 values, their scales unless those were given, the floats, and the sum."""


def empty_results(x: Tensor, has_residual: bool, scales: Scales, wants_floats: bool) -> Results:
    return (
        None if scales is Scales.NONE else x.new_empty(x.shape, dtype=FP8),
        new_scales(x, x.shape, BLOCKS[scales]) if scales in BLOCKS else None,
        x.new_empty(x.shape) if wants_floats else None,
        x.new_empty(x.shape) if has_residual else None,
    )


def _check(x: Any, weight: Any, residual: Any, given: Any, next_weights: Any) -> torch.device:
    checks.tensor("x", x, FLOAT_TYPES)
    if not x.dim() or x.shape[-1] % VECTOR or not 0 < x.shape[-1] <= MOST_COLS:
        raise InputValueError(
            f"x has shape {list(x.shape)}, but must be [..., K], where K is a multiple of "
            f"{VECTOR} up to {MOST_COLS}"
        )
    if math.prod(x.shape[:-1]) > MAX_SIZE:
        raise InputValueError(f"x has shape {list(x.shape)}; pass at most {MAX_SIZE} rows at once")
    checks.shaped("weight", checks.tensor("weight", weight, FLOAT_TYPES), x.shape[-1:])
    if residual is not None:
        checks.shaped(
            "residual", checks.tensor("residual", residual, (x.dtype,), ", as x"), x.shape
        )
    if given is not None:
        checks.shaped("scale", checks.tensor("scale", given, (torch.float32,)), ())
    named = {"x": x, "weight": weight, "residual": residual, "scale": given}
    return checks.same_device(named | {"prefetch": next_weights})


def _prefetch_of(weights: Tensor | None, rows: int, k: int) -> Prefetch | None:
    """Packed weights count as rows of K bytes too."""
    if weights is None or rows > DRAM_BOUND_ROWS or k % LOAD_BYTES:
        return None
    if weights.nbytes < DRAM_BOUND_BYTES:
        return None
    if weights.is_contiguous():
        return Prefetch.of_weights(weights.nbytes // k, k, k)
    is_padded = weights.shape[1:] == (k,) and weights.stride(1) == weights.itemsize == 1
    if is_padded and weights.stride(0) % LOAD_BYTES == 0:
        return Prefetch.of_weights(len(weights), k, weights.stride(0))
    return None


class NormCall(Call):
    def __init__(
        self,
        eps: float,
        weight_offset: float,
        scales: Scales,
        pow2_scales: bool,
        wants_floats: bool,
        *operands: Any,
    ) -> None:
        device, (x, weight, residual, _, next_weights) = _check(*operands), operands
        self._x, self._weight = Rows("x", x), Rows("weight", weight)
        self._residual = self._x if residual is None else Rows("residual", residual)
        self._shape, self._wants_floats = tuple(x.shape), wants_floats
        self._quantizes, self._scale_form, scale_strides = scales is not Scales.NONE, None, (0, 0)
        if scales in BLOCKS:
            scale = new_scales(x, x.shape, BLOCKS[scales])
            self._scale_form = tuple(scale.shape), scale.stride()
            strides = strides_of(scale, 0)
            assert strides is not None
            scale_strides = strides.row, strides.col
        rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
        self._layout = NormLayout(
            *(rows, cols, self._x.stride, self._residual.stride, scale_strides),
            *(FLOAT_TYPES[x.dtype], FLOAT_TYPES[weight.dtype], scales, pow2_scales),
            *(finite("eps", eps, 0), finite("weight_offset", weight_offset)),
            _prefetch_of(next_weights, rows, cols),
        )
        super().__init__(device, normalize, self._layout)

    def run(
        self,
        x: Tensor,
        weight: Tensor,
        residual: Tensor | None,
        given: Tensor | None,
        next_weights: Tensor | None,
    ) -> Results:
        shape, device = self._shape, self._device
        fp8 = torch.empty(*shape, dtype=FP8, device=device) if self._quantizes else None
        scale = None
        if self._scale_form:
            scale = torch.empty_strided(*self._scale_form, dtype=torch.float32, device=device)
        floats = x.new_empty(*shape) if self._wants_floats else None
        total = None if residual is None else x.new_empty(*shape)
        if self._layout.rows:
            if given is not None:
                checks.placed({"scale": given}, device)
            if not self._layout.prefetch:
                next_weights = None
            elif next_weights is not None:
                checks.placed({"prefetch.data": next_weights}, device)
            (self._compute or self._prepare())(
                self._x.readable(x),
                None if residual is None else self._residual.readable(residual),
                self._weight.readable(weight),
                *(total, floats, fp8, scale if given is None else given, next_weights),
            )
        return fp8, scale, floats, total

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        layout, launch = self._layout, norm_launch(gpu, self._layout)
        return lambda *tensors: launch.start(layout, stream(), *addresses(tensors))
