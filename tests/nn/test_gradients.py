"""Gradients through frozen layers, against FP64's through the dequantised weights."""

import math

import pytest
import torch
from support import error, mx_cases, same_bits, weight, widened
from torch import nn
from torch.utils.checkpoint import checkpoint

import dg_aot
from dg_aot.nn import Experts, Linear


def linear_case(n=200, dtype=torch.bfloat16, tokens=21):
    layer = Linear(272, n, dtype=dtype)
    stored = weight(n, 272)
    layer.load_state_dict({"weight": stored.data, "scale": stored.scale}, strict=False)

    def exact(x):
        return x @ widened(stored).T

    return layer, exact, [torch.randn(2, tokens, 272, dtype=dtype)]


def experts_case(activation="silu", limit=None, dtype=torch.bfloat16, tokens=75):
    gate_up, down = weight(5, 288, 256), weight(5, 256, 144)
    gate_up.scale.div_(24)
    layer = Experts(5, 256, 144, activation=activation, limit=limit)
    names = [name + end for name in ("gate_up_proj", "down_proj") for end in ("", "_scale_inv")]
    layer.load_state_dict(dict(zip(names, (*gate_up, *down), strict=True)))
    chosen = torch.randint(-2, 7, (2, tokens, 3))
    chosen[chosen == 1] = 2

    def exact(x, chosen, shares):
        first, up = torch.einsum("bth,eih->btei", x, widened(gate_up)).chunk(2, -1)
        if limit:
            first, up = first.clamp(max=limit), up.clamp(-limit, limit)
        act = nn.SiLU() if activation == "silu" else nn.GELU("tanh")
        each = torch.einsum("btei,ehi->bteh", act(first) * up, widened(down))
        by_expert = ((chosen[..., None] == torch.arange(5)) * shares[..., None]).sum(-2)
        return torch.einsum("bte,bteh->bth", by_expert, each)

    return (
        layer,
        exact,
        [torch.randn(2, tokens, 256, dtype=dtype), chosen, torch.rand(chosen.shape)],
    )


def gradients(function, inputs, dtype=None):
    """Of a fixed mixture of the result, for the inputs that are floats."""
    inputs = [
        x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x for x in inputs
    ]
    result = function(*inputs)
    mixture = torch.arange(result.numel()).square().remainder(251).view(result.shape) / 128 - 1
    (result * mixture).sum().backward()
    return [x.grad for x in inputs if x.requires_grad]


def assert_right(layer, exact, inputs, within=0.06):
    ours, expected = gradients(layer, inputs), gradients(exact, inputs, torch.float64)
    for result, wanted in zip(ours, expected, strict=True):
        assert result.shape == wanted.shape and error(result, wanted) < within


