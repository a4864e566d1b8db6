"""MoE layers with MXFP4 weights, as a checkpoint holds them, and their reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.moe_layers import routing
from benchmarks.operands import DEVICE
from benchmarks.timing import Call

Routing = tuple[Tensor, Tensor]
"""The tokens' experts, and the router's weights."""

Layer = Callable[[Tensor, Sequence[Routing]], Call]
"""Takes the tokens and a routing for each call of a chain. Only the returned call is timed."""

OAI_SLOPE = 1.702
_GROUP = 32
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# Expert e has the values of expert e % 7, in memory of its own. That keeps the set-up short.
_DISTINCT = 7


class Model(NamedTuple):
    name: str
    experts: int
    own_experts: int
    """This rank's, which are the first."""
    top_k: int
    hidden: int
    inner: int
    limit: float
    is_gpt_oss: bool = False
    """Whether both GEMMs have a bias, and the gate is `swiglu_oai` in place of SiLU."""


MODELS = (
    Model("gpt-oss-120b", 128, 128, 4, 2880, 2880, 7.0, is_gpt_oss=True),
    Model("DeepSeek-V4-Flash, TP 4", 256, 256, 6, 4096, 512, 10.0),
    Model("DeepSeek-V4-Flash, EP 8", 256, 32, 6, 4096, 2048, 10.0),
)


class Stack(NamedTuple):
    """One matrix of each expert."""

    data: Tensor
    """Bytes [E, N, K / 2], with the even k in the low nibble."""
    scale: Tensor
    """E8M0 bytes [E, N, K / 32]."""
    bias: Tensor | None

    def repeated(self, experts: int) -> Stack:
        places = torch.arange(experts, device=DEVICE) % len(self.data)
        bias = None if self.bias is None else self.bias[places]
        return Stack(self.data[places], self.scale[places], bias)

    def multiply(self, x: Tensor, expert: int) -> Tensor:
        """In FP64."""
        magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float64, device=DEVICE)
        codes = torch.stack([self.data[expert] % 16, self.data[expert] // 16], -1).int()
        groups = torch.cat([magnitudes, -magnitudes])[codes].view(len(codes), -1, _GROUP)
        weight = groups * (self.scale[expert].double() - 127).exp2().unsqueeze(-1)
        return x @ weight.flatten(1).T + (0 if self.bias is None else self.bias[expert])


def _random_stack(n: int, k: int, has_bias: bool) -> Stack:
    """Normal weights, rounded to the nearest MXFP4 values. Equal for equal sizes."""
    draw = torch.Generator(DEVICE).manual_seed(n)
    groups = torch.randn(_DISTINCT, n, k // _GROUP, _GROUP, device=DEVICE, generator=draw)
    groups /= math.sqrt(k)
    exponents = (groups.abs().amax(-1, keepdim=True) / _MAGNITUDES[-1]).log2().ceil()
    magnitudes = torch.tensor(_MAGNITUDES, device=DEVICE)
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    codes = torch.bucketize(groups.abs() / exponents.exp2(), midpoints, out_int32=True)
    low, high = (codes + 8 * (groups < 0)).byte().view(_DISTINCT, n, -1, 2).unbind(-1)
    bias = 0.3 * torch.randn(_DISTINCT, n, device=DEVICE, generator=draw).bfloat16()
    return Stack(low + 16 * high, (exponents[..., 0] + 127).byte(), bias if has_bias else None)


@cache
def distinct_weights(model: Model) -> tuple[Stack, Stack]:
    """gate_up, with the gate's rows first, and down. `Stack.repeated` gives all the experts."""
    return (
        _random_stack(2 * model.inner, model.hidden, model.is_gpt_oss),
        _random_stack(model.hidden, model.inner, model.is_gpt_oss),
    )


def routings(model: Model, tokens: int, skewed: bool) -> list[Routing]:
    """One for each call of a chain.

    The calls for a single token share no expert of this rank, so none finds its weights in L2.
    Under expert parallelism, each of those calls has exactly one of its experts here.
    """
    if tokens > 1:
        return [routing(model.experts, model.top_k, tokens, skewed) for _ in range(8)]
    own = torch.randperm(model.own_experts, dtype=torch.int32, device=DEVICE)
    if model.own_experts == model.experts:
        index = own[: len(own) // model.top_k * model.top_k].view(-1, 1, model.top_k)
    else:
        others = torch.rand(len(own), model.experts - len(own), device=DEVICE)
        elsewhere = others.topk(model.top_k - 1).indices.int() + len(own)
        index = torch.cat([own[:, None], elsewhere], 1).unsqueeze(1)
    return [
        (each.clone(), torch.randn(each.shape, device=DEVICE).softmax(1)) for each in index[:24]
    ]


def exact_layer(model: Model, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """In FP64, with no activation quantised."""
    gate_up, down = distinct_weights(model)
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(_DISTINCT):
        gate, up = gate_up.multiply(x.double(), expert).chunk(2, 1)
        gate, up = gate.clamp(max=model.limit), up.clamp(-model.limit, model.limit)
        if model.is_gpt_oss:
            inner = gate * (OAI_SLOPE * gate).sigmoid() * (up + 1)
        else:
            inner = gate * gate.sigmoid() * up
        is_chosen = (index % _DISTINCT == expert) & (index < model.own_experts)
        total += (weights * is_chosen).sum(1, keepdim=True) * down.multiply(inner, expert)
    return total
