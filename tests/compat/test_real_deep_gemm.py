"""What the stand-in lacks goes to the package that it stands ahead of."""

import importlib.util

import pytest
from support import python
from support.forked import forked

PACKAGE = {
    "__init__.py": """
from deep_gemm import utils
from deep_gemm.utils.math import cast_to_fp4

calls = []

def sparse_logits():
    return "logits"

def get_paged_mqa_logits_metadata(lengths, page, sms, indices=None):
    calls.append("schedule")
    assert lengths.dim() == 2
    return lengths.new_full((sms + 1, 2), page if indices is None else -page)

def fp8_paged_mqa_logits(q, cache, weights, lengths, table, schedule, most, *more, **options):
    assert schedule.is_contiguous()
    return list(schedule.shape), schedule.unique().tolist(), most, *more, *options

fp8_fp4_paged_mqa_logits = fp8_paged_mqa_logits

def fp8_einsum(expr, a, b, d):
    calls.append(expr)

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
    return lambda code: forked(START + code, tmp_path)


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
    log = beside_it("""
deep_gemm.fp8_gemm_nt(a, b, d)
assert_close(d, product(a, b))
assert not real_deep_gemm.modules
for _ in range(2):
    deep_gemm.fp8_gemm_nt(a, b, d, recipe=(1, 1, 64))
assert deep_gemm.calls == [(1, 1, 64)] * 2
with pytest.raises(dg_aot.UnsupportedError, match="recipe"):
    deep_gemm.fp8_gemm_nt(a, b, d, recipe=(1, 2, 3))
""")
    assert log.count("the real DeepGEMM takes a call of fp8_gemm_nt") == 1


@pytest.mark.parametrize("inside", [False, True])
def test_its_paged_logits_get_its_own_metadata(beside_it, inside):
    beside_it(f"""
from support.indexer_cases import assert_logits, decode, exact_paged
if {inside}:
    deep_gemm = real_deep_gemm.package()
    names = "fp8_paged_mqa_logits", "fp8_fp4_paged_mqa_logits", "fp8_mqa_logits"
    real_deep_gemm.put_stand_in_inside(names), real_deep_gemm.put_stand_in_inside(names)
    assert not hasattr(deep_gemm, "fp8_mqa_logits")
q, cache, weights, lengths, table, most = case = decode(2, 1, 70)
operands = q, cache, weights, lengths[:, None], table, torch.zeros(101, 2).int(), most
assert_logits(deep_gemm.fp8_paged_mqa_logits(*operands, clean_logits=True), exact_paged(*case))
wide = (torch.zeros(2, 1, 128, 128).to(q.dtype), *operands[1:])
assert deep_gemm.fp8_paged_mqa_logits(*wide, True) == ([101, 2], [64], 70, True)
with_indices = [101, 2], [-64], 70
assert deep_gemm.fp8_paged_mqa_logits(*operands, indices=lengths) == (*with_indices, "indices")
for ahead in (), (torch.float32,), (False, torch.float32):
    result = deep_gemm.fp8_fp4_paged_mqa_logits(*operands, *ahead, lengths)
    assert result[:-1] == (*with_indices, *ahead) and result[-1] is lengths
""")


def test_our_metadata_serves_its_logits_or_is_refused_by_them(beside_it):
    beside_it("""
lengths = torch.ones(2, 1).int()
early = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 100)
assert not real_deep_gemm.modules
real = real_deep_gemm.package()
with pytest.raises(AssertionError):
    real.fp8_paged_mqa_logits(*[None] * 5, early, 70)
ours = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 100, lengths)
assert real.fp8_paged_mqa_logits(*[None] * 5, early.copy_(ours).contiguous(), 70)[1] == [-64]
for _ in range(2):
    assert not deep_gemm.get_paged_mqa_logits_metadata(lengths[:, 0], 64, 100).is_contiguous()
assert real.calls == ["schedule"] * 2
""")


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("deep_gemm"), reason="needs DeepGEMM")
def test_our_metadata_in_the_real_kernel():
    python("""
import pytest, torch
from support.indexer_cases import decode, exact_paged
from support import assert_close
from dg_aot.compat import deep_gemm as ours
from dg_aot.compat.servers import deep_gemm_calls

torch.set_default_device("cuda")
torch.manual_seed(0)
q, cache, weights, lengths, table, most = decode(16, 1, 3000)
lengths = lengths.clamp(min=1)[:, None]
expected, sms = exact_paged(q, cache, weights, lengths, table, most), ours.get_num_sms()
early = ours.get_paged_mqa_logits_metadata(lengths, 64, sms)

import deep_gemm as real
kernel = real.fp8_paged_mqa_logits

def check(function, schedule):
    logits = function(q, cache, weights, lengths, table, schedule, most, clean_logits=False)
    assert_close(logits[expected.isfinite()], expected[expected.isfinite()])

check(kernel, real.get_paged_mqa_logits_metadata(lengths, 64, sms))
check(kernel, ours.get_paged_mqa_logits_metadata(lengths, 64, sms))
with pytest.raises(Exception, match="schedule_meta.*contiguous"):
    check(kernel, early)
deep_gemm_calls.take_over()  # as in SGLang
assert real.fp8_paged_mqa_logits is not kernel
for function in kernel, real.fp8_paged_mqa_logits:
    check(function, real.get_paged_mqa_logits_metadata(lengths, 64, sms))
""")


def test_a_server_keeps_its_gemms_and_the_einsum_of_a_layer_that_is_left(beside_it):
    beside_it("""
from dg_aot.compat.servers import deep_gemm_calls, startup
deep_gemm = sys.modules["deep_gemm"] = real_deep_gemm.package()
gemm = deep_gemm.fp8_gemm_nt
deep_gemm_calls.take_over(adds=True)
assert deep_gemm.fp8_gemm_nt is gemm
assert deep_gemm.fp8_mqa_logits is dg_aot.compat.deep_gemm.fp8_mqa_logits
heads, stack = [each[:, None] for each in a], [each[None] for each in b]
deep_gemm.fp8_einsum("bhr,hdr->bhd", heads, stack, d[:, None])
assert_close(d, product(a, b))
assert not deep_gemm.calls
startup.mark(False, stack[0]._base)
deep_gemm.fp8_einsum("bhr,hdr->bhd", heads, stack, d[:, None])
assert deep_gemm.calls == ["bhr,hdr->bhd"]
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