@pytest.mark.parametrize("n", [1, 130, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_linear(device, n, dtype):
    assert_right(*linear_case(n, dtype), within=0.03)


def test_a_bias_can_train(device):
    layer, _, (x,) = linear_case(dtype=torch.float32)
    layer.bias.requires_grad_()
    mixture = torch.randn(2, 21, 200)
    layer(x).mul_(mixture).sum().backward()
    assert error(layer.bias.grad, mixture.sum((0, 1))) < 1e-6


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_experts(device, activation, dtype):
    assert_right(*experts_case(activation, dtype=dtype))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("n", [40, 256])
def test_a_prepared_linear_layer(device, format, n):
    stored, layer = mx_cases.checkpoint(format, n, 288), Linear(288, n, False, format=format)
    layer.load_state_dict({"weight": stored.data, "weight_scale": stored.scale})
    x, floats = torch.randn(2, 21, 288), stored.values()
    assert error(layer.weight, floats) < 1e-5 and error(layer(x), x.double() @ floats.T) < 0.04
    assert_right(layer, lambda x: x @ floats.T, [x], within=0.05)


@pytest.mark.parametrize("activation", ["silu", "swiglu_oai", "situ", "relu2"])
@pytest.mark.parametrize("format", [None, "mxfp4", "mxfp8"])
def test_experts_with_biases_and_any_activation(device, activation, format):
    layer = Experts(5, 256, 160, activation=activation, format=format, bias=True)
    for name, each in layer.named_parameters():
        each.copy_(torch.randn(each.shape) / (2 if "bias" in name else 12))
    first, first_bias, second, second_bias = (each.double() for each in layer.parameters())

    def exact(x, chosen, shares):
        wide = torch.einsum("th,eih->tei", x, first) + first_bias
        each = torch.einsum("tei,ehi->teh", mx_cases.gated(wide, activation), second) + second_bias
        by_expert = ((chosen[..., None] == torch.arange(5)) * shares[..., None]).sum(-2)
        return torch.einsum("te,teh->th", by_expert, each)

    x, *routing = inputs = torch.randn(75, 256), torch.randint(-1, 6, (75, 3)), torch.rand(75, 3)
    assert error(layer(*inputs), exact(x.double(), routing[0], routing[1].double())) < 0.08
    assert_right(layer, exact, inputs, within=0.1)
    layer.down_proj = nn.Parameter(second.float())
    assert_right(layer, exact, inputs, within=1e-3)


def test_a_clamped_value_has_no_gradient(device):
    """The tokens are exact in FP8, so that few values are rounded across the limit."""
    layer, exact, (x, *routing) = experts_case(limit=1.0)
    assert_right(layer, exact, [x.sign(), *routing], within=0.08)


def test_other_ranks_experts_and_nan_tokens_spoil_nothing_else(device):
    layer, _, (x, chosen, shares) = experts_case()
    clean, is_away = gradients(layer, [x, chosen, shares]), (chosen < 0) | (chosen >= 5)
    x[0], shares[is_away] = math.nan, math.nan
    of_x, of_shares = gradients(layer, [x, chosen, shares])
    assert same_bits(of_x[1], clean[0][1]) and same_bits(of_shares[1], clean[1][1])
    assert not of_shares[is_away].any()


cases = pytest.mark.parametrize("case", [linear_case, experts_case])


@cases
def test_no_tokens(device, case):
    layer, _, inputs = case(tokens=0)
    assert gradients(layer, inputs)[0].shape == inputs[0].shape


@cases
def test_the_same_bits_again_and_under_checkpointing(device, case):
    layer, _, inputs = case()
    again = gradients(lambda *x: checkpoint(layer, *x, use_reentrant=False), inputs)
    assert all(map(same_bits, gradients(layer, inputs), again))
    assert same_bits(layer(*inputs), layer(inputs[0].requires_grad_(), *inputs[1:]).detach())


@cases
def test_autocast(device, case):
    with torch.autocast(device, torch.bfloat16):
        assert_right(*case(dtype=torch.float32))


def float_tokens_case():
    layer = Linear.from_float(nn.Linear(128, 48, False), format="int4-g32-float")
    values = layer.weight.double()
    return layer, lambda x: x @ values.T, [torch.randn(2, 21, 128, dtype=torch.bfloat16)]


@pytest.mark.parametrize("case", [linear_case, experts_case, float_tokens_case])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled(device, case, backend):
    torch.compiler.reset()
    layer, exact, inputs = case()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    assert_right(compiled, exact, inputs)


@cases
def test_no_copy_of_the_weights_is_saved(case):
    (layer, _, inputs), saved = case(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        layer(inputs[0].requires_grad_(), *inputs[1:])
    assert {x.data_ptr() for x in saved if x is not None} <= {
        x.data_ptr() for x in (*layer.state_dict().values(), *inputs)
    }


@cases
@pytest.mark.parametrize("compiled", [False, True])
def test_the_weights_have_no_gradient(case, compiled):
    torch.compiler.reset()
    layer, _, inputs = case()
    run = torch.compile(layer.requires_grad_(), backend="aot_eager", disable=not compiled)
    result = run(*inputs)
    with pytest.raises(dg_aot.UnsupportedError, match="frozen"):
        result.sum().backward()


@cases
def test_there_is_no_second_derivative(case):
    layer, _, (x, *rest) = case()
    with pytest.raises(dg_aot.UnsupportedError, match="create_graph"):
        torch.autograd.grad(layer(x.requires_grad_(), *rest).sum(), x, create_graph=True)


@pytest.mark.gpu
@cases
def test_the_backward_pass_never_waits_for_the_gpu(case):
    with torch.device("cuda"):
        layer, _, inputs = case()
        expected = gradients(layer, inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            again = gradients(layer, inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(map(same_bits, again, expected))
