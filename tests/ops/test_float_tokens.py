"""The GEMMs and `moe` on 4-bit weights with BF16 or FP16 tokens, against FP64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Guarded, captured, error, operand, same_bits, weight
from support.float_cases import (
    INT4,
    KINDS,
    MXFP4,
    NVFP4,
    TOKEN_TYPES,
    checkpoint,
    weights,
    whole_groups,
)
from support.late_writer import assert_waits
from support.mx_cases import gated

import dg_aot

ACTIVATIONS = ["silu", "gelu_tanh", "swiglu_oai", "situ", "relu2"]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)
each_format = pytest.mark.parametrize("kind", [MXFP4, NVFP4, INT4], ids=str)
each_type = pytest.mark.parametrize("dtype", TOKEN_TYPES, ids=str)


def tokens(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def assert_near(result, expected, tolerance=4e-3):
    """The weights of INT4 and the result are each rounded once. A few values may cancel."""
    assert result.shape == expected.shape
    if expected.numel() >= 100:
        assert error(result, expected) <= tolerance
    else:
        assert ((result - expected).abs() <= 8 * tolerance * (1 + expected.abs())).all()


@pytest.mark.slow
@each_kind
@each_type
@pytest.mark.parametrize("m", [1, 9, 65, 300])
@pytest.mark.parametrize(("n", "k"), [(1, 16), (96, 2880), (1000, 96), (203, 400)])
def test_gemm_matches_fp64(device, kind, dtype, m, n, k):
    k = whole_groups(kind, k)
    x, (b, values), guarded = tokens(m, k, dtype=dtype), weights(kind, n, k), Guarded((m, n), dtype)
    assert dg_aot.gemm(x, b, out=guarded.out) is guarded.out and guarded.is_intact()
    assert_near(guarded.out, x.double() @ values.T)
    assert same_bits(dg_aot.gemm(x, b), guarded.out)


@pytest.mark.slow
@each_kind
@given(
    m=st.integers(0, 300),
    n=st.integers(1, 300),
    groups=st.integers(1, 12),
    dtype=st.sampled_from(TOKEN_TYPES),
    out_dtype=st.sampled_from([*TOKEN_TYPES, torch.float32]),
)
def test_any_sizes_and_types(device, kind, m, n, groups, dtype, out_dtype):
    x, (b, values) = (
        tokens(m, kind.group * groups, dtype=dtype),
        weights(kind, n, kind.group * groups),
    )
    bias, out = tokens(n, dtype=out_dtype), tokens(m, n, dtype=out_dtype)
    expected = x.double() @ values.T + bias
    assert_near(dg_aot.gemm(x, b, bias=bias, out_dtype=out_dtype), expected)
    expected += out
    assert_near(dg_aot.gemm(x, b, bias=bias, out=out, accumulate=True), expected)


def each_weight(stored, dtype):
    """What the product multiplies a token by."""
    ones = torch.eye(2 * stored.data.shape[-1], dtype=dtype)
    return dg_aot.gemm(ones, stored.prepared(), out_dtype=torch.float32).double().T


@pytest.mark.parametrize(("dtype", "octaves"), [(torch.bfloat16, 120), (torch.float16, 24)])
def test_each_mxfp4_weight_is_exact_as_far_as_the_type_reaches(device, dtype, octaves):
    stored = checkpoint(MXFP4, 130, 8 * 32)
    below = torch.randint(octaves + 1, stored.scale.shape) * (torch.arange(8) > 0)
    stored = stored._replace(scale=(180 - below).byte())
    assert torch.equal(each_weight(stored, dtype), stored.values())


@each_type
def test_each_nvfp4_weight_is_exact_at_every_scale(device, dtype):
    stored = checkpoint(NVFP4, 127, 64)
    stored.scale.view(torch.uint8).copy_(torch.arange(127)[:, None] + 128 * (torch.arange(4) == 1))
    stored.scale.view(torch.uint8)[:, 2] = 0x7E
    assert torch.equal(each_weight(stored, dtype).float(), stored.values().float())


@each_type
@pytest.mark.parametrize("group", [32, 64, 128])
def test_each_int4_weight_is_rounded_as_its_checkpoint_decompresses(device, dtype, group):
    stored = checkpoint(INT4._replace(group=group, scale_type=dtype), 70, 256)
    stored.scale[::3, 1] = 0
    expected = (stored.nibbles() - 8).to(dtype) * stored.scale.repeat_interleave(group, -1)
    assert torch.equal(each_weight(stored, dtype), expected.double())


@each_format
@each_type
@pytest.mark.parametrize("m", [3, 200])
def test_a_nan_scale_spoils_only_its_column(device, kind, dtype, m):
    x, stored = tokens(m, 160, dtype=dtype), checkpoint(kind, 40, 160)
    clean, others = dg_aot.gemm(x, stored.prepared()), torch.arange(40) != 9
    stored.scale[9, 4] = 255 if kind == MXFP4 else math.nan
    found = dg_aot.gemm(x, stored.prepared())
    assert found[:, 9].isnan().all() and same_bits(found[:, others], clean[:, others])


@each_type
def test_a_group_of_zeros_adds_nothing_whatever_its_scale(device, dtype):
    x, stored = tokens(5, 160, dtype=dtype), checkpoint(MXFP4, 255, 160)
    stored.data[:, 32:48] &= 0x88
    stored.scale[:, 2] = torch.arange(255)
    assert_near(dg_aot.gemm(x, stored.prepared()), x.double() @ stored.values().T)


@each_format
@each_type
@pytest.mark.parametrize("rows", [5, 150])
def test_the_expert_gemms(device, kind, dtype, rows):
    x, (b, values) = tokens(3, rows, 352, dtype=dtype), weights(kind, 6, 72, 352)
    b, expected = b[1::2], x.double() @ values[1::2].mT
    assert dg_aot.batched_gemm(x, b).dtype == dtype
    assert_near(dg_aot.batched_gemm(x, b), expected)
    counts = torch.tensor([rows, 0, rows // 2])
    is_used = torch.arange(rows) < counts[:, None]
    assert_near(dg_aot.masked_gemm(x, b, counts, rows // 2), expected * is_used[..., None])
    assert_near(dg_aot.grouped_gemm(x[is_used], b, counts.cumsum(0)), expected[is_used])
    assert_near(dg_aot.contiguous_gemm(x[2], b, torch.full((rows,), 2)), expected[2])


@pytest.mark.slow
@each_format
@each_type
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("m", "inner"), [(2, 176), (150, 176), (33, 37), (1100, 128)])
def test_gated_gemm_takes_and_gives_floats(device, kind, dtype, activation, m, inner):
    x, (b, values) = tokens(m, 96, dtype=dtype), weights(kind, 2 * inner, 96)
    found = dg_aot.gated_gemm(x, b, activation=activation)
    assert found.dtype == dtype and found.is_contiguous()
    tolerance = 8e-3 if dtype == torch.bfloat16 else 1e-3
    assert_near(found, gated(x.double() @ values.T, activation), tolerance)


class Layer:
    def __init__(self, kinds, experts=4, hidden=288, inner=160, has_biases=True, **gate):
        hidden, inner = whole_groups(kinds[0], hidden), whole_groups(kinds[1], inner)
        rows = inner if gate.get("activation") == "relu2" else 2 * inner
        self.gate_up, self.first = weights(kinds[0], experts, rows, hidden)
        self.down, self.second = weights(kinds[1], experts, hidden, inner)
        self.biases = tokens(experts, rows) * has_biases, tokens(experts, hidden) * has_biases
        names = ("gate_up_bias", "down_bias")[: 2 * has_biases]
        self.gate, self.options = gate, gate | dict(zip(names, self.biases, strict=False))

    def inputs(self, count, top_k=3, dtype=torch.bfloat16):
        experts, hidden, _ = self.second.shape
        index = torch.randint(-1, experts + 1, (count, top_k))
        return tokens(count, hidden, dtype=dtype), index, torch.rand(count, top_k) + 0.1

    def __call__(self, x, *routing, **options):
        return dg_aot.moe(x, self.gate_up, self.down, *routing, **self.options, **options)

    def exact(self, x, index, shares):
        total = torch.zeros_like(x, dtype=torch.float64)
        for expert, (first, second) in enumerate(zip(self.first, self.second, strict=True)):
            inner = gated(x.double() @ first.T + self.biases[0][expert], **self.gate)
            result = inner @ second.T + self.biases[1][expert]
            total += (shares.double() * (index == expert)).sum(1, keepdim=True) * result
        return total

    def check(self, *inputs, tolerance=8e-3):
        result, expected = self(*inputs), self.exact(*inputs)
        assert result.dtype == inputs[0].dtype
        assert ((result - expected).norm(dim=-1) <= 0.03 * expected.norm(dim=-1)).all()
        assert not expected.any() or error(result, expected) <= tolerance


@pytest.mark.slow
@each_kind
@each_type
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("count", [1, 16, 150])
def test_a_layer_is_within_the_peers_error(device, kind, dtype, activation, count):
    layer = Layer([kind] * 2, activation=activation)
    layer.check(*layer.inputs(count, dtype=dtype))


@pytest.mark.slow
@given(
    kinds=st.tuples(*[st.sampled_from(KINDS)] * 2),
    count=st.integers(1, 20) | st.integers(1, 300),
    experts=st.integers(1, 12),
    sizes=st.tuples(st.integers(4, 28), st.integers(4, 20)),
    top_k=st.integers(1, 6),
    has_biases=st.booleans(),
    activation=st.sampled_from(ACTIVATIONS),
    dtype=st.sampled_from(TOKEN_TYPES),
)
def test_any_layer(device, kinds, count, experts, sizes, top_k, has_biases, activation, dtype):
    layer = Layer(kinds, experts, 16 * sizes[0], 16 * sizes[1], has_biases, activation=activation)
    layer.check(*layer.inputs(count, top_k, dtype), tolerance=0.012)


@pytest.mark.parametrize("count", [2, 40])
def test_fp16_overflows_only_where_the_result_does(device, count):
    layer = Layer([NVFP4] * 2, has_biases=False)
    x, index, shares = layer.inputs(count, dtype=torch.float16)
    layer.check(2000 * x, index.clamp(0, 3), shares / 10**4)


def _views(x):
    """The same values, where no kernel can load them or where they have unusual strides."""
    k = x.shape[-1]
    yield x.T.contiguous().T
    yield torch.cat([x, x], 1)[:, k:]
    yield torch.cat([x[:, :4], x], 1)[:, 4:]
    yield torch.cat([x[:, :4], x, x[:, :4]], 1)[:, 4:-4]
    yield torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)
    yield x.clone().requires_grad_()


@pytest.mark.parametrize("count", [1, 3, 40])
def test_tokens_may_have_any_strides_and_alignment(device, count):
    layer = Layer([INT4] * 2)
    x, *routing = layer.inputs(count)
    for call in (
        lambda x: dg_aot.gemm(x, layer.gate_up[1]),
        lambda x: dg_aot.gated_gemm(x, layer.gate_up[1]),
        lambda x: layer(x, *routing),
    ):
        assert all(same_bits(call(view), call(x)) for view in _views(x))
        assert same_bits(call(x[:1].expand_as(x)), call(x[:1].repeat(count, 1)))
    heads = x.expand(4, -1, -1)
    assert same_bits(*(dg_aot.batched_gemm(t, layer.gate_up) for t in (heads, heads.contiguous())))
    expected = layer(x, *routing)
    assert same_bits(layer(x, *routing, out=x), expected)


@each_format
@each_type
def test_a_token_does_not_depend_on_the_batch(device, monkeypatch, kind, dtype):
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    layer = Layer([kind] * 2, 3, 1056, 96, activation="swiglu_oai")
    inputs, first = layer.inputs(300, dtype=dtype), layer.gate_up[0]
    for call in (
        layer,
        lambda x, *_: dg_aot.gemm(x, first),
        lambda x, *_: dg_aot.gated_gemm(x, first),
    ):
        whole = call(*inputs)
        for count in 1, 9, 40, 130:
            assert same_bits(call(*(each[:count] for each in inputs)), whole[:count])


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("count", [2, 100])
def test_a_captured_graph_sees_a_reloaded_expert(on_the_gpu, kind, count):
    layer, new = Layer([kind] * 2), checkpoint(kind, 320, 288)
    inputs = layer.inputs(count)
    inputs[1][:, 0] = 2
    layer(*inputs)
    graph, results = captured(lambda: (layer(*inputs), dg_aot.dequantize(layer.gate_up[2])))
    layer.gate_up[2].reload(*new[:3])
    layer.first[2] = new.values()
    graph.replay()
    assert error(results[0], layer.exact(*inputs)) < 8e-3
    assert torch.equal(results[1], new.values().float())


@pytest.mark.gpu
@each_format
@each_type
@pytest.mark.parametrize("count", [4, 200])
@pytest.mark.parametrize("operation", ["gemm", "gated_gemm", "grouped_gemm", "moe"])
def test_it_waits_for_a_late_writer(monkeypatch, on_the_gpu, kind, dtype, count, operation):
    layer = Layer([kind] * 2, activation="swiglu_oai")

    def inputs():
        ends = torch.randint(count, (4,)).sort().values
        return *layer.inputs(count, dtype=dtype), ends

    calls = {
        "gemm": lambda x, *_: dg_aot.gemm(x, layer.gate_up[0]),
        "gated_gemm": lambda x, *_: dg_aot.gated_gemm(x, layer.gate_up[0]),
        "grouped_gemm": lambda x, *rest: dg_aot.grouped_gemm(x, layer.gate_up, rest[-1]),
        "moe": lambda *given: layer(*given[:-1]),
    }
    assert_waits(monkeypatch, inputs, calls[operation])


def test_bad_operands_name_the_fix(device):
    layer, pair = Layer([INT4] * 2), operand(4, 288)
    (x, *routing), b = layer.inputs(4), layer.gate_up[0]
    dg_aot.gemm(x, b), layer(x, *routing)
    around = x.new_zeros(4, 320)
    for call, message in [
        (lambda: dg_aot.gemm(x.float(), b), r"a has dtype torch.float32.*with .bfloat16\(\)"),
        (lambda: dg_aot.gated_gemm(x.float(), b), r"with .bfloat16\(\)"),
        (lambda: layer(x.float(), *routing), r"x has dtype torch.float32.*with .bfloat16\(\)"),
        (lambda: dg_aot.gemm(pair, b), "take a plain tensor"),
        (lambda: layer(pair, *routing), "take a plain tensor"),
        (lambda: dg_aot.gemm(x[:, :256], b), r"a has shape \[4, 256\] and b \[320, 288\]"),
        (lambda: dg_aot.gemm(around[:, :288], b, out=around), "out overlaps a in"),
        (
            lambda: dg_aot.moe(x, layer.gate_up, weight(4, 288, 160), *routing),
            "both so, or neither",
        ),
        (lambda: dg_aot.moe(x, weight(4, 320, 288), layer.down, *routing), "both so, or neither"),
    ]:
        with pytest.raises(dg_aot.Error, match=message):
            call()


def test_one_checkpoint_prepared_both_ways_is_told_apart(device):
    stored, x = checkpoint(MXFP4, 32, 64), tokens(4, 64)
    for_floats, for_fp8 = stored.prepared(), stored.prepared(activations="fp8")
    assert for_floats.data.shape == for_fp8.data.shape
    assert error(dg_aot.gemm(dg_aot.quantize(x), for_fp8), dg_aot.gemm(x, for_floats)) < 0.06
    with pytest.raises(dg_aot.InputTypeError, match=r"as dg_aot.quantize returns"):
        dg_aot.gemm(x, for_fp8)
