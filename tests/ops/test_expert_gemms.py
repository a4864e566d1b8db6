import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Guarded, assert_close, operand, part, poison, product, same_bits, weight

import dg_aot
from dg_aot.compat import deep_gemm

COUNTS = st.lists(st.just(0) | st.integers(0, 20) | st.integers(0, 300), min_size=1, max_size=9)
WIDTHS = st.sampled_from([(576, 1040), (80, 192), (333, 64), (256, 2304)])
INDEX_TYPES = st.sampled_from([torch.int32, torch.int64])


def check_groups(out, a, b, starts, counts):
    for group, (start, count) in enumerate(zip(starts, counts, strict=True)):
        rows = slice(start, start + count)
        assert_close(out[rows], product(part(a, rows), part(b, group)))


def padded_layout(counts, gap=0):
    indices = []
    starts = []
    for group, count in enumerate(counts):
        starts.append(len(indices))
        indices += [group] * count + [-1] * (-count % 128 + gap)
    return starts, indices


@given(
    counts=COUNTS, widths=WIDTHS, dtype=INDEX_TYPES, bounds=st.booleans(), spare=st.integers(0, 40)
)
def test_grouped(device, counts, widths, dtype, bounds, spare):
    (n, k), offsets = widths, list(itertools.accumulate(counts, initial=0))
    a, b = operand(offsets[-1] + spare, k), weight(len(counts), n, k)
    poison(a, slice(offsets[-1], None))
    guarded = Guarded((len(a.data), n))
    dg_aot.grouped_gemm(a, b, torch.tensor(offsets[not bounds :], dtype=dtype), out=guarded.out)
    check_groups(guarded.out, a, b, offsets[:-1], counts)
    assert guarded.is_intact() and guarded.out[offsets[-1] :].isnan().all()


@given(counts=COUNTS, widths=WIDTHS, dtype=INDEX_TYPES, gap=st.sampled_from([0, 128]))
def test_contiguous(device, counts, widths, dtype, gap):
    (n, k), (starts, indices) = widths, padded_layout(counts, gap)
    a, b = operand(len(indices), k), weight(len(counts), n, k)
    m_indices, guarded = torch.tensor(indices, dtype=dtype), Guarded((len(indices), n))
    clean = dg_aot.contiguous_gemm(a, b, m_indices)
    poison(a, m_indices < 0)
    dg_aot.contiguous_gemm(a, b, m_indices, out=guarded.out)
    check_groups(guarded.out, a, b, starts, counts)
    assert guarded.is_intact() and same_bits(guarded.out[m_indices >= 0], clean[m_indices >= 0])
    assert not guarded.out[m_indices < 0].any() and not clean[m_indices < 0].any()


@pytest.mark.parametrize(
    "indices",
    [[0] + [-1] * 127, [-1] * 300, [-1] * 127 + [1], [1, -1, -1] * 42 + [-1] * 130 + [0] * 70],
)
@pytest.mark.parametrize(
    ("n", "dtype", "offset"),
    [(512, torch.bfloat16, 0), (333, torch.float16, 3), (200, torch.float32, 0)],
)
def test_padding_becomes_zeros_wherever_it_lies(device, indices, n, dtype, offset):
    a, b, m_indices = operand(len(indices), 256), weight(2, n, 256), torch.tensor(indices)
    real, guarded = m_indices >= 0, Guarded((len(indices), n), dtype, offset=offset)
    expected = product(a, b)[m_indices, torch.arange(len(indices))]
    poison(a, ~real)
    dg_aot.contiguous_gemm(a, b, m_indices, out=guarded.out)
    assert_close(guarded.out[real], expected[real])
    assert guarded.is_intact() and not guarded.out[~real].any()


def test_the_stand_in_leaves_no_nan_in_the_padding(device):
    a, b, d = operand(128, 256), weight(1, 256, 256), torch.full((128, 256), torch.nan).bfloat16()
    a.data.view(torch.uint8)[1:] = 0
    m_indices = torch.tensor([0] + [-1] * 127, dtype=torch.int32)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, m_indices)
    assert_close(d[0], product(a, part(b, 0))[0])
    assert not d[1:].any()


@given(
    counts=COUNTS, widths=WIDTHS, dtype=INDEX_TYPES, hint=st.sampled_from([0, 1, 20, 200, 10**6])
)
def test_masked(device, counts, widths, dtype, hint):
    (n, k), groups, capacity = widths, len(counts), max(counts)
    a, b = operand(groups, capacity, k), weight(groups, n, k)
    masked_m, guarded = torch.tensor(counts, dtype=dtype), Guarded((groups, capacity, n))
    clean = dg_aot.masked_gemm(a, b, masked_m, hint)
    unused = torch.arange(capacity) >= masked_m[:, None]
    poison(a, unused)
    dg_aot.masked_gemm(a, b, masked_m, hint, out=guarded.out)
    for group, count in enumerate(counts):
        assert_close(guarded.out[group, :count], product(part(a, group), part(b, group))[:count])
    assert guarded.is_intact() and guarded.out[unused].isnan().all()
    assert same_bits(guarded.out[~unused], clean[~unused])


