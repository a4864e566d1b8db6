"""A router in plain torch. It has no FP8, so it needs no backend."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dg_aot.dispatch.backends import Backend
from dg_aot.dispatch.operands import DTYPES
from dg_aot.ops.route.launch import RouteLayout, Rule


def choose_experts(
    _: Backend,
    layout: RouteLayout,
    _is_constant: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    choice_bias: Tensor | None,
    shared_gate: Tensor | None,
    padding: Tensor | None,
    index: Tensor,
    weights: Tensor,
) -> None:
    """Computes in FP64, which autocast leaves alone, and rounds where the kernel does."""
    rule, x = layout.rule, x.reshape(layout.tokens, -1)
    logits = x.float() if weight is None else _product(x, weight)
    if bias is not None:
        logits = logits + bias.float()
    logits = logits.to(DTYPES[layout.logit_type]).double()
    is_softmax = rule.scoring == "softmax"
    if is_softmax:
        scores = logits.softmax(-1).float()
    else:
        scores = (
            logits.sigmoid() if rule.scoring == "sigmoid" else softplus(logits).sqrt()
        ).float()
    # Softmax keeps the logits' order, also where its scores underflow.
    keys = logits if is_softmax else scores
    keys = keys if choice_bias is None else scores + choice_bias.float()
    is_spoilt = ~((logits < math.inf) & (keys < math.inf)).all(-1, keepdim=True)
    chosen = _best_experts(rule, keys, choice_bias is not None)
    shares = scores.gather(-1, chosen)
    if rule.renormalize:
        shares = shares / (shares.double().sum(-1, keepdim=True).float() + 1e-20)
    first = torch.arange(rule.top_k, device=x.device)
    index, weights = index.view(-1, rule.columns), weights.view(-1, rule.columns)
    index[:, : rule.top_k] = first.where(is_spoilt, chosen)
    weights[:, : rule.top_k] = (shares * rule.scale).masked_fill(is_spoilt, math.nan)
    index[:, rule.top_k :] = layout.experts + torch.arange(rule.shared_experts, device=x.device)
    if shared_gate is None:
        weights[:, rule.top_k :] = 1.0
    else:
        logit = _product(x, shared_gate).to(DTYPES[layout.logit_type])
        weights[:, rule.top_k :] = logit.double().sigmoid()
    if padding is not None:
        index.masked_fill_(padding.view(-1, 1), -1)
        weights.masked_fill_(padding.view(-1, 1), 0)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    logits = (x.double() @ weight.double().T).float()
    return logits.where(logits.isfinite(), math.nan)


def _best(keys: Tensor, count: int) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _best_experts(rule: Rule, keys: Tensor, has_bias: bool) -> Tensor:
    if rule.top_groups == rule.groups:
        return _best(keys, rule.top_k)
    groups = keys.view(len(keys), rule.groups, -1)
    ranks = groups.topk(2).values.sum(-1) if has_bias else groups.amax(-1)
    kept, size = _best(ranks, rule.top_groups).sort().values, groups.shape[-1]
    members = (kept[..., None] * size + torch.arange(size, device=keys.device)).flatten(1)
    return members.gather(-1, _best(keys.gather(-1, members), rule.top_k))
