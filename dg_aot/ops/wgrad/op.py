"""The GEMMs of weight gradients, whose K counts tokens: 1×128 scales on both operands.

`k_grouped_gemm` is public, and `gemm` hands such operands to `WgradCall` too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn.functional import pad

from dg_aot.activity import warn_once
from dg_aot.cuda.driver import Device
from dg_aot.dispatch import checks
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.call import Call, Run
from dg_aot.dispatch.checks import fp8_strides, out_strides
from dg_aot.dispatch.operands import FLOAT_TYPES, Operand, Quantized, shape_of, strides_of
from dg_aot.dispatch.operators import define, is_traced, operators
from dg_aot.dispatch.prepared import prepared_call
from dg_aot.dispatch.routing import gemm_run
from dg_aot.dispatch.scales import ScaleAccess, find_format, scale_access
from dg_aot.errors import InputValueError
from dg_aot.formats import TOKEN_BLOCK, WGRAD, fits, scale_shape
from dg_aot.kernel.launch import shared_launch
from dg_aot.kernel.operands import Strides
from dg_aot.kernel.sm_limit import usable_sms
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.problem import K_MULTIPLE, MAX_GROUPS, MAX_SIZE, Problem
from dg_aot.ops.wgrad.launch import WgradLaunch
from dg_aot.ops.wgrad.reference import sum_over_tokens, tokens_as_rows
from dg_aot.ops.wgrad.spec import config_for
from dg_aot.sizes import round_up


def k_grouped_gemm(
    a: Operand, b: Operand, offsets: Tensor, *, out: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """`a[M, K] @ b[N, K].T` over each group's range of K, as `[G, M, N]`.

    Both come from `quantize_both(x, offsets=offsets)`, or have plain 1×128 scales. `offsets` holds
    the G ends, which may lie anywhere. An empty group gives zeros. The result is BF16 unless `out`
    says otherwise, and with `accumulate` is added to that.
    """
    if not is_traced():
        return _k_grouped_eagerly(a, b, offsets, out, bool(accumulate))
    a, b = checks.pair("a", a), checks.pair("b", b)
    dtype = checks.out_dtype(out, None, accumulate)
    if out is None:
        out = a[0].new_empty((offsets.shape[0], a[0].shape[0], b[0].shape[0]), dtype=dtype)
    operators.k_grouped_gemm_out(out, *a, *b, offsets, bool(accumulate))
    return out


def _k_grouped_eagerly(a: Any, b: Any, offsets: Any, out: Any, accumulate: bool) -> Tensor:
    return prepared_call(_KGroupedCall, (accumulate,), a, b, offsets, out)  # type: ignore[no-any-return]


def is_wgrad(a: Quantized, b: Quantized) -> bool:
    """Whether both operands have 1×128 scales.

    Small operands can fit another format too. They stay with that format if it takes their K.
    """
    if not a.data.dim() or b.data.dim() != 2 or (k := b.data.shape[1]) != a.data.shape[-1]:
        return False
    are_tokens = all(fits(q.data.shape, q.scale.shape, TOKEN_BLOCK) for q in (a, b))
    return are_tokens and bool(k % K_MULTIPLE or not k or not find_format(b, a))


class WgradCall(Call):
    def __init__(
        self,
        a: Quantized,
        b: Quantized,
        out: Any,
        out_dtype: object,
        bias: Any,
        accumulate: object,
        offsets: Tensor | None = None,
    ) -> None:
        out = None if out is None else checks.tensor("out", out, FLOAT_TYPES)
        bias = None if bias is None else checks.tensor("bias", bias, FLOAT_TYPES)
        lead = tuple(a.data.shape[:-1])
        if offsets is not None:
            lead = (_groups(offsets, out), len(checks.shaped("a.data", a.data, "MK")))
        _, m, k = shape_of(a.data, 0)
        n = len(checks.shaped("b.data", b.data, ("N", k)))
        groups = 1 if offsets is None else lead[0]
        self._scales = [
            _scale_access(name, q, groups) for name, q in (("a.scale", a), ("b.scale", b))
        ]
        if bias is not None:
            checks.shaped("bias", bias, (n,))
        if max(m, n, k) > MAX_SIZE:
            raise InputValueError(f"M, N and K are {m}, {n} and {k}, but can be at most {MAX_SIZE}")
        named = {"a.data": a.data, "a.scale": a.scale, "b.data": b.data, "b.scale": b.scale}
        device = checks.same_device({**named, "out": out, "bias": bias, "offsets": offsets})
        self._shape = (*lead, n)
        self._dtype = checks.out_dtype(out, out_dtype, accumulate)
        self._padded = [_needs_padding(q.data) for q in (a, b)]
        rows = [
            round_up(k, K_MULTIPLE) if padded else fp8_strides(name, named[name], 0).row
            for name, padded in zip(("a.data", "b.data"), self._padded, strict=True)
        ]
        self._layout = GemmLayout(
            Problem("batched", m, n, k, groups, recipe=WGRAD.name),
            Strides(0, rows[0], 1),
            self._scales[0].strides,
            out_strides(out, self._shape, int(offsets is not None)),
            Strides(0, rows[1], 1),
            self._scales[1].strides,
            FLOAT_TYPES[self._dtype],
            FLOAT_TYPES[torch.float32 if bias is None else bias.dtype],
            bool(accumulate),
            4 if offsets is None else offsets.itemsize,
            has_first_bound=offsets is not None and len(offsets) > groups,
        )
        super().__init__(device, sum_over_tokens, self._layout)

    def run(
        self,
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        out: Tensor | None,
        bias: Tensor | None,
        offsets: Tensor | None,
    ) -> Tensor:
        _, m, n, k, *_ = self._layout.problem
        if has_work := m and n and k:
            inputs = {"a": (a, a_scale), "b": (b, b_scale), "bias": bias, "offsets": offsets}
            a, b = (_padded(t) if pads else t for t, pads in zip((a, b), self._padded, strict=True))
            read = {**inputs, "a": (a, a_scale), "b": (b, b_scale), "out": out}
            checks.placed(read, self._device)
            if out is not None:
                checks.apart(out, inputs, self._device)
        if out is None:
            out = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        else:
            increment_version(out)
        if not has_work:
            plain = out.detach() if self._layout.accumulate else out.detach().zero_()
            if bias is not None:
                plain += bias.detach()
            return out
        bias, offsets = (None if t is None else t.contiguous() for t in (bias, offsets))
        of_a, of_b = self._scales
        operands = a, of_a.applied(a_scale), b, of_b.applied(b_scale)
        (self._compute or self._prepare())(*operands, out, bias, offsets)
        return out

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        layout, sms = self._layout, usable_sms(gpu.sms)
        launch = shared_launch(WgradLaunch, config_for(layout.problem, sms), gpu, layout, sms)
        return gemm_run(launch, layout, tokens_as_rows(layout.problem), gpu, stream)


class _KGroupedCall:
    lasting = True

    def __init__(self, accumulate: bool, a: Any, b: Any, offsets: Any, out: Any) -> None:
        a, b = checks.pair("a", a), checks.pair("b", b)
        offsets = checks.tensor("offsets", offsets, checks.INDEX_TYPES)
        self._call = WgradCall(a, b, out, None, None, accumulate, offsets)

    def run(self, a: Operand, b: Operand, offsets: Tensor, out: Tensor | None) -> Tensor:
        return self._call.run(*a, *b, out, None, offsets)


def _groups(offsets: Tensor, out: Tensor | None) -> int:
    groups = len(checks.shaped("offsets", offsets, "G"))
    if out is not None and out.dim() == 3 and len(out) == groups - 1:
        groups -= 1
    if not 1 <= groups <= MAX_GROUPS:
        raise InputValueError(f"offsets has {groups} groups, but needs from 1 to {MAX_GROUPS}")
    return groups


class _GroupScales(NamedTuple):
    """The scales of `quantize_both(x, offsets=offsets)`: group g's block b is column b + g."""

    strides: Strides
    skipped: int
    """1 where the offsets were bounds, whose first entry stood for an empty group."""

    def applied(self, scale: Tensor) -> Tensor:
        return scale[:, self.skipped :, 0]


