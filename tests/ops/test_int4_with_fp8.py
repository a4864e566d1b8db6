"""The GEMMs and `moe` on INT4 weights with FP8 tokens, against FP64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FP8, Guarded, error, operand, same_bits, weight, widened
from support.float_cases import INT4, KINDS, checkpoint, whole_groups
from support.late_writer import assert_waits
from support.mx_cases import gated

import dg_aot

INT4_KINDS = [kind for kind in KINDS if kind.format == "int4"]
BLOCKS = [(1, 128), (1, None), (None, None)]
each_kind = pytest.mark.parametrize("kind", INT4_KINDS, ids=str)
each_block = pytest.mark.parametrize("block", BLOCKS, ids=str)


def weights(*shape, kind=INT4):
    stored = checkpoint(kind, *shape)
    return stored.prepared(activations="fp8"), stored.values()


def in_fp32(a, b, **options):
    return dg_aot.gemm(a, b, out_dtype=torch.float32, **options)


def rows_are_near(result, expected, tolerance):
    return ((result - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


@each_kind
@each_block
@pytest.mark.parametrize(("m", "n", "k"), [(1, 96, 2880), (9, 1000, 96), (150, 203, 400)])
def test_gemm_matches_fp64(device, kind, block, m, n, k):
    k = whole_groups(kind, k)
    a, (b, values) = operand(m, k, block=block), weights(n, k, kind=kind)
    guarded, expected = Guarded((m, n), torch.float32), widened(a) @ values.T
    dg_aot.gemm(a, b, out=guarded.out)
    assert guarded.is_intact() and rows_are_near(guarded.out, expected, 6e-4)
    assert same_bits(dg_aot.gemm(a, b), guarded.out.bfloat16())


@pytest.mark.slow
@given(
    kind=st.sampled_from(INT4_KINDS),
    block=st.sampled_from(BLOCKS),
    m=st.integers(1, 300) | st.just(4500),
    n=st.integers(40, 300),
    groups=st.integers(1, 12),
    is_e8m0=st.booleans(),
)
def test_any_sizes_strides_and_scales(device, kind, block, m, n, groups, is_e8m0):
    k = kind.group * groups
    (data, scale), (b, values) = operand(m, k, block=block), weights(n, k, kind=kind)
    data = torch.cat([data.view(torch.uint8)] * 2, 1)[:, k:].view(FP8)
    a = data, scale.to(torch.float8_e8m0fnu) if is_e8m0 else scale
    bias, out = torch.randn(n), torch.randn(m, n)
    expected = widened(a) @ values.T + bias + out
    assert error(dg_aot.gemm(a, b, bias=bias, out=out, accumulate=True), expected) < 6e-4


@pytest.mark.gpu
def test_rows_longer_than_a_cta_holds(on_the_gpu):
    a, (b, values) = operand(3, 40000), weights(64, 40000)
    a.scale[1, -1] *= 1e6
    assert rows_are_near(in_fp32(a, b), widened(a) @ values.T, 6e-4)


@pytest.mark.parametrize("group", [32, 64, 128])
def test_each_weight_with_a_bf16_scale_is_exact(device, group):
    b, values = weights(70, 256, kind=INT4._replace(group=group))
    assert torch.equal(in_fp32((torch.eye(256).to(FP8), torch.ones(256, 2)), b).T.double(), values)


def test_scales_of_any_size_or_sign_neither_overflow_nor_vanish(device):
    (data, scale), (b, values) = operand(41, 384), weights(80, 384)
    data.view(torch.uint8)[:, ::5] = 0x7E  # 448
    sizes = torch.tensor([(-2.0) ** octave for octave in range(-100, 105, 5)])
    scale.copy_(sizes[:, None] * torch.tensor([1.999, 1e-3, -1.0]))
    assert rows_are_near(in_fp32((data, scale), b), widened((data, scale)) @ values.T, 6e-4)


def test_a_block_of_zeros_may_have_any_scale(device):
    (data, scale), (b, _) = operand(4, 384), weights(80, 384)
    data.view(torch.uint8)[:, 128:256] &= 0x80
    expected = in_fp32((data, scale), b)
    scale[:, 1] = torch.tensor([0, 1e-40, 1e10, -3e38])
    assert torch.equal(in_fp32((data, scale), b), expected)


@pytest.mark.parametrize("m", [5, 200])
def test_what_is_not_finite_spoils_only_its_row(device, m):
    (data, scale), (b, _) = operand(m, 384), weights(80, 384)
    clean = dg_aot.gemm((data, scale), b)
    scale[:3, 1] = torch.tensor([math.nan, math.inf, -math.inf])
    data.view(torch.uint8)[2, 128:256], data.view(torch.uint8)[3, 7] = 0, 0x7F
    found = dg_aot.gemm((data, scale), b)
    assert not found[:4].isfinite().any() and same_bits(found[4:], clean[4:])


@each_block
@pytest.mark.parametrize("rows", [5, 150])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_the_expert_gemms_pass_stale_rows_by(device, block, rows, index_type):
    a, (b, values) = operand(3, rows, 352, block=block), weights(3, 72, 352)
    expected = widened(a) @ values.mT
    assert error(dg_aot.batched_gemm(a, b), expected) < 2e-3
    counts = torch.tensor([rows, 0, rows // 2], dtype=index_type)
    is_used = torch.arange(rows) < counts[:, None]
    codes, scale = a.data.view(torch.uint8), a.scale.expand(3, rows, -1).clone()
    codes[~is_used], scale[~is_used] = 0x7F, math.inf
    expected *= is_used[..., None]
    assert error(dg_aot.masked_gemm((a.data, scale), b, counts, rows // 2), expected) < 2e-3
    packed = codes[[0, 2]].flatten(0, 1).view(FP8), scale[[0, 2]].flatten(0, 1)
    ends = counts.cumsum(0, dtype=index_type)
    for offsets in ends, torch.cat([0 * ends[:1], ends]):
        assert error(dg_aot.grouped_gemm(packed, b, offsets), expected[[0, 2]].flatten(0, 1)) < 2e-3
    experts = torch.where(is_used[2], 2, -1).to(index_type)
    assert error(dg_aot.contiguous_gemm((a.data[2], scale[2]), b, experts), expected[2]) < 2e-3


@pytest.mark.parametrize("activation", ["silu", "swiglu_oai", "relu2"])
@pytest.mark.parametrize(("m", "inner", "block"), [(2, 176, (1, 128)), (150, 37, (1, None))])
def test_gated_gemm_returns_blocks_of_128(device, activation, m, inner, block):
    a, (b, values) = operand(m, 288, block=block), weights(2 * inner, 288)
    found = dg_aot.gated_gemm(a, b, activation=activation, pow2_scales=True)
    expected = gated(widened(a) @ values.T, activation)
    assert found.scale.shape == (m, -(-expected.shape[1] // 128))
    assert (torch.frexp(found.scale).mantissa == 0.5).all()
    assert error(widened(found), expected) < 0.04


class Layer:
    def __init__(self, kind=INT4, experts=4):
        self.hidden, inner = whole_groups(kind, 288), whole_groups(kind, 160)
        shapes = (experts, 2 * inner, self.hidden), (experts, self.hidden, inner)
        self.stored = [checkpoint(kind, *shape) for shape in shapes]
        self.stacks = [each.prepared(activations="fp8") for each in self.stored]

    def routing(self, count):
        return torch.randint(4, (count, 4)), torch.rand(count, 4) + 0.1

    def exact(self, x, index, shares):
        first, second = (each.values() for each in self.stored)
        results = gated(x @ first.mT) @ second.mT
        return (results[index, torch.arange(len(x))[:, None]] * shares[..., None]).sum(1)


@each_kind
@each_block
@pytest.mark.parametrize("count", [1, 5, 100])
def test_a_layer_with_fp8_tokens_is_within_the_peers_error(device, kind, block, count):
    layer = Layer(kind)
    x, routing = operand(count, layer.hidden, block=block), layer.routing(count)
    found = dg_aot.moe(x, *layer.stacks, *routing)
    assert error(found, layer.exact(widened(x), *routing)) < 8e-3
    assert same_bits(found, dg_aot.moe(dg_aot.dequantize(x).bfloat16(), *layer.stacks, *routing))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("count", [2, 40])
def test_a_layer_multiplies_float_tokens_as_they_are(device, dtype, count):
    layer = Layer()
    x, routing = torch.randn(count, layer.hidden, dtype=dtype), layer.routing(count)
    expected = dg_aot.moe(x, *(each.prepared() for each in layer.stored), *routing)
    assert same_bits(dg_aot.moe(x, *layer.stacks, *routing), expected)


def test_a_token_does_not_depend_on_the_batch(device, monkeypatch):
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    layer = Layer()
    inputs, first = (*operand(200, layer.hidden), *layer.routing(200)), layer.stacks[0][0]
    for call in (
        lambda data, scale, *routing: dg_aot.moe((data, scale), *layer.stacks, *routing),
        lambda *given: dg_aot.gemm(given[:2], first),
        lambda *given: dg_aot.gated_gemm(given[:2], first).data,
    ):
        whole = call(*inputs)
        for count in 1, 9, 130:
            assert same_bits(call(*(each[:count] for each in inputs)), whole[:count])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [4, 200])
@pytest.mark.parametrize("operation", ["gemm", "gated_gemm", "grouped_gemm", "masked_gemm", "moe"])
def test_it_waits_for_a_late_writer(monkeypatch, on_the_gpu, count, operation):
    layer = Layer()
    b = layer.stacks[0]

    def inputs():
        ends = torch.randint(count, (4,)).sort().values
        return *operand(count, layer.hidden), *layer.routing(count), ends

    def masked(data, scale, *rest):
        a = data.view(4, count // 4, -1), scale.view(4, count // 4, -1)
        return dg_aot.masked_gemm(a, b, (rest[-1] + 3) // 4, 1)

    calls = {
        "gemm": lambda *given: dg_aot.gemm(given[:2], b[0]),
        "gated_gemm": lambda *given: dg_aot.dequantize(dg_aot.gated_gemm(given[:2], b[0])),
        "grouped_gemm": lambda *given: dg_aot.grouped_gemm(given[:2], b, given[-1]),
        "masked_gemm": masked,
        "moe": lambda *given: dg_aot.moe(given[:2], *layer.stacks, *given[2:4]),
    }
    assert_waits(monkeypatch, inputs, calls[operation])


def test_the_weights_are_those_for_floats_and_give_their_checkpoint_back(device):
    stored = checkpoint(INT4, 40, 96)
    found = stored.prepared(activations="fp8")
    assert (found.format, found.activations) == ("int4", "fp8")
    assert torch.equal(found.data, stored.prepared().data)
    assert all(map(same_bits, found.to_checkpoint(), stored[:2]))
    assert torch.equal(dg_aot.dequantize(found), stored.values().float())


def test_bad_operands_name_the_fix(device):
    layer = Layer()
    (gate_up, down), routing = layer.stacks, layer.routing(4)
    x, narrow = torch.randn(4, 288).bfloat16(), operand(4, 288, block=(1, 32))
    dg_aot.gemm(x, layer.stored[0].prepared()[0])  # so that a call of the same shapes is prepared
    for call, message in [
        (lambda: dg_aot.gemm(x, gate_up[0]), "as dg_aot.quantize returns"),
        (lambda: dg_aot.gated_gemm(x, gate_up[0]), "as dg_aot.quantize returns"),
        (lambda: dg_aot.gemm(narrow, gate_up[0]), r"int4-fp8 weights take a in \(1, 128\) or"),
        (lambda: dg_aot.moe(narrow, gate_up, down, *routing), "int4-fp8 weights take x in"),
        (lambda: dg_aot.moe(x.float(), gate_up, down, *routing), r"with .bfloat16\(\)"),
        (lambda: dg_aot.moe(x, gate_up, weight(4, 288, 160), *routing), "pass INT4 for both"),
    ]:
        with pytest.raises(dg_aot.Error, match=message):
            call()
