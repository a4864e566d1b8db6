"""Tells which gate transformers' experts apply, by trying it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dg_aot.checkpoints.layout import is_a, turn_of
from dg_aot.dispatch.cpu import apply_gate
from dg_aot.formats import ACTIVATIONS, Gate

_SMALL, _LARGE = 2.0**-10, 2.0**20


def is_sorted(module: Any) -> bool:
    """Llama-4's experts take no routing."""
    return is_a(module, "Llama4TextExperts")


def gate_of(module: Any) -> dict[str, Any] | None:
    """`activation` and `limit` for `Experts`, if that computes the same."""
    is_known = hasattr(module, "_apply_gate") or is_sorted(module)
    if not is_known or getattr(module, "has_post_expert_norm", False):
        return None
    try:
        # With a large gate the result rises in step with the up value, as far as that is clamped.
        _, results = _tried(module, [_LARGE], [0, _SMALL, _LARGE])
        at_zero, at_small, at_large = results[:, 0].tolist()
    except (RuntimeError, AttributeError):  # it has weights of its own, or no activation
        return None
    limit = (at_large - at_zero) / ((at_small - at_zero) or math.inf) * _SMALL
    limit = float(f"{limit:.6g}") if 0 < limit < _LARGE / 2 else math.inf
    near = [side * min(limit, _LARGE) for side in (-0.9, 0.9, -2, 2)]
    sizes = [-1e4, -30, -3, -0.5, 0.5, 3, 30, 1e4, *near]
    wide, seen = _tried(module, sizes, sizes)
    for name, terms in ACTIVATIONS.items():
        for gate in Gate(name, limit), Gate(name):
            if terms.has_gate != hasattr(module, "gate_up_proj"):
                continue
            expected = apply_gate(wide, gate)
            # The tanh form of GELU is a difference, which leaves negative gates few exact digits.
            slack = 1e-6 * wide.chunk(2, -1)[1].abs().clamp(max=gate.limit) if terms.has_gate else 0
            allowed = 1e-5 * expected.abs() + slack
            if seen.shape == expected.shape and ((seen - expected).abs() <= allowed).all():
                is_free = gate.limit == terms.usual_limit == math.inf
                return {"activation": name, "limit": None if is_free else gate.limit}
    return None


@torch.no_grad()
def _tried(module: Any, gates: list[float], ups: list[float]) -> tuple[Tensor, Tensor]:
    """Each gate with each up value, and the module's results for them."""
    sides = (torch.tensor(side, dtype=torch.float64, device="cpu") for side in (gates, ups))
    width = module.down_proj.shape[1 if turn_of(module).is_transposed else 2]
    wide = torch.cartesian_prod(*sides).repeat_interleave(width, 1)
    gate, up = wide.clone().chunk(2, -1)
    if not hasattr(module, "gate_up_proj"):
        return up.clone(), module.act_fn(up)
    if is_sorted(module):
        return wide, module.act_fn(gate) * up
    given = torch.stack([gate, up], 2 if turn_of(module).is_interleaved else 1)
    return wide, module._apply_gate(given.flatten(1))
