"""Registers `torch.ops.dg_aot.*`, which traced programs call in place of the public functions.

Exported programs store these schemas. A GEMM has two: one returns a new tensor, and the one named
`_out` writes into its argument. Operands are checked when the real operator runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dg_aot.backends.strides import FLOAT_TYPES
from dg_aot.families.gemm.row_layouts import ROW_LAYOUTS
from dg_aot.families.recipe import BLOCKS, SCALE_BLOCK, Block, checked_block
from dg_aot.ops import checks
from dg_aot.ops.gated_call import gated_eagerly
from dg_aot.ops.gemm_call import multiply
from dg_aot.ops.given_scales import dequantize_eagerly, divide_eagerly
from dg_aot.ops.indexer_call import logits_eagerly
from dg_aot.ops.indexer_checks import LogitsOptions
from dg_aot.ops.moe_call import moe_eagerly
from dg_aot.ops.moe_checks import result_dtype
from dg_aot.ops.new_quantized import new_quantized
from dg_aot.ops.prenorm_call import prenorm_eagerly
from dg_aot.ops.quantize_call import empty_quantized, quantize_eagerly
from dg_aot.ops.training_call import (
    both_eagerly,
    empty_both,
    empty_gate_gradient,
    gate_gradient_eagerly,
)
from dg_aot.ops.wgrad_call import K_GROUPED

_OPERANDS = "Tensor a, Tensor a_scale, Tensor b, Tensor b_scale"
_GATE = "str activation, float limit, bool pow2_scales"
_MOE_OPERANDS = (
    "Tensor x, Tensor? x_scale, Tensor gate_up, Tensor gate_up_scale, Tensor down, "
    f"Tensor down_scale, Tensor top_k_index, Tensor top_k_weights, {_GATE}"
)

_library = torch.library.Library("dg_aot", "DEF")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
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


def _gated_gemm(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *options: Any) -> Any:
    return tuple(gated_eagerly((a, a_scale), (b, b_scale), checks.gate(*options[:2]), options[2]))


def _moe(out: Tensor | None, x: Tensor, x_scale: Tensor | None, *rest: Any) -> Tensor:
    gate_up, down, (index, weights, activation, limit, pow2_scales) = rest[:2], rest[2:4], rest[4:]
    tokens, gate = x if x_scale is None else (x, x_scale), checks.gate(activation, limit)
    return moe_eagerly(tokens, gate_up, down, index, weights, out, gate, pow2_scales)


def _k_grouped_out(out: Tensor, *rest: Any) -> None:
    multiply(K_GROUPED, rest[:2], rest[2:4], out, None, None, rest[5], rest[4])


def _quantize_both(
    x: Tensor, index: Any, rows: int, pow2: bool, straight: bool, ends: Any = None
) -> Any:
    first, second = both_eagerly(x, index, _block(rows, SCALE_BLOCK), pow2, straight, ends)
    return *first, *second


def _logits(out: Tensor, q: Tensor, *rest: Any) -> None:
    *keys, weights, places, ends, max_length, clean = rest
    is_paged, options = len(keys) == 1, LogitsOptions(clean, max_length)
    logits_eagerly(is_paged, options, q, keys[0] if is_paged else keys, weights, places, ends, out)


def _define_grouped(op: str, routing_schema: str) -> None:
    def new(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *routing: Any) -> Tensor:
        return multiply(op, (a, a_scale), (b, b_scale), None, None, None, False, *routing)

    def into(
        out: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *routing: Any
    ) -> None:
        multiply(op, (a, a_scale), (b, b_scale), out, None, None, False, *routing)

    operands = _OPERANDS + routing_schema
    define(f"{op}_gemm({operands}) -> Tensor", new, lambda a, _, b, *rest: _new_out(a, b))
    define(f"{op}_gemm_out(Tensor(a!) out, {operands}) -> ()", into, _nothing)


def _block(rows: int, cols: int) -> Block:
    """In a schema, 0 stands for None."""
    return checked_block((rows or None, cols or None), BLOCKS)


define(
    "quantize(Tensor x, int block_rows, bool pow2_scales, int block_cols=128) -> (Tensor, Tensor)",
    lambda x, rows, pow2, cols=128: tuple(quantize_eagerly(x, _block(rows, cols), pow2, False)),
    lambda x, rows, pow2, cols=128: tuple(empty_quantized(x, _block(rows, cols), False)),
)
define(
    "silu_mul_quantize(Tensor x, bool pow2_scales, int block_cols=128) -> (Tensor, Tensor)",
    lambda x, pow2, cols=128: tuple(quantize_eagerly(x, _block(1, cols), pow2, True)),
    lambda x, pow2, cols=128: tuple(empty_quantized(x, _block(1, cols), True)),
)
define(
    "quantize_by(Tensor x, Tensor scale) -> Tensor",
    lambda x, scale: divide_eagerly(
        checks.tensor("x", x, FLOAT_TYPES), checks.tensor("scale", scale, checks.SCALE_TYPES)
    ),
    lambda x, scale: x.new_empty(x.shape, dtype=checks.FP8),
)
define(
    "dequantize(Tensor data, Tensor scale, ScalarType dtype) -> Tensor",
    lambda data, scale, dtype: dequantize_eagerly((data, scale), dtype),
    lambda data, scale, dtype: data.new_empty(data.shape, dtype=dtype),
)
define(
    f"gemm({_OPERANDS}, Tensor? bias, ScalarType out_dtype) -> Tensor",
    _gemm,
    lambda a, a_scale, b, b_scale, bias, dtype: _new_out(a, b, dtype),
)
define(
    f"gemm_out(Tensor(a!) out, {_OPERANDS}, Tensor? bias, bool accumulate) -> ()",
    _gemm_out,
    _nothing,
)
define(
    f"gated_gemm({_OPERANDS}, {_GATE}) -> (Tensor, Tensor)",
    _gated_gemm,
    lambda a, _, b, *rest: tuple(new_quantized(a, (*a.shape[:-1], b.shape[0] // 2))),
)
define(
    f"moe({_MOE_OPERANDS}) -> Tensor",
    lambda *arguments: _moe(None, *arguments),
    lambda x, *rest: x.new_empty(x.shape, dtype=result_dtype(x)),
)
define(
    f"moe_out(Tensor(a!) out, {_MOE_OPERANDS}) -> ()",
    lambda *arguments: _nothing(_moe(*arguments)),
    _nothing,
)
define(
    "mqa_logits_out(Tensor(a!) out, Tensor q, Tensor k, Tensor k_scale, Tensor weights, "
    "Tensor starts, Tensor ends, SymInt? max_length, bool clean) -> ()",
    _logits,
    _nothing,
)
define(
    "paged_mqa_logits_out(Tensor(a!) out, Tensor q, Tensor cache, Tensor weights, "
    "Tensor block_table, Tensor lengths, SymInt max_length, bool clean) -> ()",
    _logits,
    _nothing,
)
define(
    "prenorm_gemm_out(Tensor a, Tensor b, Tensor(a!) out, Tensor(b!) squares) -> ()",
    prenorm_eagerly,
    _nothing,
)
define(
    f"k_grouped_gemm_out(Tensor(a!) out, {_OPERANDS}, Tensor offsets, bool accumulate) -> ()",
    _k_grouped_out,
    _nothing,
)
define(
    "quantize_both(Tensor x, Tensor? index, int block_rows, bool pow2_scales, bool straight, "
    "Tensor? offsets=None) -> (Tensor, Tensor, Tensor, Tensor)",
    _quantize_both,
    lambda x, index, rows, _, straight, ends=None: tuple(
        empty_both(x, index, _block(rows, SCALE_BLOCK), straight, ends)
    ),
)
define(
    "gate_gradient(Tensor wide, Tensor of_gated, Tensor shares, Tensor count, str activation, "
    "float limit) -> (Tensor, Tensor, Tensor)",
    lambda wide, of_gated, shares, count, *gate: gate_gradient_eagerly(
        wide, of_gated, shares, count, checks.gate(*gate)
    ),
    lambda *given: empty_gate_gradient(*given[:3]),
)
for _rows in ROW_LAYOUTS.values():
    if not _rows.is_dense and not _rows.plain_op:
        _define_grouped(_rows.op, _rows.routing_schema)

operators = torch.ops.dg_aot
