import ctypes
import os
import shutil
import struct
import sys
import time
from types import SimpleNamespace

import numpy
import pytest
import torch
from support.tools import skip_without
from support.users import public_folder, unprivileged
from support.variants import one_of_each_variant

import dg_aot
from dg_aot import CompileError, Kernel, KernelBuilder, pack
from dg_aot.compiler import discovery
from dg_aot.compiler.discovery import find_tool, toolkit_includes
from dg_aot.compiler.source import Compiled
from dg_aot.compiler.toolchain import find_compiler
from dg_aot.custom.source import user_source
from dg_aot.gpus import HOPPER
from dg_aot.kernel import loading
from dg_aot.matmul.sm90.space import search_space
from dg_aot.matmul.spec import gemm_spec
from dg_aot.ops.moe.spec import KERNELS as MOE
from dg_aot.ops.quantize.spec import QUANTIZE_SPEC
from dg_aot.store.cache import Cache
from dg_aot.store.cubins import Cubins

SOURCE = """#include "factor.h"
extern "C" __global__ void plain(float* x) { *x *= FACTOR; }
namespace ns {
__global__ void mangled(float* x) { *x = OFFSET; }
template <class T, int N> __global__ void generic(T* x) { *x = N; }
}
"""


@pytest.fixture(params=["nvrtc", "nvcc"])
def compiler(request):
    skip_without(request.param)
    return request.param


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / 'it\'s "a" $(folder), too'
    (folder / "include").mkdir(parents=True)
    (folder / "my kernel.cu").write_text(SOURCE)
    (folder / "include/factor.h").write_text("#define FACTOR 2")
    return folder


def builder(folder, name="plain", **options):
    defaults = {"arch": "sm_90a", "defines": {"OFFSET": 1}, "include_dirs": [folder / "include"]}
    return KernelBuilder(folder / "my kernel.cu", name, **defaults | options)


@pytest.mark.parametrize("name", ["plain", "ns::mangled", "ns::generic<float, 4>"])
def test_each_kind_of_name(folder, compiler, name):
    kernel = builder(folder, name, compiler=compiler).build()
    assert name.strip("ns:").split("<")[0] in kernel.name and kernel.name.encode() in kernel.cubin
    assert not list(folder.parent.glob("folder*"))


def test_only_a_change_recompiles(folder, compiler):
    def compiles(**options):
        before = dg_aot.stats()["compiled"]
        assert builder(folder, compiler=compiler, **options).cubin
        return dg_aot.stats()["compiled"] - before

    assert [compiles(), compiles(), compiles(arch="sm_80")] == [1, 0, 1]
    assert compiles(defines={"OFFSET": "max(1, 2)"}) == 1
    (folder / "include/factor.h").write_text("#define FACTOR 3")
    assert [compiles(), compiles()] == [1, 0]


def test_a_compile_error_names_the_file_and_line(folder, compiler):
    (folder / "my kernel.cu").write_text(SOURCE.replace("*= FACTOR", "*= missing"))
    with pytest.raises(CompileError, match=r'my kernel\.cu\(2\).*"missing"'):
        builder(folder, compiler=compiler).build()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "plane"}, "ns::mangled.*plain|plain.*ns::mangled"),
        ({"name": "ns::other<int>"}, "plain"),
        ({"name": "plain; }"}, "must name a kernel"),
        ({"arch": "sm_90a -G"}, "arch"),
        ({"defines": {"A B": 1}}, "A B"),
        ({"defines": {"OFFSET": "1\n#error"}}, "OFFSET"),
        ({"compiler": "gcc"}, "gcc"),
        ({"include_dirs": 3}, "include_dirs needs a path"),
        ({"include_dirs": [None]}, "include_dirs needs a path"),
        ({"include_dirs": "a\0b"}, "null character"),
    ],
)
def test_bad_arguments(folder, options, message):
    with pytest.raises(dg_aot.Error, match=message):
        builder(folder, **options).build()


