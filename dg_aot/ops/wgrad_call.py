"""The eager path of the GEMMs whose K counts tokens: 1×128 scales on both operands."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn.functional import pad

from dg_aot.activity import warn_once
from dg_aot.backends.protocol import Quantized
from dg_aot.backends.runner import GemmRun, runner_for
from dg_aot.backends.strides import FLOAT_TYPES, shape_of, strides_of
from dg_aot.errors import InputValueError
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.gemm.problem import K_MULTIPLE, MAX_GROUPS, MAX_SIZE, Problem
from dg_aot.families.operands import Strides
from dg_aot.families.recipe import TOKEN_BLOCK, WGRAD, fits, scale_shape
from dg_aot.ops import checks
from dg_aot.ops.gemm_checks import GemmArguments, fp8_strides, out_strides
from dg_aot.ops.scales import ScaleForm, find_recipe, scale_form
from dg_aot.sizes import round_up

K_GROUPED = "k_grouped"


def is_wgrad(given: GemmArguments) -> bool:
    """Operands so small that another recipe means the same stay with that, if it takes their K."""
    if given.op != "gemm":
        return given.op == K_GROUPED
    a, b = checks.pair("a", given.a), checks.pair("b", given.b)
    if not a.data.dim() or b.data.dim() != 2 or (k := b.data.shape[1]) != a.data.shape[-1]:
        return False
    are_tokens = all(fits(q.data.shape, q.scale.shape, TOKEN_BLOCK) for q in (a, b))
    return are_tokens and bool(k % K_MULTIPLE or not k or not find_recipe(b, a))


class WgradCall:
    lasting = True

    def __init__(self, given: GemmArguments) -> None:
        a, b = checks.pair("a", given.a), checks.pair("b", given.b)
        out = None if given.out is None else checks.tensor("out", given.out, FLOAT_TYPES)
        bias = None if given.bias is None else checks.tensor("bias", given.bias, FLOAT_TYPES)
        offsets, lead = None, tuple(a.data.shape[:-1])
        if given.op == K_GROUPED:
            offsets = checks.tensor("offsets", given.routing, checks.INDEX_TYPES)
            lead = (_groups(offsets, out), len(checks.shaped("a.data", a.data, "MK")))
        _, m, k = shape_of(a.data, 0)
        n = len(checks.shaped("b.data", b.data, ("N", k)))
        groups = 1 if offsets is None else lead[0]
        self._scales = [
            _scale_form(name, q, groups) for name, q in (("a.scale", a), ("b.scale", b))
        ]
        if bias is not None:
            checks.shaped("bias", bias, (n,))
        if max(m, n, k) > MAX_SIZE:
            raise InputValueError(f"M, N and K are {m}, {n} and {k}, but can be at most {MAX_SIZE}")
        named = {"a.data": a.data, "a.scale": a.scale, "b.data": b.data, "b.scale": b.scale}
        self._device = checks.same_device({**named, "out": out, "bias": bias, "offsets": offsets})
        self._shape = (*lead, n)
        self._dtype = checks.out_dtype(out, given.out_dtype, given.accumulate)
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
            bool(given.accumulate),
            4 if offsets is None else offsets.itemsize,
            has_first_bound=offsets is not None and len(offsets) > groups,
        )
        self._runner = runner_for(self._device)
        self._run: GemmRun | None = None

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
            a, b = (_padded(t) if pads else t for t, pads in zip((a, b), self._padded, strict=True))
            inputs = {"a": (a, a_scale), "b": (b, b_scale), "bias": bias, "offsets": offsets}
            checks.placed({**inputs, "out": out}, self._device)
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
        self._run = self._run or self._runner.prepare_wgrad(self._layout, self._device)
        bias, offsets = (None if t is None else t.contiguous() for t in (bias, offsets))
        of_a, of_b = self._scales
        self._run(a, of_a.applied(a_scale), b, of_b.applied(b_scale), out, bias, offsets)
        return out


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


def _scale_form(name: str, q: Quantized, groups: int) -> ScaleForm | _GroupScales:
    shape = scale_shape(q.data.shape, TOKEN_BLOCK)
    if q.data.dim() != 2 or q.scale.dim() != 3:
        checks.shaped(name, q.scale, shape)
        return scale_form(q, TOKEN_BLOCK, 0, False)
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
    """TMA steps from row to row in multiples of 16 bytes, and by no less than a row."""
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
