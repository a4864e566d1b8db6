"""What 4-bit weights launch with no promotion, as a stand-in for the driver sees it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dg_aot
from dg_aot.formats import (
    BF16,
    FORMATS,
    FP16,
    PAIRS_FOR_TOKEN_SCALES,
    SILU,
)
from dg_aot.kernel.operands import FloatType
from dg_aot.ops.moe import layout as moe_layout
from dg_aot.ops.moe.checks import check_moe
from dg_aot.ops.moe.layout import plan_scratch, tokens_at_once
from dg_aot.ops.moe.params import DownParams, UpParams
from dg_aot.tuning import scratch
from dg_aot.weights.pieces import CODECS, codecs_of
from dg_aot.weights.prepared import of_tensors

pytestmark = pytest.mark.usefixtures("fake")
UNITS = {"mxfp4-float": 544, "nvfp4-float": 576, "int4-g32-float": 576, "int4-g128-float": 544}
each_codec = pytest.mark.parametrize("codec", UNITS)


def empty(codec, *shape):
    scale = torch.empty(*shape[:-1], 1)
    return of_tensors(CODECS[codec].empty(shape, scale.device), scale, codec, shape[-1])


def empty_layer(codec, tokens, experts=8, hidden=1024, inner=384, top_k=4, dtype=torch.bfloat16):
    stacks = empty(codec, experts, 2 * inner, hidden), empty(codec, experts, hidden, inner)
    routing = torch.empty(tokens, top_k, dtype=torch.int32), torch.empty(tokens, top_k)
    return torch.empty(tokens, hidden, dtype=dtype), *stacks, *routing


def tokens_map(params):
    """The address, the values of a row, the bytes to the next, and the values of a box's row."""
    words = params.a_maps.full_box if params.a_maps.full_box[0] else params.a_maps.short_box
    return words[0], words[2], words[5], words[7]


@each_codec
def test_a_gemm_reads_float_tokens_where_they_lie(fake, codec):
    x, b = torch.empty(70, 2048, dtype=torch.float16)[:, 128:1152], empty(codec, 200, 1024)
    out = dg_aot.gemm(x, b)
    (params,) = (each.params for each in fake.launches)
    assert tokens_map(params) == (x.data_ptr(), 1024, 4096, 64) and not fake.conversions
    packed = params.packed
    assert (packed.data, packed.unit_bytes) == (b.data.data_ptr(), UNITS[codec])
    assert (packed.slab_bytes, packed.last_slab, params.k_blocks) == (13 * UNITS[codec], 15, 16)
    assert (params.out, params.out_type) == (out.data_ptr(), FloatType.FP16)
    dg_aot.gemm(x, b)  # a repeated call takes a shorter way
    assert [each.params.a_scale.data for each in fake.launches] == [0, 0]


def fp8(*shape, blocks=8):
    return torch.empty(shape, dtype=torch.float8_e4m3fn), torch.empty(*shape[:-1], blocks)


@pytest.mark.parametrize("op", ["gemm", "gated_gemm", "grouped_gemm", "masked_gemm"])
def test_fp8_tokens_reach_int4s_kernels_widened(fake, op):
    a = fp8(3, 70, 1024) if op == "masked_gemm" else fp8(70, 1024, blocks=1)
    b, counts = empty("int4-g32-fp8", 3, 256, 1024), torch.zeros(4, dtype=torch.int64)
    rest, count_at = {
        "grouped_gemm": ((b, counts), counts[3:].data_ptr()),
        "masked_gemm": ((b, counts[:3], 5), counts.data_ptr()),
    }.get(op, ((b[0],), 0))
    out = getattr(dg_aot, op)(a, *rest)
    (gemm,), (wide, *gate) = (
        [each.params for each in log] for log in (fake.launches, fake.conversions)
    )
    assert (wide.fp8.data, wide.scale.data) == (a[0].data_ptr(), a[1].data_ptr())
    assert (wide.scale.col_stride, wide.col_shift) == (op == "masked_gemm", 7)
    assert (wide.type, wide.row_count) == (FloatType.FP16, count_at)
    assert wide.count_stride == 2 or not count_at
    assert tokens_map(gemm) == (wide.floats.data, 1024, 2048, 64)
    assert (gemm.a_scale.data, gemm.a_scale.row_stride) == (wide.row_scales, 1)
    assert gemm.a_scale.group_stride == 70 * (op == "masked_gemm")
    written = [(each.floats.data, each.fp8.data, each.scale.data) for each in gate]
    is_gated = op == "gated_gemm"
    assert written == ([(gemm.out, *(t.data_ptr() for t in out))] if is_gated else [])


