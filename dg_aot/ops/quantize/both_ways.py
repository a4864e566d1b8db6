"""The prepared call of `quantize_both`, which also serves `quantize` of a transposed view."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch import checks
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.call import Call, Run, addresses
from dg_aot.dispatch.operands import (
    FLOAT_TYPES,
    Quantized,
    new_quantized,
    new_scales,
    shape_of,
    strides_of,
)
from dg_aot.dispatch.prepared import prepared_call
from dg_aot.errors import InputValueError
from dg_aot.formats import Block
from dg_aot.kernel.launch import shared_launch
from dg_aot.matmul.problem import K_MULTIPLE, MAX_SIZE
from dg_aot.ops.quantize.launch import BothWaysLaunch, BothWaysLayout, QuantizeLayout
from dg_aot.ops.quantize.reference import quantize_both_ways
from dg_aot.ops.quantize.spec import Conversion
from dg_aot.sizes import round_up


def empty_both(x: Tensor, index: Tensor | None, block: Block, straight: bool) -> list[Tensor]:
    """The values and the scales of both results. Unless `straight`, the first has no rows."""
    *groups, rows, cols = x.shape
    rows = rows if index is None else index.shape[0]
    first = new_quantized(x, (*groups, rows if straight else 0, cols), block)
    step, shape = round_up(rows, K_MULTIPLE), (*groups, cols, rows)
    data = x.new_empty((*groups, cols, step), dtype=checks.FP8)[..., :rows]
    return [*first, data, new_scales(x, shape, block)]


def both_eagerly(
    x: Any, index: Any, block: Block, pow2_scales: bool, straight: bool
) -> tuple[Quantized, Quantized]:
    """With an `index`, the rows are `x[index]`, and zeros where that is out of range."""
    results = prepared_call(_BothCall, (block, pow2_scales, straight), x, index)
    return Quantized(*results[:2]), Quantized(*results[2:])


class _BothCall(Call):
    def __init__(self, block: Block, pow2_scales: bool, straight: bool, x: Any, index: Any) -> None:
        checks.shaped("x", checks.tensor("x", x, FLOAT_TYPES), "MK", "GMK")
        if index is not None:
            checks.shaped("index", checks.tensor("index", index, (torch.int64,)), "M")
            checks.shaped("x", x, ("M", "K") if len(x) or not len(index) else (1, "K"))
        device = checks.same_device({"x": x, "index": index})
        results, dims = empty_both(x, index, block, straight), x.dim() - 2
        groups, cols, rows = shape_of(results[2], dims)
        if max(x.shape[-2], rows, cols) > MAX_SIZE:
            raise InputValueError(f"x has shape {list(x.shape)}, but no side may pass {MAX_SIZE}")
        strides: list[Any] = [strides_of(tensor, dims) for tensor in (x, *results)]
        options = FLOAT_TYPES[x.dtype], block, pow2_scales
        if not straight:  # so that only x decides whether vectors are aligned
            strides[1] = strides[0]
        sizes = groups, rows, cols
        plain = QuantizeLayout(
            Conversion.BLOCKS, sizes, strides[0], strides[1], strides[2], *options
        )
        self._layout = BothWaysLayout(plain, strides[3], strides[4], x.shape[-2], straight)
        super().__init__(device, quantize_both_ways, self._layout)
        self._forms = [(tuple(t.shape), t.stride(), t.dtype) for t in results]
        self._rows, self._padded_rows = rows, round_up(rows, K_MULTIPLE)
        self._forms[2] = (*results[2].shape[:-1], self._padded_rows), *self._forms[2][1:]

    def run(self, x: Tensor, index: Tensor | None) -> list[Tensor]:
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            for shape, strides, dtype in self._forms
        ]
        if self._rows != self._padded_rows:
            results[2] = results[2][..., : self._rows]
        if results[2].numel():
            checks.placed({"x": x, "index": index}, self._device)
            index = None if index is None else index.contiguous()
            (self._compute or self._prepare())(x, index, *results)
        return results

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        launch = shared_launch(BothWaysLaunch, gpu, self._layout)

        def run(x: Tensor, index: Tensor | None, *results: Tensor) -> None:
            at_index = 0 if index is None else index.data_ptr()
            launch.start(stream(), at_index, x.data_ptr(), *addresses(results))

        return run
