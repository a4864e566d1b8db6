"""Checks a router's operands and its rule."""

from __future__ import annotations

import math
from typing import Any

import torch

from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.dispatch.rows import finite
from dg_aot.errors import InputValueError
from dg_aot.matmul.problem import MAX_SIZE
from dg_aot.ops.route.launch import Rule
from dg_aot.ops.route.spec import MOST_EXPERTS, MOST_GROUPS, MOST_SHARED, MOST_TOP_K, SCORINGS

NAMES = ("x", "router_weight", "bias", "choice_bias", "shared_gate")
_K_MULTIPLE, _MOST_K = 8, 1 << 20


def check_operands(*operands: Any) -> tuple[torch.device, int]:
    """Takes the tensors in `NAMES`, and `padding`. Returns their device, and the number of
    experts."""
    x, weight, *biases, gate, padding = operands
    if not checks.tensor("x", x, FLOAT_TYPES).dim() or math.prod(x.shape[:-1]) > MAX_SIZE:
        raise InputValueError(
            f"x has shape {list(x.shape)}, but must be [..., H] with at most {MAX_SIZE} tokens"
        )
    experts = k = x.shape[-1]
    if weight is not None:
        checks.tensor("router_weight", weight, FLOAT_TYPES)
        experts = len(checks.shaped("router_weight", weight, ("E", k)))
        if k % _K_MULTIPLE or not 0 < k <= _MOST_K:
            raise InputValueError(
                f"x has shape {list(x.shape)}, but H must be a multiple of {_K_MULTIPLE} up to "
                f"{_MOST_K}; pass the logits as x, and None as router_weight"
            )
    if not 0 < experts <= MOST_EXPERTS:
        source = "x, as logits," if weight is None else "router_weight"
        raise InputValueError(f"{source} has {experts} experts, but needs 1 to {MOST_EXPERTS}")
    for name, bias in zip(NAMES[2:4], biases, strict=True):
        if bias is not None:
            checks.shaped(name, checks.tensor(name, bias, FLOAT_TYPES), (experts,))
    if gate is not None:
        if weight is None:
            raise InputValueError(
                "shared_gate multiplies the tokens, but with no router_weight x holds logits; pass "
                "the tokens and router_weight, or write the shared experts' weights yourself"
            )
        checks.shaped("shared_gate", checks.tensor("shared_gate", gate, FLOAT_TYPES), (1, k))
    if padding is not None:
        checks.shaped("padding", checks.tensor("padding", padding, (torch.bool,)), x.shape[:-1])
    return checks.same_device(dict(zip((*NAMES, "padding"), operands, strict=True))), experts


def check_scoring(scoring: object) -> str:
    if not isinstance(scoring, str) or scoring not in SCORINGS:
        names = " or ".join(map(repr, SCORINGS))
        raise InputValueError(f"scoring is {scoring!r}, but must be {names}")
    return scoring


def check_shared_experts(count: int, has_gate: bool) -> int:
    if not 0 <= count <= MOST_SHARED:
        raise InputValueError(f"shared_experts is {count}, but must be 0 to {MOST_SHARED}")
    if has_gate and not count:
        raise InputValueError(
            "shared_gate is given, so shared_experts must say how many experts it weighs"
        )
    return count


def check_rule(rule: Rule, experts: int, has_choice_bias: bool) -> None:
    top_k, scoring, _, groups, top_groups, scale, _ = rule
    check_scoring(scoring)
    finite("scale", scale)
    if not 0 < groups <= MOST_GROUPS or experts % groups:
        raise InputValueError(
            f"groups is {groups}, but must be 1 to {MOST_GROUPS} and divide the {experts} experts"
        )
    if not 0 < top_groups <= groups:
        raise InputValueError(f"top_groups is {top_groups}, but must be 1 to groups, {groups}")
    if rule.places_for(experts) > MOST_EXPERTS:
        raise InputValueError(
            f"groups is {groups}, so each can have {32 << rule.group_lane_shift} experts at most, "
            f"and not {experts // groups}"
        )
    if has_choice_bias and top_groups < groups == experts:
        raise InputValueError(
            f"groups is {groups}, but with a choice_bias each group needs at least two experts"
        )
    most = min(experts // groups * top_groups, MOST_TOP_K)
    if not 0 < top_k <= most:
        raise InputValueError(
            f"top_k is {top_k}, but must be 1 to {most}: at most {MOST_TOP_K}, and at most the "
            "experts that a token can choose from"
        )
