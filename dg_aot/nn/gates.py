"""Tells which gate transformers' experts apply, by trying it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from dg_aot.dispatch.cpu import apply_gate
from dg_aot.formats import PLAIN_ACTIVATIONS, Gate

# They state their layout in attributes.
_PLAIN = {
    "has_bias": False,
    "is_transposed": False,
    "is_concatenated": True,
    "has_post_expert_norm": False,
}
_SMALL, _LARGE = 2.0**-10, 2.0**20


def gate_of(module: nn.Module) -> dict[str, Any] | None:
    """`activation` and `limit` for `Experts`, if that computes the same."""
    if not hasattr(module, "_apply_gate") or any(
        getattr(module, name, plain) != plain for name, plain in _PLAIN.items()
    ):
        return None
    try:
        # With a large gate the result is in proportion to the up value, as far as that is clamped.
        at_small, *_, at_large = _tried(module, [_LARGE], [_SMALL, _LARGE])[1][:, 0].tolist()
    except RuntimeError:  # it has weights of its own, on another device
        return None
    limit = at_large / at_small * _SMALL if at_small else 0.0
    if not limit > 0:
        return None
    sizes = [-1e4, -30, -3, -0.5, 0.5, 3, 30, 1e4, -0.9 * limit, 0.9 * limit, -2 * limit, 2 * limit]
    wide, seen = _tried(module, sizes, sizes)
    for activation in PLAIN_ACTIVATIONS:
        gate = Gate(activation) if limit == _LARGE else Gate(activation, float(f"{limit:.6g}"))
        expected = apply_gate(wide, gate)
        # The tanh form of GELU is a difference, which leaves negative gates few exact digits.
        slack = 1e-6 * wide.chunk(2, -1)[1].abs().clamp(max=gate.limit)
        if seen.shape == expected.shape and bool(
            ((seen - expected).abs() <= 1e-5 * expected.abs() + slack).all()
        ):
            return {"activation": activation, "limit": None if limit == _LARGE else gate.limit}
    return None


def _tried(module: Any, gates: list[float], ups: list[float]) -> tuple[Tensor, Tensor]:
    """Each gate with each up value, and the module's results for them."""
    sides = (torch.tensor(side, dtype=torch.float32, device="cpu") for side in (gates, ups))
    wide = torch.cartesian_prod(*sides).repeat_interleave(module.down_proj.shape[2], 1)
    with torch.no_grad():
        return wide, module._apply_gate(wide.clone()).float()
