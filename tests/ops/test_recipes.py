"""The operations with scales per row, per tensor and 32 wide."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FP8, Guarded, assert_close, error, operand, part, product, same_bits, widened

import dg_aot
from dg_aot.dispatch.trials import REQUANTIZED_TOLERANCE

E8M0 = torch.float8_e8m0fnu
ROW, TENSOR = (1, None), (None, None)
BLOCKS = [(1, 128), (128, 128), ROW, TENSOR, (1, 32), (32, 32)]
PAIRS = [
    (ROW, ROW), (TENSOR, ROW), (ROW, TENSOR), (TENSOR, TENSOR),
    ((1, 32), (32, 32)), ((1, 32), (1, 32)),
]  # fmt: skip
pairs = pytest.mark.parametrize(("tokens", "weights"), PAIRS, ids=str)
DYNAMIC = {ROW: ROW, TENSOR: ROW, (32, 32): (1, 32), (1, 32): (1, 32)}


def by_hand(x, block):
    rows, cols = (side or size for side, size in zip(block, x.shape, strict=True))
    x = x.float().cpu()
    bands = [[tile.abs().max() / 448 for tile in band.split(cols, 1)] for band in x.split(rows)]
    scale = torch.tensor(bands, device="cpu")
    each = scale.repeat_interleave(rows, 0).repeat_interleave(cols, 1)[: len(x), : x.shape[1]]
    return (x / each).to(FP8), scale


def in_e8m0(q, dtype=E8M0):
    return q[0], (2.0 ** q[1].log2().round()).to(E8M0).view(dtype)


@pytest.mark.parametrize("block", BLOCKS[2:], ids=str)
@pytest.mark.parametrize("shape", [(1, 8), (37, 131), (70, 264), (3, 40008)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_quantize_gives_the_bits_of_the_definition(device, block, shape, dtype):
    x = (torch.randn(shape) * torch.randn(shape).exp()).to(dtype)
    q = dg_aot.quantize(x, block)
    assert all(map(same_bits, (t.cpu() for t in q), by_hand(x, block)))
    assert torch.equal(dg_aot.dequantize(q), widened(q).float())


@pytest.mark.parametrize("block", BLOCKS[2:], ids=str)
def test_large_strided_stacks_are_quantised_matrix_by_matrix(device, block):
    x = torch.randn(3, 700, 1096, dtype=torch.bfloat16)[:, 5:, 8:] * torch.rand(3, 1, 1).bfloat16()
    for stack in x, x.mT:
        q = dg_aot.quantize(stack, block, pow2_scales=True)
        assert (torch.frexp(q.scale).mantissa == 0.5).all()
        for index, matrix in enumerate(stack):
            alone = dg_aot.quantize(matrix.cpu(), block, pow2_scales=True)
            assert all(map(same_bits, (t.cpu() for t in part(q, index)), alone))
        assert same_bits(dg_aot.dequantize(in_e8m0(q)), dg_aot.dequantize(q))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 20011, 512), (3, 4500, 2056), (5000, 3, 40), (2, 9000, 67)])
def test_ctas_that_take_several_rows_give_each_its_own_scale(on_the_gpu, shape):
    groups, rows, cols = shape
    x = torch.randn(groups, rows + 1, 2 * cols) * torch.randn(groups, rows + 1, 1).exp()
    x = x.bfloat16()[:, 1:]
    found, expected = (dg_aot.quantize(each[..., :cols], ROW) for each in (x, x.cpu()))
    assert all(map(same_bits, (t.cpu() for t in found), expected))
    found, expected = (dg_aot.silu_mul_quantize(each, block=ROW) for each in (x, x.cpu()))
    assert torch.allclose(found.scale.cpu(), expected.scale, rtol=1e-4)
    assert error(widened(found).cpu(), widened(expected)) < 4e-3


def test_more_whole_rows_than_the_kernel_counts_are_refused():
    with pytest.raises(dg_aot.InputValueError, match="rows can have a scale each; split"):
        dg_aot.quantize(torch.zeros(1, 1).expand(2**32, 1), ROW)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_nan_spoils_its_own_block_and_empty_input_passes(device, block):
    x = torch.randn(130, 160)
    x[3, 40] = math.nan
    spoilt = dg_aot.dequantize(dg_aot.quantize(x, block)).isnan()
    assert spoilt[3, 40] and spoilt.sum() == (block[0] or 130) * (block[1] or 160)
    for shape in (0, 32), (4, 0):
        q = dg_aot.quantize(torch.empty(shape), block)
        assert dg_aot.dequantize(q).shape == shape and q.scale.isfinite().all()


@pytest.mark.parametrize("block", [ROW, (1, 32)], ids=str)
@pytest.mark.parametrize("shape", [(5, 96), (300, 4112), (2, 40000), (3, 262)])
def test_silu_mul_quantize(device, block, shape):
    x = torch.randn(shape, dtype=torch.bfloat16)
    gate, up = x.float().chunk(2, -1)
    expected = dg_aot.quantize(torch.nn.functional.silu(gate) * up, block)
    result = dg_aot.silu_mul_quantize(x, block=block)
    assert torch.allclose(result.scale, expected.scale, rtol=1e-5)
    assert error(widened(result), widened(expected)) < 4e-3


@pytest.mark.parametrize("shape", [(131,), (2, 37, 264), (1100, 2056)])
def test_a_static_scale_is_used_as_it_is_and_saturates(device, shape):
    x = torch.randn(shape, dtype=torch.bfloat16)
    x[..., :3] = torch.tensor([1e38, -math.inf, math.nan])
    expected = (x.float() / torch.tensor(0.003)).clamp(-448, 448).to(FP8).float()
    for scale in 0.003, torch.tensor(0.003), torch.tensor([0.003]):
        q = dg_aot.quantize(x, TENSOR, scale=scale)
        assert torch.equal(q.data.float().nan_to_num(7), expected.nan_to_num(7))
        assert (q.scale == 0.003).all() and q.scale.shape[-1] == 1


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_its_own_scales_given_back_give_the_same_values(device, block):
    x = torch.randn(2, 150, 272)
    q = dg_aot.quantize(x, block, pow2_scales=True)
    for scale in q.scale, q.scale.to(E8M0):
        assert same_bits(dg_aot.quantize(x, block, scale=scale).data, q.data)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scale": 0.0}, "positive"),
        ({"scale": math.nan}, "positive"),
        ({"scale": "1"}, "torch.Tensor"),
        ({"scale": torch.ones(3, 1)}, r"needs \[4, 1\]"),
        ({"scale": 1.0, "pow2_scales": True}, "leave out"),
        ({"block": (None, 32)}, r"\(1, None\)"),
    ],
)
def test_bad_options_of_quantize(options, words):
    with pytest.raises(dg_aot.Error, match=words):
        dg_aot.quantize(torch.randn(4, 64), **options)


@pairs
@pytest.mark.parametrize("shape", [(1, 24, 16), (5, 333, 48), (130, 264, 1040), (700, 520, 400)])
def test_dense(device, tokens, weights, shape):
    m, n, k = shape
    a, b, bias = operand(m, k, block=tokens), operand(n, k, block=weights), torch.randn(n)
    guarded = Guarded((m, n))
    dg_aot.gemm(a, b, bias=bias, out=guarded.out)
    assert_close(guarded.out, product(a, b) + bias)
    assert guarded.is_intact()
    total = dg_aot.gemm(a, b, out=torch.ones(m, n), accumulate=True)
    assert error(total, product(a, b) + 1) < 5e-4


@pairs
@pytest.mark.parametrize("m", [3, 140])
def test_a_long_k_of_one_sign_keeps_its_accuracy(device, tokens, weights, m):
    a = dg_aot.quantize(torch.randn(m, 16384).abs(), tokens)
    n = 400 if device == "cuda" else 40  # only kernels have tiles
    b = dg_aot.quantize(torch.randn(n, 16384).abs() * torch.rand(n, 1), weights)
    assert error(dg_aot.gemm(a, b, out_dtype=torch.float32), product(a, b)) < 1e-3
    assert_close(dg_aot.gemm(a, b), product(a, b))


@pytest.mark.parametrize(("tokens", "weights"), [*PAIRS, ((1, 128), (128, 128))], ids=str)
@pytest.mark.parametrize(("m", "k"), [(7, 400), (7, 1152), (200, 368), (200, 1152)])
def test_e8m0_and_any_strides_give_the_bits_of_fp32(device, tokens, weights, m, k):
    a, b = (in_e8m0(operand(rows, k, block=s)) for rows, s in ((m, tokens), (200, weights)))
    wide_a, wide_b = ((data, scale.float()) for data, scale in (a, b))
    expected = dg_aot.gemm(wide_a, wide_b)
    assert_close(expected, product(a, b))

    def forms(q):
        data, scale = q[0], q[1].view(torch.uint8)
        lying = scale.contiguous(), scale.T.contiguous().T, scale.repeat(1, 2)[:, scale.shape[1] :]
        return [(data, s) for s in (*lying, q[1], q[1].float().contiguous())]

    for left, right in zip(forms(a), forms(b), strict=True):
        for pair in (left, right), (left, wide_b), (wide_a, right):
            assert same_bits(dg_aot.gemm(*pair), expected)


@pytest.mark.parametrize("block", [ROW, (1, 32)], ids=str)
def test_the_ends_of_e8m0(device, block):
    ones = torch.ones(3, 64).to(FP8)
    cols = 2 if block[1] else 1
    a, b = (
        torch.tensor(e, dtype=torch.uint8)[:, None].repeat(1, cols)
        for e in ([0, 255, 1], [200] * 3)
    )
    out = dg_aot.gemm((ones, a), (ones, b), out_dtype=torch.float32)
    assert out[1].isnan().all() and out[::2, 0].tolist() == [2.0**-48, 2.0**-47]


def test_one_scale_may_have_any_rank_or_belong_to_each_sequence(device):
    a, (data, scale) = operand(2, 5, 272, block=TENSOR), operand(200, 272, block=TENSOR)
    for shape in (), (1,), (1, 1, 1, 1):
        assert_close(dg_aot.gemm(a, (data, scale.view(shape))), product(a, (data, scale)))
        static = a.data, a.scale[0].view(shape)
        expected = a.data.double() * a.scale[0] @ widened((data, scale)).T
        assert_close(dg_aot.gemm(static, (data, scale)), expected)


@pairs
def test_batched_and_expert_gemms(device, tokens, weights):
    b, a = operand(3, 200, 272, block=weights), operand(3, 128, 272, block=tokens)
    expected, counts = product(a, b), [5, 0, 77]
    assert_close(dg_aot.batched_gemm(a, b), expected)
    out = dg_aot.masked_gemm(a, b, torch.tensor(counts), 30, out=torch.zeros(3, 128, 200))
    is_counted = torch.arange(128)[:, None] < torch.tensor(counts)[:, None, None]
    assert_close(out, expected * is_counted)
    rows = operand(384, 272, block=tokens)
    every, index = product(rows, b), torch.arange(384)
    experts = torch.tensor([2, -1, 0]).repeat_interleave(128)
    expected = every[experts, index] * (experts >= 0)[:, None]
    assert_close(dg_aot.contiguous_gemm(rows, b, experts), expected)
    ends = torch.tensor([7, 7, 384])
    assert_close(dg_aot.grouped_gemm(rows, b, ends), every[2 * (index >= 7), index])


@pytest.mark.parametrize(
    ("tokens", "weights"), [((1, 128), ROW), (ROW, (128, 128)), (ROW, (1, 32))]
)
def test_an_unsupported_pair_is_refused_with_both_shapes_and_the_pairs(tokens, weights):
    a, b = operand(4, 512, block=tokens), operand(256, 512, block=weights)
    with pytest.raises(dg_aot.Error) as refusal:
        dg_aot.gemm(a, b)
    for words in list(a.scale.shape), list(b.scale.shape), (32, 32), ROW, (128, 128):
        assert str(words) in str(refusal.value)


@given(st.sampled_from(PAIRS), st.integers(1, 40), st.integers(1, 140), st.integers(1, 10))
def test_shapes_that_fit_several_recipes_mean_the_same(blocks, m, n, k):
    a, b = operand(m, 16 * k, block=blocks[0]), operand(n, 16 * k, block=blocks[1])
    assert error(dg_aot.gemm(a, b, out_dtype=torch.float32), product(a, b)) < 1e-6


def mixed(x, gate_up, down, index, shares):
    def rounded(values):
        return widened(dg_aot.quantize(values.float()))

    total, x = 0, rounded(x) if isinstance(x, torch.Tensor) else widened(x)
    for expert, (first, second) in enumerate(zip(widened(gate_up), widened(down), strict=True)):
        gate, up = (x @ first.T).bfloat16().double().chunk(2, -1)
        share = (shares * (index == expert)).sum(1, keepdim=True)
        total += share * (rounded(torch.nn.functional.silu(gate) * up) @ second.T)
    return total


def test_a_token_s_one_scale_serves_every_block_of_k_in_moe(fake):
    gate_up, down = (operand(2, *sizes, block=(1, None)) for sizes in ((64, 272), (272, 32)))
    x = in_e8m0(operand(20, 272, block=(1, None)))
    dg_aot.moe(x, gate_up, down, torch.zeros(20, 1, dtype=torch.int32), torch.ones(20, 1))
    first = next(each.params for each in fake.launches if hasattr(each.params, "token_of_row"))
    assert (first.a_scale.row_stride, first.a_scale.col_stride) == (1, 0)


@pytest.mark.parametrize("block", DYNAMIC, ids=str)
@pytest.mark.parametrize("count", [1, 50, 2500])
def test_moe(device, block, count):
    count = count if device == "cuda" else min(count, 200)  # the reference has one path for all
    gate_up = dg_aot.quantize(torch.randn(5, 288, 272) * torch.rand(5, 288, 1) / 8, block)
    down = dg_aot.quantize(torch.randn(5, 272, 144) * torch.rand(5, 1, 1), block)
    x, shares = torch.randn(count, 272, dtype=torch.bfloat16), torch.rand(count, 7)
    index = torch.randint(-1, 6, (count, 7))
    ready = dg_aot.quantize(x, DYNAMIC[block])
    inputs = [x, ready, in_e8m0(ready)] + [dg_aot.quantize(x, scale=0.01)] * (not block[1])
    for tokens in inputs:
        stacks = (gate_up, down) if tokens is x else (in_e8m0(gate_up), in_e8m0(down))
        result = dg_aot.moe(tokens, *stacks, index, shares)
        expected = mixed(tokens, *stacks, index, shares)
        assert error(result, expected) < REQUANTIZED_TOLERANCE
        assert same_bits(result, dg_aot.moe(tokens, *stacks, index, shares))


@pytest.mark.parametrize("block", DYNAMIC, ids=str)
def test_a_traced_program_gives_the_same_bits(device, block):
    b, static = operand(192, 160, block=block), torch.tensor(0.01)

    def program(x):
        wide = dg_aot.gemm(dg_aot.quantize(x, DYNAMIC[block]), b)
        gated = dg_aot.silu_mul_quantize(wide, block=DYNAMIC[block])
        return dg_aot.dequantize(gated), dg_aot.dequantize(dg_aot.quantize(x, scale=static))

    compiled = torch.compile(program, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 9, 30:
        x = torch.randn(rows, 160)
        assert all(map(same_bits, compiled(x), program(x)))
    torch.compiler.reset()


@pytest.mark.parametrize("block", DYNAMIC, ids=str)
@pytest.mark.parametrize("op", ["gemm", "masked", "contiguous"])
def test_embedded_kernels_serve_any_shape(block, op):
    for m in 1, 100, 5000:
        name = dg_aot.explain(m, 200, 48, op=op, block=block).config
        assert name.endswith("x".join(map(str, block)) if block[1] else "row")
