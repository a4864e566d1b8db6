"""Calls that are prepared once and patched for each M, as a stand-in for the driver sees them."""

import copy
import gc
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FP8

import dg_aot
from dg_aot.compat.servers.startup import Census
from dg_aot.cuda import faults
from dg_aot.cuda.driver import device_at
from dg_aot.dispatch import prepared
from dg_aot.dispatch.operands import CONSTANT
from dg_aot.formats import PER_ROW
from dg_aot.kernel.launch import launches
from dg_aot.matmul.gated_launch import launch_for
from dg_aot.matmul.launch import GemmLaunch
from dg_aot.matmul.problem import OPS, Problem
from dg_aot.matmul.row_layouts import ROW_LAYOUTS
from dg_aot.matmul.sm90.space import generic_configs, suits
from dg_aot.ops.linear.op import linear
from dg_aot.ops.linear.spec import MOST_TOKENS
from dg_aot.tuning.scratch import layout_of

pytestmark = pytest.mark.usefixtures("fake")
ROWS = st.integers(1, 300) | st.integers(1, 9000)


def assert_same_launch(patched, fresh):
    """A fresh launch leaves blank the tensor maps that no tile uses."""
    assert patched._replace(params=None) == fresh._replace(params=None)
    got, wanted = bytes(patched.params), bytes(fresh.params)
    first_map = type(fresh.params).a_maps.offset
    assert got[:first_map] == wanted[:first_map]
    for at in range(first_map, len(got), 128):
        assert wanted[at : at + 128] in (got[at : at + 128], bytes(128))


@given(st.sampled_from(OPS), st.data(), st.lists(ROWS, min_size=2, max_size=6))
def test_a_patched_launch_equals_a_fresh_one(fake, op, data, sizes):
    config = data.draw(
        st.sampled_from([c for c in generic_configs() if suits(c, Problem(op, 1, 4160, 16))])
    )
    groups = 1 if ROW_LAYOUTS[op].is_dense else 3
    layouts = [layout_of(Problem(op, m, 4160, 4096, groups, m)) for m in sizes]
    kind = (
        type(launch_for(config, device_at(0), layouts[0], 132)) if config.is_gated else GemmLaunch
    )
    kept = kind(config, device_at(0), layouts[0], 132)
    for layout in layouts:
        addresses = [data.draw(st.sampled_from([1024, 2048])) for _ in range(5)]
        for launch in kept, kind(config, device_at(0), layout, 132):
            launch.start(layout, 0, *addresses)
        assert_same_launch(*fake.launches[-2:])


@given(st.lists(ROWS, min_size=1, max_size=6), st.booleans())
def test_a_layer_quantises_into_the_scratch_that_its_gemm_reads(fake, sizes, has_bias):
    layer = dg_aot.nn.Linear(272, 136, has_bias)
    layer(torch.empty(1, 272))
    for m in sizes:
        x = torch.empty(m, 272)
        out = layer(x)
        written, read = fake.conversions[-1].params, fake.launches[-1].params
        assert out.shape == (m, 136) and (written.rows, read.m) == (m, m)
        assert (written.floats.data, read.out) == (x.data_ptr(), out.data_ptr())
        assert read.bias == (layer.bias.data_ptr() if has_bias else 0)
        assert written.fp8.data in (read.a_maps.full_box[0], read.a_maps.short_box[0])
        assert bytes(written.scale) == bytes(read.a_scale) and read.a_scale_is_packed
        assert written.scale.data >= written.fp8.data + m * 272 and read.a_scale.col_stride >= m


def test_at_a_few_tokens_a_layer_is_one_launch_that_was_loaded_by_its_first_call(fake):
    layer = dg_aot.nn.Linear(7168, 2112, pow2_scales=True)
    x = torch.empty(8, 7168, dtype=torch.float16)
    layer(x)
    loads = len(fake.loads)
    for m in range(1, MOST_TOKENS + 1):
        fake.forget_launches()
        out = layer(x[-m:])
        (params,) = (each.params for each in fake.launches)
        assert (params.tokens.data, params.out, params.m) == (x[-m:].data_ptr(), out.data_ptr(), m)
        assert (params.tokens.k, params.tokens.type, params.tokens.pow2_scales) == (7168, 1, 1)
        assert not fake.conversions and len(fake.loads) == loads
    layer(x.flatten()[4 : 4 + 7168])  # it is not aligned
    assert len(fake.conversions) == 1


@pytest.fixture
def side_stream(monkeypatch):
    """The default one cannot be captured."""
    monkeypatch.setattr(dg_aot.get_backend("cpu"), "_stream", lambda index: 7)


def test_in_a_graph_behind_another_s_kernel_one_token_takes_two_launches(fake, side_stream):
    layer, x = dg_aot.nn.Linear(7168, 2112), torch.empty(1, 7168, dtype=torch.bfloat16)
    layer(x)
    loads = len(fake.loads)
    for fake.is_capturing in False, True, False:
        fake.forget_launches()
        layer(x)
        assert (len(fake.conversions), len(fake.launches)) == (fake.is_capturing, 1)
    assert len(fake.loads) == loads