@pytest.mark.parametrize("capacity", [8, 16, 32])
def test_masked_with_short_buffers(device, capacity):
    a, b = operand(3, capacity, 512), weight(3, 256, 512)
    out = torch.full((3, capacity, 256), 7, dtype=torch.bfloat16)
    dg_aot.masked_gemm(a, b, torch.tensor([capacity, 0, 5]), capacity, out=out)
    assert_close(out[0], product(a, b)[0])
    assert_close(out[2, :5], product(a, b)[2, :5])
    assert (out[1] == 7).all() and (out[2, 5:] == 7).all()


@pytest.mark.parametrize("m", [0, 1, 16, 17, 129])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_batched(device, m, dtype):
    a, b, guarded = operand(2, m, 576), weight(2, 200, 576), Guarded((2, m, 200), dtype)
    assert_close(dg_aot.batched_gemm(a, b, out=guarded.out), product(a, b))
    assert guarded.is_intact()


def test_batched_on_attention_heads(device):
    data, scale = operand(37, 6, 512)
    a, b = (data.transpose(0, 1), scale.transpose(0, 1)), weight(6, 128, 512)
    out = torch.empty(37, 6, 128, dtype=torch.bfloat16).transpose(0, 1)
    assert_close(dg_aot.batched_gemm(a, b, out=out), product(a, b))


def test_batched_with_one_weight_for_all(device):
    a, b = operand(3, 40, 256), tuple(t.expand(3, -1, -1) for t in weight(1, 128, 256))
    assert_close(dg_aot.batched_gemm(a, b), product(a, b))


@pytest.mark.parametrize("groups", [1, 32, 33, 1024])
def test_any_number_of_groups(device, groups):
    counts = torch.randint(0, 6, (groups,)) * (torch.arange(groups) % 100 < 40) + (groups == 1)
    a, b = operand(groups, 6, 128), weight(groups, 64, 128)
    used = torch.arange(6) < counts[:, None]
    expected = product(a, b)[used]
    assert_close(dg_aot.masked_gemm(a, b, counts, 3)[used], expected)
    packed = (a.data.view(torch.uint8)[used].view(a.data.dtype), a.scale[used])
    assert_close(dg_aot.grouped_gemm(packed, b, counts.cumsum(0)), expected)


def test_strided_routing_and_a_ragged_last_block(device):
    a, b = operand(200, 128), weight(2, 64, 128)
    m_indices = torch.tensor([[1, 9]] * 128 + [[0, 9]] * 72)[:, 0]
    check_groups(dg_aot.contiguous_gemm(a, b, m_indices), a, b, [128, 0], [72, 128])


def dirty_the_allocator(like):
    """The next tensor of this size gets memory that holds NaN."""
    torch.full_like(like, torch.nan)


@pytest.mark.parametrize("n", [1, 136, 333, 4096])
@pytest.mark.parametrize("ends", [[0, 0, 0], [90, 90, 200], [1, 255, 255]])
def test_rows_of_no_expert_are_zeros_in_a_new_result(device, n, ends):
    a, b, ends = operand(256, 256), weight(3, n, 256), torch.tensor(ends)
    expected = dg_aot.grouped_gemm(a, b, ends, out=torch.zeros(256, n).bfloat16())
    dirty_the_allocator(expected)
    assert same_bits(dg_aot.grouped_gemm(a, b, ends), expected)
    a = operand(3, 256, 256)
    expected = dg_aot.masked_gemm(a, b, ends, 64, out=torch.zeros(3, 256, n).bfloat16())
    dirty_the_allocator(expected)
    assert same_bits(dg_aot.masked_gemm(a, b, ends, 64), expected)


@pytest.mark.parametrize("m", [1, 37, 300])
def test_operands_in_any_order_of_rows_and_groups(device, m):
    def turned(tensor):
        return tensor.transpose(0, 1).contiguous().transpose(0, 1)

    a, b = operand(5, m, 400), weight(5, 200, 400)
    expected = dg_aot.batched_gemm(a, b)
    a, b, out = (turned(a.data), a.scale), (turned(b.data), b.scale), turned(expected * 0)
    assert same_bits(dg_aot.batched_gemm(a, b, out=out), expected)
    shared = tuple(t[:1].expand_as(t) for t in a)
    assert_close(dg_aot.batched_gemm(shared, b), product(shared, b))
