"""The eager paths of what a backward pass does between its GEMMs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dg_aot.backends.protocol import Quantized
from dg_aot.backends.runner import runner_for
from dg_aot.backends.strides import FLOAT_TYPES, shape_of, strides_of
from dg_aot.errors import InputValueError
from dg_aot.families.gate import Gate
from dg_aot.families.gemm.problem import K_MULTIPLE, MAX_GROUPS, MAX_SIZE
from dg_aot.families.operands import Strides
from dg_aot.families.quantize.launch import QuantizeLayout
from dg_aot.families.quantize.spec import Conversion
from dg_aot.families.recipe import SCALE_BLOCK, TOKEN_BLOCK, Block, token_scale_stride
from dg_aot.families.training.launch import BothWaysLayout
from dg_aot.ops import checks
from dg_aot.ops.forms import prepared_call
from dg_aot.ops.new_quantized import new_quantized, new_scales
from dg_aot.sizes import ceil_div, round_up


def empty_both(
    x: Tensor, index: Tensor | None, block: Block, straight: bool, ends: Tensor | None = None
) -> list[Tensor]:
    """The values and the scales of both results. Unless `straight`, the first has no rows."""
    *groups, rows, cols = x.shape
    rows = rows if index is None else index.shape[0]
    first = new_quantized(x, (*groups, rows if straight else 0, cols), block)
    step, shape = round_up(rows, K_MULTIPLE), (*groups, cols, rows)
    data = x.new_empty((*groups, cols, step), dtype=checks.FP8)[..., :rows]
    if ends is None:
        return [*first, data, new_scales(x, shape, block)]
    # The third dimension keeps any other operation from taking these for a block's scales.
    columns = ceil_div(rows, SCALE_BLOCK) + ends.shape[0] - 1
    strides = 1, token_scale_stride(cols), 1
    return [*first, data, x.new_empty_strided((cols, columns, 1), strides, dtype=torch.float32)]


def check_both(x: Any, block: Block, ends: Any) -> None:
    """What must hold before the results' shapes can be worked out."""
    checks.shaped("x", checks.tensor("x", x, FLOAT_TYPES), "MK", "GMK")
    if ends is None:
        return
    entries = checks.shaped(
        "offsets", checks.tensor("offsets", ends, checks.INDEX_TYPES), "G"
    ).shape[0]
    if x.dim() != 2 or block != TOKEN_BLOCK:
        raise InputValueError(
            f"x has shape {list(x.shape)} and block is {block}, but offsets need x[M, K] and "
            f"{TOKEN_BLOCK}"
        )
    if not 1 <= entries <= MAX_GROUPS + 1:
        raise InputValueError(f"offsets has {entries} groups, but needs from 1 to {MAX_GROUPS}")


def both_eagerly(
    x: Any, index: Any, block: Block, pow2_scales: bool, straight: bool, ends: Any = None
) -> tuple[Quantized, Quantized]:
    """With an `index`, the rows are `x[index]`, and zeros where that is out of range."""
    results = prepared_call(_BothCall, (block, pow2_scales, straight), x, index, ends)
    return Quantized(*results[:2]), Quantized(*results[2:])


class _BothCall:
    lasting = True

    def __init__(
        self, block: Block, pow2_scales: bool, straight: bool, x: Any, index: Any, ends: Any
    ) -> None:
        check_both(x, block, ends)
        if index is not None:
            checks.shaped("index", checks.tensor("index", index, (torch.int64,)), "M")
            checks.shaped("x", x, ("M", "K") if len(x) or not len(index) else (1, "K"))
        self._device = checks.same_device({"x": x, "index": index, "offsets": ends})
        results, dims = empty_both(x, index, block, straight, ends), x.dim() - 2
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
        layout = BothWaysLayout(plain, strides[3], strides[4], x.shape[-2], straight)
        if ends is not None:
            by_groups = Strides(0, *results[3].stride()[:2])
            layout = layout._replace(
                turned_scale=by_groups, entries=len(ends), end_bytes=ends.itemsize
            )
        self._run = runner_for(self._device).prepare_both_ways(layout, self._device)
        self._forms = [(tuple(t.shape), t.stride(), t.dtype) for t in results]
        self._rows, self._padded_rows = rows, round_up(rows, K_MULTIPLE)
        self._forms[2] = (*results[2].shape[:-1], self._padded_rows), *self._forms[2][1:]

    def run(self, x: Tensor, index: Tensor | None, ends: Tensor | None) -> list[Tensor]:
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            for shape, strides, dtype in self._forms
        ]
        if self._rows != self._padded_rows:
            results[2] = results[2][..., : self._rows]
        if results[2].numel():
            checks.placed({"x": x, "index": index, "offsets": ends}, self._device)
            index, ends = (None if given is None else given.contiguous() for given in (index, ends))
            self._run(x, index, ends, *results)
        else:
            results[3].fill_(1)
        return results


def empty_gate_gradient(wide: Tensor, of_gated: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(like.shape) for like in (wide, of_gated, shares))


def gate_gradient_eagerly(
    wide: Tensor, of_gated: Tensor, shares: Tensor, count: Tensor, gate: Gate
) -> tuple[Tensor, ...]:
    """For `shares * gate(wide)`, whose gradient is `of_gated`: that of `wide`, the value itself,
    and the gradient of `shares`. Rows from `count` on give zeros."""
    return prepared_call(_GateGradientCall, (gate,), wide, of_gated, shares, count)  # type: ignore[no-any-return]


class _GateGradientCall:
    lasting = True

    def __init__(self, gate: Gate, wide: Any, of_gated: Any, shares: Any, count: Any) -> None:
        rows, cols = checks.shaped("of_gated", of_gated, "MI").shape
        inputs = {"wide": wide, "of_gated": of_gated, "shares": shares, "count": count}
        forms = (rows, 2 * cols), (rows, cols), (rows,), ()
        dtypes = torch.bfloat16, torch.bfloat16, torch.float32, torch.int64
        for (name, value), shape, dtype in zip(inputs.items(), forms, dtypes, strict=True):
            checks.shaped(name, checks.tensor(name, value, (dtype,)), shape)
        self._device = checks.same_device(inputs)
        if cols % K_MULTIPLE or not (wide.is_contiguous() and of_gated.is_contiguous()):
            raise InputValueError(
                f"the rows must be contiguous, and a multiple of {K_MULTIPLE} wide"
            )
        self._run = runner_for(self._device).prepare_gate_gradient(gate, self._device)

    def run(
        self, wide: Tensor, of_gated: Tensor, shares: Tensor, count: Tensor
    ) -> tuple[Tensor, ...]:
        results = empty_gate_gradient(wide, of_gated, shares)
        if len(wide):
            aligned = {"wide": wide.view(checks.FP8), "of_gated": of_gated.view(checks.FP8)}
            checks.placed(aligned, self._device)
            self._run(wide, of_gated, shares.contiguous(), count, *results)
        return results
