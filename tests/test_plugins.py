"""The plug-ins, in as much of vLLM and SGLang as runs with no GPU. Install those to run these."""

import importlib.util

import pytest
from support import python


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
def test_a_plug_in_is_inert_by_default(group):
    python(f"""
import importlib.metadata, os, sys
before = dict(os.environ)
importlib.metadata.entry_points(group={group!r})["dg_aot"].load()()
assert not {{"torch", "vllm", "sglang", "deep_gemm"}} & set(sys.modules) and os.environ == before
""")


@needs("vllm")
def test_vllm():
    assert "served" in python("import serve_vllm", DG_AOT_PLUGIN=1, VLLM_TARGET_DEVICE="cpu").stdout


@needs("vllm")
@pytest.mark.parametrize("setting", [0, 1])
def test_vllms_deterministic_mode_switches_ours_on(setting):
    code = "from vllm.plugins import load_general_plugins as load; load(); import dg_aot.settings"
    code += "; print('invariant:', dg_aot.settings.batch_invariant())"
    done = python(code, DG_AOT_PLUGIN=1, VLLM_TARGET_DEVICE="cpu", VLLM_BATCH_INVARIANT=setting)
    assert f"invariant: {bool(setting)}" in done.stdout


def test_with_a_vllm_that_lacks_what_it_needs_the_plug_in_stays_off_and_says_so_once():
    code = """
import sys, types
from dg_aot.compat import plugins
sys.modules["vllm"] = types.ModuleType("vllm")
plugins.vllm(), plugins.vllm()
assert "deep_gemm" not in sys.modules
"""
    assert python(code, DG_AOT_PLUGIN=1).stderr.count("stays off") == 1


@needs("sglang")
def test_sglang():
    assert "served" in python("import serve_sglang", DG_AOT_PLUGIN=1).stdout
