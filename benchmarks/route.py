"""Models' routers, against torch's product followed by its own top-k or by vLLM's."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dg_aot
from benchmarks.operands import DEVICE, normal
from benchmarks.records import Row, best, ratios
from benchmarks.suite import Case, Options, Suite, relative_error, require_close
from benchmarks.timing import Chain, race

_CALLS, _TOLERANCE = 16, 0.03  # a last bit can change a choice, and with it a weight


class Router(NamedTuple):
    experts: int
    hidden: int
    top_k: int
    is_sigmoid: bool = False
    """Such routers have FP32 logits, and a bias for the choice."""
    groups: int = 1
    top_groups: int = 1


ROUTERS = {
    "Qwen3-30B-A3B": Router(128, 2048, 8),
    "gpt-oss-120b": Router(128, 2880, 4),
    "Qwen3.5-397B-A17B": Router(512, 4096, 10),
    "GLM-4.6": Router(160, 5120, 8, True),
    "DeepSeek-V3": Router(256, 7168, 8, True, 8, 4),
    "Kimi-K2": Router(384, 7168, 8, True),
}

_Route = Callable[[Router, Tensor, Tensor, Tensor], Tensor]
"""Takes x, the router's weight and its bias, and returns the chosen experts' weights."""


def _ours(router: Router, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    options: dict[str, Any] = {"groups": router.groups, "top_groups": router.top_groups}
    if router.is_sigmoid:
        options.update(scoring="sigmoid", choice_bias=bias, logits_dtype=torch.float32)
    return dg_aot.route(x, weight, router.top_k, constant_weight=True, **options)[1]


def _logits(router: Router, x: Tensor, weight: Tensor) -> Tensor:
    if router.is_sigmoid and x.is_cuda and x.itemsize == 2:
        return torch.mm(x, weight.T, torch.float32)
    return x @ weight.T


def _torch(router: Router, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    logits = _logits(router, x, weight).float()
    if not router.is_sigmoid:
        return logits.topk(router.top_k).values.softmax(-1)
    scores = logits.sigmoid()
    keys = (scores + bias).view(len(x), router.groups, -1)
    if barred := router.groups - router.top_groups:
        worst = keys.topk(2).values.sum(-1).topk(barred, largest=False).indices
        keys = keys.scatter(1, worst[..., None].expand(-1, -1, keys.shape[-1]), -torch.inf)
    chosen = scores.gather(1, keys.flatten(1).topk(router.top_k).indices)
    return chosen / chosen.sum(-1, keepdim=True)


def _vllm(router: Router, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    ops, logits = importlib.import_module("vllm._custom_ops"), _logits(router, x, weight)
    if router.is_sigmoid:
        rule = router.groups, router.top_groups, router.top_k
        return ops.grouped_topk(logits, *rule, True, 1.0, bias, 1)[0]  # type: ignore[no-any-return]
    weights = x.new_empty((len(x), router.top_k), dtype=torch.float32)
    ops.topk_softmax(weights, *x.new_empty((2, *weights.shape), dtype=torch.int32), logits, True)
    return weights


def _call(
    how: _Route, router: Router, x: Tensor, weights: Tensor, bias: Tensor, place: int
) -> Tensor:
    return how(router, x, weights[place], bias)


def _measure(case: Case, options: Options) -> Iterator[Row]:
    router, tokens = ROUTERS[case[0]], case[1]
    x, bias = normal(tokens, router.hidden), torch.randn(router.experts, device=DEVICE) / 100
    weights = normal(_CALLS, router.experts, router.hidden) / router.hidden**0.5
    ways = {"dg_aot": _ours, "torch": _torch} | (
        {"vLLM": _vllm} if options.has_peer("vllm") else {}
    )
    calls = {name: partial(_call, how, router, x, weights, bias) for name, how in ways.items()}
    exact = _torch(router, x.double(), weights[0].double(), bias).sort().values
    for name, call in calls.items():
        require_close(name, relative_error(call(0).sort().values, exact), _TOLERANCE)
    times = race({name: Chain(call, _CALLS) for name, call in calls.items()})
    yield Row(case, times, ratios({"speed": (best(times, "torch", "vLLM"), times["dg_aot"])}))


def _suite(*tokens: int) -> Suite:
    cases = [(name, count) for name in ROUTERS for count in tokens]
    quick = "Qwen3-30B-A3B", "DeepSeek-V3"
    return Suite(cases, _measure, lambda case: case[0] in quick, ends_in_tokens=True)


SUITES = {"decode": _suite(1, 32), "prefill": _suite(256, 1024, 4096)}
