import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FP8, SQUARE, error, operand, same_bits, widened

import dg_aot

BLOCKS = [(1, 128), SQUARE]


def by_hand(x, block_rows):
    x = x.cpu().float()
    bands = [
        [block.abs().max() / 448 for block in band.split(128, 1)] for band in x.split(block_rows)
    ]
    scale = torch.tensor(bands, device="cpu")
    each = scale.repeat_interleave(block_rows, 0).repeat_interleave(128, 1)
    return (x / each[: len(x), : x.shape[1]]).to(FP8), scale


@given(
    rows=st.integers(1, 200),
    cols=st.integers(1, 400) | st.integers(1, 60).map(lambda runs: 8 * runs),
    block=st.sampled_from(BLOCKS),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_values_and_scales_are_rounded_correctly(device, rows, cols, block, dtype):
    x = (torch.randn(rows, cols) * torch.randn(rows, 1).exp()).to(dtype)
    q, (data, scale) = dg_aot.quantize(x, block), by_hand(x, block[0])
    assert torch.equal(q.scale.cpu(), scale)
    assert torch.equal(q.data.float().cpu(), data.float())
    assert torch.equal(dg_aot.dequantize(q), widened(q).float())
    assert torch.equal(dg_aot.dequantize(q, dtype), widened(q).float().to(dtype))


@pytest.mark.parametrize("block", BLOCKS)
def test_zeros_get_a_finite_positive_scale(device, block):
    q = dg_aot.quantize(torch.zeros(130, 256), block)
    assert (q.scale > 0).all() and q.scale.isfinite().all()
    assert not dg_aot.dequantize(q).any()


@pytest.mark.parametrize("size", [1e-36, 1e-20, 1e20, 3e37])
def test_extreme_sizes(device, size):
    x = torch.randn(4, 256) * size
    assert error(dg_aot.dequantize(dg_aot.quantize(x)), x.double()) < 0.04


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_shows_and_stays_in_its_block(device, bad, pow2):
    x = torch.randn(2, 256)
    x[0, 5] = bad
    back = dg_aot.dequantize(dg_aot.quantize(x, pow2_scales=pow2))
    assert not back[0, 5].isfinite()
    assert back[1].isfinite().all() and back[0, 128:].isfinite().all()


@pytest.mark.parametrize("block", BLOCKS)
def test_pow2_scales_are_the_next_power_of_two(device, block):
    x = torch.randn(200, 384)
    x[:128, :128] = 448
    plain, q = dg_aot.quantize(x, block), dg_aot.quantize(x, block, pow2_scales=True)
    assert (torch.frexp(q.scale).mantissa == 0.5).all()
    assert ((plain.scale <= q.scale) & (q.scale < 2 * plain.scale)).all()
    assert error(dg_aot.dequantize(q), x) < 0.04


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("cols", [128, 131])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_largest_values_of_a_type_stay_finite(device, block, pow2, cols, dtype):
    shares = torch.linspace(0.4, 1, 300, dtype=torch.float64)[:, None] * torch.ones(cols)
    shares[:, 1::2] *= -1
    x = (shares * torch.finfo(dtype).max).to(dtype)
    back = dg_aot.dequantize(dg_aot.quantize(x, block, pow2_scales=pow2), dtype)
    torch.testing.assert_close(back.double(), x.double(), rtol=0.07, atol=0)


def test_a_gated_product_may_pass_the_range_of_its_input(device):
    x = torch.full((2, 256), 300, dtype=torch.float16)
    back = dg_aot.dequantize(dg_aot.silu_mul_quantize(x, pow2_scales=True))
    torch.testing.assert_close(back, torch.full((2, 128), 9e4), rtol=0.07, atol=0)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0].T,
        lambda x: x[0, :, :, 1:],
        lambda x: x[0].transpose(0, 1),
        lambda x: x.permute(2, 1, 0, 3),
        lambda x: x[..., ::2, :256],
        lambda x: x[:1].expand(3, -1, -1, -1),
    ],
)
def test_views_quantise_like_copies(device, block, view):
    x = view(torch.randn(2, 3, 140, 264).bfloat16())
    q, expected = dg_aot.quantize(x, block), dg_aot.quantize(x.contiguous(), block)
    assert same_bits(q.data, expected.data) and same_bits(q.scale, expected.scale)
    last = dg_aot.quantize(x.flatten(0, -3)[-1] if x.dim() > 2 else x, block)
    assert same_bits(q.data.view(-1, *x.shape[-2:])[-1], last.data)


def test_views_dequantise_like_copies(device):
    data, scale = operand(2, 3, 5, 256)
    q = (data.permute(2, 1, 0, 3), scale.permute(2, 1, 0, 3))
    assert torch.equal(dg_aot.dequantize(q), widened(q).float())


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("shape", [(0, 256), (2, 0, 128), (3, 0)])
def test_empty_tensors(device, block, shape):
    q = dg_aot.quantize(torch.empty(shape), block)
    assert q.data.shape == dg_aot.dequantize(q).shape == shape


@pytest.mark.parametrize("width", [768, 200, 33])
def test_silu_mul_quantize(device, width):
    x = (3 * torch.randn(3, 50, 2 * width)).bfloat16()
    x[0, 0, :4] = torch.tensor([-200, -89, 89, 200])
    gate, up = x.float().chunk(2, -1)
    q, expected = dg_aot.silu_mul_quantize(x), dg_aot.quantize(torch.nn.functional.silu(gate) * up)
    torch.testing.assert_close(q.scale, expected.scale, rtol=1e-5, atol=0)
    assert error(widened(q), widened(expected)) < 2e-3


@pytest.mark.gpu
def test_activation_scales_are_column_major_on_the_gpu():
    assert dg_aot.quantize(torch.ones(5, 256, device="cuda")).scale.stride() == (1, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("form", [dg_aot.quantize, dg_aot.silu_mul_quantize])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("cols", [2064, 2066])
def test_a_row_has_the_same_bits_in_a_small_input_as_in_a_large_one(form, dtype, cols):
    x = torch.randn(2100, cols, device="cuda").to(dtype)
    large, small = form(x), [form(rows) for rows in x.split(700)]
    for whole, parts in zip(large, zip(*small, strict=True), strict=True):
        assert all(map(same_bits, whole.split(700), parts))
