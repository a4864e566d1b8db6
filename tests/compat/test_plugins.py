"""What the plug-ins do whatever the server. test_vllm.py and test_sglang.py have the real ones."""

import json

import pytest
import torch
from support import FP8, cli, python

import dg_aot
from dg_aot.compat.servers.releases import SGLANG, VLLM
from dg_aot.compat.servers.rules import NOT_FP8, weight_obstacle
from dg_aot.compat.servers.startup import Census


def install(folder, package, version):
    """A package that has a version, and nothing else."""
    (folder / f"{package}.py").write_text(f"__version__ = {version!r}")
    (about := folder / f"{package}-{version}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")


@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
def test_a_plug_in_is_inert_by_default(group):
    python(f"""
import importlib.metadata, os, sys
before = dict(os.environ)
importlib.metadata.entry_points(group={group!r})["dg_aot"].load()()
assert not {{"torch", "vllm", "sglang", "deep_gemm"}} & set(sys.modules) and os.environ == before
""")


@pytest.mark.parametrize(
    ("server", "old", "served", "new"),
    [
        (VLLM, ["0.9.2", "0.25.1", "dev"], ["0.26.0", "0.36.2+cu129"], ["0.37.0rc1", "1.0"]),
        (SGLANG, ["0.5.9", "0.5.16"], ["0.5.17", "1.0.1.post2"], ["1.1.0", "2"]),
    ],
)
def test_the_releases_that_are_served(server, old, served, new):
    for version in served:
        server.require(version)
    for versions, fix in (old, server.title), (new, "dg_aot"):
        for version in versions:
            with pytest.raises(dg_aot.UnsupportedError, match=f"upgrade {fix}"):
                server.require(version)


@pytest.mark.parametrize(
    ("package", "version", "cause"),
    [
        ("vllm", "0.11.0", "vLLM is 0.11.0, but the plug-in serves"),
        ("sglang", "9.0", "upgrade dg_aot"),
        ("vllm", "0.26.0", "cannot import name 'envs'"),
        ("sglang", "1.0.1", "No module named 'sglang.srt'"),
    ],
)
def test_with_a_server_that_it_cannot_serve_it_stays_off_and_says_so_once(
    tmp_path, package, version, cause
):
    install(tmp_path, package, version)
    code = f"""
import os, sys
from dg_aot.compat.plugins import {package} as plug_in
from dg_aot.tuning import lookup
before = dict(os.environ)
plug_in(), plug_in()
assert "deep_gemm" not in sys.modules and os.environ == before and not lookup._is_serving
"""
    log = python(code, cwd=tmp_path, DG_AOT_PLUGIN=1).stderr
    assert log.count("stays off") == 1 and cause in log


def test_doctor_says_whether_each_server_is_supported(tmp_path):
    install(tmp_path, "vllm", "0.26.0"), install(tmp_path, "sglang", "0.4.0")
    report = json.loads(cli("doctor", "--json", cwd=tmp_path, check=False).stdout)
    *_, vllm, sglang = report["checks"]
    assert vllm["ok"] and "0.26.0 is supported; DG_AOT_PLUGIN=1" in vllm["detail"]
    assert not (sglang["ok"] or sglang["needed"]) and "upgrade SGLang" in sglang["detail"]


def test_what_keeps_a_layer_with_the_server():
    assert not weight_obstacle([128, 128], 2048, 192, experts=1024)
    assert all("128×128" in weight_obstacle(block, 2048) for block in (None, [1, 32], (1, 128)))
    assert all("multiple of 16" in weight_obstacle((128, 128), 2048, k) for k in (0, 200))
    assert "1024 experts" in weight_obstacle((128, 128), 2048, experts=1025)


def test_the_line_at_start_up_stays_short():
    census, weight = Census("vLLM"), torch.empty(4, 256, 128, dtype=FP8)
    for layer in range(60):
        census.take_linear(weight[0]), census.take_linear(weight[1])
        census.take_experts(weight, weight[:, :128], (128, 128), "moe")
        census.leave(f"layers.{layer}.gate", NOT_FP8)
    for name in "abcd":
        census.leave(name, "odd")
    assert census.finish() == (
        "dg_aot serves 120 linear layers and 60 expert layers whose weights are on the CPU, where "
        "it runs a slow reference. Left to vLLM: 60 (not in FP8: layers.*.gate); "
        "4 (odd: a, b, c, ...)."
    )
