"""`route`'s product for many tokens: its launches, and its results at the edges of its tiles."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.routers import BF16, FP16, FP32, SIGMOID, all_same, on_a_grid, operands

from dg_aot import route
from dg_aot.kernel.operands import FloatType
from dg_aot.ops.route.spec import RouteParams, RouteProductParams


def described(tensor_map):
    """What the fake driver keeps in a map."""
    address, _, cols, rows, _, row_bytes, _, box_cols, box_rows, *_ = tensor_map
    return SimpleNamespace(tensor=(address, rows, cols, row_bytes), cols=box_cols, rows=box_rows)


@given(
    tokens=st.integers(129, 600) | st.integers(129, 20000),
    experts=st.integers(1, 1024),
    k=st.integers(1, 1000).map(lambda cells: 8 * cells),
    gap=st.sampled_from([0, 8]),
    dtype=st.sampled_from([BF16, FP16]),
)
def test_the_tiles_cover_the_product_that_the_choice_reads(fake, tokens, experts, k, gap, dtype):
    x, router = (torch.empty(rows, k + gap, dtype=dtype)[:, :k] for rows in (tokens, experts))
    fake.forget_launches()
    route(x, router, 1)
    product, choice = fake.launches
    p, q = product.params, choice.params
    of_x, of_router = described(p.token_map), described(p.expert_map)
    assert of_x.tensor == (x.data_ptr(), tokens, k, 2 * (k + gap))
    assert of_router.tensor == (router.data_ptr(), experts, k, 2 * (k + gap * (experts > 1)))
    assert p.type == (FloatType.BF16 if dtype == BF16 else FloatType.FP16)
    # A barrier that expects other bytes than the boxes bring would hang the kernel.
    assert p.stage_bytes == sum(2 * box.rows * box.cols for box in (of_x, of_router))
    assert (of_x.rows, of_router.rows) == (p.tile_tokens, min(p.tile_experts, experts))
    assert p.tile_tokens <= 128 >= p.tile_experts and not p.tile_experts % 8 + p.sum_stride % 8
    for size, count, step in (
        (tokens, p.token_tiles, p.tile_tokens),
        (experts, p.expert_tiles, p.tile_experts),
        (k, p.blocks, of_x.cols),
    ):
        assert (count - 1) * step < size <= count * step
    assert product.ctas == p.token_tiles * p.expert_tiles * p.splits
    assert p.splits == 1 or (p.splits <= p.blocks and product.ctas <= 132)
    assert (q.sums, q.sum_splits, q.sum_stride) == (p.sums, p.splits, p.sum_stride)
    assert q.tokens == p.tokens == tokens and q.experts == experts <= q.sum_stride
    assert q.is_product and not q.product_ctas and product.is_dependent and choice.is_dependent


def test_only_many_tokens_of_one_16_bit_type_take_two_launches(fake, monkeypatch):
    def launched(x, router):
        fake.forget_launches()
        route(x, router, 2)
        return [type(each.params) for each in fake.launches]

    for experts, most in (128, 128), (256, 64), (257, 32):
        assert launched(*operands(most, experts, 16)) == [RouteParams]
        assert launched(*operands(most + 1, experts, 16)) == [RouteProductParams, RouteParams]
    for types in (BF16, FP16), (BF16, FP32), (FP32, FP32):
        assert launched(*operands(4096, 8, 16, *types)) == [RouteParams]
    x, router = operands(300, 8, 16)
    assert launched(x[:1].expand(300, -1), router) == [RouteParams]  # TMA takes no such rows
    assert launched(x, router.as_strided((8, 16), (8, 1))) == [RouteParams]
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    fake.forget()
    assert launched(x, router) == [RouteParams]


SIZES = [  # tokens, experts and H
    *itertools.product([129, 257], [1, 61, 129], [8, 584]),
    (33, 1023, 1096),  # a warpgroup with no token, and a last tile with an expert too few
    (65, 160, 5120),
    (256, 256, 7168),  # the ring goes round twice
    (1000, 384, 2880),  # splits of unequal length
    (4099, 128, 2048),
    (17000, 40, 904),  # more than a wave, so no split
]


@pytest.mark.gpu
@pytest.mark.usefixtures("on_the_gpu")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("tokens", "experts", "k"), SIZES)
def test_exact_sums_give_the_bits_of_given_logits(tokens, experts, k, dtype):
    """Both operands lie among NaNs, so that a read outside them shows."""
    x, router = (
        torch.full((rows + 2, k + 16), torch.nan, dtype=dtype)[1:-1, 8:-8].copy_(
            on_a_grid(rows, k, step=step)
        )
        for rows, step in ((tokens, 2**-2), (experts, 2**-8))
    )
    logits, top_k = (x.double() @ router.double().T).float(), min(experts, 32)
    options = {"renormalize": False, **SIGMOID}
    assert all_same(route(x, router, top_k, **options), route(logits, None, top_k, **options))


@pytest.mark.gpu
@pytest.mark.usefixtures("on_the_gpu")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("tokens", [130, 9000])
def test_a_long_sum_is_as_exact_as_fp32(tokens, dtype):
    x, router = operands(tokens, 32, 7168, dtype)
    index, weights = route(x, router, 32, renormalize=False, **SIGMOID)
    exact = (x.double() @ router.double().T).sigmoid()
    assert (weights - exact.gather(1, index.long())).abs().max() < 2e-6
    assert all_same(route(x, router, 32, renormalize=False, **SIGMOID), (index, weights))
