"""MoE layers with 4-bit weights, as a checkpoint holds them, and their reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dg_aot
from benchmarks.moe_layers import routing
from benchmarks.operands import DEVICE
from benchmarks.timing import Call

Routing = tuple[Tensor, Tensor]
"""The tokens' experts, and the router's weights."""

Layer = Callable[[Tensor, Sequence[Routing]], Call]
"""Takes the tokens and a routing for each call of a chain. Only the returned call is timed."""

OAI_SLOPE = 1.702
NVFP4_GLOBAL_SCALE = 2.0**-12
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
    limit: float | None
    is_gpt_oss: bool = False
    """Whether both GEMMs have a bias, and the gate is `swiglu_oai` in place of SiLU."""
    format: str = "mxfp4"
    group: int = 32
    activations: str = "fp8"


MODELS = (
    Model("gpt-oss-120b", 128, 128, 4, 2880, 2880, 7.0, is_gpt_oss=True),
    Model("DeepSeek-V4-Flash, TP 4", 256, 256, 6, 4096, 512, 10.0),
    Model("DeepSeek-V4-Flash, EP 8", 256, 32, 6, 4096, 2048, 10.0),
)
FLOAT_MODELS = tuple(
    model._replace(name=f"{model.name}, {model.format.upper()}", activations="float")
    for model in (
        MODELS[0],
        Model("Kimi-K2.5, TP 8", 384, 384, 8, 7168, 256, None, format="int4"),
        MODELS[1]._replace(format="nvfp4", group=16),
    )
)
W4A8_MODELS = (FLOAT_MODELS[1]._replace(name="Kimi-K2.5, TP 8, W4A8", activations="fp8"),)


class Stack(NamedTuple):
    """One matrix of each expert."""

    data: Tensor
    """Bytes [E, N, K / 2], with the even k in the low nibble."""
    scale: Tensor
    """[E, N, K / group]: BF16 for INT4, and else the bytes of E8M0 or of E4M3."""
    bias: Tensor | None
    format: str = "mxfp4"

    @property
    def group(self) -> int:
        return 2 * self.data.shape[-1] // self.scale.shape[-1]

    def places(self, experts: int) -> Tensor:
        """For each of so many experts, the matrix whose values it has."""
        return torch.arange(experts, device=DEVICE) % len(self.data)

    def repeated(self, experts: int) -> Stack:
        return self._indexed(self.places(experts))

    def interleaved(self) -> Stack:
        """The gate's rows become the even ones, as in gpt-oss's checkpoint."""
        order = torch.arange(self.data.shape[1], device=DEVICE).view(2, -1).T.flatten()
        return self._indexed((slice(None), order))

    def _indexed(self, index: Any) -> Stack:
        bias = None if self.bias is None else self.bias[index]
        return Stack(self.data[index], self.scale[index], bias, self.format)

    def prepared(self, activations: str) -> dg_aot.PreparedWeights:
        global_scale = NVFP4_GLOBAL_SCALE if self.format == "nvfp4" else None
        return dg_aot.prepare_weights(
            self.data, self.scale, self.format, activations=activations, global_scale=global_scale
        )

    def multiply(self, x: Tensor, expert: int) -> Tensor:
        """In FP64."""
        codes = torch.stack([self.data[expert] % 16, self.data[expert] // 16], -1).int()
        groups = _values(self.format).double()[codes].view(len(codes), -1, self.group)
        weight = groups * _factors(self.format, self.scale[expert]).double().unsqueeze(-1)
        return x @ weight.flatten(1).T + (0 if self.bias is None else self.bias[expert])


def _values(format: str) -> Tensor:
    """What each nibble stands for."""
    if format == "int4":
        return torch.arange(-8.0, 8.0, device=DEVICE)
    return torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], device=DEVICE)


def _factors(format: str, scale: Tensor) -> Tensor:
    if format == "nvfp4":
        return scale.view(torch.float8_e4m3fn).float() * NVFP4_GLOBAL_SCALE
    return scale.float() if format == "int4" else (scale.float() - 127).exp2()


def random_stack(
    count: int, n: int, k: int, format: str, group: int, has_bias: bool = False
) -> Stack:
    """Normal weights, rounded to the format's nearest values. Equal for equal sizes."""
    draw, values = torch.Generator(DEVICE).manual_seed(n), _values(format)
    groups = torch.randn(count, n, k // group, group, device=DEVICE, generator=draw)
    groups /= math.sqrt(k)
    needed = groups.abs().amax(-1) / values.max()
    if format == "int4":
        scale = needed.bfloat16()
    elif format == "nvfp4":
        scale = (needed / NVFP4_GLOBAL_SCALE).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        scale = (needed.log2().ceil() + 127).byte()
    groups /= _factors(format, scale).unsqueeze(-1)
    if format == "int4":
        codes = groups.round().clamp(-8, 7) + 8
    else:
        midpoints = (values[:7] + values[1:8]) / 2
        codes = torch.bucketize(groups.abs(), midpoints, out_int32=True) + 8 * (groups < 0)
    low, high = codes.byte().view(count, n, -1, 2).unbind(-1)
    bias = 0.3 * torch.randn(count, n, device=DEVICE, generator=draw).bfloat16()
    return Stack(low + 16 * high, scale, bias if has_bias else None, format)


@cache
def distinct_weights(model: Model) -> tuple[Stack, Stack]:
    """gate_up, with the gate's rows first, and down. `Stack.repeated` gives all the experts."""
    kind = model.format, model.group, model.is_gpt_oss
    return (
        random_stack(_DISTINCT, 2 * model.inner, model.hidden, *kind),
        random_stack(_DISTINCT, model.hidden, model.inner, *kind),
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
        if model.limit:
            gate, up = gate.clamp(max=model.limit), up.clamp(-model.limit, model.limit)
        if model.is_gpt_oss:
            inner = gate * (OAI_SLOPE * gate).sigmoid() * (up + 1)
        else:
            inner = gate * gate.sigmoid() * up
        is_chosen = (index % _DISTINCT == expert) & (index < model.own_experts)
        total += (weights * is_chosen).sum(1, keepdim=True) * down.multiply(inner, expert)
    return total
