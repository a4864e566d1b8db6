import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FP8, Guarded, assert_close, error, operand, part, product, same_bits, weight

import dg_aot

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@given(
    m=st.integers(0, 700),
    n=st.integers(1, 900),
    k=st.integers(1, 160).map(lambda cells: 16 * cells),
    dtype=st.sampled_from(DTYPES),
    gap=st.sampled_from([0, 1, 8]),
    offset=st.sampled_from([0, 0, 3, 8]),
)
def test_random_shapes(device, m, n, k, dtype, gap, offset):
    a, b, guarded = operand(m, k), weight(n, k), Guarded((m, n), dtype, gap, offset)
    assert dg_aot.gemm(a, b, out=guarded.out) is guarded.out
    assert_close(guarded.out, product(a, b))
    assert guarded.is_intact()


@pytest.mark.parametrize("m", [1, 5, 77, 300])
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (7168, 576), (2048, 64), (80, 192), (1, 16)])
def test_widths_from_tensor_parallelism(device, m, n, k):
    a, b, guarded = operand(m, k), weight(n, k), Guarded((m, n))
    assert_close(dg_aot.gemm(a, b, out=guarded.out), product(a, b))
    assert guarded.is_intact()


@pytest.mark.parametrize("m", [7, 200])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias_dtype", DTYPES)
def test_bias_and_accumulation(device, m, dtype, bias_dtype):
    a, b = operand(m, 2048), weight(264, 2048)
    bias, start = (
        (100 * torch.randn(528)).to(bias_dtype)[::2],
        (100 * torch.randn(m, 264)).to(dtype),
    )
    result = dg_aot.gemm(a, b, bias=bias.contiguous(), out_dtype=dtype)
    assert result.dtype == dtype
    assert_close(result, product(a, b) + bias)
    result = dg_aot.gemm(a, b, bias=bias, out=start.clone(), accumulate=True)
    assert_close(result, product(a, b) + bias + start)


def test_fp32_output_keeps_more_than_bf16_can(device):
    a, b = operand(64, 4096), weight(256, 4096)
    assert dg_aot.gemm(a, b).dtype == torch.bfloat16
    assert error(dg_aot.gemm(a, b, out_dtype=torch.float32), product(a, b)) < 4e-4


@pytest.mark.parametrize("m", [3, 333])
def test_every_scale_layout_gives_the_same_bits(device, m):
    a, b = operand(m, 1152), weight(300, 1152)
    expected = dg_aot.gemm(a, b)
    layouts = (
        lambda scale: scale.contiguous(),
        lambda scale: scale.T.contiguous().T,
        lambda scale: scale.repeat_interleave(2, 0).repeat_interleave(3, 1)[1::2, 1::3],
    )
    for laid_out in layouts:
        result = dg_aot.gemm((a.data, laid_out(a.scale)), [b.data, laid_out(b.scale)])
        assert same_bits(result, expected)


def test_sliced_and_broadcast_operands(device):
    a, b = operand(50, 512), weight(384, 512)
    left = (a.data[7:40:2, 128:384], a.scale[7:40:2, 1:3])
    right = (b.data[128:, 256:], b.scale[1:, 2:])
    assert_close(dg_aot.gemm(left, right), product(left, right))
    repeated = (a.data[:1].expand(20, -1), a.scale[:1].expand(20, -1))
    assert_close(dg_aot.gemm(repeated, b), product(repeated, b))


@pytest.mark.parametrize("rows", [(), (1,), (2, 5), (3, 1, 7), (2, 0)])
def test_leading_dimensions(device, rows):
    a, b = operand(*rows, 256), weight(1000, 256)
    assert_close(dg_aot.gemm(a, b), product(a, b))


def test_scales_whose_leading_dimensions_do_not_merge(device):
    a, b = operand(3, 5, 256), weight(64, 256)
    by_column = a.scale.mT.contiguous().mT
    assert same_bits(dg_aot.gemm((a.data, by_column), b), dg_aot.gemm(a, b))


def test_no_rows_launches_nothing(device, monkeypatch):
    monkeypatch.setenv("DG_AOT_ON_MISS", "error")
    a = (torch.empty(0, 48, dtype=FP8), torch.empty(0, 1))
    assert dg_aot.gemm(a, weight(33, 48)).shape == (0, 33)


def test_a_prepared_call_follows_its_operands(device):
    cases = [(operand(20, 256), weight(136, 256), torch.randn(136)) for _ in range(4)]
    results = [dg_aot.gemm(a, b, bias=bias) for a, b, bias in cases]
    for (a, b, bias), result in zip(cases, results, strict=True):
        assert_close(result, product(a, b) + bias)


def test_one_layout_of_out_at_aligned_and_odd_addresses(device):
    a, b, memory = operand(40, 128), weight(64, 128), torch.zeros(3000, dtype=torch.bfloat16)
    for start in (0, 1, 8):
        assert_close(dg_aot.gemm(a, b, out=memory[start:][:2560].view(40, 64)), product(a, b))


def test_the_same_inputs_give_the_same_bits(device):
    a, b = operand(16, 7168), weight(576, 7168)
    first = dg_aot.gemm(a, b, out_dtype=torch.float32)
    assert all(same_bits(dg_aot.gemm(a, b, out_dtype=torch.float32), first) for _ in range(10))


@pytest.mark.parametrize(("n", "k"), [(576, 7168), (1000, 1040)])
def test_batch_invariance(device, monkeypatch, n, k):
    a, b, bias = operand(1100, k), weight(n, k), torch.randn(n)
    dg_aot.gemm(part(a, slice(16)), b, out_dtype=torch.float32, bias=bias)
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    whole = dg_aot.gemm(a, b, out_dtype=torch.float32, bias=bias)
    for rows in (slice(16), slice(5, 6), slice(3, 80), slice(900, 1100), slice(1, 600)):
        result = dg_aot.gemm(part(a, rows), b, out_dtype=torch.float32, bias=bias)
        assert same_bits(result, whole[rows])


def test_autocast_and_gradients_change_nothing(device):
    a, b, bias = operand(8, 256), weight(128, 256), torch.randn(128, requires_grad=True)
    with torch.autocast(device):
        result = dg_aot.gemm(a, b, bias=bias, out_dtype=torch.float32)
    assert same_bits(result, dg_aot.gemm(a, b, bias=bias.detach(), out_dtype=torch.float32))
    assert not result.requires_grad
