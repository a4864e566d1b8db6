"""Registers `torch.ops.dg_aot.*`, which traced programs call in place of the public functions.

Exported programs store these schemas. A GEMM has two: one returns a new tensor, and the one named
`_out` writes into its argument. Operands are checked when the real operator runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dg_aot.families.gemm.row_layouts import ROW_LAYOUTS
from dg_aot.ops.gemm_call import multiply
from dg_aot.ops.quantize_call import dequantize_eagerly, empty_quantized, quantize_eagerly

_OPERANDS = "Tensor a, Tensor a_scale, Tensor b, Tensor b_scale"

_library = torch.library.Library("dg_aot", "DEF")


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    # Without the tag torch.compile may pass operands in strides of its own choosing.
    tag = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    name = _library.define(schema, tags=(tag, torch.Tag.pt2_compliant_tag))
    _library.impl(name, real, "CompositeExplicitAutograd")
    # As in eager calls, results do not require a gradient.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"dg_aot::{name}", fake, lib=_library)


def _new_out(a: Tensor, b: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=dtype)


def _nothing(*arguments: Any) -> None:
    return None


def _gemm(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Any, dtype: Any) -> Tensor:
    return multiply("gemm", (a, a_scale), (b, b_scale), None, dtype, bias)


def _gemm_out(
    out: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Any, accumulate: bool
) -> None:
    multiply("gemm", (a, a_scale), (b, b_scale), out, None, bias, accumulate)


def _define_grouped(op: str, routing_schema: str) -> None:
    def new(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *routing: Any) -> Tensor:
        return multiply(op, (a, a_scale), (b, b_scale), None, None, None, False, *routing)

    def into(
        out: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *routing: Any
    ) -> None:
        multiply(op, (a, a_scale), (b, b_scale), out, None, None, False, *routing)

    operands = _OPERANDS + routing_schema
    _define(f"{op}_gemm({operands}) -> Tensor", new, lambda a, _, b, *rest: _new_out(a, b))
    _define(f"{op}_gemm_out(Tensor(a!) out, {operands}) -> ()", into, _nothing)


_define(
    "quantize(Tensor x, int block_rows, bool pow2_scales) -> (Tensor, Tensor)",
    lambda x, block_rows, pow2_scales: tuple(quantize_eagerly(x, block_rows, pow2_scales, False)),
    lambda x, block_rows, pow2_scales: tuple(empty_quantized(x, block_rows, False)),
)
_define(
    "silu_mul_quantize(Tensor x, bool pow2_scales) -> (Tensor, Tensor)",
    lambda x, pow2_scales: tuple(quantize_eagerly(x, 1, pow2_scales, True)),
    lambda x, pow2_scales: tuple(empty_quantized(x, 1, True)),
)
_define(
    "dequantize(Tensor data, Tensor scale, ScalarType dtype) -> Tensor",
    lambda data, scale, dtype: dequantize_eagerly((data, scale), dtype),
    lambda data, scale, dtype: data.new_empty(data.shape, dtype=dtype),
)
_define(
    f"gemm({_OPERANDS}, Tensor? bias, ScalarType out_dtype) -> Tensor",
    _gemm,
    lambda a, a_scale, b, b_scale, bias, dtype: _new_out(a, b, dtype),
)
_define(
    f"gemm_out(Tensor(a!) out, {_OPERANDS}, Tensor? bias, bool accumulate) -> ()",
    _gemm_out,
    _nothing,
)
for _rows in ROW_LAYOUTS.values():
    if not _rows.is_dense:
        _define_grouped(_rows.op, _rows.routing_schema)

operators = torch.ops.dg_aot
