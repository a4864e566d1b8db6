import pytest
import torch
from support import FP8, operand, product, weight

import dg_aot
from dg_aot import (
    batched_gemm,
    contiguous_gemm,
    dequantize,
    gemm,
    grouped_gemm,
    masked_gemm,
    quantize,
)

BF16 = torch.bfloat16


def fp8(*shape):
    return torch.zeros(shape, dtype=FP8)


def ones(*shape):
    return torch.ones(shape)


def bf16(*shape):
    return torch.zeros(shape, dtype=BF16)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def experts(groups=2):
    return weight(groups, 64, 256)


# a is [4, 256] and b is [64, 256].
TYPE_ERRORS = [
    (lambda a, b: gemm(a.data, b), r"a is a Tensor, but must be a \(data, scale\) pair"),
    (lambda a, b: gemm(a, None), "b is a NoneType"),
    (lambda a, b: gemm((*a, 1), b), "a is a tuple of 3"),
    (lambda a, b: gemm((bf16(4, 256), a.scale), b), "a.data has dtype torch.bfloat16.*quantize"),
    (lambda a, b: gemm(a, (b.data.view(torch.float8_e5m2), b.scale)), "b.data.*e5m2.*e4m3fn"),
    (lambda a, b: gemm(a, (b.data, b.scale.half())), "b.scale.*float16.*float32"),
    (lambda a, b: gemm((a.data, 1.0), b), "a.scale is a float"),
    (lambda a, b: gemm((a.data, a.scale.to_sparse()), b), "a.scale is a sparse"),
    (lambda a, b: gemm(a, b, out_dtype=torch.float64), "out_dtype is torch.float64"),
    (lambda a, b: gemm(a, b, out_dtype=["bfloat16"]), "out_dtype is"),
    (lambda a, b: gemm(a, b, out=ints(4, 64)), "out has dtype torch.int32"),
    (lambda a, b: gemm(a, b, bias=[0.0] * 64), "bias is a list"),
    (lambda a, b: grouped_gemm(a, experts(), [2, 4]), "offsets is a list"),
    (lambda a, b: grouped_gemm(a, experts(), None), "offsets is a NoneType"),
    (lambda a, b: contiguous_gemm(a, experts(), ones(4)), "m_indices has dtype torch.float32"),
    (
        lambda a, b: masked_gemm(operand(2, 4, 256), experts(), ints(2), 1.0),
        "expected_m is a float",
    ),
    (lambda a, b: masked_gemm(operand(2, 4, 256), experts(), ints(2), ints()), "expected_m is a T"),
    (lambda a, b: quantize(a.data), "x has dtype torch.float8_e4m3fn"),
    (lambda a, b: quantize([1.0]), "x is a list"),
    (lambda a, b: dequantize(a, torch.int8), "dtype is torch.int8"),
    (lambda a, b: dg_aot.set_num_sms("8"), "n is '8'"),
    (lambda a, b: dg_aot.explain(1.5, 8, 16), "m is 1.5"),
]
VALUE_ERRORS = [
    (lambda a, b: gemm(operand(4, 128), b), "K is 128 in one and 256 in the other"),
    (lambda a, b: gemm(operand(4, 24), weight(8, 24)), "K is 24.*multiple of 16"),
    (lambda a, b: gemm(operand(4, 0), weight(8, 0)), "K is 0"),
    (lambda a, b: gemm(a, weight(0, 256)), "N must be at least 1"),
    (lambda a, b: gemm(a, experts()), r"b.data has shape \[2, 64, 256\].*\[N, K\]"),
    (lambda a, b: gemm((fp8(), ones()), b), r"a.data has shape \[\]"),
    (lambda a, b: gemm(a, (b.data, ones(9, 2))), r"b.scale has shape \[9, 2\].*128, 128.*\[1, 2\]"),
    (lambda a, b: gemm((a.data, a.scale.T), b), r"a.scale has shape \[2, 4\].*\[4, 2\]"),
    (lambda a, b: gemm(a, (fp8(256, 64).T, b.scale)), "b.data.*K must be innermost"),
    (lambda a, b: gemm((fp8(4, 264)[:, :256], a.scale), b), "a.data.*aligned to 16 bytes"),
    (lambda a, b: gemm((fp8(1032)[8:].view(4, 256), a.scale), b), "a.data starts 8 bytes past"),
    (lambda a, b: gemm((fp8(2, 3, 256).transpose(0, 1), ones(3, 2, 2)), b), "must merge"),
    (lambda a, b: gemm(a, b, out=bf16(5, 64)), r"out has shape \[5, 64\].*\[4, 64\]"),
    (lambda a, b: gemm(a, b, out=bf16(64, 4).T), "N must be innermost"),
    (lambda a, b: gemm(a, b, out=bf16(1, 64).expand(4, 64)), "must not overlap"),
    (lambda a, b: gemm(a, b, out=bf16(4, 64), out_dtype=torch.float16), "out_dtype"),
    (lambda a, b: gemm(a, b, accumulate=True), "pass out="),
    (lambda a, b: gemm(a, b, bias=ones(1, 64)), r"bias has shape \[1, 64\].*\[64\]"),
    (lambda a, b: gemm(a, b, bias=ones(64).to("meta")), "bias is on meta, but a.data is on c"),
    (lambda a, b: gemm(a, b, out=a.data.view(BF16)[:, :64]), "out overlaps a.data"),
    (lambda a, b: gemm(a, b, out=b.data.view(BF16)[60:, 64:]), "out overlaps b.data"),
    (lambda a, b: gemm(a, b, out=(out := ones(4, 64)), bias=out[3]), "out overlaps bias"),
    (lambda a, b: gemm((a.data, (out := ones(4, 64))[:, :2]), b, out=out), "overlaps a.scale"),
    (lambda a, b: batched_gemm(a, experts()), r"\[G, M, K\]"),
    (lambda a, b: batched_gemm(operand(3, 4, 256), experts()), "same number of groups"),
    (lambda a, b: grouped_gemm(a, b, ints(1)), r"\[G, N, K\]"),
    (lambda a, b: grouped_gemm(a, experts(), ints(4)), r"offsets.*\[4\].*\[2\] or \[3\]"),
    (lambda a, b: grouped_gemm(a, experts(0), ints(0)), "0 groups"),
    (lambda a, b: grouped_gemm(a, weight(1025, 1, 256), ints(1025)), "1025 groups.*1024"),
    (lambda a, b: contiguous_gemm(a, experts(), ints(3)), r"m_indices has shape \[3\].*\[4\]"),
    (lambda a, b: masked_gemm(operand(2, 4, 256), experts(), ints(2, 1), 1), "masked_m has shape"),
    (lambda a, b: masked_gemm(operand(2, 4, 256), experts(), ints(2), -1), "expected_m is -1"),
    (lambda a, b: quantize(ones(4, 4), (64, 64)), r"block is \(64, 64\)"),
    (lambda a, b: quantize(ones(4, 4), 128), "block is 128"),
    (lambda a, b: quantize(ones(4), (128, 128)), r"\[..., N, K\]"),
    (lambda a, b: quantize(ones()), r"x has shape \[\]"),
    (lambda a, b: dg_aot.silu_mul_quantize(ones(4, 5)), "must be even"),
    (lambda a, b: dequantize((a.data, ones(2, 2))), r"\[4, 2\] or \[1, 2\]"),
    (lambda a, b: dg_aot.set_num_sms(0), "n is 0"),
    (lambda a, b: dg_aot.explain(1, 8, 24), "k is 24"),
    (lambda a, b: dg_aot.explain(1, 8, 16, op="conv"), "op is 'conv'"),
]


