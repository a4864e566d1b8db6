import importlib.util
import sys

import pytest
import torch
from support import assert_close, error, operand, part, product, python, run, weight, widened
from support.forked import forked

import dg_aot
from dg_aot.compat import deep_gemm


def run_on_ours(file, device):
    python(f"""
import runpy, sys, dg_aot.compat
dg_aot.compat.install()
sys.argv[1:] = {str(file)!r}, {device!r}
runpy.run_path("support/deep_gemm_script.py")
""")
    return torch.load(file)


def test_a_script_runs_on_the_stand_in(tmp_path):
    results = run_on_ours(tmp_path / "ours", "cpu")
    assert torch.equal(results["contiguous"], results["masked"])
    assert torch.equal(results["by ends"], results["masked"])
    assert torch.equal(results["dense"][:256], results["masked"][:256]) and results["dense"].any()


@pytest.mark.gpu
def test_a_script_agrees_with_the_real_deep_gemm(tmp_path):
    if not importlib.util.find_spec("deep_gemm"):
        pytest.skip("needs DeepGEMM")
    run(sys.executable, "support/deep_gemm_script.py", tmp_path / "theirs", "cuda")
    ours, theirs = run_on_ours(tmp_path / "ours", "cuda"), torch.load(tmp_path / "theirs")
    errors = {name: error(ours[name], theirs[name]) for name in theirs}
    print(errors)
    assert max(errors.values()) < 2e-3


def test_install_never_happens_by_itself_and_never_replaces_the_real_one():
    forked("""
import importlib.util, sys, types, pytest, dg_aot.compat.deep_gemm
assert "deep_gemm" not in sys.modules
sys.modules["deep_gemm"] = types.ModuleType("deep_gemm")
with pytest.raises(dg_aot.Error, match="already imported"):
    dg_aot.compat.install()
del sys.modules["deep_gemm"]
dg_aot.compat.install(), dg_aot.compat.install()
import deep_gemm.utils.layout, deep_gemm.testing
assert deep_gemm is dg_aot.compat.deep_gemm and importlib.util.find_spec("deep_gemm")
""")


def test_c_is_added(device):
    a, b, c, d = operand(9, 256), weight(128, 256), 30 * torch.randn(9, 128), torch.empty(9, 128)
    expected = product(a, b) + c
    deep_gemm.fp8_gemm_nt(a, b, d, c=c, recipe=[1, 128, 128])
    assert_close(d, expected)
    deep_gemm.fp8_gemm_nt(a, b, c, c)
    assert_close(c, expected)


@pytest.mark.parametrize("alpha", [None, 1, -0.3])
def test_alpha_scales_the_product_alone(device, alpha):
    a, b, c, d = operand(9, 256), weight(128, 256), 30 * torch.randn(9, 128), torch.empty(9, 128)
    expected = product(a, b) * (alpha or 1)
    deep_gemm.fp8_gemm_nt(a, b, d, alpha=alpha)
    assert_close(d, expected)
    deep_gemm.fp8_fp4_gemm_nt(a, b, d, c, None, None, None, "nk", False, alpha)
    assert_close(d, expected + c)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *x: deep_gemm.fp8_gemm_nt(*x, beta=1), "fp8_gemm_nt.*'beta'; it takes a, b, d"),
        (lambda *x: deep_gemm.fp8_gemm_nt(*x, alpha="1"), "alpha is a str"),
        (lambda *x: deep_gemm.fp8_gemm_nt(*x[:2], x[:2], x[2]), "d is a tuple"),
        (lambda *x: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*x, alpha=2), "'alpha'"),
        (lambda *x: deep_gemm.m_grouped_fp8_gemm_nt_masked(*x), "'masked_m'"),
        (lambda *x: deep_gemm.gemm_fp8_fp8_bf16_nt(*x, None), "too many"),
        (lambda *x: deep_gemm.per_token_cast_to_fp8(x[2], dim=0), "'dim'"),
        (lambda *x: deep_gemm.get_mn_major_tma_aligned_tensor(x[2], pad=1), "'pad'"),
        (lambda *_: deep_gemm.set_num_sms(sms=8), "it takes new_num_sms"),
    ],
)
def test_wrong_arguments_get_an_error_of_ours_that_is_a_type_error(call, message):
    with pytest.raises(dg_aot.InputTypeError, match=message):
        call(operand(4, 128), weight(8, 128), torch.zeros(4, 8))


