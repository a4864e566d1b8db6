"""Registers `torch.ops.dg_aot.*`, which traced programs call in place of the public functions.

Exported programs store these schemas. A GEMM has two: one returns a new tensor, and the one named
`_out` writes into its argument. Operands are checked when the real operator runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dg_aot.ops.conversion_call import empty_quantized, narrow, widen
from dg_aot.ops.gemm_call import multiply

_OPERANDS = "Tensor a, Tensor a_scale, Tensor b, Tensor b_scale"
_ROUTINGS = {
    "batched": "",
    "grouped": ", Tensor offsets",
    "contiguous": ", Tensor m_indices",
    "masked": ", Tensor masked_m, SymInt expected_m",
}

_library = torch.library.Library("dg_aot", "DEF")


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    # Without the tag torch.compile may pass operands in strides of its own choosing.
    tag = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    name = _library.define(schema, tags=(tag, torch.Tag.pt2_compliant_tag))
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, _without_gradient(getattr(torch.ops.dg_aot, name).default), "Autograd")
    torch.library.register_fake(f"dg_aot::{name}", fake, lib=_library)


def _without_gradient(operator: Callable[..., Any]) -> Callable[..., Any]:
    """As in eager calls, results do not require a gradient."""

    def call(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    return call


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
    lambda x, block_rows, pow2_scales: tuple(narrow(x, block_rows, pow2_scales, False)),
    lambda x, block_rows, pow2_scales: tuple(empty_quantized(x, block_rows, False)),
)
_define(
    "silu_mul_quantize(Tensor x, bool pow2_scales) -> (Tensor, Tensor)",
    lambda x, pow2_scales: tuple(narrow(x, 1, pow2_scales, True)),
    lambda x, pow2_scales: tuple(empty_quantized(x, 1, True)),
)
_define(
    "dequantize(Tensor data, Tensor scale, ScalarType dtype) -> Tensor",
    lambda data, scale, dtype: widen((data, scale), dtype),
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
for _op, _schema in _ROUTINGS.items():
    _define_grouped(_op, _schema)

operators = torch.ops.dg_aot
