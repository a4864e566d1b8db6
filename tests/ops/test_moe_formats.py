"""`moe` in every format, with biases and every gate, against FP64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import PROJECT, captured, error, operand, same_bits, widened
from support.late_writer import assert_waits
from support.moe_cases import assert_matches
from support.mx_cases import FORMATS, checkpoint, gated, weights

import dg_aot

PLAIN = [(128, 128), (1, None), (None, None), (1, 32), (32, 32)]
ACTIVATIONS = ["silu", "gelu_tanh", "swiglu_oai", "situ", "relu2"]
each_prepared = pytest.mark.parametrize("format", FORMATS)
each_format = pytest.mark.parametrize("format", [*FORMATS, *PLAIN], ids=str)


def stack(format, *shape):
    if format in FORMATS:
        return weights(format, *shape)
    data, scale = operand(*shape, block=format)
    pair = data, scale / math.sqrt(shape[-1])
    return pair, widened(pair)


class Layer:
    def __init__(self, formats, experts=4, hidden=288, inner=160, biases=(True, True), **gate):
        rows = inner if gate.get("activation") == "relu2" else 2 * inner
        self.gate_up, self.first = stack(formats[0], experts, rows, hidden)
        self.down, self.second = stack(formats[1], experts, hidden, inner)
        shapes = {"gate_up_bias": (experts, rows), "down_bias": (experts, hidden)}
        self.biases = {
            name: torch.randn(shape).bfloat16()
            for (name, shape), has in zip(shapes.items(), biases, strict=True)
            if has
        }
        self.gate, self.formats = gate, tuple(formats)

    def inputs(self, tokens, top_k=3, dtype=torch.bfloat16):
        experts, hidden, _ = self.second.shape
        index = torch.randint(-1, experts + 1, (tokens, top_k))
        return torch.randn(tokens, hidden).to(dtype), index, torch.rand(tokens, top_k) + 0.1

    def __call__(self, x, *routing, **options):
        options = self.biases | self.gate | options
        return dg_aot.moe(x, self.gate_up, self.down, *routing, **options)

    def blocks(self, x, index):
        """What the inputs of the two GEMMs are quantised in."""
        may_choose = self.formats == ("mxfp4", "mxfp4") and not isinstance(x, tuple)
        is_many = index.numel() >= max(4096, 24 * len(self.first))
        return [(1, None if may_choose and is_many else 128)] * 2

    def exact(self, x, index, shares):
        blocks = self.blocks(x, index)
        tokens = widened(x if isinstance(x, tuple) else dg_aot.quantize(x, blocks[0]))
        total, none = torch.zeros_like(tokens), [0] * len(self.first)
        is_bf16 = isinstance(x, tuple) or x.dtype == torch.bfloat16
        for expert in range(len(self.first)):
            wide = tokens @ self.first[expert].T + self.biases.get("gate_up_bias", none)[expert]
            inner = gated(wide.bfloat16().double() if is_bf16 else wide, **self.gate).float()
            inner = inner if blocks[0][1] else inner.bfloat16()
            rows = widened(dg_aot.quantize(inner, blocks[1]))
            result = rows @ self.second[expert].T + self.biases.get("down_bias", none)[expert]
            total += (shares.double() * (index == expert)).sum(1, keepdim=True) * result
        return total

    def check(self, *inputs):
        """A last bit of the gate moves an FP8 value by a step, which few tokens do not average."""
        result, expected = self(*inputs), self.exact(*inputs)
        assert ((result - expected).norm(dim=-1) <= 0.1 * expected.norm(dim=-1)).all()
        if expected.any():
            usual = 0.025 if self.blocks(*inputs[:2])[0][1] else 0.035
            assert error(result, expected) <= (usual if len(result) >= 16 else 0.06)


@each_format
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_every_format_and_gate(device, format, activation, tokens):
    layer = Layer([format] * 2, activation=activation)
    layer.check(*layer.inputs(tokens))


@given(
    formats=st.tuples(*[st.sampled_from([*FORMATS, *FORMATS, *PLAIN])] * 2),
    tokens=st.integers(1, 20) | st.integers(1, 300),
    experts=st.integers(1, 12),
    sizes=st.tuples(st.integers(2, 14), st.integers(2, 10)),
    top_k=st.integers(1, 6),
    biases=st.tuples(st.booleans(), st.booleans()),
    activation=st.sampled_from(ACTIVATIONS),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_any_mix(device, formats, tokens, experts, sizes, top_k, biases, activation, dtype):
    layer = Layer(formats, experts, 32 * sizes[0], 32 * sizes[1], biases, activation=activation)
    layer.check(*layer.inputs(tokens, top_k, dtype))


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("sizes", [(2880, 96), (96, 2880)])
def test_the_sizes_of_gpt_oss(device, tokens, sizes):
    layer = Layer(["mxfp4"] * 2, 3, *sizes, activation="swiglu_oai")
    layer.check(*layer.inputs(tokens, 4))


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("activation", ["swiglu_oai", "situ"])
@pytest.mark.parametrize("limit", [None, 2.0, math.inf])
def test_large_values_meet_the_limit(device, tokens, activation, limit):
    layer = Layer(["mxfp4"] * 2, activation=activation, limit=limit)
    x, *routing = layer.inputs(tokens)
    layer.check(10 * x, *routing)


@pytest.mark.parametrize("format", ["mxfp4", (128, 128)], ids=str)
@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_biases_of_any_type_and_strides(device, format, tokens, dtype):
    layer = Layer([format] * 2)
    layer.biases = {name: (b / 16).round(decimals=1) for name, b in layer.biases.items()}
    inputs = layer.inputs(tokens)
    turned = {name: bias.to(dtype).T.contiguous().T for name, bias in layer.biases.items()}
    assert same_bits(layer(*inputs, **turned), layer(*inputs))


@pytest.mark.parametrize("tokens", [2, 40])
def test_the_routing_weight_multiplies_the_down_bias(device, tokens):
    layer = Layer(["mxfp4"] * 2, biases=(False, True))
    x, index, shares = layer.inputs(tokens, dtype=torch.float32)
    is_chosen = index[..., None] == torch.arange(4)
    expected = (is_chosen * shares[..., None]).sum(1).double() @ layer.biases["down_bias"].double()
    torch.testing.assert_close(layer(0 * x, index, shares), expected.float())


@pytest.mark.parametrize(
    ("format", "block"),
    [
        *((format, block) for format in FORMATS for block in ((1, 128), (1, None), (None, None))),
        ((1, None), (1, None)),
        ((None, None), (None, None)),
        ((32, 32), (1, 32)),
        ((1, 32), (1, 32)),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [2, 40])
def test_quantised_tokens(device, format, block, tokens):
    layer = Layer([format] * 2)
    layer.check(operand(tokens, 288, block=block), *layer.inputs(tokens)[1:])


@each_format
@pytest.mark.parametrize("tokens", [2, 40])
def test_float_tokens_are_quantised_in_128s_in_every_format(device, format, tokens):
    """A scale for the whole row would flush the small values, and only those have weights."""
    layer = Layer([format] * 2, biases=(False, False))
    if format in FORMATS:
        stored = checkpoint(format, *layer.first.shape)
        stored.data.view(torch.uint8).unflatten(-1, (9, -1))[..., :4, :] = 0
        layer.gate_up, layer.first = stored.prepared(), stored.values()
    else:
        layer.gate_up[0].view(torch.uint8)[..., :128] = 0
        layer.first = widened(layer.gate_up)
    x, *routing = layer.inputs(tokens)
    x[:, :128] *= 2.0**20
    layer.check(x, *routing)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_mxfp4_takes_one_scale_for_a_token_from_so_many_pairs(device, dtype):
    layer = Layer(["mxfp4"] * 2, activation="swiglu_oai")
    inputs = layer.inputs(512, 8, dtype)
    fewer = [each[:511] for each in inputs]
    layer.check(*inputs), layer.check(*fewer)
    assert error(layer(*inputs)[:511], layer(*fewer)) > 0.02
    assert same_bits(layer(*inputs), layer(*inputs))


@pytest.mark.parametrize("tokens", [4, 40, 1400])
def test_the_number_of_all_experts_changes_only_the_kernels(device, tokens):
    layer = Layer(["mxfp4"] * 2)
    inputs = layer.inputs(tokens)
    assert error(layer(*inputs, total_experts=32), layer(*inputs)) < 0.02


def test_a_bad_number_of_all_experts_is_refused(device):
    layer = Layer(["mxfp4"] * 2)
    for bad, words in (2, "alone holds 4"), (0, "positive"), (8.0, "an int"), (True, "an int"):
        with pytest.raises(dg_aot.Error, match=words):
            layer(*layer.inputs(3), total_experts=bad)


@pytest.mark.slow
def test_the_number_of_all_experts_is_traced(device):
    layer = Layer(["mxfp4"] * 2)
    inputs, call = layer.inputs(9), torch.compile(layer.__call__, backend="eager", fullgraph=True)
    assert same_bits(call(*inputs, total_experts=32), layer(*inputs, total_experts=32))
    with pytest.raises(dg_aot.Error, match="alone holds 4"):
        call(*inputs, total_experts=2)


def test_rows_that_no_pair_of_this_rank_fills_do_no_harm(device):
    layer = Layer(["mxfp4"] * 2)
    x, index, shares = layer.inputs(1400)
    layer(x * math.nan, index.clamp(0, 3), shares)  # leaves NaN where the next scratch may lie
    layer.check(x, index.where(torch.rand(index.shape) < 0.1, -1), shares)
    assert not layer(x, index + 9, shares).any()


@each_prepared
def test_a_token_does_not_depend_on_the_batch(device, monkeypatch, format):
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    layer = Layer([format] * 2, activation="swiglu_oai")
    inputs = layer.inputs(300)
    whole = layer(*inputs)
    for tokens in 1, 9, 40, 130:
        assert same_bits(layer(*(each[:tokens] for each in inputs)), whole[:tokens])


@each_prepared
@pytest.mark.parametrize("tokens", [2, 40])
def test_a_ranks_experts_are_a_slice(device, format, tokens):
    layer = Layer([format] * 2, experts=6)
    x, index, shares = layer.inputs(tokens)
    expected = layer.exact(x, index.where(index >= 3, -1), shares)
    layer.gate_up, layer.down = layer.gate_up[3:], layer.down[3:]
    layer.biases = {name: bias[3:] for name, bias in layer.biases.items()}
    assert_matches(layer(x, index - 3, shares), expected)


@pytest.mark.gpu
@each_prepared
@pytest.mark.parametrize("tokens", [2, 100, 400])
def test_a_captured_graph_sees_a_reloaded_expert(format, tokens):
    with torch.device("cuda"):
        layer, new = Layer([format] * 2), checkpoint(format, 320, 288)
        inputs = layer.inputs(tokens)
        inputs[1][:, 0] = 2
        layer(*inputs)
        graph, result = captured(lambda: layer(*inputs))
        layer.gate_up[2].reload(*new[:2])
        layer.first[2] = new.values()
        graph.replay()
        assert same_bits(result, layer(*inputs))
        layer.check(*inputs)


@pytest.mark.gpu
@each_prepared
@pytest.mark.parametrize("tokens", [4, 100, 400])
def test_it_waits_for_a_late_writer(monkeypatch, format, tokens):
    with torch.device("cuda"):
        layer = Layer([format] * 2, activation="swiglu_oai")
        assert_waits(monkeypatch, lambda: layer.inputs(tokens), layer)


def test_bad_options_name_the_fix(device):
    layer = Layer(["mxfp4", (1, None)])
    inputs = layer.inputs(4)
    out = layer.biases["down_bias"]
    for options, message in [
        ({"down_bias": torch.zeros(288)}, r"down_bias has shape \[288\], but needs \[4, 288\]"),
        ({"gate_up_bias": torch.zeros(4, 160)}, r"needs \[4, 320\]"),
        ({"gate_up_bias": torch.zeros(4, 320).int()}, "gate_up_bias has dtype torch.int32"),
        ({"down_bias": torch.zeros(4, 288, device="meta")}, "down_bias is on meta"),
        ({"out": out}, "out overlaps down_bias"),
        ({"activation": "relu2"}, r"relu2 has no gate, so they must be \[E, I, H\]"),
        ({"activation": "relu2", "limit": 7.0}, "relu2 has no gate to cap"),
        ({"activation": "relu"}, "or 'swiglu_oai' or 'situ' or 'relu2'"),
    ]:
        with pytest.raises(dg_aot.Error, match=message):
            layer(*inputs, **options)
    plain = Layer([(1, None)] * 2)
    with pytest.raises(dg_aot.InputValueError, match="Quantise with one of these blocks"):
        plain(operand(4, 288), *inputs[1:])


@pytest.mark.slow
def test_the_manuals_layer_is_that_of_gpt_oss_in_transformers(device):
    pytest.importorskip("transformers")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss import GptOssConfig, modeling_gpt_oss

    config = GptOssConfig(num_local_experts=4, hidden_size=288, intermediate_size=160)
    config._experts_implementation = "eager"
    theirs, tensors = modeling_gpt_oss.GptOssExperts(config).requires_grad_(False), {}
    for name, n, k in ("gate_up_proj", 320, 288), ("down_proj", 288, 160):
        data, scales, _ = checkpoint("mxfp4", 4, n, k)
        blocks, bias = data.unflatten(-1, (-1, 16)), torch.randn(4, n)
        getattr(theirs, name).copy_(convert_moe_packed_tensors(blocks, scales))
        getattr(theirs, f"{name}_bias").copy_(bias)
        stored = {"blocks": blocks, "scales": scales, "bias": bias}
        tensors |= {f"{name}_{part}": tensor.cpu() for part, tensor in stored.items()}
    x, (shares, index) = 3 * torch.randn(40, 288).bfloat16(), torch.rand(40, 4).topk(2)
    names = {"x": x, "top_k_index": index, "top_k_weights": shares, "tensors": tensors}
    names |= {"torch": torch, "dg_aot": dg_aot}
    exec((PROJECT / "docs/four-bit.md").read_text("utf-8").split("```")[1][len("python") :], names)
    assert error(names["y"], theirs(x.float(), index, shares)) < 8e-3
