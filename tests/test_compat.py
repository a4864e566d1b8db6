import importlib.util
import sys

import pytest
import torch
from support import assert_close, error, operand, part, product, python, run, weight, widened

import dg_aot
from dg_aot.compat import deep_gemm


def run_on_ours(file, device):
    python(f"""
import runpy, sys, dg_aot.compat
dg_aot.compat.install()
sys.argv[1:] = {str(file)!r}, {device!r}
runpy.run_path("deep_gemm_script.py")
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
    run(sys.executable, "deep_gemm_script.py", tmp_path / "theirs", "cuda")
    ours, theirs = run_on_ours(tmp_path / "ours", "cuda"), torch.load(tmp_path / "theirs")
    errors = {name: error(ours[name], theirs[name]) for name in theirs}
    print(errors)
    assert max(errors.values()) < 2e-3


def test_install_never_happens_by_itself_and_never_replaces_the_real_one():
    python("""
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
    python("""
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
        (lambda *x: deep_gemm.fp8_gemm_nt(*x, recipe=(1, 1, 128)), "recipe"),
        (lambda *x: deep_gemm.fp8_gemm_nt(*x, recipe_b=(1, 32)), "recipe_b"),
        (
            lambda *x: deep_gemm.fp8_m_grouped_gemm_nt_masked(*x, x[2], 1, enable_overlap=True),
            "overlap",
        ),
        (lambda *x: deep_gemm.set_mk_alignment_for_contiguous_layout(64), "alignment"),
        (lambda *x: deep_gemm.per_token_cast_to_fp8(x[2], False, gran_k=32), "gran_k"),
        (lambda *x: deep_gemm.fp8_mqa_logits(), "no 'fp8_mqa_logits'"),
        (lambda *x: deep_gemm.utils.per_token_cast_to_fp4(), "no 'per_token_cast_to_fp4'"),
    ],
)
def test_what_is_lacking_says_so(call, message):
    with pytest.raises(dg_aot.UnsupportedError, match=message):
        call(operand(4, 128), weight(8, 128), torch.zeros(4, 8))
    assert not hasattr(deep_gemm, "fp8_einsum")
