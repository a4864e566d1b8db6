"""Runs the router against the reference."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.trials import Sample, uneven, wrong_samples
from dg_aot.ops.route.op import route


def _on_a_grid(shape: tuple[int, ...], step: float) -> Tensor:
    """Sums of their products are exact in any order, so no last bit can change a choice."""
    return uneven(shape).mul(2).round().clamp(-8, 8) * step


def _sample(
    name: str, experts: int, k: int, dtype: torch.dtype, has_gate: bool = False, **options: Any
) -> Sample:
    bias_name = "choice_bias" if "scoring" in options else "bias"

    def call(
        x: Tensor, weight: Tensor | None, bias: Tensor, gate: Tensor | None, padding: Tensor | None
    ) -> tuple[Tensor, ...]:
        biases: dict[str, Any] = {bias_name: bias}
        index, weights = route(x, weight, 6, shared_gate=gate, padding=padding, **biases, **options)
        return index.float(), weights

    def inputs(tokens: int) -> tuple[Any, ...]:
        weight = _on_a_grid((experts, k), 2**-7).to(dtype) if k else None
        x = _on_a_grid((tokens, k or experts), 2**-2)
        x = x.half() if dtype == torch.float16 else x.bfloat16()
        gate = _on_a_grid((1, k), 2**-7).to(dtype) if has_gate else None
        padding = torch.arange(tokens) % 3 == 1 if "shared_experts" in options else None
        return x, weight, uneven((experts,)).mul(0.1).to(dtype), gate, padding

    return Sample(f"route, {name}", call, inputs)


SAMPLES = (
    _sample("softmax", 61, 1048, torch.bfloat16),
    _sample(
        "groups", 160, 520, torch.float32, scoring="sigmoid", groups=8, top_groups=3, scale=2.5
    ),
    _sample("many experts", 900, 264, torch.bfloat16, renormalize=False, constant_weight=True),
    _sample("FP16", 160, 2056, torch.float16),
    _sample("given logits", 384, 0, torch.float32, scoring="sqrtsoftplus", shared_experts=1),
    _sample("gated shared experts", 130, 1304, torch.bfloat16, has_gate=True, shared_experts=3),
)


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    return wrong_samples(SAMPLES, device, names, 3, 37, 600)
