"""`rms_norm_quantize`, against FP64, `quantize` and transformers' own norms."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import captured, error, same_bits, weight, widened
from support.late_writer import assert_waits

import dg_aot
from dg_aot import rms_norm_quantize
from dg_aot.ops.norm import launch

BF16, FP16, FP32 = TYPES = torch.bfloat16, torch.float16, torch.float32
RECIPES = [
    {},
    {"pow2_scales": True},
    {"block": (1, 32)},
    {"block": (1, None)},
    {"block": (None, None)},
    {"scale": 0.004},
]


def inputs(*shape, dtype=BF16, weight_dtype=None):
    """x, the norm's weight and the residual. Rows and blocks differ in magnitude."""
    x, residual = torch.randn(2, *shape) * torch.randn(*shape[:-1], 1).exp()
    gains = torch.randn(shape[-1]) * torch.randn(shape[-1]).exp()
    return x.to(dtype), gains.to(weight_dtype or dtype), residual.to(dtype)


def everything(x, gains, residual, **options):
    (data, scale), *others = rms_norm_quantize(
        x, gains, 1e-6, residual=residual, floats=True, **options
    )
    return [each for each in (data, scale, *others) if each is not None]


def all_same(these, those):
    return all(same_bits(*pair) for pair in zip(these, those, strict=True))


def assert_right(x, gains, residual, offset=0.0, **recipe):
    found = rms_norm_quantize(
        x, gains, 1e-5, residual=residual, weight_offset=offset, floats=True, **recipe
    )
    total = x if residual is None else x + residual
    assert found.residual is None if residual is None else same_bits(found.residual, total)
    exact = total.double() / (total.double().square().mean(-1, keepdim=True) + 1e-5).sqrt()
    exact *= gains.double() + offset
    kind = torch.finfo(x.dtype)
    torch.testing.assert_close(
        found.floats.double(), exact, rtol=kind.eps / 2 + 1e-6, atol=kind.tiny * kind.eps
    )
    assert found.floats.dtype == x.dtype
    expected = dg_aot.quantize(found.floats, **recipe)
    assert all_same(found.quantized, expected)
    assert found.quantized.scale.stride() == expected.scale.stride()


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize(
    "dtype", [BF16, *(pytest.param(t, marks=pytest.mark.slow) for t in TYPES[1:])], ids=str
)
def test_it_rounds_the_exact_norm_once_and_quantises_that(device, dtype, recipe):
    for shape in (1, 2880), (3, 4096), (2, 5, 264), (13, 1032), (2, 16384), (8,):
        x, gains, residual = inputs(*shape, dtype=dtype)
        assert_right(x, gains, residual, **recipe)
        assert_right(x, gains.float(), None, 1.0, **recipe)


@given(
    st.sampled_from([1, 2, 7, 33, 300]),
    st.integers(1, 1100),
    st.sampled_from(TYPES),
    st.sampled_from(TYPES),
    st.sampled_from(RECIPES),
)
@pytest.mark.gpu
@pytest.mark.usefixtures("on_the_gpu")
def test_any_width_and_types(rows, vectors, dtype, weight_dtype, recipe):
    assert_right(*inputs(rows, 8 * vectors, dtype=dtype, weight_dtype=weight_dtype), **recipe)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "offset"),
    [("qwen3", "Qwen3", 0), ("gpt_oss", "GptOss", 0), ("gemma3", "Gemma3", 1)],
)
def test_it_agrees_with_transformers(device, family, name, offset):
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    x, gains, residual = inputs(9, 512)
    norm = getattr(module, f"{name}RMSNorm")(512, 1e-6).to(BF16).requires_grad_(False)
    norm.weight.copy_(gains)
    found = rms_norm_quantize(x, gains, 1e-6, residual=residual, weight_offset=offset, floats=True)
    # Qwen3 rounds twice.
    torch.testing.assert_close(found.floats, norm(x + residual), rtol=2**-7, atol=0)
    assert error(widened(found.quantized), norm(x + residual).double()) < 0.03


def test_only_what_was_asked_for_is_returned(device):
    x, gains, _ = inputs(3, 256)
    full = rms_norm_quantize(x, gains, 1e-6, floats=True)
    quantized, *rest = rms_norm_quantize(x, gains, 1e-6)
    assert rest == [None, None] and all_same(quantized, full.quantized)
    assert rms_norm_quantize(x, gains, 1e-6, block=(None, None)).floats is None
    plain = rms_norm_quantize(x, gains, 1e-6, block=None)
    assert plain.quantized is plain.residual is None and same_bits(plain.floats, full.floats)


