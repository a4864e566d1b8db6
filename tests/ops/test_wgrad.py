"""Weight gradients: 1×128 scales on both operands, groups along K, and quantising both ways."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    SQUARE,
    Guarded,
    assert_close,
    columns,
    error,
    operand,
    product,
    same_bits,
    widened,
)

import dg_aot
from dg_aot.compat import deep_gemm
from dg_aot.ops.quantize.op import both_ways

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def by_group(a, b, ends):
    parts = (slice(*pair) for pair in itertools.pairwise([0, *ends]))
    return torch.stack([widened(a)[:, part] @ widened(b)[:, part].T for part in parts])


@given(
    st.integers(0, 300), st.integers(1, 300), DTYPES, st.sampled_from([(1, 128), SQUARE]),
    st.sampled_from([(), (3,)]), st.booleans(),
)  # fmt: skip
def test_one_pass_gives_the_bits_of_two(device, rows, cols, dtype, block, groups, pow2):
    x = (torch.randn(*groups, rows, 2 * cols) * torch.rand(rows, 1)).to(dtype)[..., :cols]
    both = dg_aot.quantize_both(x, block, pow2_scales=pow2)
    for result, floats in zip(both, (x, x.mT), strict=True):
        assert all(
            map(same_bits, result, dg_aot.quantize(floats.contiguous(), block, pow2_scales=pow2))
        )
        assert all(map(same_bits, result, dg_aot.quantize(floats, block, pow2_scales=pow2)))
    assert not both[1].data.numel() or cols == 1 or both[1].data.stride(-2) % 16 == 0


def test_it_gathers_rows(device):
    x, index = torch.randn(50, 264).bfloat16(), torch.randint(-3, 53, (300,))
    gathered = x[index % 50].where((index % 50 == index)[:, None], 0)
    results = both_ways(x, index, (1, 128), False, True), dg_aot.quantize_both(gathered)
    assert all(map(same_bits, *map(itertools.chain.from_iterable, results)))


@given(st.integers(1, 400), st.integers(1, 400), st.integers(0, 1500), DTYPES, st.booleans())
def test_any_number_of_tokens(device, m, n, k, dtype, accumulate):
    a, b, guarded = columns(m, k), columns(n, k), Guarded((m, n), dtype)
    old = guarded.out.normal_().double() * accumulate
    dg_aot.gemm(a, b, out=guarded.out, accumulate=accumulate)
    assert guarded.is_intact()
    if k or accumulate:
        assert_close(guarded.out, product(a, b) + old)
    else:
        assert not guarded.out.any()


def test_a_bias_and_leading_dimensions(device):
    a, b, bias = operand(2, 70, 400), operand(136, 400), torch.randn(136)
    assert_close(dg_aot.gemm(a, b, bias=bias), product(a, b) + bias)


def test_rows_that_are_not_padded_are_copied_with_a_warning(device, caplog):
    a, b = operand(70, 301), operand(136, 301)
    assert_close(dg_aot.gemm(a, b), product(a, b))
    assert "an operand is copied" in caplog.text


@given(
    st.integers(1, 300), st.sampled_from([8, 131, 392]), DTYPES, st.booleans(),
    st.lists(st.sampled_from([0, 1, 9, 127, 128, 256, 700]), min_size=1, max_size=6),
)  # fmt: skip
def test_groups_end_anywhere(device, m, n, dtype, accumulate, sizes):
    ends = list(itertools.accumulate([3, *sizes]))
    a, b = columns(m, ends[-1] + 5), columns(n, ends[-1] + 5)
    guarded = Guarded((len(ends), m, n), dtype)
    old = guarded.out.normal_().double() * accumulate
    dg_aot.k_grouped_gemm(a, b, torch.tensor(ends), out=guarded.out, accumulate=accumulate)
    assert_close(guarded.out, by_group(a, b, ends) + old)
    assert guarded.is_intact()


def by_groups(x, offsets, **options):
    return dg_aot.quantize_both(x, offsets=offsets, **options)[1]


@pytest.mark.parametrize("neighbour", [1e4, 1e6, torch.nan, torch.inf])
@pytest.mark.parametrize("ends", [[1], [1, 2]])
def test_a_token_does_not_reach_the_group_before_it(device, neighbour, ends):
    x, offsets = torch.tensor([[1.0], [neighbour]]).repeat(1, 16), torch.tensor(ends)
    result = dg_aot.k_grouped_gemm(by_groups(x, offsets), by_groups(x, offsets), offsets)
    assert (result[0] == 1).all()


@given(
    st.sampled_from([(8, 16), (131, 72), (300, 260)]), DTYPES, st.booleans(), st.booleans(),
    st.lists(st.sampled_from([0, 1, 9, 127, 128, 256, 700]), min_size=1, max_size=6),
    st.sampled_from([0, 5, 300]), st.data(),
)  # fmt: skip
def test_a_group_s_gradient_depends_on_its_own_tokens_alone(
    device, widths, dtype, pow2, has_start, sizes, spare, data
):
    bounds = [0, *itertools.accumulate(sizes)]
    offsets, own = (
        torch.tensor(bounds[not has_start :]),
        data.draw(st.sampled_from(range(len(sizes)))),
    )
    floats = [torch.randn(bounds[-1] + spare, width).to(dtype) for width in widths]

    def gradients():
        operands = (by_groups(x, offsets, pow2_scales=pow2) for x in floats)
        return dg_aot.k_grouped_gemm(*operands, offsets, out=torch.empty(len(sizes), *widths))

    clean = gradients()
    for result, (start, stop) in zip(clean, itertools.pairwise(bounds), strict=True):
        expected = floats[0][start:stop].double().T @ floats[1][start:stop].double()
        assert error(result, expected) < 0.07 if stop > start else not result.any()
    for x in floats:
        x[: bounds[own]], x[bounds[own + 1] :] = torch.nan, 6e4
        x[bounds[own + 1] + 1 :: 2] = torch.nan
    assert same_bits(gradients()[own], clean[own])


@given(st.integers(1, 700), st.integers(1, 200), DTYPES, st.booleans(), st.integers(1, 1024))
def test_quantizing_by_groups_gives_each_its_own_scales(device, rows, cols, dtype, pow2, groups):
    x, ends = torch.randn(rows, cols).to(dtype), torch.randint(rows + 1, (groups,)).sort().values
    straight, (data, scale) = dg_aot.quantize_both(x, pow2_scales=pow2, offsets=ends)
    assert all(map(same_bits, straight, dg_aot.quantize(x, pow2_scales=pow2)))
    assert not data[:, ends[-1] :].view(torch.uint8).any() and scale.isfinite().all()
    group = int(ends.diff(prepend=ends[:1] * 0).argmax())
    start, stop = int(ends[group - 1]) if group else 0, int(ends[group])
    alone = x.where(((torch.arange(rows) >= start) & (torch.arange(rows) < stop))[:, None], 0)
    expected, blocks = (
        dg_aot.quantize_both(alone, pow2_scales=pow2)[1],
        slice(start // 128, -(-stop // 128)),
    )
    assert same_bits(data[:, start:stop], expected.data[:, start:stop])
    assert stop == start or same_bits(scale[:, group:, 0][:, blocks], expected.scale[:, blocks])


@pytest.mark.parametrize("widths", [(64, 72), (2200, 1100)])
def test_nan_values_outside_a_group_are_ignored_in_both_operands(device, widths):
    (a, b), ends = (columns(width, 500) for width in widths), torch.tensor([37, 41, 300])
    clean = dg_aot.k_grouped_gemm(a, b, ends)
    for q in a, b:
        q.data.view(torch.uint8)[:, 37:41], q.data.view(torch.uint8)[:, 300:] = 0x7F, 0xFF
    assert same_bits(dg_aot.k_grouped_gemm(a, b, ends)[::2], clean[::2])


def test_the_gradient_behind_a_grouped_gemm_with_rows_to_spare(device):
    a, b, ends = operand(256, 128), operand(2, 128, 128, block=SQUARE), torch.tensor([90, 200])
    torch.full((256, 128), torch.nan, dtype=torch.bfloat16)  # the memory that the result gets
    y = dg_aot.grouped_gemm(a, b, ends)
    expected = torch.stack(
        [y[rows].double().T @ y[rows].double() for rows in (slice(90), slice(90, 200))]
    )
    for turned in dg_aot.quantize_both(y)[1], by_groups(y, ends):
        assert error(dg_aot.k_grouped_gemm(turned, turned, ends), expected) < 0.05


def test_scales_by_groups_fit_nothing_else():
    x, ends = torch.randn(128, 64), torch.tensor([10, 20, 30, 128])
    turned = by_groups(x, ends)  # with four scales for each row, as 1×32 blocks have
    for call in (
        lambda: dg_aot.dequantize(turned),
        lambda: dg_aot.gemm(turned, turned),
        lambda: dg_aot.k_grouped_gemm(turned, turned, ends[:2]),
        lambda: dg_aot.quantize_both(x, SQUARE, offsets=ends),
    ):
        with pytest.raises(dg_aot.InputValueError, match="shape"):
            call()


def test_bounds_from_zero_and_a_new_result(device):
    a, b, bounds = columns(64, 500), columns(72, 500), torch.tensor([0, 130, 130, 500]).int()
    new = dg_aot.k_grouped_gemm(a, b, bounds[1:])
    assert new.dtype == torch.bfloat16 and not new[1].any()
    assert same_bits(dg_aot.k_grouped_gemm(a, b, bounds, out=torch.empty_like(new)), new)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": torch.tensor([90, 20])}, "never fall"),
        ({"offsets": torch.tensor([20, 900])}, "never pass"),
        ({"offsets": torch.tensor([]).int()}, "0 groups"),
        ({"b": dg_aot.quantize(torch.ones(8, 256), SQUARE)}, r"b.scale has shape \[1, 2\]"),
        ({"b": operand(8, 128)}, r"needs \[N, 256\]"),
        ({"accumulate": True}, "pass out="),
        ({"out": torch.empty(5, 4, 8)}, "out has shape"),
    ],
)
def test_bad_operands_are_named(change, message):
    given = {"a": operand(4, 256), "b": operand(8, 256), "offsets": torch.tensor([20, 90])}
    with pytest.raises(dg_aot.InputValueError, match=message):
        dg_aot.k_grouped_gemm(**given | change)


def test_they_compile_for_any_number_of_tokens(device):
    def gradients(x, y, ends):
        a, b = dg_aot.quantize_both(x)[1], dg_aot.quantize(y.T)
        return dg_aot.gemm(a, b), dg_aot.k_grouped_gemm(by_groups(x, ends), b, ends)

    compiled = torch.compile(gradients, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 300, 513:
        inputs = torch.randn(tokens, 64), torch.randn(tokens, 72), torch.tensor([7, tokens])
        assert all(map(same_bits, compiled(*inputs), gradients(*inputs)))


def test_the_stand_in(device):
    sizes = [256, 0, 128]
    cast = [deep_gemm.per_channel_cast_to_fp8(torch.randn(384, rows), False) for rows in (72, 64)]
    a, b = ((data.T.contiguous(), scale.T) for data, scale in cast)
    d = torch.randn(3, 72, 64)
    expected = by_group(a, b, [256, 256, 384]) + d
    flat = [(torch.cat([t.flatten() for t in q[0].split(sizes, 1)]), q[1]) for q in (a, b)]
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(*flat, d, sizes, torch.tensor(sizes).int(), d)
    assert_close(d, expected)
    deep_gemm.fp8_gemm_nt(a, b, d[0], d[1], recipe=(1, 1, 128))
    assert_close(d[0], product(a, b) + d[1])


@pytest.mark.gpu
def test_a_new_k_neither_tunes_nor_compiles(monkeypatch):
    monkeypatch.setenv("DG_AOT_ON_MISS", "tune")
    before = dg_aot.stats()
    with torch.device("cuda"):
        for k in 1, 48, 128, 129, 4097, 16384:
            a, b, out = columns(2200, k), columns(4100, k), torch.zeros(2200, 4100)
            assert error(dg_aot.gemm(a, b, out=out, accumulate=True), product(a, b)) < 2e-3
            assert same_bits(dg_aot.gemm(a, b, out_dtype=torch.float32) + 0, out)
    assert all(dg_aot.stats()[name] == before[name] for name in ("tuned", "compiled"))
