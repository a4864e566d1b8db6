"""`rms_norm_quantize`, and its torch operator."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES, Quantized, as_fp32
from dg_aot.dispatch.operators import define, is_traced, operators
from dg_aot.dispatch.prepared import prepared_call
from dg_aot.dispatch.rows import finite
from dg_aot.dispatch.weights import Weights, to_operator
from dg_aot.errors import InputValueError
from dg_aot.formats import PER_TENSOR, Block, checked_block
from dg_aot.ops.norm.call import BLOCKS, NormCall, Results, empty_results
from dg_aot.ops.norm.spec import Scales
from dg_aot.ops.quantize.op import given_scale, quantize

_SCALES = {block: scales for scales, block in BLOCKS.items()} | {PER_TENSOR: Scales.NONE}
_BLOCKS = tuple(_SCALES)
_NAMES = {scales: scales.name.lower() for scales in Scales}


class Normalized(NamedTuple):
    """The results of `rms_norm_quantize`. What was not asked for is None."""

    quantized: Quantized | None
    floats: Tensor | None
    residual: Tensor | None


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    block: Block | None = (1, 128),
    pow2_scales: bool = False,
    scale: Tensor | float | None = None,
    floats: bool = False,
    prefetch: Weights | None = None,
) -> Normalized:
    """`quantize(h * rsqrt(mean(h²) + eps) * (weight + weight_offset))`, where `h = x + residual`.

    `x` is `[..., K]` and `weight` is `[K]`. Gemma and Qwen3.5 have a `weight_offset` of 1. `block`,
    `pow2_scales` and `scale` are those of `quantize`, and a given `scale` is one number.

    It returns the quantised pair, the norm in x's type if `floats`, and `h` if there is a residual.
    With `block=None` nothing is quantised, and the floats are always returned. `prefetch` names the
    weights of the GEMM that follows, and changes no result.
    """
    block = None if block is None else checked_block(block, _BLOCKS)
    scales, pow2, given = _SCALES[block] if block else Scales.NONE, bool(pow2_scales), None
    if scale is not None:
        if block is None or (isinstance(scale, Tensor) and scale.numel() != 1):
            raise InputValueError("a given scale must be one number, and needs a block")
        scale = given_scale(checks.tensor("x", x, FLOAT_TYPES), PER_TENSOR, pow2, scale)
        scales, given = Scales.GIVEN, _one_number(scale)
    wants_floats = bool(floats) or scales is Scales.NONE
    next_weights = None if prefetch is None else to_operator("prefetch", prefetch)[0][0]
    operands = x, weight, residual, given, next_weights
    if is_traced():
        for name, value in ("x", x), ("weight", weight):
            checks.tensor(name, value, FLOAT_TYPES)
        if residual is not None:
            checks.tensor("residual", residual, FLOAT_TYPES)
        eps, offset = finite("eps", eps, 0), finite("weight_offset", weight_offset)
        results = operators.rms_norm_quantize(
            *operands, eps, offset, _NAMES[scales], pow2, wants_floats
        )
    else:
        options = eps, weight_offset, scales, pow2, wants_floats
        results = prepared_call(NormCall, options, *operands)
    (data, found, normed, total), quantized = results, None
    if scales is not Scales.NONE:
        quantized = Quantized(data, found if scale is None else scale)
    elif block:  # a whole matrix's maximum needs a pass of its own
        quantized = quantize(normed, block, pow2_scales=pow2)
    return Normalized(
        quantized, normed if floats or not block else None, None if residual is None else total
    )


def _one_number(scale: Tensor) -> Tensor:
    """The value of a scale that is one number, expanded over any matrices that x has."""
    return as_fp32(scale[(0,) * scale.dim()]) if scale.numel() else scale.new_ones(()).float()


def _scales_named(name: str, given: Tensor | None) -> Scales:
    scales = Scales.__members__.get(name.upper())
    if scales is None or (scales is Scales.GIVEN) != (given is not None):
        raise InputValueError(
            f"scales is {name!r}, but must be one of {', '.join(_NAMES.values())}, and 'given' "
            "just where there is a scale"
        )
    return scales


def _filled(x: Tensor, results: Results) -> tuple[Tensor, ...]:
    """An operator returns a tensor with no values in place of None."""
    return tuple(x.new_empty(0) if result is None else result for result in results)


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    operands, (eps, offset, name, pow2, floats) = arguments[:5], arguments[5:]
    options = eps, offset, _scales_named(name, operands[3]), pow2, floats
    return _filled(operands[0], prepared_call(NormCall, options, *operands))


def _fake(x: Tensor, _: Tensor, residual: Any, given: Any, *rest: Any) -> tuple[Tensor, ...]:
    name, _pow2, floats = rest[-3:]
    return _filled(x, empty_results(x, residual is not None, _scales_named(name, given), floats))


define(
    "rms_norm_quantize(Tensor x, Tensor weight, Tensor? residual, Tensor? scale, Tensor? prefetch, "
    "float eps, float weight_offset, str scales, bool pow2_scales, bool floats) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _real,
    _fake,
)
