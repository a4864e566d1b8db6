"""What the stand-in lacks goes to the package that it stands ahead of."""

import pytest
from support import PROJECT, python

PACKAGE = {
    "__init__.py": """
from deep_gemm import utils
from deep_gemm.utils.math import cast_to_fp4

calls = []

def sparse_logits():
    return "logits"

def get_paged_mqa_logits_metadata(lengths, page, sms):
    return "schedule", page, sms

def fp8_paged_mqa_logits(q, cache, weights, lengths, table, schedule, most, clean_logits):
    return schedule, most, clean_logits

def fp8_gemm_nt(a, b, d, recipe=None):
    assert recipe == (1, 1, 64)
    calls.append(recipe)

def set_num_sms(new_num_sms):
    calls.append(new_num_sms)
""",
    "mega.py": "class SymmBuffer: pass",
    "utils/__init__.py": "",
    "utils/math.py": "def cast_to_fp4(): return 'fp4'",
}
START = """
import sys, pytest, torch, dg_aot.compat
from support import assert_close, operand, product, weight
from dg_aot.compat import real_deep_gemm
dg_aot.compat.install()
import deep_gemm
a, b, d = operand(4, 128), weight(8, 128), torch.zeros(4, 8)
"""


@pytest.fixture
def beside_it(tmp_path):
    (tmp_path / "deep_gemm/utils").mkdir(parents=True)
    for name, text in PACKAGE.items():
        (tmp_path / "deep_gemm" / name).write_text(text)
    path = f"import sys; sys.path.append({str(PROJECT / 'tests')!r})"
    return lambda code: python(path + START + code, cwd=tmp_path)


def test_its_functions_and_modules_are_found(beside_it):
    beside_it("""
assert deep_gemm.sparse_logits() == "logits" and not hasattr(deep_gemm, "fp8_mega_moe")
from deep_gemm.utils.math import cast_to_fp4
from deep_gemm.mega import SymmBuffer
assert cast_to_fp4() == "fp4" and sys.modules["deep_gemm"] is dg_aot.compat.deep_gemm
with pytest.raises(dg_aot.UnsupportedError, match="no 'legacy'"):
    import deep_gemm.legacy
""")


def test_it_takes_only_the_calls_that_we_refuse(beside_it):
    done = beside_it("""
deep_gemm.fp8_gemm_nt(a, b, d)
assert_close(d, product(a, b))
assert not real_deep_gemm.modules
for _ in range(2):
    deep_gemm.fp8_gemm_nt(a, b, d, recipe=(1, 1, 64))
assert deep_gemm.calls == [(1, 1, 64)] * 2
with pytest.raises(dg_aot.UnsupportedError, match="recipe"):
    deep_gemm.fp8_gemm_nt(a, b, d, recipe=(1, 2, 3))
""")
    assert done.stderr.count("the real DeepGEMM takes a call of fp8_gemm_nt") == 1


@pytest.mark.parametrize("inside", [False, True])
def test_its_paged_logits_get_its_own_metadata(beside_it, inside):
    beside_it(f"""
from indexer_cases import assert_logits, decode, exact_paged
if {inside}:
    deep_gemm = real_deep_gemm.package()
    names = "fp8_paged_mqa_logits", "get_paged_mqa_logits_metadata", "fp8_einsum"
    real_deep_gemm.put_stand_in_inside(names), real_deep_gemm.put_stand_in_inside(names)
    assert not hasattr(deep_gemm, "fp8_einsum")
def logits(case):
    ours = deep_gemm.get_paged_mqa_logits_metadata(case[3], 64, 100)
    return deep_gemm.fp8_paged_mqa_logits(*case[:-1], ours, case[-1], clean_logits=True)
case = decode(2, 1, 70)
assert_logits(logits(case), exact_paged(*case))
assert logits(decode(2, 1, 70, heads=8)) == (("schedule", 64, 100), 70, True)
""")


def test_it_follows_the_settings(beside_it):
    beside_it("""
deep_gemm.set_num_sms(100), deep_gemm.set_num_sms(new_num_sms=120)
assert deep_gemm.calls == [120]
deep_gemm.set_num_sms(64)
assert deep_gemm.calls == [120, 64]
""")


def test_one_that_cannot_be_imported_counts_as_none(beside_it, tmp_path):
    (tmp_path / "deep_gemm/__init__.py").write_text("assert False, 'no CUDA toolkit'")
    beside_it("""
assert not hasattr(deep_gemm, "sparse_logits")
assert sys.modules["deep_gemm"] is dg_aot.compat.deep_gemm
deep_gemm.fp8_gemm_nt(a, b, d)
assert_close(d, product(a, b))
""")
