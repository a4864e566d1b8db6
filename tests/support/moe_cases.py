"""An expert layer's operands, and its result in FP64."""

import math

import torch

import dg_aot
from support import error, part, product, weight, widened

ACTIVATIONS = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu_tanh": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
}
# A last bit of the gate can move an FP8 value by a whole step.
TOLERANCE = 0.025


def small(*shape):
    """Weights that keep the gate in the range where it bends."""
    data, scale = weight(*shape)
    return dg_aot.Quantized(data, scale / math.sqrt(shape[-1]))


def layer(tokens, experts=5, hidden=272, inner=192, top_k=3, dtype=torch.bfloat16):
    return (
        torch.randn(tokens, hidden).to(dtype),
        small(experts, 2 * inner, hidden),
        small(experts, hidden, inner),
        torch.randint(-1, experts + 1, (tokens, top_k)),
        torch.rand(tokens, top_k) + 0.1,
    )


def gated(wide, activation="silu", limit=math.inf):
    gate, up = wide.chunk(2, -1)
    return ACTIVATIONS[activation](gate.clamp(max=limit)) * up.clamp(-limit, limit)


def exact(x, gate_up, down, index, weights, pow2_scales=False, **gate):
    tokens = x if isinstance(x, tuple) else dg_aot.quantize(x, pow2_scales=pow2_scales)
    total = torch.zeros(tokens[0].shape, dtype=torch.float64)
    for expert in range(len(down.data)):
        if (chosen := (index == expert).any(-1)).any():
            rows = gated(widened(tokens)[chosen] @ widened(part(gate_up, expert)).T, **gate)
            rows = dg_aot.quantize(rows.float(), pow2_scales=pow2_scales)
            factor = (weights.double() * (index == expert)).sum(-1, keepdim=True)
            total[chosen] += factor[chosen] * product(rows, part(down, expert))
    return total


def assert_matches(result, expected, for_a_token=3 * TOLERANCE):
    """Token by token, so that one wrong row among many shows."""
    assert result.shape == expected.shape
    distances, sizes = (result.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    wrong = distances > for_a_token * sizes
    assert not wrong.any() and not result.isnan().any(), (distances / sizes)[wrong]
    assert not expected.any() or error(result, expected) <= TOLERANCE
