"""The logits of sparse attention's indexer, and the product for hyper-connections."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FP8, Guarded, assert_close, same_bits
from support.indexer_cases import assert_logits, decode, exact, exact_paged, prefill

import dg_aot
from dg_aot.compat import deep_gemm

HEADS = st.sampled_from([8, 16, 32, 64]) | st.integers(1, 64)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])


@given(st.integers(0, 70), st.integers(0, 700), HEADS, st.sampled_from([128, 64, 48]), DTYPES)
def test_prefill(device, rows, keys, heads, depth, dtype):
    case, guarded = prefill(rows, keys, heads, depth), Guarded((rows, keys), dtype, offset=1)
    assert dg_aot.mqa_logits(*case, out=guarded.out) is guarded.out
    assert_logits(guarded.out, exact(*case))
    assert guarded.is_intact() and same_bits(dg_aot.mqa_logits(*case).to(dtype), guarded.out)


@given(
    st.integers(1, 9), st.integers(1, 5), st.integers(1, 700), HEADS, st.sampled_from([32, 64]),
    DTYPES, st.booleans(),
)  # fmt: skip
def test_decode(device, batch, per_sequence, length, heads, page, dtype, own_lengths):
    case = list(decode(batch, per_sequence, length, heads, page))
    if own_lengths:
        case[3] = torch.randint(length + 1, (per_sequence, batch)).T
    guarded = Guarded((batch * per_sequence, length), dtype, offset=1)
    assert_logits(dg_aot.paged_mqa_logits(*case, out=guarded.out), exact_paged(*case))
    assert guarded.is_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 16, 32, 64])
@pytest.mark.parametrize("sms", [None, 3])
def test_many_stages_for_each_cta(heads, sms):
    dg_aot.set_num_sms(sms)
    try:
        with torch.device("cuda"):
            for sizes in (3001, 1500), (40, 70001), (20000, 200):
                case = prefill(*sizes, heads)
                assert_logits(dg_aot.mqa_logits(*case), exact(*case))
            for sizes in (3, 2, 200001), (700, 1, 900):
                case = decode(*sizes, heads)
                assert_logits(dg_aot.paged_mqa_logits(*case), exact_paged(*case))
    finally:
        dg_aot.set_num_sms(None)


def test_unclean_logits_leave_the_rest(device):
    case = prefill(9, 300)
    out = dg_aot.mqa_logits(*case, out=torch.full((9, 300), 5.0), clean=False)
    assert same_bits(out, dg_aot.mqa_logits(*case).nan_to_num(neginf=5))


@pytest.mark.parametrize("heads", [16, 32, 64])
def test_a_logit_depends_on_its_query_and_key_alone(device, heads):
    q, cache, weights, _, table, length = decode(1, 4, 256, heads)
    ends = torch.full((4,), length)
    whole = dg_aot.paged_mqa_logits(q, cache, weights, ends[None], table, length)
    alone = dg_aot.paged_mqa_logits(q[:, 2], cache, weights[2:3], ends[:1], table, length)
    data, scale = cache.flatten(1)[table[0]].split([64 * 128, 64 * 4], 1)
    k = data.reshape(-1, 128).view(FP8), scale.contiguous().view(torch.float32).flatten()
    assert same_bits(alone, whole[2:3])
    assert same_bits(dg_aot.mqa_logits(q[0], k, weights, 0 * ends, ends), whole)


def test_ranges_are_cut_to_the_keys(device):
    q, k, weights, *_ = prefill(5, 200)
    starts, ends = torch.tensor([[-7, 150, 300, -(2**40), 90], [50, 2**40, 400, -1, 10]])
    case = q, k, weights, starts, ends
    assert_logits(dg_aot.mqa_logits(*case), exact(*case))


def test_lengths_are_cut_and_a_missing_page_gives_nan(device):
    q, cache, weights, _, table, _ = decode(3, 2, 256)
    lengths = torch.tensor([2**31 - 1, -(2**31), 256], dtype=torch.int32)
    expected = exact_paged(q, cache, weights, lengths.long(), table, 300)
    table[1], table[2, 1], table[2, 2] = -1, len(cache), -1
    result = dg_aot.paged_mqa_logits(q, cache, weights, lengths, table, 300)
    assert result[4:, 64:192].isnan().all()
    result[4:, 64:192] = expected[4:, 64:192]
    assert_logits(result, expected)


def test_a_nan_spoils_only_its_own_query_or_key(device):
    q, k, weights, starts, _ = prefill(8, 100)
    q.view(torch.uint8)[3, 5, 7] = k[0].view(torch.uint8)[40, 0] = 0x7F
    spoilt = dg_aot.mqa_logits(q, k, weights, 0 * starts, 0 * starts + 100).isnan()
    assert torch.equal(spoilt, (torch.arange(8) == 3)[:, None] | (torch.arange(100) == 40))


def test_strided_operands(device):
    q, (data, scale), weights, starts, ends = prefill(24, 300, 64)
    case = q[::2, ::2], (data[::2], scale[::2]), weights[::2, ::2], starts[::2], ends[::2]
    assert_logits(dg_aot.mqa_logits(*case), exact(*case))
    q, cache, weights, lengths, table, length = decode(3, 1, 200)
    padded = cache.repeat_interleave(2, 0)[::2]
    case = q, padded, weights, lengths, table.T.contiguous().T, length
    assert_logits(dg_aot.paged_mqa_logits(*case), exact_paged(*case))


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda q: q.float(), "q has dtype"),
        (0, lambda q: torch.cat([q, q], 2), "128 heads"),
        (0, lambda q: q.mT.contiguous().mT, "contiguous"),
        (1, lambda cache: cache[:, :48], r"needs \[pages, 64, 1, 132\]"),
        (1, lambda cache: cache.repeat(1, 2, 1, 1)[:, ::2], "each page must be contiguous"),
        (1, lambda cache: cache.new_empty(cache.numel() + 4)[4:].view_as(cache), "aligned"),
        (2, lambda weights: weights[1:], "weights has shape"),
        (2, lambda weights: weights.bfloat16(), r"\.float\(\)"),
        (3, lambda lengths: lengths[1:], "lengths has shape"),
        (4, lambda table: table.float(), "block_table has dtype"),
        (5, lambda length: -1, "negative"),
        (5, lambda length: 2**30, "too many"),
        (5, torch.tensor, "must be an int"),
    ],
)
def test_bad_operands_are_named(place, change, message):
    case = list(decode(2, 1, 100))
    case[place] = change(case[place])
    with pytest.raises(dg_aot.Error, match=message):
        dg_aot.paged_mqa_logits(*case)


def test_a_bad_out_is_refused():
    q, k, weights, starts, ends = prefill(4, 64)
    for out, message in (weights, "overlaps"), (torch.empty(64, 4).T, "rows must be contiguous"):
        with pytest.raises(dg_aot.InputValueError, match=message):
            dg_aot.mqa_logits(q, k, weights, starts, ends, out=out)


def test_they_compile(device):
    def both(first, second):
        return dg_aot.mqa_logits(*first), dg_aot.paged_mqa_logits(*second)

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in 3, 5:
        cases = prefill(size, 50 * size), decode(size, 2, 70 * size)
        assert all(map(same_bits, compiled(*cases), both(*cases)))


def test_the_stand_in_s_prefill(device):
    q, *rest = case = prefill(20, 301, 32)
    expected, starts, ends = exact(*case), *case[3:]
    result = deep_gemm.fp8_mqa_logits(*case)
    assert_logits(result, expected)
    assert result.stride(0) % 4 == 0
    bf16 = deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, logits_dtype=torch.bfloat16)
    assert same_bits(bf16, result.bfloat16())
    width = int((ends - starts).max())
    used = torch.arange(width) < (ends - starts)[:, None]
    for shifted in (
        deep_gemm.fp8_mqa_logits(*case, clean_logits=False, max_seqlen_k=width),
        deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, width),
    ):
        assert same_bits(shifted[used], result[expected.isfinite()])
    with pytest.raises(dg_aot.UnsupportedError, match="q's scales"):
        deep_gemm.fp8_fp4_mqa_logits((q, q), *rest)


def test_the_stand_in_s_decode(device):
    q, *rest, length = case = decode(3, 2, 301)
    metadata = deep_gemm.get_paged_mqa_logits_metadata(case[3], 64, 132)
    assert (metadata.shape, metadata.dtype) == ((133, 2), torch.int32)
    result = deep_gemm.fp8_paged_mqa_logits(q, *rest, metadata, length, clean_logits=True)
    assert_logits(result, exact_paged(*case))
    unclean = deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *rest, metadata, length)
    assert same_bits(unclean[result > -math.inf], result[result > -math.inf])


@given(
    st.integers(0, 150), st.sampled_from([24, 1, 32, 50]), st.sampled_from([32, 448, 7168]),
    st.sampled_from([None, 1, 3, 20]),
)  # fmt: skip
def test_the_product_ahead_of_a_norm(device, m, n, k, splits):
    a, b = torch.randn(m, k + 8).bfloat16()[:, :k], torch.randn(2, n, k)
    first = () if splits is None else (splits,)
    d, squares = torch.full((2, *first, m, n), math.nan), torch.full((*first, m), math.nan)
    if n == 24:
        with torch.autocast(device):
            deep_gemm.tf32_hc_prenorm_gemm_dual(a, *b, *d, squares, splits)
    else:
        for place in range(2):
            deep_gemm.tf32_hc_prenorm_gemm(a, b[place], d[place], squares, num_splits=splits)
    assert_close(d.sum(1) if splits else d, a.double() @ b.double().mT)
    assert_close(squares.sum(0) if splits else squares, a.double().square().sum(1))
    with pytest.raises(dg_aot.InputValueError, match="d has shape"):
        deep_gemm.tf32_hc_prenorm_gemm(a, b[0], d[0], squares, 7)


def test_the_product_ahead_of_a_norm_refuses_results_that_overlap():
    a, b, d = torch.ones(24, 32).bfloat16(), torch.ones(24, 32), torch.ones(24, 24)
    with pytest.raises(dg_aot.InputValueError, match="d overlaps sqr_sum"):
        deep_gemm.tf32_hc_prenorm_gemm(a, b, d, d[3])
    with pytest.raises(dg_aot.InputValueError, match="sqr_sum overlaps b"):
        deep_gemm.tf32_hc_prenorm_gemm(a, b, d, b[3, :24])