@pytest.mark.parametrize(
    ("call", "message", "kind"),
    [(*case, TypeError) for case in TYPE_ERRORS] + [(*case, ValueError) for case in VALUE_ERRORS],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_cause(device, call, message, kind):
    a, b = operand(4, 256), weight(64, 256)
    expected = product(a, b)
    gemm(a, b)  # a prepared call must not let a bad one through
    for _ in range(2):
        with pytest.raises(kind, match=message) as caught:
            call(a, b)
        assert isinstance(caught.value, dg_aot.Error)
    assert torch.equal(product(a, b), expected)


def test_neighbours_in_one_buffer_do_not_overlap(device):
    memory = bf16(8, 64)
    assert not gemm((memory[:4].view(FP8), ones(4, 1)), weight(64, 128), out=memory[4:]).any()


def test_a_tensor_whose_memory_was_freed(device):
    a, b = operand(4, 256), weight(64, 256)
    b.data.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"b\.data.*no memory"):
        gemm(a, b)


def test_a_bad_setting_is_named(device, monkeypatch):
    a, b = operand(4, 256), weight(64, 256)
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "maybe")
    with pytest.raises(ValueError, match="DG_AOT_BATCH_INVARIANT is 'maybe'"):
        gemm(a, b)


@pytest.mark.gpu
def test_masked_m_on_the_cpu():
    with torch.device("cuda"):
        a, b = operand(2, 4, 256), experts()
    with pytest.raises(ValueError, match=r"masked_m is on cpu, but a\.data is on cuda:0"):
        masked_gemm(a, b, ints(2), 4)
