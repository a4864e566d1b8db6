"""The CPU's backend, and what the references share: plain torch, exact within a block, and slow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, silu

from dg_aot.activity import warn_once
from dg_aot.dispatch.backends import Backend
from dg_aot.dispatch.operands import Quantized, as_fp32
from dg_aot.formats import PLAIN_ACTIVATIONS, SCALE_BLOCK, TOKEN_BLOCK, Block, Format, Gate
from dg_aot.weights.pieces import codecs_of

_FP8_MAX = 448.0
_SMALLEST_SCALE = 2.0**-126
_MANTISSA = (1 << 23) - 1
_ROWS_AT_ONCE = 1024
_META = torch.device("meta")

Gemm = Callable[[Any, Quantized, Tensor, Tensor | None, bool], None]


class CpuBackend:
    _width: int | None = SCALE_BLOCK
    """The columns of a block. None is a whole row."""

    def quantize(self, x: Tensor, out: Quantized, block_rows: int, pow2_scales: bool) -> None:
        groups, rows, cols = x.shape
        width = self._width or cols
        padded = pad(x.float().abs(), (0, -cols % width, 0, -rows % block_rows))
        blocks = padded.reshape(groups, out.scale.shape[1], block_rows, -1, width)
        out.scale.copy_(scale_for(blocks.amax(dim=(2, 4)), pow2_scales))
        divide(x, out, (block_rows, width))

    def dequantize(self, q: Quantized, out: Tensor, block_rows: int) -> None:
        out.copy_(q.data.float() * _per_value(q, (block_rows, self._width)))

    def gemm(
        self, a: Quantized, b: Quantized, out: Tensor, bias: Tensor | None, accumulate: bool
    ) -> None:
        width, (n, k) = self._width or SCALE_BLOCK, b.data.shape
        blocks, a_scale = -(-k // width), as_fp32(a.scale).double()
        if 1 < a_scale.shape[1] < blocks:  # in `moe`, 128-wide tokens meet narrower weights
            a_scale = a_scale.repeat_interleave(SCALE_BLOCK // width, 1)[:, :blocks]
        a_scale, b_scale = a_scale.expand(-1, blocks), as_fp32(b.scale).double().expand(-1, blocks)
        if len(b_scale) < n:
            b_scale = b_scale.repeat_interleave(width, 0)[:n]
        for start in range(0, len(out), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            total = _product(a.data[rows], a_scale[rows], b.data, b_scale, width)
            if bias is not None:
                total += bias
            if accumulate:
                total += out[rows]
            out[rows] = total


def for_width(backend: Backend, width: int | None) -> Backend:
    """The backend for blocks of this width. Only the CPU's knows others than 128, on any device."""
    if width == SCALE_BLOCK:
        return backend
    warn_unless_reference(backend)
    reference = CpuBackend()
    reference._width = width
    return reference


def gemm_for(backend: Backend, format: Format) -> Gemm:
    """A backend's `gemm` for weights in this format, whose `b` is the tensors that kernels read.

    Its `a` may be `Tokens`, whose scale is None for floats. A format for floats widens FP8 ones.
    """
    # A backend is promised only 128×128 blocks.
    gemm = for_width(backend, format.weight_block[1]).gemm
    if not format.is_prepared:
        return lambda a, *rest: gemm(Quantized(*a), *rest)

    # Codecs whose values have one shape differ in nothing that a product depends on.
    codecs = codecs_of(format)

    def widening(a: Any, b: Quantized, out: Tensor, bias: Tensor | None, adds: bool) -> None:
        (data, scale), (m, k) = a, a[0].shape
        if format.has_float_tokens and scale is not None:
            data, scale = widen_to_fp16(data, scale)
        shape = len(b.scale), k
        fitting = (each for each in codecs if each.empty(shape, _META).shape == b.data.shape)
        wide = Quantized(*next(fitting, codecs[0]).widen_as(data.dtype, *b, k))
        scale = b.scale.new_ones(m, 1) if scale is None else scale
        gemm(Quantized(data, scale), wide, out, bias, adds)

    return widening


