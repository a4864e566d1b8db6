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


@needs("sglang")
def test_sglang():
    assert "served" in python("import serve_sglang", DG_AOT_PLUGIN=1).stdout
