"""What `moe` and `gated_gemm` launch, as a stand-in for the driver sees it."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FP8

import dg_aot
from dg_aot.formats import SILU
from dg_aot.ops.moe.checks import check_moe
from dg_aot.ops.moe.layout import plan_scratch, tokens_at_once
from dg_aot.ops.moe.params import DownParams, RouteParams, SumParams, UpParams

pytestmark = pytest.mark.usefixtures("fake")


def empty_weight(*shape):
    scale = torch.empty(*shape[:-2], *(-(-size // 128) for size in shape[-2:]))
    return torch.empty(shape, dtype=FP8), scale


def empty_layer(tokens, experts=8, hidden=2048, inner=768, top_k=8, dtype=torch.bfloat16):
    return (
        torch.empty(tokens, hidden, dtype=dtype),
        empty_weight(experts, 2 * inner, hidden),
        empty_weight(experts, hidden, inner),
        torch.empty(tokens, top_k, dtype=torch.int32),
        torch.empty(tokens, top_k),
    )


@pytest.mark.parametrize("tokens", [1, 16])
def test_a_few_tokens_take_two_launches(fake, tokens):
    x, _, (down, _), index, _ = operands = empty_layer(tokens)
    out = dg_aot.moe(*operands)
    up, last = (launched.params for launched in fake.launches)
    assert (type(up), type(last)) == (UpParams, DownParams) and not fake.conversions
    assert (up.tokens.data, up.down.data, last.out) == tuple(t.data_ptr() for t in (x, down, out))
    assert up.choices.index == last.choices.index == index.data_ptr()
    assert bytes(up.gating.out_scale) == bytes(last.a_scale)
    assert up.out in (last.a_maps.full_box[0], last.a_maps.short_box[0])


@pytest.mark.parametrize(("tokens", "invariant"), [(1, "1"), (17, "0"), (8192, "0")])
def test_more_tokens_take_four_or_five_that_feed_each_other(fake, monkeypatch, tokens, invariant):
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", invariant)
    out = dg_aot.moe(*empty_layer(tokens))
    *counts, route, up, down, total = (launched.params for launched in fake.launches)
    assert [bytes(count.sorting) for count in counts] == [bytes(route.sorting)] * (tokens > 2048)
    assert bool(route.sorting.counts) == bool(counts)
    assert (type(route), type(total)) == (RouteParams, SumParams) and not fake.conversions
    assert route.sorting.ends == up.routing == down.routing
    assert route.sorting.ctas * route.sorting.pairs_per_cta >= up.m == down.m == 8 * tokens
    assert (route.quantize.fp8.data, route.sorting.token_of_row) == (
        up.tokens.data,
        up.token_of_row,
    )
    assert bytes(route.quantize.scale) == bytes(up.a_scale)
    assert bytes(up.gating.out_scale) == bytes(down.a_scale)
    assert (total.rows, total.row_of_pair) == (down.out, route.sorting.row_of_pair)
    assert total.out == out.data_ptr()


@given(
    tokens=st.integers(1, 10**4) | st.integers(1, 10**9),
    hidden=st.integers(1, 1000),
    inner=st.integers(1, 2000),
    top_k=st.integers(1, 16),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_scratch_stays_under_2_gb(tokens, hidden, inner, top_k, dtype):
    with torch.device("meta"):
        operands = empty_layer(tokens, 256, 16 * hidden, 16 * inner, top_k, dtype)
    layout = check_moe(SILU, False, *operands, None).layout
    starts = plan_scratch(layout.with_tokens(tokens_at_once(layout)))
    assert starts.total_bytes < 2e9 and all(a <= b for a, b in itertools.pairwise(starts))


@pytest.mark.parametrize("sizes", [(256, 7168, 256, 8, torch.float32), (384, 7168, 2048, 9)])
def test_8192_tokens_are_one_pass(sizes):
    with torch.device("meta"):
        layout = check_moe(SILU, False, *empty_layer(8192, *sizes), None).layout
    assert tokens_at_once(layout) == 8192


def test_a_table_with_the_plain_gemms_covers_the_gated_ones(fake, monkeypatch):
    """A table from before `moe` lists only those, and `nn.Experts` ran on it with no miss."""
    monkeypatch.setenv("DG_AOT_ON_MISS", "error")
    assert dg_aot.explain(64, 4096, 1536, op="moe").source == "embedded"
    with pytest.raises(dg_aot.MissError, match='op = "moe", n = 96, k = 2048'):
        dg_aot.moe(*empty_layer(1, inner=48))


def test_shapes_outside_the_table_are_tuned_once(fake, monkeypatch):
    monkeypatch.setenv("DG_AOT_ON_MISS", "tune")
    before = dg_aot.stats()["tuned"]
    for _ in range(2):
        dg_aot.moe(*empty_layer(20, hidden=1040, inner=176))
        dg_aot.gated_gemm(dg_aot.quantize(torch.empty(20, 1040)), empty_weight(640, 1040))
    assert dg_aot.stats()["tuned"] == before + 3 and not fake.allocations


def test_a_large_gated_gemm_is_one_launch(fake):
    a = torch.empty(4096, 4096, dtype=FP8), torch.empty(4096, 32)
    result = dg_aot.gated_gemm(a, empty_weight(24576, 4096), limit=7.0)
    (params,) = (each.params for each in fake.launches)
    assert (params.out, params.gating.out_scale.data) == tuple(t.data_ptr() for t in result)
    assert params.gating.gate.limit == 7.0 and not fake.conversions
