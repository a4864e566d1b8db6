"""`route`, and its torch operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.dispatch.operators import define, is_traced, operators
from dg_aot.dispatch.prepared import prepared_call
from dg_aot.dispatch.rows import finite
from dg_aot.errors import InputValueError
from dg_aot.ops.route.call import RouteCall, empty_results
from dg_aot.ops.route.checks import NAMES, check_scoring, check_shared_experts
from dg_aot.ops.route.launch import Rule


def route(
    x: Tensor,
    router_weight: Tensor | None,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    choice_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    shared_experts: int = 0,
    shared_gate: Tensor | None = None,
    padding: Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    constant_weight: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each token's best experts and their weights, `[..., top_k]` in int32 and FP32, for `moe`.

    The logits are `x[..., H] @ router_weight[E, H].T + bias`, or `x + bias` with no weight. They
    are rounded to `logits_dtype`, which is the operands' common type unless given. `scoring` is
    `"softmax"`, `"sigmoid"` or `"sqrtsoftplus"`.

    Experts are ranked by their score plus `choice_bias`, and the lower index wins a tie. Of
    `groups` equal groups, only the best `top_groups` take part. The weights are the chosen scores,
    divided by their sum if `renormalize`, times `scale`.

    `shared_experts` appends that many columns, for experts that follow the routed ones in `moe`'s
    stacks. They have the indices E, E + 1, ... and the weight 1, or with `shared_gate[1, H]` the
    weight `sigmoid(x @ shared_gate.T)`, whose logit is rounded as the others are.

    A token that the booleans `padding[...]` mark gets the index -1 and the weight 0 throughout, so
    `moe` reads no expert for it.

    `constant_weight` promises that no earlier kernel that may still be running writes
    `router_weight`, as is true of a served model's parameter. It is then read ahead of time.
    """
    groups = checks.integer("groups", groups)
    if top_groups is None and groups != 1:
        raise InputValueError(f"groups is {groups}, so top_groups must say how many take part")
    rule = Rule(
        checks.integer("top_k", top_k),
        check_scoring(scoring),
        bool(renormalize),
        groups,
        1 if top_groups is None else checks.integer("top_groups", top_groups),
        finite("scale", scale),
        check_shared_experts(
            checks.integer("shared_experts", shared_experts), shared_gate is not None
        ),
    )
    operands = x, router_weight, bias, choice_bias, shared_gate, padding
    options = logits_dtype, bool(constant_weight)
    if not is_traced():
        return prepared_call(RouteCall, (rule, *options), *operands)  # type: ignore[no-any-return]
    for name, operand in zip(NAMES, operands[:-1], strict=True):
        if operand is not None or name == "x":
            checks.tensor(name, operand, FLOAT_TYPES)
    if padding is not None:
        checks.tensor("padding", padding, (torch.bool,))
    if logits_dtype is not None:
        checks.dtype("logits_dtype", logits_dtype, FLOAT_TYPES)
    return operators.route(*operands, *rule, *options)  # type: ignore[no-any-return]


def _real(*arguments: Any) -> Any:
    return prepared_call(RouteCall, (Rule(*arguments[6:-2]), *arguments[-2:]), *arguments[:6])


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    return empty_results(arguments[0], Rule(*arguments[6:-2]).columns)


define(
    "route(Tensor x, Tensor? router_weight, Tensor? bias, Tensor? choice_bias, "
    "Tensor? shared_gate, Tensor? padding, int top_k, str scoring, bool renormalize, int groups, "
    "int top_groups, float scale, int shared_experts, ScalarType? logits_dtype, "
    "bool constant_weight) -> (Tensor, Tensor)",
    _real,
    _fake,
)
