"""Experts that a server builds by themselves, filled with random weights and biases."""

import torch

import dg_aot
from support import error, widened
from support.mx_cases import checkpoint, gated
from support.servers.served_model import EXPERTS, HIDDEN, routed_tokens

INNER = 128


def fill(layer, format, activation):
    """Returns the exact weights and the bias of each GEMM. The first is large enough to clamp."""
    rows, exact = INNER * (1 if activation == "relu2" else 2), []
    for prefix, shape in ("w13_", (rows, HIDDEN)), ("w2_", (HIDDEN, INNER)):
        stored = checkpoint("mxfp4", EXPERTS, *shape)
        stored.scale.add_(3 if prefix == "w13_" else 0)
        tensors, values = stored[:2], stored.values()
        if format == "fp8":
            tensors = dg_aot.quantize(values.float(), (128, 128))
            values = widened(tensors)
        bias = 4 * torch.randn(EXPERTS, shape[0]).bfloat16()
        own = {name: each for name, each in layer.named_parameters() if name.startswith(prefix)}
        for part, value in zip(("weight", "weight_scale", "bias"), (*tensors, bias), strict=True):
            (name,) = (name for name in own if name.removesuffix("_inv").endswith(part))
            own[name].data.copy_(value)
        exact += [values, bias.double()]
    return exact


def assert_right(run, exact, activation, limit, device, format):
    """`run` takes the tokens, their experts and their routing weights."""
    x, ids, weights = routed_tokens(7)
    expected = sum(
        (weights * (ids == e)).sum(1, keepdim=True)
        * (gated(x.double() @ first.T + first_bias, activation, limit) @ second.T + bias)
        for e, (first, first_bias, second, bias) in enumerate(zip(*exact, strict=True))
    )
    found = error(run(*(each.to(device) for each in (x, ids, weights))).cpu(), expected)
    assert found < (0.1 if format == "fp8" else 0.01), (format, activation, found)
