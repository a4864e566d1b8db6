"""All that the host can know of a GEMM's operands, checked before anything is launched."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dg_aot.activity import warn_once
from dg_aot.backends.strides import FLOAT_TYPES, shape_of, strides_of
from dg_aot.cuda.tensor_map import axes_of
from dg_aot.errors import InputValueError
from dg_aot.families.gemm.params import GemmLayout
from dg_aot.families.gemm.problem import K_MULTIPLE, MAX_GROUPS, MAX_SIZE, Problem
from dg_aot.families.gemm.row_layouts import ROW_LAYOUTS, RowLayout
from dg_aot.families.operands import Strides
from dg_aot.families.recipe import DEFAULT
from dg_aot.ops import checks
from dg_aot.ops.scales import ScaleForm, recipe_of, scale_form


class GemmArguments(NamedTuple):
    """As the caller passed them, right or wrong."""

    op: str
    a: object
    b: object
    out: object
    out_dtype: object
    bias: object
    accumulate: object = False
    routing: object = None
    expected_m: object = 0


class CheckedGemm(NamedTuple):
    layout: GemmLayout
    device: torch.device
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    scales: tuple[ScaleForm, ScaleForm]
    copies_small_operands: bool
    """The kernel cannot read a scale, the bias or the routing where it lies."""
    overlaps: tuple[bool, bool]
    """Whether the rows of `a` and of `b` overlap in memory, so that `spaced_out` must copy them."""


def check_gemm(given: GemmArguments) -> CheckedGemm:
    rows = ROW_LAYOUTS[given.op]
    b_name = rows.b_name
    a, b = checks.pair("a", given.a), checks.pair(b_name, given.b)
    out = None if given.out is None else checks.tensor("out", given.out, FLOAT_TYPES)
    bias = None if given.bias is None else checks.tensor("bias", given.bias, FLOAT_TYPES)
    named = {"a.data": a.data, "a.scale": a.scale}
    named |= {f"{b_name}.data": b.data, f"{b_name}.scale": b.scale}
    routing = None
    if name := rows.routing:
        routing = named[name] = checks.tensor(name, given.routing, checks.INDEX_TYPES)
    device = checks.same_device({**named, "out": out, "bias": bias})

    problem = _problem(rows, a.data, b.data, given.expected_m)
    recipe = recipe_of(b_name, b, "a", a)
    if rows.is_gated and recipe.name != DEFAULT:
        raise InputValueError(
            f"gate_up.scale has shape {list(b.scale.shape)}, but gated_gemm needs 128×128 blocks; "
            f"call gemm, and then silu_mul_quantize with block={recipe.token_blocks[0]}"
        )
    problem = problem._replace(recipe=recipe.name)
    if routing is not None:
        _check_routing(problem, routing)
    if bias is not None and bias.shape != (problem.n,):
        raise InputValueError(f"bias has shape {list(bias.shape)}, but needs [{problem.n}]: N")
    out_shape = (*a.data.shape[:-1], problem.n)
    out_dtype = checks.out_dtype(out, given.out_dtype, given.accumulate)

    a_groups, b_groups = int(rows.has_group_dim), int(not rows.is_dense)
    a_scale = scale_form(a, recipe.token_blocks[0], a_groups, recipe.is_narrow)
    b_scale = scale_form(b, recipe.weight_blocks[0], b_groups, recipe.is_narrow)
    a_strides = fp8_strides("a.data", a.data, a_groups)
    b_strides = fp8_strides(f"{b_name}.data", b.data, b_groups)
    dense_a, dense_b = (Strides(count * problem.k, problem.k, 1) for count in problem[1:3])
    overlaps = (
        axes_of(problem.row_groups, problem.m, problem.k, a_strides) is None and problem.m > 0,
        axes_of(problem.groups, problem.n, problem.k, b_strides) is None,
    )
    layout = GemmLayout(
        problem,
        dense_a if overlaps[0] else a_strides,
        a_scale.strides,
        out_strides(out, out_shape, a_groups),
        dense_b if overlaps[1] else b_strides,
        b_scale.strides,
        FLOAT_TYPES[out_dtype],
        FLOAT_TYPES[torch.float32 if bias is None else bias.dtype],
        bool(given.accumulate),
        4 if routing is None else routing.element_size(),
        (a_scale.is_e8m0, b_scale.is_e8m0),
        routing is not None and len(routing) > min(rows.routing_lengths(problem)),
        rows.is_ragged and out is None,
    )
    copies = any(t is not None and not t.is_contiguous() for t in (bias, routing))
    copies |= a_scale.is_copied or b_scale.is_copied
    return CheckedGemm(layout, device, out_shape, out_dtype, (a_scale, b_scale), copies, overlaps)


def spaced_out(data: Tensor, overlaps: bool) -> Tensor:
    if overlaps:
        warn_once("overlap", "an operand is copied, since its rows overlap in memory")
    return data.contiguous() if overlaps else data


def _problem(rows: RowLayout, a: Tensor, b: Tensor, expected_m: object) -> Problem:
    a_dims, b_dims, b_data = rows.a_dims, rows.b_dims, f"{rows.b_name}.data"
    a_fits = a.dim() >= 1 if rows.is_dense else a.dim() == a_dims.count(",") + 1
    if not a_fits:
        raise InputValueError(f"a.data has shape {list(a.shape)}, but must be [{a_dims}]")
    if b.dim() != b_dims.count(",") + 1:
        raise InputValueError(f"{b_data} has shape {list(b.shape)}, but must be [{b_dims}]")

    def shapes() -> str:
        return f"a.data has shape {list(a.shape)} and {b_data} {list(b.shape)}"

    groups, n, k = shape_of(b, b.dim() - 2)
    if a.shape[-1] != k:
        raise InputValueError(
            f"{shapes()}, so K is {a.shape[-1]} in one and {k} in the other; they must be "
            f"[{a_dims}] and [{b_dims}]"
        )
    if k % K_MULTIPLE or not k:
        raise InputValueError(
            f"K is {k}, but must be a positive multiple of {K_MULTIPLE}; pad a and b with zeros"
        )
    if not n:
        raise InputValueError(f"{b_data} has shape {list(b.shape)}, but N must be at least 1")
    if n % rows.n_multiple:
        raise InputValueError(
            f"{b_data} has shape {list(b.shape)}, but needs an even number of rows: the gate's, "
            "and then as many of the up projection"
        )
    if not 1 <= groups <= MAX_GROUPS:
        raise InputValueError(f"b.data has {groups} groups, but needs from 1 to {MAX_GROUPS}")
    if rows.has_group_dim and len(a) != groups:
        raise InputValueError(f"{shapes()}, but both need the same number of groups")
    m = math.prod(a.shape[:-1]) if rows.is_dense else a.shape[-2]
    if max(m, n, k) > MAX_SIZE:
        raise InputValueError(
            f"{shapes()}, but M, N and K can be at most {MAX_SIZE}; split the call"
        )
    hint = checks.integer("expected_m", expected_m)
    if hint < 0:
        raise InputValueError(f"expected_m is {hint}; pass the usual number of rows in a group")
    return Problem(rows.op, m, n, k, groups, hint)


def _check_routing(problem: Problem, routing: Tensor) -> None:
    rows = problem.row_layout
    lengths = rows.routing_lengths(problem)
    if routing.dim() != 1 or len(routing) not in lengths:
        raise InputValueError(
            f"{rows.routing} has shape {list(routing.shape)}, but needs "
            f"{' or '.join(f'[{length}]' for length in lengths)}: {rows.routing_meaning}"
        )


def fp8_strides(name: str, data: Tensor, group_dims: int) -> Strides:
    strides = strides_of(data, group_dims)
    if strides is None:
        need = "its leading dimensions must merge into one"
    elif data.numel() and data.shape[-1] > 1 and strides.col != 1:
        need = "K must be innermost, with stride 1"
    elif data.numel() and (strides.group | strides.row) % K_MULTIPLE:
        need = f"rows and groups must be aligned to {K_MULTIPLE} bytes"
    else:
        return strides
    raise InputValueError(f"{name} has strides {data.stride()}, but {need}; call .contiguous()")


def out_strides(out: Tensor | None, shape: tuple[int, ...], group_dims: int) -> Strides:
    if out is None:
        return Strides(shape[-2] * shape[-1] if group_dims else 0, shape[-1], 1)
    if out.shape != shape:
        raise InputValueError(f"out has shape {list(out.shape)}, but needs {list(shape)}")
    strides = strides_of(out, group_dims)
    if strides is None:
        need = "its leading dimensions must merge into one"
    elif out.numel() and shape[-1] > 1 and strides.col != 1:
        need = "N must be innermost, with stride 1"
    elif out.numel() and _overlaps_itself(shape_of(out, group_dims), strides):
        need = "its rows must not overlap"
    else:
        return strides
    raise InputValueError(f"out has strides {out.stride()}, but {need}; pass a contiguous tensor")


def _overlaps_itself(shape: tuple[int, int, int], strides: Strides) -> bool:
    extent = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += (size - 1) * stride
    return False