@pytest.mark.slow
@pytest.mark.parametrize("cols", [2056, 7168])
def test_a_rows_bits_do_not_depend_on_its_batch(device, cols):
    x, gains, residual = inputs(2**20 // cols + 1, cols)
    whole = everything(x, gains, residual)
    for rows in slice(7, 8), slice(3, 12), slice(50, 90):
        assert all_same(everything(x[rows], gains, residual[rows]), [each[rows] for each in whole])


def test_views_give_the_bits_of_their_copies(device):
    x, gains, residual = inputs(6, 4, 528)
    for cut in (
        lambda t: t[..., :256],
        lambda t: t[..., 3:259],
        lambda t: t[..., ::2][..., :256],
        lambda t: t[..., 8:264].transpose(0, -2) if t.dim() > 1 else t[1:257],
        lambda t: t[:1, :1, 1:257].expand(6, 4, -1) if t.dim() > 1 else t[:1].expand(256),
    ):
        views = cut(x), cut(gains), cut(residual)
        copies = (view.clone(memory_format=torch.contiguous_format) for view in views)
        assert all_same(everything(*views), everything(*copies))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_spoils_only_its_row(device, bad):
    x, gains, residual = inputs(3, 512)
    x[2], residual[2] = 0, 0
    good = everything(x, gains, residual)
    x[1, 300] = bad
    found = everything(x, gains, residual)
    assert all_same([each[::2] for each in found], [each[::2] for each in good])
    assert widened(found[:2])[1].isnan().any() and not widened(found[:2])[2].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(3, 20)}, "multiple of 8"),
        ({"x": torch.ones(1, 16392)}, "up to 16384"),
        ({"x": torch.ones(())}, "must be .*K"),
        ({"x": [1.0]}, "x is a list"),
        ({"weight": torch.ones(8)}, "weight has shape"),
        ({"weight": None}, "weight is a NoneType"),
        ({"weight": torch.ones(16, device="meta")}, "one device"),
        ({"residual": torch.ones(1, 16)}, "residual has shape"),
        ({"residual": torch.ones(3, 16, dtype=BF16)}, "residual has dtype"),
        ({"eps": -1e-6}, "at least 0"),
        ({"eps": math.nan}, "eps is nan"),
        ({"eps": None}, "eps is a NoneType"),
        ({"weight_offset": 1e39}, "finite in FP32"),
        ({"block": (128, 128)}, "block is"),
        ({"scale": torch.ones(3, 1)}, "one number"),
        ({"scale": 1.0, "block": None}, "needs a block"),
        ({"scale": 1.0, "pow2_scales": True}, "leave out"),
        ({"prefetch": torch.ones(4, 16)}, "prefetch is a Tensor"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"x": torch.ones(3, 16), "weight": torch.ones(16), "eps": 1e-6}
    rms_norm_quantize(**arguments)
    with pytest.raises(dg_aot.Error, match=message):
        rms_norm_quantize(**arguments | change)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [{}, {"scale": 0.01}, {"block": (None, None)}], ids=str)
def test_it_compiles_whole_with_dynamic_rows(device, recipe):
    b = weight(128, 256)

    def step(x, gains, residual):
        return everything(x, gains, residual, prefetch=b, **recipe)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 3, 10:
        operands = inputs(rows, 256)
        assert all_same(compiled(*operands), step(*operands))


def test_it_prefetches_only_large_weights_at_few_rows_behind_other_kernels(fake, monkeypatch):
    large = torch.empty(4096, 4096, dtype=torch.float8_e4m3fn), torch.empty(32, 32)
    monkeypatch.setattr(dg_aot.get_backend("cpu"), "_stream", lambda _: 7)

    def extra_ctas(rows, weights, behind_others):
        monkeypatch.setattr(launch, "is_captured_behind_others", lambda _: behind_others)
        x, gains, _ = inputs(rows, 4096)
        rms_norm_quantize(x, gains, 1e-6, prefetch=weights)
        last = fake.launches[-1]
        return last.ctas - (rows << last.params.slice_shift)

    assert extra_ctas(2, large, True) > 0
    ahead = fake.launches[-1].params.next
    assert ahead.data == large[0].data_ptr()
    assert (ahead.rows - 1) * ahead.stride + ahead.row_bytes <= large[0].nbytes
    small = large[0][:128], large[1][:1]
    for case in (2, large, False), (2, small, True), (129, large, True):
        assert extra_ctas(*case) == 0


@pytest.mark.gpu
@pytest.mark.usefixtures("on_the_gpu")
def test_a_gemm_right_behind_it_reads_its_result():
    (x, gains, residual), b = inputs(5, 4096), weight(4096, 4096)

    def layer(**options):
        a = rms_norm_quantize(x * 2, gains, 1e-6, residual=residual, **options).quantized
        return dg_aot.gemm(a, b)

    layer()
    graph, result = captured(lambda: layer(prefetch=b))
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert same_bits(result, layer())


@pytest.mark.gpu
@pytest.mark.usefixtures("on_the_gpu")
@pytest.mark.parametrize("rows", [2, 520])
def test_it_waits_for_a_late_writer(monkeypatch, rows):
    def call(x, gains, residual, scale):
        parts = everything(x, gains, residual, scale=scale[0])
        return torch.cat([part.float().flatten() for part in parts])

    assert_waits(monkeypatch, lambda: [*inputs(rows, 2048), 0.1 + torch.rand(4)], call)
