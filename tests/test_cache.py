import errno
import fcntl
import json
import os
from dataclasses import replace

import pytest
from support import PROJECT

from dg_aot.compiler.source import Source
from dg_aot.compiler.toolchain import cubin_key, find_compiler
from dg_aot.plan.config import Config
from dg_aot.plan.problem import H100, Signature
from dg_aot.store import cache as cache_module
from dg_aot.store.cache import Cache
from dg_aot.store.cubins import Cubins
from dg_aot.store.results import Request, stored_config

KEY, OTHER_KEY = "a" * 32, "b" * 32
SOURCE = Source("empty.cu", 'extern "C" __global__ void empty() {}')


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-10],
        lambda data: b"",
        lambda data: data[:-50] + bytes([data[-50] ^ 1]) + data[-49:],
        lambda data: data.partition(b"\n")[2],
    ],
)
def test_a_damaged_entry_is_rebuilt_with_one_warning(cache_dir, caplog, damage):
    cubins = Cubins(find_compiler(), Cache())
    cubin, (path,) = cubins.get(SOURCE).cubin, cache_dir.glob("*.cubin")
    path.write_bytes(damage(path.read_bytes()))
    assert cubins.get(SOURCE).cubin == cubins.stored(SOURCE).cubin == cubin
    assert len(caplog.records) == 1


def test_one_entry_cannot_pass_for_another(cache_dir):
    Cache().write("cubin", KEY, b"code")
    (cache_dir / f"dg-{KEY}.cubin").rename(cache_dir / f"dg-{OTHER_KEY}.cubin")
    assert Cache().read("cubin", OTHER_KEY) is None


def test_a_key_covers_the_source_the_compiler_and_its_flags():
    compilers = [find_compiler() for _ in range(3)]
    compilers[1].tool = compilers[1].tool._replace(version=(99, 0))
    compilers[2].flags += ("-G",)
    changes = {"text": "", "arch": "sm_80", "headers": (("a", "b"),)}
    keys = [cubin_key(replace(SOURCE, **{k: v}), compilers[0]) for k, v in changes.items()]
    assert len({*keys, *(cubin_key(SOURCE, compiler) for compiler in compilers)}) == 6


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize(
    ("module", "name", "code"),
    [
        (os, "replace", errno.ENOSPC),
        (os, "open", errno.EROFS),
        (fcntl, "flock", errno.ENOSYS),
        (fcntl, "flock", errno.ENOLCK),
    ],
)
def test_no_fault_of_the_disk_fails_a_call(monkeypatch, cache_dir, caplog, module, name, code):
    cubins = Cubins(find_compiler(), Cache())
    monkeypatch.setattr(cache_module, "LOCK_TIMEOUT_S", 1000)
    with monkeypatch.context() as patch:
        patch.setattr(module, name, failing(code))
        assert cubins.get(SOURCE).cubin.startswith(b"\x7fELF")
    assert len(caplog.records) <= 1 and not list(cache_dir.glob("*.tmp"))


def test_a_holder_that_hangs_is_not_waited_for_forever(monkeypatch):
    monkeypatch.setattr(cache_module, "LOCK_TIMEOUT_S", 0.05)
    with Cache().lock("cubin", KEY), Cache().lock("cubin", KEY):
        Cache().write("cubin", KEY, b"code")
    assert Cache().read("cubin", KEY) == b"code"


def test_the_default_folder_is_private(monkeypatch, tmp_path):
    monkeypatch.delenv("DG_AOT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = Cache()
    cache.write("cubin", KEY, b"code")
    assert [p.stat().st_mode & 0o777 for p in (cache.folder, cache.files()[0].path)] == [
        0o700,
        0o600,
    ]
    cache.folder.chmod(0o777)
    assert cache.read("cubin", KEY) is None


def test_the_size_is_bounded_and_tuning_results_go_last(monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_BYTES", 50_000)
    cache = Cache()
    cache.write("tuning", KEY, b"{}")
    for number in range(20):
        cache.write("cubin", f"{number:032x}", bytes(10_000))
    assert sum(file.size_bytes for file in cache.files()) <= 50_000
    assert cache.read("tuning", KEY) and cache.read("cubin", f"{19:032x}")


def test_version_1_of_a_tuning_result(cache_dir):
    request = Request(H100, Signature("gemm", 1336, 1808, 48))
    cache_dir.mkdir()
    for file in (PROJECT / "tests/stored/version-1").iterdir():
        (cache_dir / file.name).write_bytes(file.read_bytes())
    assert stored_config(Cache(), request) == Config(64, 64, 1, 6, split_k=2)
    assert stored_config(Cache(), request._replace(gpu=H100._replace(sms=114))) is None


def test_a_result_from_a_newer_release_is_passed_over(caplog):
    request = Request(H100, Signature("gemm", 8, 16, 8))
    Cache().write("tuning", request.key, json.dumps({"version": 2}).encode())
    assert stored_config(Cache(), request) is None and "newer" in caplog.text