def test_a_layer_prefetches_in_a_graph_behind_another_s_kernel(fake, side_stream):
    layer, x = dg_aot.nn.Linear(4096, 4096), torch.empty(300, 4096)

    def prefetches(call, m):
        fake.forget_launches()
        call(x[:m]), call(x[:m])
        return [launched.params.weights.first_cta > 0 for launched in fake.conversions]

    assert prefetches(layer, 2) == prefetches(layer, 300) == [False, False]
    fake.is_capturing = True
    assert prefetches(layer, 2) == [True, False]
    assert prefetches(dg_aot.quantize, 2) == prefetches(layer, 300) == [False, False]


@pytest.mark.parametrize("name", ["gemm", "gated_gemm", "linear"])
def test_only_weights_that_are_marked_constant_are_loaded_early(fake, name):
    def loads_early(m, data):
        x, scale = torch.empty(m, 4096), torch.empty(len(data) // 128, 32)
        for _ in range(2):
            if name == "linear":
                linear(x, data, scale, None, False)
            else:
                getattr(dg_aot, name)(dg_aot.quantize(x), (data, scale))
        return fake.launches[-1].params.early_blocks > 0

    plain, large, small = (torch.empty(n, 4096, dtype=FP8) for n in (4096, 4096, 1024))
    Census("").take_linear(large), Census("").take_linear(small)
    assert loads_early(8, large) and loads_early(8, large[:])
    assert not any(loads_early(8, data) for data in (plain, large.clone(), small))
    assert not loads_early(300, large)


@pytest.mark.parametrize(("format", "is_early"), [("mxfp8", True), ("mxfp4", False)])
def test_prepared_weights_are_loaded_early_only_in_eight_bits(fake, format, is_early):
    def loads_early():
        dg_aot.gemm(dg_aot.quantize(torch.empty(8, 4096)), weights)
        return fake.launches[-1].params.early_blocks > 0

    data = torch.zeros(4096, 4096 if is_early else 2048, dtype=torch.uint8)
    scale = torch.full((4096, 128), 127, dtype=torch.uint8)
    weights = dg_aot.prepare_weights(data, scale, format, activations="fp8")
    assert not loads_early()
    setattr(weights.data.untyped_storage(), CONSTANT, True)
    assert loads_early() == is_early


@pytest.mark.slow
def test_a_compiled_call_sees_that_a_view_of_a_parameter_is_constant(fake):
    layer, scale = torch.nn.Module(), torch.empty(4096, 1)
    layer.weight = torch.nn.Parameter(torch.empty(4096, 4096, dtype=FP8).T, False)
    Census("").take_linear(layer.weight.T, PER_ROW)
    with torch.inference_mode():
        torch.compile(lambda x: linear(x, layer.weight.T, scale, None, False))(torch.empty(8, 4096))
    assert fake.launches[-1].params.early_blocks


@given(st.integers(0, 300), st.integers(8, 1500), st.integers(0, 2))
def test_a_layer_prefetches_only_what_its_weights_hold(fake, side_stream, more, cells, padding):
    n = (1 << 20) // cells + 1 + more
    layer, x = dg_aot.nn.Linear(k := 16 * cells, n, False, "meta"), torch.empty(2, 16 * cells)
    layer.to_empty(device="cpu").weight.codes = torch.empty(n, k + 16 * padding, dtype=FP8)[:, :k]
    fake.is_capturing = True
    layer(x), fake.forget_launches(), layer(x)
    ahead = (launched := fake.conversions[-1]).params.weights
    assert ahead.data == layer.weight.codes.data_ptr() and 0 < ahead.first_cta < launched.ctas
    assert ahead.stride % 16 == ahead.row_bytes % 16 == 0 < ahead.rows * ahead.row_bytes <= 4 << 20
    last_row, rest = divmod((ahead.rows - 1) * ahead.stride, layer.weight.codes.stride(0))
    assert last_row < n and rest == 0 and ahead.row_bytes <= k


@pytest.mark.parametrize("block", [(1, None), (None, None)])
def test_both_launches_of_a_layer_read_its_static_scale_where_it_lies(fake, block):
    layer = dg_aot.nn.Linear(272, 136, block=block)
    for m in 5, 1, 9, 200:
        layer.input_scale = torch.nn.Parameter(torch.ones(1), False)
        layer(torch.empty(m, 272))
        written, read = fake.conversions[-1].params, fake.launches[-1].params
        for scale in written.scale, read.a_scale:
            assert (scale.data, scale.row_stride) == (layer.input_scale.data_ptr(), 0)
        assert written.fp8.data in (read.a_maps.full_box[0], read.a_maps.short_box[0])


def test_a_layer_allocates_its_result_and_one_scratch():
    layer, x = dg_aot.nn.Linear(272, 136), torch.empty(2, 5, 272)
    layer(x[0])
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(x)
    made = [
        event.self_cpu_memory_usage for event in profile.events() if event.name == "aten::empty"
    ]
    assert sorted(made) == [2816 + 4 * 12 * 3, 4 * 10 * 136]


@pytest.mark.parametrize(
    "x", [torch.ones(4, 128).to_sparse(), torch.ones(()), torch.ones(4, 64), [1.0] * 128]
)
def test_a_prepared_layer_names_a_bad_input(x):
    layer = dg_aot.nn.Linear(128, 128)
    layer(torch.ones(4, 128))
    with pytest.raises(dg_aot.Error):
        layer(x)


@pytest.mark.parametrize("what", [pytest.param("layer", marks=pytest.mark.slow), "functions"])
@pytest.mark.slow
def test_calls_at_every_m_keep_little(fake, what):
    layer, x = dg_aot.nn.Linear(16, 16), torch.empty(8192, 16)
    weight = layer.weight, layer.weight_scale_inv
    call = layer if what == "layer" else lambda x: dg_aot.gemm(dg_aot.quantize(x), weight)
    dg_aot.preload()
    tracemalloc.start()
    for m in range(1, 8193 if what == "layer" else 3000):
        call(x[:m])
        fake.forget_launches()
    gc.collect()
    kept_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept_bytes < 10e6 and len(launches) < 42 and len(prepared.calls) <= 2048


def test_a_layer_follows_its_weights_and_refuses_bad_ones(fake):
    layer, x = dg_aot.nn.Linear(128, 128), torch.empty(4, 128)
    layer(x)
    layer.weight.data = copy.deepcopy(layer.weight)
    layer(x)
    maps = fake.launches[-1].params.b_maps
    assert layer.weight.codes.data_ptr() in (maps.full_box[0], maps.short_box[0])
    layer.weight.codes = torch.empty(128 * 128 + 8, dtype=FP8)[8:].view(128, 128)
    with pytest.raises(ValueError, match="aligned to 16 bytes"):
        layer(x)


def test_a_layer_does_not_keep_the_kernel_of_a_capture(fake, monkeypatch):
    monkeypatch.setenv("DG_AOT_ON_MISS", "tune")
    layer, x, before = dg_aot.nn.Linear(1808, 1336), torch.empty(40, 1808), dg_aot.stats()["tuned"]
    fake.is_capturing = True
    layer(x), layer(x)
    assert dg_aot.stats()["tuned"] == before
    fake.is_capturing = False
    layer(x)
    assert dg_aot.stats()["tuned"] == before + 1


def test_a_layer_follows_the_settings(fake, monkeypatch):
    layer, x = dg_aot.nn.Linear(7168, 576), torch.empty(16, 7168)
    layer(x), layer(x)
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    layer(x), layer(x)
    cubins = [launched.cubin for launched in fake.launches]
    assert cubins[0] == cubins[1] != cubins[2] == cubins[3]
    dg_aot.set_num_sms(3)
    try:
        layer(x), layer(x)
    finally:
        dg_aot.set_num_sms(None)
    assert fake.launches[-1].ctas <= 3


def test_dequantize_is_checked_and_prepared_once(fake, monkeypatch):
    q = dg_aot.quantize(torch.empty(5, 256))
    dg_aot.dequantize(q)
    monkeypatch.delattr("dg_aot.dispatch.checks.pair")
    assert dg_aot.dequantize(q).data_ptr() == fake.conversions[-1].params.floats.data


def test_a_kernel_s_fault_is_raised_once_by_the_next_launch(fake):
    a = torch.zeros(4, 128, dtype=FP8), torch.ones(4, 1)
    b = torch.zeros(2, 16, 128, dtype=FP8), torch.ones(2, 1, 1)
    dg_aot.grouped_gemm(a, b, torch.tensor([3, 1]))
    reporter = fake.launches[-1].params.reporter
    fault = faults.Fault.from_address(reporter.fault)
    fault.entry, fault.code = (1, 1, 3, 4), reporter.code  # as the kernel writes it
    with pytest.raises(dg_aot.RoutingError, match=r"grouped_gemm .*offsets\[1\] is 1, .* 3 to 4"):
        dg_aot.quantize(torch.ones(1, 128))
    assert not fake.conversions
    dg_aot.quantize(torch.ones(1, 128))
    assert len(fake.conversions) == 1


@given(st.sampled_from([1, 3]), st.sampled_from([1, 5, 130]), st.data())
def test_every_tensor_map_keeps_the_driver_s_rule_for_strides(fake, groups, m, data):
    """The stand-in for the driver asserts the rule."""

    def laid_out(rows, cols, dtype, ways):
        strides = data.draw(st.sampled_from([(rows * cols, cols), (cols, groups * cols), *ways]))
        memory = torch.zeros(groups * rows * cols, dtype=dtype)
        return memory.as_strided((groups, rows, cols), (*strides, 1))

    shared = (0, 256), (256, 0), (16, 16)
    a = laid_out(m, 256, FP8, shared), torch.ones(groups, m, 2)
    b = laid_out(136, 256, FP8, shared), torch.ones(groups, 2, 2)
    fake.forget_launches()
    dg_aot.batched_gemm(a, b, out=laid_out(m, 136, torch.bfloat16, ()))
    assert fake.launches[-1].params.out_is_packed