def test_none_stands_for_every_default(folder):
    (file := folder / "alone.cu").write_text('extern "C" __global__ void alone() {}')
    nothing = dict.fromkeys(("defines", "include_dirs", "compiler"))
    cubin = KernelBuilder(file, "alone", arch="sm_90a").cubin
    assert KernelBuilder(file, "alone", arch="sm_90a", **nothing).cubin == cubin


def test_comments_in_a_directive_take_no_time(folder):
    comments, started = "/**/" * 27, time.process_time()
    (file := folder / "odd.cu").write_text(f'#{comments}pragma once\n#{comments}include "a.h"')
    before = user_source(file, {}, [], "sm_90a")
    (folder / "a.h").touch()
    assert user_source(file, {}, [], "sm_90a") != before and time.process_time() - started < 1


def test_bad_cubins(folder):
    cubin = builder(folder).cubin
    for content, name, message in (
        (b"not a cubin", "plain", "cubin"),
        (cubin[:-300], "plain", "cubin"),
        (cubin, "plane", "plain"),
        (folder / "missing.cubin", "plain", "missing.cubin"),
    ):
        with pytest.raises(dg_aot.InputValueError, match=message), Kernel(content, name) as kernel:
            kernel.launch([None], 1, 1)


def test_dumps(folder, tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("DG_AOT_DUMP_DIR", str(tmp_path / "dump"))
    cubin, (dump,) = builder(folder, compiler=compiler).cubin, (tmp_path / "dump").iterdir()
    assert (dump / "kernel.cubin").read_bytes() == cubin
    assert all("plain" in (dump / f"kernel.{kind}").read_text() for kind in ("cu", "ptx", "log"))


def test_pack_aligns_as_the_device_does():
    class Pair(ctypes.Structure):
        _fields_ = (("a", ctypes.c_char), ("b", ctypes.c_double))

    tensor, array = torch.ones(1), numpy.ones(1)
    on_device = SimpleNamespace(__cuda_array_interface__={"data": (4096, False)})
    packed = pack(True, -2, numpy.int16(3), numpy.float64(4), 5.0, Pair(b"x", 6), None, tensor)
    assert packed == struct.pack("?ihdf4xcdPP", True, -2, 3, 4, 5, b"x", 6, 0, tensor.data_ptr())
    assert pack(False, array, on_device) == struct.pack("?PP", False, array.ctypes.data, 4096)
    record = numpy.zeros((), numpy.dtype([("a", "i1"), ("b", "i4")], align=True))[()]
    assert len(pack(True, record)) == 12 and pack() == b""
    for bad in 2**31, 1e39, "text", [1], numpy.str_("text"):
        with pytest.raises(dg_aot.Error, match="argument 1"):
            pack(0, bad)


def fake_tool(folder, name, version):
    (folder / "bin").mkdir(parents=True)
    (path := folder / "bin" / name).write_text(f"#!/bin/sh\necho {name} release 1.0, V{version}")
    path.chmod(0o755)
    return path


def test_the_order_of_discovery(tmp_path, monkeypatch):
    first, second = (fake_tool(tmp_path / name, "ptxas", "12.8.1") for name in "ab")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "b"))
    assert find_tool("ptxas") == ("ptxas", second, (12, 8, 1))
    monkeypatch.setenv("DG_AOT_PTXAS_PATH", str(first))
    assert find_tool("ptxas").path == first
    monkeypatch.setenv("DG_AOT_PTXAS_PATH", shutil.which("true"))
    with pytest.raises(CompileError, match=r"DG_AOT_PTXAS_PATH.*fix or unset"):
        find_tool("ptxas")


def test_a_missing_tool_lists_the_places_tried(tmp_path, monkeypatch):
    newer = fake_tool(tmp_path, "nvcc", "13.0.0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(
        CompileError, match=f"(?s)pip install.*{newer}.*cannot load.*/usr/local/cuda"
    ):
        find_tool("nvcc", newest_major=11)


