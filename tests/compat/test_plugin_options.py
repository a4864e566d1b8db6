"""How the plug-ins tell what they handle, and SGLang's hooks. None of it needs a server."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch
from support import assert_close, operand, part, product, same_bits, weight

import dg_aot
from dg_aot.compat.servers import sglang_calls, startup
from dg_aot.compat.servers.options import unhandled_field
from dg_aot.errors import RoutingError

THEIRS = object()
_OAI = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 0.5}


def config_with(**defaults):
    fields = {
        "activation": "silu", "is_gated": True, "inplace": False, "routed_scaling_factor": None,
        "swiglu_limit": None, "gemm1_alpha": None, "gemm1_clamp_limit": None,
        "gate_up_interleaved": True, "num_experts": 3,
    } | defaults  # fmt: skip
    return dataclasses.make_dataclass("Config", [(k, object, v) for k, v in fields.items()])


def fused_experts(
    hidden_states, w1, w2, topk_output, moe_runner_config, b1=None, use_fp8_w8a8=False,
    w1_scale=None, w2_scale=None, a1_scale=None, block_shape=None, a1_q=None, newer=False,
):  # fmt: skip
    return THEIRS


def masked(lhs, rhs, out, masked_m, expected_m, overlap_args=None, max_block_n=256):
    return THEIRS


def contiguous(lhs, rhs, out, m_indices, recipe_a=None):
    return THEIRS


def hooked(theirs, ours, weight_name, obstacle=None):
    hook = sglang_calls.hook_for(theirs, ours, weight_name, lambda: obstacle)
    return lambda *args, **kwargs: hook(theirs, *args, **kwargs)


class Layer:
    def __init__(self, tokens=5):
        self.x = torch.randn(tokens, 256).bfloat16()
        self.weights = weight(3, 256, 256), weight(3, 256, 128)
        self.routes = torch.rand(tokens, 3).topk(2)

    def __call__(self, config=None, *more, x=None, obstacle=None, **options):
        (w1, w1_scale), (w2, w2_scale) = self.weights
        return hooked(fused_experts, sglang_calls.experts, "w2", obstacle)(
            *(self.x if x is None else x, w1, w2, self.routes, config or config_with()(), *more),
            use_fp8_w8a8=True, w1_scale=w1_scale, w2_scale=w2_scale, block_shape=[128, 128],
            **options,
        )  # fmt: skip

    def expected(self, tokens, **options):
        return dg_aot.moe(tokens, *self.weights, self.routes[1], self.routes[0], **options)


@pytest.mark.parametrize(
    ("default", "value", "is_refused"),
    [
        (None, None, False), (False, False, False), (None, 0.0, True), (False, True, True),
        (True, False, True), (True, True, True), (None, torch.zeros(2), True),
    ],
)  # fmt: skip
def test_a_new_field_passes_only_where_it_is_off_and_off_by_default(default, value, is_refused):
    config = config_with(newer=default)(newer=value)
    assert unhandled_field(config, sglang_calls.RUNNER_CONFIG) == ("newer" if is_refused else None)
    assert (Layer()(config) is THEIRS) == is_refused


def test_an_attribute_that_a_model_adds_counts_as_a_field():
    config = config_with()()
    config.clamp = 7
    assert Layer()(config) is THEIRS


def test_an_argument_that_is_not_handled_leaves_the_call_and_says_so(caplog):
    layer = Layer()
    assert same_bits(layer(None, None, newer=False), layer.expected(layer.x))
    assert not caplog.text
    assert layer(newer=True) is THEIRS
    assert "leaves a call of fused_experts to SGLang: it has newer" in caplog.text


@pytest.mark.parametrize(
    ("fields", "gate"),
    [
        (_OAI | {"gate_up_interleaved": False}, {"activation": "swiglu_oai", "limit": 0.5}),
        ({"activation": "situ", "gemm1_clamp_limit": 25.0}, {"activation": "situ"}),
        ({"activation": "gelu_tanh", "swiglu_limit": 1.0}, {"activation": "gelu_tanh"}),
        (_OAI, None),
        (_OAI | {"gate_up_interleaved": False, "gemm1_alpha": 1.5}, None),
        (_OAI | {"gate_up_interleaved": False, "gemm1_beta": 0.0}, None),
        ({"gemm1_clamp_limit": 7.0}, None),  # which clamps behind the SiLU
        ({"activation": "situ", "gemm1_alpha": 4.0}, None),
        ({"activation": "relu2"}, None),
        ({"activation": "relu2", "is_gated": False, "gemm1_clamp_limit": 3.0}, None),
    ],
)  # fmt: skip
def test_a_gate_is_taken_with_its_bias_only_where_all_its_numbers_are_ours(fields, gate):
    layer, bias = Layer(), torch.randn(3, 256)
    result = layer(config_with(**fields)(), bias)
    if gate:
        assert same_bits(result, layer.expected(layer.x, gate_up_bias=bias, **gate))
    else:
        assert result is THEIRS


def test_a_new_argument_that_is_on_by_default_keeps_the_plug_in_off():
    def newer(lhs, rhs, out, m_indices, transposed=True): ...

    with pytest.raises(dg_aot.UnsupportedError, match="new transposed; upgrade dg_aot"):
        hooked(newer, sglang_calls.contiguous, "rhs")


def test_arguments_are_read_in_the_servers_order():
    def reordered(out, m_indices, rhs, lhs): ...

    a, b, out = operand(128, 128), weight(2, 64, 128), torch.zeros(128, 64)
    hooked(reordered, sglang_calls.contiguous, "rhs")(out, torch.ones(128).int(), b, a)
    assert_close(out, product(a, part(b, 1)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "padding"), [(5, 0), (5, 3), (1, 3)])
@pytest.mark.parametrize("inplace", [False, True])
def test_tokens_that_come_only_in_fp8(device, dtype, tokens, padding, inplace):
    layer, (data, scale) = Layer(tokens), operand(tokens + padding, 256)
    scale /= 64  # so that the result fits FP16
    junk, scale[tokens:] = torch.full((tokens, 256), torch.nan, dtype=dtype), torch.nan
    result = layer(config_with()(inplace=inplace), x=junk, a1_q=data, a1_scale=scale)
    expected = layer.expected((data[:tokens], scale[:tokens]), out=torch.empty_like(junk))
    assert same_bits(result, expected) and result.isfinite().all() and (result is junk) == inplace
    assert layer(a1_q=data) is THEIRS


def test_each_layer_runs_where_the_log_says_whatever_model_loads_later():
    taken, left, uncounted = Layer(), Layer(), Layer()
    startup.mark(True, taken.weights[1][0]), startup.mark(False, left.weights[1][0])
    for obstacle in None, "the settings ask for triton":
        assert same_bits(taken(obstacle=obstacle), taken.expected(taken.x))
        assert left(obstacle=obstacle) is THEIRS
        assert (uncounted(obstacle=obstacle) is THEIRS) == bool(obstacle)


def test_the_masked_gemm_returns_none_as_deep_gemm_does(device):
    a, b, out = operand(2, 128, 128), weight(2, 64, 128), torch.zeros(2, 128, 64)
    call, counts = hooked(masked, sglang_calls.masked, "rhs"), torch.tensor([128, 128])
    assert call(a, b, out, counts, 64, "overlap") is THEIRS and not out.any()
    assert call(a, b, out, counts, 64) is None
    assert_close(out, product(a, b))


@pytest.mark.parametrize(
    ("alignment", "is_ours"), [(128, True), (256, True), ((128, 128), True), (64, False)]
)
def test_contiguous_rows_at_another_alignment_are_left(monkeypatch, alignment, is_ours):
    real = SimpleNamespace(get_mk_alignment_for_contiguous_layout=lambda: alignment)
    monkeypatch.setitem(sys.modules, "deep_gemm", real)
    a, b, out = operand(256, 128), weight(2, 64, 128), torch.zeros(256, 64)
    result = hooked(contiguous, sglang_calls.contiguous, "rhs")(a, b, out, torch.ones(256).int())
    assert result is (None if is_ours else THEIRS) and out.any() == is_ours


def test_bad_routing_is_not_handed_on():
    def ours(lhs, rhs, out, m_indices):
        raise RoutingError("in an earlier call")

    with pytest.raises(RoutingError):
        hooked(contiguous, ours, "rhs")(None, weight(2, 64, 128), None, None)


def test_the_hooks_compile_whole(device):
    """SGLang traces them for its piecewise graphs."""

    def linear(input, weight, block_size, weight_scale, input_scale=None, bias=None):
        return -input

    layer, config = Layer(), config_with()()
    (w1, w1_scale), (w2, w2_scale) = layer.weights
    taken, left, scale = (
        torch.nn.Parameter(w1[0], False),
        torch.nn.Parameter(w1[1], False),
        w1_scale[0],
    )
    startup.mark(True, taken), startup.mark(False, left)
    dense = hooked(linear, sglang_calls.blocks_of_128, "weight")
    experts, routes = hooked(fused_experts, sglang_calls.experts, "w2"), tuple(layer.routes)

    def model(x):
        options = {"w1_scale": w1_scale, "w2_scale": w2_scale, "block_shape": [128, 128]}
        return (
            *(dense(x, each, [128, 128], weight_scale=scale) for each in (taken, left)),
            experts(x, w1, w2, routes, config, use_fp8_w8a8=True, **options),
        )

    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert all(map(same_bits, compiled(layer.x), model(layer.x)))
