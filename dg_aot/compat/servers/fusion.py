"""A pass over a compiled model's graph, which joins our operators and an MLP's SiLU.

    gemm, silu(gate) * up, quantize  ->  gated_gemm
    anything else, silu(gate) * up, quantize  ->  silu_mul_quantize
    quantize, gemm  ->  linear, which saves the host a call, and prefetches weights

`norm_fusion.py` has the part for norms. The pass reads the data flow of the ATen graph, so it
assumes nothing of a model's code. What it does not recognise stays as it is.
"""

from __future__ import annotations

import math
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dg_aot.catalog import load_operations
from dg_aot.compat.servers.norm_fusion import CASTS, fuse_norms
from dg_aot.dispatch.operators import define, operators
from dg_aot.formats import SCALE_BLOCK, WEIGHT_BLOCK, fits
from dg_aot.ops.linear.op import linear

_aten = torch.ops.aten
_MOST_STEPS = 10  # from a GEMM through SiLU to `quantize`


def _linear(x: Tensor, b: Tensor, b_scale: Tensor, bias: Any, dtype: Any, pow2: bool) -> Tensor:
    return linear(x, b, b_scale, bias, pow2, None, dtype)


load_operations()  # the pass names their operators
define(
    "linear(Tensor x, Tensor b, Tensor b_scale, Tensor? bias, ScalarType out_dtype, "
    "bool pow2_scales) -> Tensor",
    _linear,
    lambda x, b, b_scale, bias, dtype, pow2: x.new_empty((*x.shape[:-1], len(b)), dtype=dtype),
)


def fuse(graph: Graph) -> None:
    """Dead nodes are left to the compiler: vLLM's fusions leave the graph unsorted until then."""
    _fuse_gates(graph)
    fuse_norms(graph)
    _fuse_linears(graph)


def _fuse_gates(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=operators.quantize.default):
        values, block_rows, pow2_scales, *width = node.args
        if block_rows != 1 or node.kwargs or (wide := _gated_input(values)) is None:
            continue
        given = _arguments(wide, operators.gemm.default)
        # A node that has other readers, or a bias, must still be written out.
        is_default = width in ([], [SCALE_BLOCK])  # which alone has a gated GEMM
        if (
            is_default
            and given
            and _has_blocks(given)
            and given[4:] == (None, torch.bfloat16)
            and _feeds_only(wide, node)
        ):
            node.target = operators.gated_gemm.default
            node.args = *given[:4], "silu", math.inf, pow2_scales
        else:
            node.target = operators.silu_mul_quantize.default
            node.args = wide, pow2_scales, *width
        node.meta.pop("eager_input_vals", None)  # the strides that its former operand had


def _fuse_linears(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=operators.gemm.default):
        if node.kwargs or not (source := _source_of_pair(node)):
            continue
        given = _arguments(source, operators.quantize.default)
        is_default = given and given[1] == 1 and given[3:] in ((), (SCALE_BLOCK,))
        if is_default and _has_blocks(node.args):
            node.target = operators.linear.default
            node.args = given[0], *node.args[2:], given[2]
            node.meta.pop("eager_input_vals", None)


def _source_of_pair(reader: Node) -> Node | None:
    """The node whose two results are this GEMM's `a`, if nothing else reads them."""
    first, second = (_arguments(part, getitem) for part in reader.args[:2])
    if not (first and first[1] == 0 and second == (first[0], 1)):
        return None
    source: Node = first[0]
    return source if all(set(part.users) == {reader} for part in source.users) else None


def _has_blocks(arguments: Any) -> bool:
    weight, scale = (operand.meta["val"] for operand in arguments[2:4])
    is_prepared = any(isinstance(argument, str) for argument in arguments)  # its format's name
    return not is_prepared and fits(weight.shape, scale.shape, WEIGHT_BLOCK)


def _gated_input(values: Any) -> Node | None:
    """`x`, if `values` is `silu(x[..., :half]) * x[..., half:]`."""
    if not (factors := _arguments(values, _aten.mul.Tensor)):
        return None
    gate, up = _arguments(_silu_input(factors[0]), _aten.slice.Tensor), factors[1]
    up = _arguments(up, _aten.slice.Tensor)
    if not (gate and up and len(gate) == len(up) == 4 and gate[0] is up[0]):
        return None
    wide: Node = gate[0]
    *leading, width = wide.meta["val"].shape
    if not all(isinstance(number, int) for number in (width, *gate[1:], *up[1:])):
        return None
    is_last = {gate[1], up[1]} <= {-1, len(leading)}
    in_halves = gate[2] == 0 and 2 * gate[3] == 2 * up[2] == width <= up[3]
    return wide if is_last and in_halves else None


def _silu_input(node: Any) -> Any:
    """torch's releases write SiLU out in three ways."""
    node = _uncast(node)
    if whole := _arguments(node, _aten.silu.default):
        return whole[0]
    if product := _arguments(node, _aten.mul.Tensor):
        is_silu = _arguments(product[1], _aten.sigmoid.default) == product[:1]
        return _uncast(product[0]) if is_silu else None
    quotient = _arguments(node, _aten.div.Tensor)
    total = quotient and _arguments(quotient[1], _aten.add.Tensor)
    power = total and total[1] == 1 and _arguments(total[0], _aten.exp.default)
    is_silu = power and _arguments(power[0], _aten.neg.default) == quotient[:1]
    return _uncast(quotient[0]) if is_silu else None


def _uncast(node: Any) -> Any:
    """Looks through a cast to or from FP32, in which torch computes."""
    if not (isinstance(node, Node) and node.target in CASTS):
        return node
    source: Any = node.args[0]
    types = {node.meta["val"].dtype, source.meta["val"].dtype} - {torch.float32}
    return source if types in ({torch.bfloat16}, {torch.float16}) else node


def _arguments(node: Any, operator: Any) -> Any:
    is_call = isinstance(node, Node) and node.target is operator and not node.kwargs
    return node.args if is_call else None


def _feeds_only(node: Node, last: Node) -> bool:
    readers = {node}
    for _ in range(_MOST_STEPS):
        if not all(reader.users for reader in readers):
            return False
        readers = {user for reader in readers for user in reader.users} - {last}
    return not readers