@pytest.mark.parametrize("place", ["sys.path", "CUDA_HOME", "CUDA_PATH", "PATH"])
@pytest.mark.parametrize("inner", ["", "inner", "x" * 300], ids=["closed", "inside", "too long"])
def test_a_folder_that_cannot_be_read_is_passed_over(monkeypatch, place, inner):
    with public_folder() as folder, monkeypatch.context() as patch:
        tool = fake_tool(folder, "ptxas", "12.8.1")
        (folder / "closed").mkdir(0)
        closed = str(folder / "closed" / inner)
        patch.setattr(sys, "path", [closed] if place == "sys.path" else [])
        for name in "CUDA_HOME", "CUDA_PATH", "PATH":
            patch.setenv(name, closed if name == place else "")
        patch.setenv("PATH", f"{os.environ['PATH']}:{tool.parent}")
        with unprivileged():
            found = find_tool("ptxas")
            assert found.path == tool and toolkit_includes(found) == []


def test_a_folder_that_was_named_and_cannot_be_read_is_an_error(monkeypatch):
    with public_folder() as folder:
        (folder / "closed").mkdir(0)
        monkeypatch.setenv("DG_AOT_PTXAS_PATH", str(folder / "closed/bin"))
        with unprivileged():
            with pytest.raises(CompileError, match=r"DG_AOT_PTXAS_PATH.*cannot be read"):
                find_tool("ptxas")
            with pytest.raises(dg_aot.InputValueError, match="no readable folder"):
                builder(folder, include_dirs=folder / "closed/include").build()


def test_a_compiler_before_12_6_is_passed_over(tmp_path, monkeypatch):
    old, new = (fake_tool(tmp_path / name, "nvcc", name) for name in ("12.4.131", "12.6.77"))
    monkeypatch.setattr(discovery, "_folders", lambda *_: [old.parent, new.parent])
    assert find_tool("nvcc").path == new
    monkeypatch.setenv("DG_AOT_NVCC_PATH", str(old))
    with pytest.raises(CompileError, match=r"older than 12\.6"):
        find_tool("nvcc")


def test_tuning_leaves_out_a_kernel_that_spills(monkeypatch):
    specs = map(gemm_spec, search_space())
    spec = next(spec for spec in specs if not loading.embedded_kernel(spec, HOPPER))
    monkeypatch.setattr(loading, "_modules", {})
    compiler = find_compiler()
    compiler.compile = lambda _: Compiled(b"", "8 bytes spill stores")
    monkeypatch.setattr(loading, "jit", lambda: Cubins(compiler, Cache()))
    assert not loading.compile_usable([spec], HOPPER)


def test_the_version_key_follows_the_sources(monkeypatch):
    before = dg_aot.version_key()
    monkeypatch.setattr("dg_aot.compiler.toolchain.kernel_files", lambda: {"gemm.cu": ""})
    assert dg_aot.version_key() != before


def test_defects_are_read_from_the_compilers_log(tmp_path):
    (source := tmp_path / "spill.cu").write_text("""
extern "C" __global__ void __launch_bounds__(1024, 2) spill(volatile float* x) {
  float kept[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) kept[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = kept[63 - i];
}""")
    assert "spills" in find_compiler().compile(user_source(source, {}, [], "sm_90a")).defect()
    warning = "Potential Performance Loss: wgmma.mma_async instructions are serialized due to"
    assert "serialised" in Compiled(b"", warning).defect()


@pytest.mark.slow
def test_every_variant_compiles_cleanly(compiler):
    configs = one_of_each_variant(search_space())
    specs = {config.name: gemm_spec(config) for config in configs}
    specs |= {"quantize": QUANTIZE_SPEC, "watchdog": gemm_spec(configs[0]).with_watchdog()}
    specs |= {spec.name: spec for spec in MOE.generic()}
    sources = {name: spec.source(HOPPER) for name, spec in specs.items()}
    for name, compiled in Cubins(find_compiler(compiler), Cache()).get_many(sources):
        assert not isinstance(compiled, CompileError), compiled
        assert name == "watchdog" or not compiled.defect(), name