def test_importing_what_is_lacking_says_so():
    forked("""
import importlib.util, pytest, dg_aot.compat
dg_aot.compat.install()
parents = ["deep_gemm" + s for s in ("", ".utils", ".utils.math", ".utils.layout", ".testing")]
for parent in [*parents, "dg_aot.compat.deep_gemm"]:
    for line in "from {} import mega", "import {}.mega", "from {}.mega import SymmBuffer":
        with pytest.raises(dg_aot.UnsupportedError, match="has no 'mega'; it offers") as caught:
            exec(line.format(parent))
        assert isinstance(caught.value, ImportError)
    assert importlib.util.find_spec(parent + ".mega") is None
    assert not hasattr(importlib.import_module(parent), "mega")
with pytest.raises(ImportError, match="cannot import name"):
    from importlib import mega
from deep_gemm import *
assert fp8_gemm_nt and per_token_cast_to_fp8
""")


def test_old_names(device):
    a, b, out = operand(2, 128, 128), weight(2, 64, 128), torch.zeros(2, 128, 64)
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_masked(a, b, out, torch.tensor([128, 128]), 128)
    assert_close(out, product(a, b))
    deep_gemm.gemm_fp8_fp8_bf16_nt(lhs=part(a, 0), rhs=part(b, 1), out=out[0])
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
        part(a, 0), b, out[1], torch.ones(128).int()
    )
    assert_close(out, product(part(a, 0), part(b, 1)).expand(2, -1, -1))


def test_ends_with_an_empty_expert_and_a_ragged_total(device):
    a, b, d = operand(150, 128), weight(3, 64, 128), torch.zeros(150, 64)
    ends = torch.tensor([5, 128, 150])
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ends, use_psum_layout=True)
    assert_close(d[:5], product(a, part(b, 0))[:5])
    assert_close(d[128:], product(a, part(b, 2))[128:])


@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_einsum(device, tokens):
    """Of a buffer with more heads, as vLLM passes it."""
    a, b = part(operand(tokens, 4, 384), (slice(None), slice(3))), weight(3, 200, 384)
    d = torch.zeros(tokens, 3, 200).bfloat16()
    deep_gemm.fp8_einsum("bhr,hdr->bhd", a, b, d, recipe=(1, 128, 128))
    assert_close(d, torch.einsum("bhr,hdr->bhd", widened(a), widened(b)))


LAYOUTS = {"nt": "", "nn": "b", "tn": "ab", "tt": "a"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("prefix", ["fp8", "fp8_fp4"])
def test_layouts_are_views_with_k_innermost(device, prefix, layout):
    plain, d = {"a": operand(256, 256), "b": weight(256, 256)}, torch.zeros(256, 256)
    views = {name: [each.T for each in plain[name]] for name in LAYOUTS[layout]}
    getattr(deep_gemm, f"{prefix}_gemm_{layout}")(**plain | views, d=d)
    assert_close(d, product(**plain))


def test_a_transposed_stack(device):
    a, b, d = operand(128, 256), weight(2, 384, 256), torch.zeros(128, 384)
    deep_gemm.m_grouped_fp8_gemm_nn_contiguous(a, [x.mT for x in b], d, torch.ones(128).int())
    assert_close(d, product(a, part(b, 1)))
    with pytest.raises(dg_aot.InputValueError, match="K must be innermost"):
        deep_gemm.fp8_gemm_nn(a, weight(256, 384), d)


def bf16(*shape):
    return torch.randn(shape).bfloat16()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bf16(device, layout):
    plain, c = {"a": bf16(70, 64), "b": bf16(48, 64)}, bf16(70, 48)
    given = plain | {name: plain[name].T.contiguous() for name in LAYOUTS[layout]}
    expected, d = plain["a"].double() @ plain["b"].double().T, torch.full_like(c, torch.nan)
    function = getattr(deep_gemm, f"bf16_gemm_{layout}")
    function(**given, d=d)
    assert_close(d, expected)
    function(**given, d=d, c=c, alpha=0.5)
    assert error(d, c + expected / 2) < 3e-3


def test_bf16_experts(device):
    a, b = bf16(600, 64), bf16(4, 48, 64)
    each, rows = a.double() @ b.double().mT, torch.arange(600)
    experts = torch.tensor([3, -1, 0, 3, 2]).repeat_interleave(128)[:600].int()
    experts[100:128] = -1
    d = torch.full((600, 48), torch.nan).bfloat16()
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, experts)
    assert_close(d, each[experts, rows] * (experts >= 0)[:, None])
    ends = torch.tensor([5, 128, 300, 600]).int()
    deep_gemm.m_grouped_bf16_gemm_nn_contiguous(a, b.mT, d, ends, use_psum_layout=True)
    assert_close(d, torch.cat([each[0, :128], each[2, 128:384], each[3, 384:]]))
    a, d, counts = a.view(4, 150, 64), d.view(4, 150, 48), torch.tensor([90, 150, 100, 91])
    deep_gemm.m_grouped_bf16_gemm_nt_masked(a, b, d, counts, 100)
    assert_close(d[:, :90], (a.double() @ b.double().mT)[:, :90])


