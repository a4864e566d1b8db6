"""The conversions on a backend's three methods."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from dg_aot.dispatch.backends import Backend
from dg_aot.dispatch.cpu import apply_gate, divide, for_width, warn_unless_reference
from dg_aot.dispatch.operands import Quantized, as_fp32
from dg_aot.formats import SCALE_BLOCK
from dg_aot.ops.quantize.launch import BothWaysLayout, QuantizeLayout
from dg_aot.ops.quantize.spec import Conversion
from dg_aot.sizes import ceil_div


def convert(
    backend: Backend, layout: QuantizeLayout, floats: Tensor, fp8: Tensor, scale: Tensor
) -> None:
    (groups, rows, _), (block_rows, width) = layout.shape, layout.block
    assert block_rows is not None
    backend, floats = for_width(backend, width), floats.view(groups, rows, -1)
    q = Quantized(fp8.view(layout.shape), as_fp32(scale.view(groups, -1, scale.shape[-1])))
    if layout.conversion is Conversion.DEQUANTIZE:
        backend.dequantize(q, floats, block_rows)
    elif layout.conversion is Conversion.GIVEN:
        warn_unless_reference(backend)
        divide(floats, q, layout.block)
    else:
        floats = apply_gate(floats, layout.gate) if layout.conversion.is_gated else floats
        backend.quantize(floats, q, block_rows, layout.pow2_scales)


def quantize_both_ways(
    backend: Backend,
    layout: BothWaysLayout,
    x: Tensor,
    index: Tensor | None,
    ends: Tensor | None,
    *results: Tensor,
) -> None:
    (groups, _, cols), (block_rows, _) = layout.straight.shape, layout.straight.block
    x = x.reshape(groups, -1, cols)
    if index is not None:
        exists = (index >= 0) & (index < layout.source_rows)
        x = x[:, index * exists].masked_fill_(~exists[:, None], 0)
    ways = [(x.mT, results[2:]), (x, results[:2])][: 1 + layout.wants_straight]
    if ends is not None:
        _quantize_by_groups(backend, layout, x[0], ends, Quantized(*ways.pop(0)[1]))
    for floats, pair in ways:
        out = Quantized(*(part if part.dim() == 3 else part[None] for part in pair))
        backend.quantize(floats, out, block_rows or 1, layout.straight.pow2_scales)


def _quantize_by_groups(
    backend: Backend, layout: BothWaysLayout, x: Tensor, ends: Tensor, out: Quantized
) -> None:
    runs = layout.as_rows.row_layout.read(layout.as_rows, ends.tolist())
    out.data.view(torch.uint8).zero_()
    out.scale.fill_(1)
    for group, start, stop in (run for run in runs if run.stop > run.start):
        ahead = start % SCALE_BLOCK
        floats = pad(x[start:stop].T, (ahead, 0))[None]
        columns = slice(start // SCALE_BLOCK + group, ceil_div(stop, SCALE_BLOCK) + group)
        own = Quantized(out.data.new_empty(floats.shape), out.scale[None, :, columns, 0])
        backend.quantize(floats, own, 1, layout.straight.pow2_scales)
        out.data[:, start:stop] = own.data[0, :, ahead:]


def transpose_bytes(_: Backend, data: Tensor, out: Tensor) -> None:
    out.view(torch.uint8).zero_()[..., : data.shape[-2]] = data.view(torch.uint8).mT