def _scale_access(name: str, q: Quantized, groups: int) -> ScaleAccess | _GroupScales:
    shape = scale_shape(q.data.shape, TOKEN_BLOCK)
    if q.data.dim() != 2 or q.scale.dim() != 3:
        checks.shaped(name, q.scale, shape)
        return scale_access(q, TOKEN_BLOCK, 0, False)
    rows, blocks = shape
    skipped = checks.tensor(name, q.scale, (torch.float32,)).shape[1] - (blocks + groups - 1)
    if skipped not in (0, 1) or q.scale.shape[::2] != (rows, 1):
        raise InputValueError(
            f"{name} has shape {list(q.scale.shape)}, but {groups} groups need "
            f"{[rows, blocks + groups - 1, 1]}; give quantize_both and k_grouped_gemm the same "
            "offsets"
        )
    row, col, _ = q.scale.stride()
    return _GroupScales(Strides(col, row, col), skipped)


def _needs_padding(data: Tensor) -> bool:
    """Whether TMA cannot step from row to row: it needs a multiple of 16 bytes, and at least a
    row."""
    if not (strides := strides_of(data, 0)):
        return False
    _, rows, k = shape_of(data, 0)
    overlaps = rows > 1 and strides.col == 1 and strides.row < k
    return overlaps or bool(k % K_MULTIPLE and strides.row % K_MULTIPLE)


def _padded(data: Tensor) -> Any:
    k = data.shape[-1]
    warn_once(
        "padding",
        f"an operand is copied, since its rows of {k} values overlap or are not padded to "
        f"{K_MULTIPLE}; quantize_both(x) and quantize(x.T) pad them",
    )
    return pad(data.view(torch.uint8), (0, -k % K_MULTIPLE)).view(data.dtype)[..., :k]


def _k_grouped_out(out: Tensor, *rest: Any) -> None:
    _k_grouped_eagerly(rest[:2], rest[2:4], rest[4], out, rest[5])


define(
    "k_grouped_gemm_out(Tensor(a!) out, Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, "
    "Tensor offsets, bool accumulate) -> ()",
    _k_grouped_out,
)