def test_bf16_refusals(monkeypatch):
    a, b, d = bf16(4, 64), bf16(8, 64), bf16(4, 8)
    with pytest.raises(dg_aot.InputValueError, match=r"d has shape \[8, 4\], but needs \[4, 8\]"):
        deep_gemm.bf16_gemm_nt(a, b, d.T)
    with pytest.raises(dg_aot.InputTypeError, match=r"d has dtype torch\.float32"):
        deep_gemm.bf16_gemm_nt(a, b, d.float())
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    with pytest.raises(dg_aot.UnsupportedError, match="batch-invariant"):
        deep_gemm.bf16_gemm_nt(a, b, d)


@pytest.mark.parametrize("pow2", [False, True])
def test_casts(pow2):
    x = torch.randn(130, 200)
    x[0] = 0
    for cast, shape in ("per_token", (130, 2)), ("per_block", (2, 2)):
        q = getattr(deep_gemm, f"{cast}_cast_to_fp8")(x, pow2)
        assert q[1].shape == shape and error(widened(q), x) < 0.04
        assert bool((torch.frexp(q[1]).mantissa == 0.5).all()) == pow2
    assert deep_gemm.ceil_to_ue8m0(torch.tensor([0, 1, -1.1])).tolist() == [2**-126, 1, 2]


def test_scale_layouts():
    scale = torch.rand(2, 5, 3)
    aligned = deep_gemm.transform_sf_into_required_layout(scale, 5, 384, (1, 128, 128), 2, True)
    assert aligned.stride() == (24, 1, 8) and torch.equal(aligned, scale)
    assert deep_gemm.get_col_major_tma_aligned_tensor(aligned) is aligned
    assert deep_gemm.transform_sf_into_required_layout(scale, 600, 384, (1, 128, 128), 2) is scale


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *x: deep_gemm.fp8_gemm_nt(*x, recipe=(1, 1, 64)), "recipe"),
        (lambda *x: deep_gemm.fp8_gemm_nt(*x, recipe_b=(1, 64)), "recipe_b"),
        (
            lambda *x: deep_gemm.fp8_m_grouped_gemm_nt_masked(*x, x[2], 1, enable_overlap=True),
            "overlap",
        ),
        (lambda *x: deep_gemm.set_mk_alignment_for_contiguous_layout(64), "alignment"),
        (lambda *x: deep_gemm.per_token_cast_to_fp8(x[2], False, gran_k=64), "gran_k"),
        (lambda *x: deep_gemm.fp8_einsum("bhd,hdr->bhr", *x), "expr"),
        (lambda *x: deep_gemm.fp8_einsum("bhr,hdr->bhd", *x, x[2]), "lacks c="),
        (lambda *x: deep_gemm.fp8_mega_moe(), "no 'fp8_mega_moe'"),
        (lambda *x: deep_gemm.utils.per_token_cast_to_fp4(), "no 'per_token_cast_to_fp4'"),
    ],
)
def test_what_is_lacking_says_so(call, message):
    with pytest.raises(dg_aot.UnsupportedError, match=message):
        call(operand(4, 128), weight(8, 128), torch.zeros(4, 8))
    assert not hasattr(deep_gemm, "fp8_mega_moe")


@pytest.mark.parametrize("recipe", [(1, 32, 32), (1, 1, 32), (1, 1, 128)])
def test_the_other_recipes(device, recipe):
    a, b = operand(70, 416, block=recipe[::2]), operand(136, 416, block=recipe[1:])
    deep_gemm.fp8_gemm_nt(a, b, d := torch.empty(70, 136), recipe=recipe)
    assert_close(d, product(a, b))
