"""The part of the pass over a compiled model's graph that deals with norms.

    vLLM's RMSNorm, ahead of one of our operators  ->  rms_norm_quantize
    rms_norm_quantize, quantize  ->  rms_norm_quantize

It runs behind vLLM's own passes, so a norm that those have joined with an all-reduce stays theirs.
"""

from __future__ import annotations

from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from dg_aot.compat.servers.norms import fits
from dg_aot.dispatch.operators import operators
from dg_aot.formats import NARROW_BLOCK, SCALE_BLOCK

_aten = torch.ops.aten
_PLAIN, _WITH_SUM = "vllm_ir.rms_norm.default", "vllm_ir.fused_add_rms_norm.default"
_VIEWS = _aten.view.default, _aten.reshape.default
CASTS = torch.ops.prims.convert_element_type.default, _aten._to_copy.default
_SCALES = {SCALE_BLOCK: "blocks", NARROW_BLOCK: "narrow_blocks", 0: "rows"}
_FLOATS, _SUM = 2, 3  # among the operator's results


def fuse_norms(graph: Graph) -> None:
    for node in [each for each in graph.nodes if str(each.target) in (_PLAIN, _WITH_SUM)]:
        _take(node)
    for node in graph.find_nodes(op="call_function", target=operators.rms_norm_quantize.default):
        _take_in_quantize(node)


def _take(node: Node) -> None:
    has_sum = str(node.target) == _WITH_SUM
    given: Any = node.args if has_sum else (node.args[0], None, *node.args[1:])
    x, residual, weight, eps, *others = given
    floats, sums = (_results(node, 0), _results(node, 1)) if has_sum else ([node], [])
    if node.kwargs or weight is None or any(other is not None for other in others):
        return
    if not (fits(*map_arg((x, residual, weight), _value)) and floats and _pays(x, floats)):
        return
    if not all(_value(each).is_contiguous() for each in floats + sums):
        return
    weight, offset = _stored_weight(weight)
    arguments = x, weight, residual, None, None, eps, offset, "none", False, True
    if has_sum:
        for place, results in (_FLOATS, floats), (_SUM, sums):
            for result in results:
                result.update_arg(1, place)
        _make_ours(node, arguments)
    else:
        with node.graph.inserting_before(node):
            _make_ours(ours := node.graph.call_function(getitem), arguments)
        node.target, node.args = getitem, (ours, _FLOATS)
        node.meta.pop("eager_input_vals", None)


def _pays(x: Node, floats: list[Node]) -> bool:
    """Inductor's norm is as fast as ours and takes in what is elementwise ahead of it. But ours
    quantises too, and lets our next kernel start early."""
    readers = [reader for each in floats for reader in _readers(each)]
    if any(reader.target is operators.quantize.default for reader in readers):
        return True
    # An operator that may write its operands is the first argument of its node.
    names = (str(each) for reader in readers for each in (reader.target, *reader.args[:1]))
    is_ours = any(name.startswith(("dg_aot.", "vllm.moe_forward")) for name in names)
    return is_ours and torch.Tag.pointwise not in getattr(x.target, "tags", ())


def _stored_weight(weight: Any) -> tuple[Node, float]:
    """Gemma's norm passes `weight.float() + 1`, which would be a kernel of its own."""
    if weight.target is _aten.add.Tensor and weight.args[1] == 1 and not weight.kwargs:
        cast = weight.args[0]
        if cast.target in CASTS and _value(cast).dtype == torch.float32:
            return cast.args[0], 1.0
    return weight, 0.0


def _take_in_quantize(node: Node) -> None:
    x, weight, residual, given, prefetch, eps, offset, scales, *_ = node.args
    floats = _results(node, _FLOATS)
    readers = [reader for each in floats for reader in each.users]
    quantizers = [reader for reader in readers if _options(reader)]
    if node.kwargs or scales != "none" or not quantizers:
        return
    options = _options(quantizers[0])
    for quantizer in (each for each in quantizers if _options(each) == options):
        quantizer.replace_all_uses_with(node)  # the pair comes first among the results of both
        node.graph.erase_node(quantizer)
    needs_floats = any(each.users for each in floats)
    for unread in (each for each in floats if not each.users):
        node.graph.erase_node(unread)
    prefetch = prefetch or _next_weights(node)
    _make_ours(node, (x, weight, residual, given, prefetch, eps, offset, *options, needs_floats))


def _options(node: Node) -> Any:
    """The scales and `pow2_scales` of a `quantize` that a norm can do, or None."""
    if node.target is not operators.quantize.default or node.kwargs or node.args[1] != 1:
        return None
    width: Any = (*node.args, SCALE_BLOCK)[3]
    return _SCALES[width], node.args[2]


def _next_weights(node: Node) -> Node | None:
    gemms = operators.gemm.default, operators.gated_gemm.default
    readers = (reader for values in _results(node, 0) for reader in values.users)
    found: Any = (reader.args[2] for reader in readers if reader.target in gemms)
    return next((weights for weights in found if weights.op == "placeholder"), None)


def _make_ours(node: Node, arguments: tuple[Any, ...]) -> None:
    node.target, node.args = operators.rms_norm_quantize.default, arguments
    node.meta.pop("eager_input_vals", None)  # the strides that its former operands had
    with _value(arguments[0]).fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = node.target(*map_arg(arguments, _value))


def _results(node: Node, place: int) -> list[Node]:
    return [user for user in node.users if user.target is getitem and user.args[1] == place]


def _readers(node: Node) -> list[Node]:
    found = ([user] if user.target not in _VIEWS else _readers(user) for user in node.users)
    return [reader for each in found for reader in each]


def _value(node: Node) -> Tensor:
    return node.meta["val"]  # type: ignore[no-any-return]
