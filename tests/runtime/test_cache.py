import errno
import fcntl
import json
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
from support import PROJECT
from support.users import ALICE, BOB, TEAM, acting_as, needs_root, public_folder

from dg_aot.compiler.source import Source
from dg_aot.compiler.toolchain import cubin_key, find_compiler
from dg_aot.gpus import H100
from dg_aot.matmul.problem import Signature
from dg_aot.matmul.sm90.config import Config
from dg_aot.store import cache as cache_module
from dg_aot.store.cache import Cache
from dg_aot.store.cubins import Cubins
from dg_aot.tuning.results import Request, stored_configs

KEY, OTHER_KEY = "a" * 32, "b" * 32
SOURCE = Source("empty.cu", 'extern "C" __global__ void empty() {}', "sm_90a")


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
    monkeypatch.setattr(cache_module, "LOCK_TIMEOUT_S", 20)
    started = time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(module, name, failing(code))
        assert cubins.get(SOURCE).cubin.startswith(b"\x7fELF")
    assert len(caplog.records) <= 1 and not list(cache_dir.glob("*.tmp"))
    assert time.monotonic() - started < 20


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


@pytest.mark.parametrize("is_full", [False, True])
def test_a_write_does_not_scan_the_folder(monkeypatch, cache_dir, is_full):
    monkeypatch.setattr(cache_module, "MAX_BYTES", (2000 if is_full else 4000) * 4096)
    cache_dir.mkdir()
    for number in range(2000):
        (cache_dir / f"dg-{number:032x}.cubin").touch()
    Cache().write("miss", KEY, b"{}")  # counts what was there
    scans = []
    for name in "scandir", "listdir":
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: scans.append(path) or real(path))
    for number in range(200):
        Cache().write("tuning", f"{number:032x}", b"{}")
    assert not scans and len(Cache().files()) * 4096 <= cache_module.MAX_BYTES


def test_the_limit_holds_with_many_writers_and_a_lost_tally(monkeypatch, cache_dir):
    monkeypatch.setattr(cache_module, "MAX_BYTES", 200_000)

    def write(number):
        with Cache().lock("cubin", key := f"{number:032x}"):
            Cache().write("cubin", key, bytes(number * 37 % 9000))

    with ThreadPoolExecutor(4) as pool:
        for start in range(0, 400, 20):
            list(pool.map(write, range(start, start + 19)))
            write(start + 19)  # what came during a scan waits for the next write
            assert 0 < sum(max(file.size_bytes, 4096) for file in Cache().files()) <= 200_000
            if start % 100 == 0:
                (cache_dir / "dg-tally").unlink()


@pytest.fixture
def shared(monkeypatch):
    """The cache's folder, not yet made, in one that everyone can read."""
    with Cache().lock("cubin", KEY):  # other users may be unable to import what this needs
        Cache().write("cubin", KEY, b"")
    with public_folder() as parent:
        monkeypatch.setenv("DG_AOT_CACHE_DIR", str(parent / "cache"))
        yield parent / "cache"


def own(folder, user, group, mode):
    folder.mkdir(exist_ok=True)
    os.chown(folder, user, group)
    folder.chmod(mode)


@needs_root
@pytest.mark.parametrize("place", ["new", "new and nested", "the user's", "new in the user's"])
def test_root_warms_a_cache_for_a_serving_user(shared, monkeypatch, caplog, place):
    if place == "new and nested":
        monkeypatch.setenv("DG_AOT_CACHE_DIR", str(shared / "a/b"))
    elif place != "new":
        own(shared if place == "the user's" else shared.parent, ALICE, ALICE, 0o700)
    cubins = Cubins(find_compiler(), Cache())
    cubin = cubins.get(SOURCE).cubin
    with acting_as(ALICE):
        assert cubins.stored(SOURCE).cubin == cubin and not caplog.records
        Cache().write("tuning", KEY, b"{}")
        assert bool(Cache().read("tuning", KEY)) == ("user's" in place)


@needs_root
@pytest.mark.parametrize("mode", [0o770, 0o2770, 0o775, 0o1770], ids=oct)
def test_a_group_shares_entries_and_locks(shared, monkeypatch, caplog, mode):
    own(shared, 0, TEAM, mode)
    os.umask(0o077)
    caplog.set_level(logging.INFO, "dg_aot")
    for user, key in (ALICE, KEY), (BOB, OTHER_KEY):
        # In a sticky folder, filelock takes no lock whose file is another user's.
        with acting_as(user, TEAM), nullcontext() if mode == 0o1770 else Cache().lock("cubin", KEY):
            Cache().write("cubin", key, b"code")
    for user in ALICE, BOB:
        with acting_as(user, TEAM):
            assert Cache().read("cubin", KEY) == Cache().read("cubin", OTHER_KEY) == b"code"
    assert not caplog.records and {path.stat().st_gid for path in shared.iterdir()} == {TEAM}
    entry_mode = 0o640 if mode == 0o1770 else mode & 0o666
    assert {path.stat().st_mode & 0o777 for path in shared.glob("*.cubin")} == {entry_mode}


@needs_root
@pytest.mark.parametrize(
    ("parent_mode", "umask", "group", "mode"),
    [
        (0o770, 0o077, TEAM, 0o770),
        (0o2775, 0o022, TEAM, 0o2775),
        (0o1777, 0o000, ALICE, 0o755),
        (0o777, 0o002, ALICE, 0o755),
        (0o1777, 0o077, ALICE, 0o700),
    ],
)
def test_only_a_group_that_shares_its_parent_can_write_to_a_new_folder(
    shared, parent_mode, umask, group, mode
):
    own(shared.parent, 0, TEAM, parent_mode)
    os.umask(umask)
    with acting_as(ALICE, TEAM):
        Cache().write("cubin", KEY, b"code")
    for path in shared, *shared.iterdir():
        expected = mode if path == shared else mode & 0o666
        assert (path.stat().st_gid, path.stat().st_mode & 0o7777) == (group, expected)


@needs_root
def test_a_group_that_is_not_the_folders_gains_nothing(shared):
    own(shared, ALICE, TEAM, 0o775)
    with acting_as(ALICE):
        Cache().write("cubin", KEY, b"code")
    assert {path.stat().st_mode & 0o777 for path in shared.iterdir()} == {0o644}


def test_version_1_of_a_tuning_result(cache_dir):
    request = Request(H100, Signature("gemm", 1336, 1808, 48))
    cache_dir.mkdir()
    for file in (PROJECT / "tests/stored/version-1").iterdir():
        (cache_dir / file.name).write_bytes(file.read_bytes())
    assert stored_configs(Cache(), request) == {request.signature: Config(64, 64, 1, 6, split_k=2)}
    assert not stored_configs(Cache(), request._replace(gpu=H100._replace(sms=114)))


def test_a_result_from_a_newer_release_is_passed_over(caplog):
    request = Request(H100, Signature("gemm", 8, 16, 8))
    Cache().write("tuning", request.key, json.dumps({"version": 2}).encode())
    assert not stored_configs(Cache(), request) and "newer" in caplog.text