@pytest.mark.parametrize("tokens", [3, 300])
def test_a_layer_widens_fp8_tokens_into_memory_of_their_own(fake, tokens):
    x, *rest = empty_layer("int4-g128-fp8", tokens)
    dg_aot.moe(x, *rest)
    plain = [each.cubin for each in fake.launches]
    assert not fake.conversions
    fake.forget_launches()
    dg_aot.moe(pair := fp8(tokens, 1024), *rest)
    assert [each.cubin for each in fake.launches] == plain
    (wide,), up = [each.params for each in fake.conversions], fake.launches[tokens > 3].params
    assert (wide.fp8.data, wide.type, wide.row_scales) == (pair[0].data_ptr(), FloatType.BF16, 0)
    assert (up.tokens.data if tokens > 3 else tokens_map(up)[0]) == wide.floats.data
    assert up.out >= wide.floats.data + 2 * tokens * 1024 and not up.a_scale.data


def test_each_pass_widens_its_own_tokens(fake, monkeypatch):
    monkeypatch.setattr(moe_layout, "MAX_SCRATCH_BYTES", 2 << 20)
    dg_aot.moe(pair := fp8(301, 1024), *empty_layer("int4-g32-fp8", 301)[1:])
    found = [(p.fp8.data, p.scale.data, p.rows) for p in (each.params for each in fake.conversions)]
    assert found == [(*(t[at:].data_ptr() for t in pair), n) for at, n in ((0, 151), (151, 150))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_unfused_gate_quantises_nothing(fake, dtype):
    out = dg_aot.gated_gemm(torch.empty(5, 128, dtype=dtype), empty("nvfp4-float", 2 * 40, 128))
    (gemm,), (gate,) = ([each.params for each in log] for log in (fake.launches, fake.conversions))
    wide = FloatType.BF16 if dtype == torch.bfloat16 else FloatType.FP32
    assert (gemm.out, gemm.out_row_bytes) == (gate.floats.data, 80 * wide.size_bytes)
    assert gemm.out_type == gate.type == wide and gate.result_type == (dtype == torch.float16)
    assert (gate.fp8.data, gate.fp8.row_stride, gate.cols) == (out.data_ptr(), 40, 40)


@each_codec
@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_a_layer_gathers_from_x_and_hands_bf16_on(fake, codec, activation):
    x, gate_up, *rest = empty_layer(codec, 300, dtype=torch.float16)
    gate_up = gate_up if activation == "silu" else empty(codec, 8, 384, 1024)
    dg_aot.moe(x, gate_up, *rest, activation=activation)
    route, up, down, _ = fake.launches
    assert route.ctas == route.params.sorting.ctas and not fake.conversions
    up, down = up.params, down.params
    assert (up.tokens.data, up.tokens.row_bytes, up.tokens.k) == (x.data_ptr(), 2048, 1024)
    assert (up.out_type, up.gating.result_type) == (FloatType.FP32, FloatType.BF16)
    assert tokens_map(down) == (up.out, 384, up.out_row_bytes, 64) and up.out_row_bytes == 768
    assert up.packed.unit_bytes == down.packed.unit_bytes == UNITS[codec]


@each_codec
def test_two_launches_hand_the_routers_weights_on_beside_the_values(fake, codec):
    x, *rest = empty_layer(codec, 3)
    dg_aot.moe(x, *rest)
    up, down = (launched.params for launched in fake.launches)
    assert (type(up), type(down)) == (UpParams, DownParams) and not fake.conversions
    assert tokens_map(up) == (x.data_ptr(), 1024, 2048, 64)
    assert tokens_map(down) == (up.out, 384, 768, 64) and up.out_group_bytes == 3 * 768
    assert bytes(up.gating.out_scale) == bytes(down.a_scale) and down.a_scale.col_stride == 0
    assert down.a_scale.data >= up.out + 8 * up.out_group_bytes


def test_tokens_with_one_scale_each_take_one_more_launch(fake, monkeypatch):
    tokens = PAIRS_FOR_TOKEN_SCALES // 4
    x, *rest = empty_layer("mxfp4", tokens)
    dg_aot.moe(x, *rest)
    (of_gated,), (*_, route, up, down, _) = (
        [each.params for each in log] for log in (fake.conversions, fake.launches)
    )
    of_x = route.quantize
    assert (of_x.floats.data, of_x.fp8.data, of_x.row_count) == (x.data_ptr(), up.tokens.data, 0)
    assert bytes(of_x.scale) == bytes(up.a_scale) and up.a_scale.row_stride == 1
    assert (of_gated.floats.data, up.out_row_bytes) == (up.out, 768)
    assert of_gated.fp8.data == tokens_map(down)[0] and bytes(of_gated.scale) == bytes(down.a_scale)
    assert of_gated.row_count == route.sorting.ends + 4 * 7
    fake.forget_launches()
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    dg_aot.moe(x, *rest)
    assert not fake.conversions


@pytest.mark.parametrize(
    ("shape", "step"), [((1, 7), 7), ((1, 49152), 32 * 132), ((4, 3000), 8 * 132), ((5000, 2), 1)]
)
def test_whole_rows_share_a_capped_grid(fake, shape, step):
    groups, rows = shape
    dg_aot.quantize(torch.empty(groups, rows + 1, 64, dtype=torch.bfloat16)[:, 1:], (1, None))
    (launched,) = fake.conversions
    assert (launched.params.row_step, launched.ctas) == (step, groups * step)


def test_a_long_row_has_its_own_cta_unless_it_may_be_another_ranks(fake):
    operands = empty_layer("mxfp4", 8192, experts=8, inner=2048)
    for total, step in (8, 32768), (32, 8192), (None, 32 * 132):
        fake.forget_launches()
        dg_aot.moe(*operands, total_experts=total)
        assert fake.conversions[0].params.row_step == step


def test_the_kernels_are_picked_for_this_ranks_share(fake):
    def names(tokens, total):
        fake.forget_launches()
        dg_aot.moe(*empty_layer("int4-g32-float", tokens, 32, 4096, 2048, 6), total_experts=total)
        return [each.cubin for each in fake.launches]

    assert names(512, 256) == names(64, 32) != names(512, 32) == names(512, None)
    assert names(1, 256) != names(1, 32)


def test_only_the_second_gemm_reads_its_routing_early(fake):
    x, gate_up, *rest = empty_layer("int4-g32-float", 300)
    dg_aot.moe(x, gate_up, *rest)
    dg_aot.grouped_gemm(x, gate_up, torch.empty(8, dtype=torch.int32))
    _, up, down, _, grouped = (each.params for each in fake.launches)
    assert [each.routing_is_ready for each in (up, down, grouped)] == [False, True, False]


@given(
    codec=st.sampled_from(["mxfp4", "int4-g32-float", "int4-g32-fp8"]),
    tokens=st.integers(1, 10**4) | st.integers(1, 10**9),
    hidden=st.integers(1, 500),
    inner=st.integers(1, 1000),
    top_k=st.integers(1, 16),
)
def test_scratch_stays_under_2_gb(codec, tokens, hidden, inner, top_k):
    with torch.device("meta"):
        operands = empty_layer(codec, tokens, 256, 32 * hidden, 32 * inner, top_k)
        if codec == "int4-g32-fp8":
            operands = fp8(tokens, 32 * hidden, blocks=1), *operands[1:]
    layout = check_moe(SILU, False, *operands, None).layout
    assert plan_scratch(layout.with_tokens(tokens_at_once(layout))).total_bytes < 2e9


def test_shapes_outside_the_table_are_tuned_once(fake, monkeypatch):
    monkeypatch.setenv("DG_AOT_ON_MISS", "tune")
    before = dg_aot.stats()["tuned"]
    x, gate_up, *rest = empty_layer("nvfp4-float", 40, hidden=1040, inner=176)
    for _ in range(2):
        dg_aot.moe(x, gate_up, *rest), dg_aot.gated_gemm(x, gate_up[0])
    assert dg_aot.stats()["tuned"] == before + 3 and not fake.allocations


@pytest.mark.parametrize("own", [own for own in FORMATS.values() if own.unit_bytes], ids=str)
def test_tuning_times_ordinary_values(own):
    codec, dtype = (
        codecs_of(own)[0],
        {FP16: torch.float16, BF16: torch.bfloat16}.get(own.token_type),
    )
    tokens, units = (
        torch.frombuffer(bytearray(pattern[: 8 * own.unit_bytes]), dtype=torch.uint8)
        for pattern in (scratch._normal_values(own.token_type), scratch._ordinary_weights(own))
    )
    spread = tokens.view(dtype or torch.float8_e4m3fn).float().std()
    assert 0.9 < spread / (1 if dtype else 128) < 1.1
    weights = codec.widen_as(dtype, units.view(4, 2, -1), torch.ones(32, 1), 256)[0].float()
    assert weights.isfinite().all() and (weights != 0).float().mean() > 0.8
