"""All that the host can know of a GEMM's operands, checked before anything is launched."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dg_aot.activity import warn_once
from dg_aot.cuda.tensor_map import axes_of
from dg_aot.dispatch import checks
from dg_aot.dispatch.checks import fp8_strides, out_strides
from dg_aot.dispatch.operands import FLOAT_TYPES, Quantized, is_constant, loadable_strides
from dg_aot.dispatch.scales import NO_SCALES, ScaleAccess, scale_access, token_block_of
from dg_aot.dispatch.weights import CheckedWeights, check_weights, tokens_for
from dg_aot.errors import InputValueError
from dg_aot.kernel.operands import Strides
from dg_aot.matmul.params import GemmLayout
from dg_aot.matmul.problem import K_MULTIPLE, MAX_GROUPS, MAX_SIZE, Problem
from dg_aot.matmul.row_layouts import ROW_LAYOUTS, RowLayout
from dg_aot.matmul.schedule import DRAM_BOUND_BYTES


class GemmArguments(NamedTuple):
    """A GEMM's arguments as the caller passed them, before any check."""

    op: str
    a: object
    b: object
    out: object
    out_dtype: object
    bias: object
    accumulate: object = False
    routing: object = None
    expected_m: object = 0
    has_gate: bool = True
    """In a gated GEMM, whether half of the rows are a gate's."""


class CheckedGemm(NamedTuple):
    layout: GemmLayout
    device: torch.device
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    scales: tuple[ScaleAccess, ScaleAccess]
    copies_small_operands: bool
    """Whether a scale, the bias or the routing must be copied for the kernel to read it."""
    overlaps: tuple[bool, bool]
    """Whether the rows of `a` and of `b` overlap in memory, so that `spaced_out` must copy them.
    It also copies float tokens with any other strides that kernels cannot take."""

    @property
    def widens(self) -> bool:
        """Whether `a` is FP8, but the kernels multiply floats."""
        return self.layout.problem.format.has_float_tokens and self.scales[0] is not NO_SCALES


def check_gemm(given: GemmArguments) -> CheckedGemm:
    rows = ROW_LAYOUTS[given.op]
    a, b = tokens_for(given.b, "a", given.a), check_weights(rows.b_name, given.b)
    out = None if given.out is None else checks.tensor("out", given.out, FLOAT_TYPES)
    bias = None if given.bias is None else checks.tensor("bias", given.bias, FLOAT_TYPES)
    named = {_name_of(a.data): a.data, "a.scale": a.scale, **b.tensors}
    routing = None
    if name := rows.routing:
        routing = named[name] = checks.tensor(name, given.routing, checks.INDEX_TYPES)
    device = checks.same_device({**named, "out": out, "bias": bias})

    problem, found = _problem(rows, a.data, b, given), b.format("a", a)
    problem = problem._replace(recipe=found.name)
    if routing is not None:
        _check_routing(problem, routing)
    if bias is not None and bias.shape != (problem.n,):
        raise InputValueError(f"bias has shape {list(bias.shape)}, but needs [{problem.n}]: N")
    out_shape = (*a.data.shape[:-1], problem.n)
    out_dtype = checks.out_dtype(
        out, given.out_dtype, given.accumulate, checks.result_dtype(a.data)
    )

    a_groups, b_groups = int(rows.has_group_dim), int(not rows.is_dense)
    if a.scale is None:
        a_scale, a_strides = NO_SCALES, loadable_strides(a.data, a_groups)
    else:
        pair = Quantized(a.data, a.scale)
        block = token_block_of("a", pair, found.as_quantized)
        a_scale = scale_access(pair, block, a_groups, found.reads_e8m0)
        a_strides = fp8_strides("a.data", a.data, a_groups)
        if problem.m and axes_of(problem.row_groups, problem.m, problem.k, a_strides) is None:
            a_strides = None
    b_scale, b_strides = b.scale_access(found, b_groups), b.strides(b_groups)
    dense_a, dense_b = (Strides(count * problem.k, problem.k, 1) for count in problem[1:3])
    overlaps = (
        a_strides is None,
        not b.prepared and axes_of(problem.groups, problem.n, problem.k, b_strides) is None,
    )
    is_ready = rows.is_dense and is_constant(b.data) and not overlaps[1]
    layout = GemmLayout(
        problem,
        a_strides or dense_a,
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
        may_load_early=is_ready and problem.n * problem.k >= DRAM_BOUND_BYTES,
    )
    copies = any(t is not None and not t.is_contiguous() for t in (bias, routing))
    copies |= a_scale.is_copied or b_scale.is_copied
    return CheckedGemm(layout, device, out_shape, out_dtype, (a_scale, b_scale), copies, overlaps)


def spaced_out(data: Tensor, overlaps: bool) -> Tensor:
    if overlaps and data.dtype == checks.FP8:
        warn_once("overlap", "an operand is copied, since its rows overlap in memory")
    return data.contiguous() if overlaps else data


def _name_of(a: Tensor) -> str:
    return "a.data" if a.dtype == checks.FP8 else "a"


def _problem(rows: RowLayout, a: Tensor, b: CheckedWeights, given: GemmArguments) -> Problem:
    a_dims, b_dims, b_data = rows.a_dims, rows.b_dims, b.shape_name
    a_fits = a.dim() >= 1 if rows.is_dense else a.dim() == a_dims.count(",") + 1
    if not a_fits:
        raise InputValueError(f"{_name_of(a)} has shape {list(a.shape)}, but must be [{a_dims}]")
    if len(b.shape) != b_dims.count(",") + 1:
        raise InputValueError(f"{b_data} has shape {list(b.shape)}, but must be [{b_dims}]")

    def shapes() -> str:
        return f"{_name_of(a)} has shape {list(a.shape)} and {b_data} {list(b.shape)}"

    groups, n, k = (1, *b.shape)[-3:]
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
    if n % rows.n_multiple and given.has_gate:
        raise InputValueError(
            f"{b_data} has shape {list(b.shape)}, but needs an even number of rows: the gate's, "
            "and then as many of the up projection"
        )
    if not 1 <= groups <= MAX_GROUPS:
        raise InputValueError(f"{b_data} has {groups} groups, but needs from 1 to {MAX_GROUPS}")
    if rows.has_group_dim and len(a) != groups:
        raise InputValueError(f"{shapes()}, but both need the same number of groups")
    m = math.prod(a.shape[:-1]) if rows.is_dense else a.shape[-2]
    if max(m, n, k) > MAX_SIZE:
        raise InputValueError(
            f"{shapes()}, but M, N and K can be at most {MAX_SIZE}; split the call"
        )
    hint = checks.integer("expected_m", given.expected_m)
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