def widen_to_fp16(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 tokens `[M, K]` as FP16, and the power of two `[M, 1]` that multiplies each row.

    That brings the row's largest scale between 64 and 128. The scale of zeros does not count.
    """
    values = data.float()
    scales = _per_value(Quantized(data[None], scale[None]), TOKEN_BLOCK)[0] * (values != 0)
    exponents = scales.abs().amax(1, keepdim=True).view(torch.int32) >> 23 & 0xFF
    row_scales = (exponents.clamp(min=7) - 6 << 23).view(torch.float32)
    return values.mul_(scales.div_(row_scales)).half(), row_scales


def widen_to_bf16(data: Tensor, scale: Tensor) -> Tensor:
    """FP8 tokens `[M, K]` times their scales."""
    scales = _per_value(Quantized(data[None], scale[None]), TOKEN_BLOCK)[0]
    return (data.float() * scales).bfloat16()


def warn_unless_reference(backend: Backend) -> None:
    if not isinstance(backend, CpuBackend):
        warn_once(
            "recipe",
            f"the backend {type(backend).__name__} serves only 128-wide scales of its own making, "
            "so this call runs on dg_aot's slow reference",
        )


def scale_for(largest: Tensor, pow2_scales: bool) -> Tensor:
    # A GPU divides by a plain number through its reciprocal, which rounds twice.
    scale = (largest / torch.full_like(largest, _FP8_MAX)).clamp(min=_SMALLEST_SCALE)
    if not pow2_scales:
        return scale
    rounded_up = (scale.view(torch.int32) + _MANTISSA) & ~_MANTISSA
    return torch.where(scale.isnan(), scale, rounded_up.view(torch.float32))


def divide(x: Tensor, out: Quantized, block: Block) -> None:
    """Fills `out.data`, by the scales that `out` has."""
    scales = _per_value(out, block)
    # The largest values of x's type would round up to 256 times this scale, past its range.
    top_scale = 2.0**8 if x.dtype == torch.float16 else 2.0**120
    most = torch.where(scales == top_scale, 240.0, _FP8_MAX)
    out.data.copy_((x.float() / scales).clamp(-most, most))


def _per_value(q: Quantized, block: Block) -> Tensor:
    """The scales, so that they broadcast over the values."""
    scale = as_fp32(q.scale)
    for dim, side in enumerate(block, 1):
        if side and side > 1 and scale.shape[dim] > 1:
            scale = scale.repeat_interleave(side, dim).narrow(dim, 0, q.data.shape[dim])
    return scale


def _product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, width: int) -> Tensor:
    """The product in FP64, which holds a block's sum exactly, so that rows are independent."""
    total = a_scale.new_zeros(len(a), len(b))
    blocks = zip(a.split(width, 1), b.split(width, 1), strict=True)
    for block, (a_block, b_block) in enumerate(blocks):
        part = a_block.double() @ b_block.double().T
        total += part.mul_(a_scale[:, block, None]).mul_(b_scale[:, block])
    return total


def apply_gate(wide: Tensor, gate: Gate) -> Tensor:
    """`wide` is the gate, if there is one, and then the up projection. The result is FP32."""
    if not gate.has_gate:
        return wide.float().relu().square()
    (first, up), terms = wide.float().chunk(2, -1), gate.terms
    first, up = first.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
    if gate.activation in PLAIN_ACTIVATIONS:
        return (silu(first) if gate.activation == "silu" else gelu(first, approximate="tanh")) * up
    sigmoid = torch.sigmoid(first * terms.linear)
    return _soft(first, terms.gate_cap) * sigmoid * (_soft(up, terms.up_cap) + terms.up_offset)


def _soft(x: Tensor, cap: float) -> Tensor:
    return x if cap == math.inf else cap * torch.tanh(x / cap)
