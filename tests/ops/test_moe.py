"""`moe` and `gated_gemm` against FP64, on the CPU and on the GPU."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FP8, Guarded, error, operand, product, same_bits, weight, widened
from support.moe_cases import TOLERANCE, assert_matches, exact, gated, layer, small

import dg_aot
from dg_aot.dispatch import prepared
from dg_aot.ops.moe import layout as scratch

GATES = [{}, {"activation": "gelu_tanh"}, {"limit": 1.5}, {"activation": "gelu_tanh", "limit": 2}]


@pytest.mark.parametrize("tokens", [1, 7, 16, 17, 300])
@pytest.mark.parametrize("options", [*GATES, {"pow2_scales": True}], ids=str)
def test_a_layer_matches_fp64(device, tokens, options):
    operands = layer(tokens)
    result = dg_aot.moe(*operands, **options)
    assert result.dtype == torch.bfloat16
    # Under a power of two even a block's largest value can move by a step, which is an eighth.
    for_a_token = 1 / 8 if "pow2_scales" in options else 3 * TOLERANCE
    assert_matches(result, exact(*operands, **options), for_a_token)


@given(
    tokens=st.integers(1, 20) | st.integers(1, 400),
    experts=st.integers(1, 40),
    hidden=st.integers(4, 40),
    inner=st.integers(4, 24),
    top_k=st.integers(1, 9),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_any_sizes_and_types(device, tokens, experts, hidden, inner, top_k, dtype):
    operands = layer(tokens, experts, 16 * hidden, 16 * inner, top_k, dtype)
    result = dg_aot.moe(*operands)
    assert result.dtype == dtype
    assert_matches(result, exact(*operands))


@pytest.mark.parametrize("tokens", [3, 16, 50])
def test_the_smallest_layer_with_the_most_experts(device, tokens):
    operands = layer(tokens, 1024, 16, 16, top_k=20)
    assert error(dg_aot.moe(*operands), exact(*operands)) <= TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 9, 16, 24, 128, 1000, 5000])
@pytest.mark.parametrize(
    "sizes", [(128, 2048, 768), (64, 7168, 256), (8, 2816, 704), (9, 1024, 176)]
)
def test_the_sizes_of_models(tokens, sizes):
    with torch.device("cuda"):
        x, gate_up, down, index, weights = layer(tokens, *sizes, top_k=8)
        index[:, 0] = 3  # a hot expert
        operands = x, gate_up, down, index, weights
        result = dg_aot.moe(*operands)
        assert_matches(result, exact(*operands))
        assert all(same_bits(dg_aot.moe(*operands), result) for _ in range(3))


@pytest.mark.parametrize("tokens", [2, 40])
def test_quantised_tokens(device, tokens):
    _, *rest = layer(tokens)
    x = operand(tokens, 272)
    for given_x in x, (x.data, x.scale.contiguous()):
        result = dg_aot.moe(given_x, *rest)
        assert result.dtype == torch.bfloat16
        assert_matches(result, exact(x, *rest))


@pytest.mark.parametrize("tokens", [1, 6, 40])
@pytest.mark.parametrize("elsewhere", [-1, 5, 2**32 + 1, -(2**40)])
def test_other_ranks_experts_add_nothing_whatever_their_weight(device, tokens, elsewhere):
    x, gate_up, down, index, weights = layer(tokens)
    index[:, 1], weights[:, 1] = elsewhere, math.nan
    expected = exact(x, gate_up, down, index[:, ::2], weights[:, ::2])
    assert_matches(dg_aot.moe(x, gate_up, down, index, weights), expected)
    out = torch.full_like(x, math.nan)
    assert not dg_aot.moe(x, gate_up, down, index.fill_(elsewhere), weights, out=out).any()


@pytest.mark.parametrize("tokens", [1, 6, 40])
def test_an_expert_that_is_chosen_twice_counts_twice(device, tokens):
    x, gate_up, down, index, weights = layer(tokens)
    once = exact(x, gate_up, down, index.fill_(2)[:, :1], weights.sum(1, keepdim=True))
    assert_matches(dg_aot.moe(x, gate_up, down, index, weights), once)


@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.parametrize("limit", [None, 3.0])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_token_spoils_only_its_own_row(device, tokens, limit, value):
    x, gate_up, down, index, weights = layer(tokens)
    operands = x, gate_up, down, index.clamp(0, 4), weights
    clean, others = dg_aot.moe(*operands, limit=limit), torch.arange(tokens) != 3
    x[3, 200] = value
    result = dg_aot.moe(*operands, limit=limit)
    assert result[3].isnan().all() and same_bits(result[others], clean[others])


def test_no_choices(device):
    result = dg_aot.moe(*layer(4, top_k=0))
    assert result.shape == (4, 272) and not result.any()


@pytest.mark.parametrize("tokens", [6, 60])
def test_any_strides_and_leading_dimensions(device, monkeypatch, tokens):
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    x, gate_up, down, index, weights = layer(tokens)
    weights = weights.bfloat16()
    expected = dg_aot.moe(x, gate_up, down, index, weights.float())
    for arrange in (
        lambda t: t.T.contiguous().T,
        lambda t: torch.cat([t[:, :1], t], 1)[:, 1:],
        lambda t: t.view(2, -1, t.shape[1]),
        lambda t: t.view(2, -1, t.shape[1]).transpose(0, 1).contiguous().transpose(0, 1),
    ):
        result = dg_aot.moe(arrange(x), gate_up, down, arrange(index.int()), arrange(weights))
        assert same_bits(result.view(x.shape), expected)


@pytest.mark.parametrize("tokens", [1, 6, 60])
def test_slices_of_larger_tensors(device, tokens):
    x, gate_up, down, index, weights = layer(tokens, hidden=384, inner=256, top_k=4)
    gate_up = dg_aot.Quantized(gate_up.data[::2, :256, :256], gate_up.scale[::2, :2, :2])
    down = dg_aot.Quantized(down.data[::2, :256, 128:], down.scale[::2, :2, 1:])
    for first in 8, 3:
        operands = x[:, first : first + 256], gate_up, down, index[:, ::2], weights[:, 1:3]
        assert_matches(dg_aot.moe(*operands), exact(*operands))


@pytest.mark.parametrize("tokens", [1, 6, 60])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("offset", [0, 1])
def test_it_writes_out_and_nothing_else(device, tokens, dtype, offset):
    operands, guarded = layer(tokens), Guarded((tokens, 272), dtype, offset=offset)
    assert dg_aot.moe(*operands, out=guarded.out) is guarded.out and guarded.is_intact()
    assert_matches(guarded.out, exact(*operands))


@pytest.mark.parametrize("tokens", [6, 60])
def test_out_may_be_x(device, tokens):
    x, *rest = layer(tokens)
    expected = dg_aot.moe(x, *rest)
    assert same_bits(dg_aot.moe(x, *rest, out=x), expected)


@pytest.mark.parametrize("tokens", [6, 60])
def test_weights_that_are_reloaded_in_place_count(device, tokens):
    operands = layer(tokens)
    dg_aot.moe(*operands)
    for old, new in zip(operands[1:3], layer(tokens)[1:3], strict=True):
        old.data.copy_(new.data), old.scale.copy_(new.scale)
    assert_matches(dg_aot.moe(*operands), exact(*operands))


def test_a_tokens_bits_do_not_depend_on_its_batch(device, monkeypatch):
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    sizes = (3000, 32, 2048, 768) if device == "cuda" else (130, 4, 272, 192)
    x, gate_up, down, index, weights = layer(*sizes)
    whole = dg_aot.moe(x, gate_up, down, index, weights)
    for count in 1, 2, 16, 17, 129, len(x) // 5:
        result = dg_aot.moe(x[-count:], gate_up, down, index[-count:], weights[-count:])
        assert same_bits(result, whole[-count:])


@pytest.mark.parametrize("quantised", [False, True])
def test_many_tokens_go_in_passes_with_the_same_bits(device, monkeypatch, quantised):
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    x, *rest = layer(301)
    x = dg_aot.quantize(x) if quantised else x
    whole = dg_aot.moe(x, *rest)
    monkeypatch.setattr(scratch, "MAX_SCRATCH_BYTES", 100_000)
    prepared.calls.forget_all()
    assert same_bits(dg_aot.moe(x, *rest), whole)
    prepared.calls.forget_all()


@pytest.mark.parametrize("m", [0, 1, 21, 300])
@pytest.mark.parametrize("inner", [7, 48, 192, 256])
@pytest.mark.parametrize("options", GATES, ids=str)
def test_gated_gemm_matches_fp64(device, m, inner, options):
    a, gate_up = operand(m, 272), small(2 * inner, 272)
    result = dg_aot.gated_gemm(a, gate_up, **options)
    expected = dg_aot.quantize(gated(product(a, gate_up), **options).float())
    assert result.data.shape == (m, inner) and result.scale.stride() == expected.scale.stride()
    if m:
        assert error(result.scale, expected.scale) < 0.01
        assert error(widened(result), widened(expected)) <= TOLERANCE + 0.03 * (m * inner < 500)


@pytest.mark.parametrize("pow2_scales", [False, True])
def test_gated_gemm_gives_the_bits_of_the_two_calls(device, monkeypatch, pow2_scales):
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    gate_up = small(*((24576, 4096) if device == "cuda" else (384, 272)))
    for rows in (1,), (2, 15), (2, 1100 if device == "cuda" else 20):
        a = operand(*rows, gate_up.data.shape[1])
        fused = dg_aot.gated_gemm(a, gate_up, pow2_scales=pow2_scales)
        apart = dg_aot.silu_mul_quantize(dg_aot.gemm(a, gate_up), pow2_scales=pow2_scales)
        assert all(map(same_bits, fused, apart))


def misaligned(q):
    data = torch.empty(q.data.numel() + 8, dtype=FP8)[8:].view(q.data.shape)
    return data, q.scale


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda x: x[:, :256], r"must be \[\.\.\., 272\]"),
        ("x", lambda x: x.double(), "x has dtype"),
        ("x", lambda x: x.to(FP8), "no scale"),
        ("x", lambda x: x.to_sparse(), "sparse"),
        ("x", lambda x: x.to("meta"), "one device"),
        ("x", lambda x: (x.to(FP8), torch.ones(4, 1)), r"x.scale has shape \[4, 1\]"),
        ("gate_up", lambda q: q.data, "pair"),
        ("gate_up", lambda q: (q.data.mT, q.scale), r"\[E, 2 I, H\]"),
        ("gate_up", lambda q: (q.data, q.scale[:, :2]), "gate_up.scale has shape"),
        ("gate_up", misaligned, "gate_up.data starts 8 bytes"),
        ("down", lambda q: (q.data[0], q.scale[0]), r"\[E, H, I\]"),
        ("down", lambda q: (q.data.mT.contiguous().mT, q.scale), "down.data has strides"),
        ("top_k_index", lambda index: index.float(), "top_k_index has dtype"),
        ("top_k_index", lambda index: index[:, :2], "top_k"),
        ("top_k_weights", lambda weights: weights[:3], "top_k"),
        ("out", lambda _: torch.empty(4, 256), "out has shape"),
        ("activation", lambda _: "gelu", "'silu' or 'gelu_tanh'"),
        ("limit", lambda _: 0, "must be positive"),
        ("limit", lambda _: math.nan, "must be positive"),
        ("limit", lambda _: torch.ones(()), "must be a float"),
    ],
)
def test_bad_input_is_named_after_a_good_call_too(name, spoil, message):
    names = "x", "gate_up", "down", "top_k_index", "top_k_weights"
    good = dict(zip(names, layer(4), strict=True))
    dg_aot.moe(**good)
    with pytest.raises(dg_aot.Error, match=message):
        dg_aot.moe(**good | {name: spoil(good.get(name))})


def test_out_may_not_overlap_another_input():
    x, *rest = layer(5)
    with pytest.raises(ValueError, match="out overlaps x"):
        dg_aot.moe(x[:4], *rest[:2], rest[2][:4], rest[3][:4], out=x[1:])


def test_gated_gemm_names_an_odd_weight():
    with pytest.raises(ValueError, match=r"gate_up.data has shape .* even number of rows"):
        dg_aot.gated_gemm(operand(2, 128), weight(33, 128))


@pytest.mark.parametrize("tokens", [2, 17, 300])
@pytest.mark.parametrize("block", [(128, 128), (1, None), (1, 32)])
@pytest.mark.parametrize(("size", "weight"), [(400, 1e-3), (3e4, 1e-7)])
def test_fp16_overflows_only_where_the_result_does(device, tokens, block, size, weight):
    """Each expert's result passes FP16's range, and with the larger tokens so does the gate."""
    x, index = (size * torch.rand(tokens, 256)).half(), torch.randint(3, (tokens, 2))
    stacks = [torch.randn(3, n, k) / 6 for n, k in ((256, 256), (256, 128))]
    stacks = [dg_aot.quantize(stack, block) for stack in stacks]
    rest = *stacks, index, torch.full((tokens, 2), weight)
    expected = dg_aot.moe(x.float(), *rest)
    assert 65504 * weight * 2 < expected.abs().max() < 60000
    assert error(dg_aot.moe(x, *rest), expected) < 3 * TOLERANCE
