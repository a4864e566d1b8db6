"""Operands for the tests of `route`."""

import torch

from support import same_bits

BF16, FP16, FP32 = TYPES = torch.bfloat16, torch.float16, torch.float32
SIGMOID = {"scoring": "sigmoid", "logits_dtype": FP32}


def operands(tokens, experts, k, dtype=BF16, weight_dtype=None):
    x, router = torch.randn(tokens, k), torch.randn(experts, k) / k**0.5
    return x.to(dtype), router.to(weight_dtype or dtype)


def on_a_grid(*shape, step):
    """Sums of their products are exact in FP32, in any order."""
    return torch.randint(-8, 9, shape) * step


def all_same(these, those):
    return all(same_bits(*pair) for pair in zip(these, those, strict=True))
