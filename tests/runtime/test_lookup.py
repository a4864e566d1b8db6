"""The way from a signature to a kernel, on a stand-in for the driver."""

import functools
import io
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from elftools.elf.elffile import ELFFile
from support import PROJECT, cli
from support.fake_driver import FakeDriver, launch_gemm, time_of

import dg_aot
from dg_aot.compat.servers.startup import Census
from dg_aot.compiler.nvrtc import Nvrtc
from dg_aot.compiler.toolchain import find_compiler
from dg_aot.cuda import driver
from dg_aot.cuda.driver import device_at
from dg_aot.gpus import H100, HOPPER
from dg_aot.kernel.loading import embedded_kernel, module_of
from dg_aot.matmul.problem import M_BUCKETS, OPS, Problem, Signature
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.spec import gemm_spec
from dg_aot.ops.gated.launch import gated_launch_for
from dg_aot.store.bundle import embedded_bundle
from dg_aot.store.cache import Cache
from dg_aot.tables.shapes import Shape
from dg_aot.tables.tuned import read_tables
from dg_aot.tuning import lookup
from dg_aot.tuning.lookup import find_config
from dg_aot.tuning.results import Request, Result, store_result
from dg_aot.tuning.selection import embedded_configs

IN_TABLE = Signature("gemm", 7168, 2048, 16)
UNSEEN = Signature("gemm", 1336, 1808, 48)
NVRTC_COMPILE = Nvrtc.compile


@functools.cache
def compiled_once(source):
    """Each test has an empty cache, and most of them tune the same shape."""
    return NVRTC_COMPILE(find_compiler("nvrtc"), source)


@pytest.fixture(autouse=True)
def fake(monkeypatch):
    assert embedded_bundle().kernels, "build the kernels first: pip install -e ."
    monkeypatch.setenv("DG_AOT_ON_MISS", "tune")
    monkeypatch.setattr(Nvrtc, "compile", staticmethod(compiled_once))
    fake = FakeDriver(monkeypatch.setattr)
    yield fake
    fake.forget()


@pytest.fixture
def counted():
    before = dg_aot.stats()
    return lambda: {k: v - before[k] for k, v in dg_aot.stats().items() if v > before[k]}


def find(signature, index=0, sms=None):
    device = device_at(index)
    return find_config(device, signature, sms or device.sms, 0, None, gated_launch_for)[0]


def launch(problem, index=0, sms=None):
    launch_gemm(find(problem.signature, index, sms), problem, index, sms)


def test_every_m_of_a_table_shape_is_embedded(counted, cache_dir):
    for m in range(1, 20000):
        find(Problem("gemm", m, 7168, 2048).signature)
    assert counted() == {"embedded": len(M_BUCKETS)} and not cache_dir.exists()


def test_a_split_of_k_that_leaves_a_cta_no_block_is_refused(fake):
    config = Config.parse("m16n64-w1-s10-k6-swap-overlap-half")
    launch_gemm(config, Problem("gemm", 16, 512, 5 * 128 + 16))
    with pytest.raises(dg_aot.InputValueError, match="more parts than K has blocks"):
        launch_gemm(config, Problem("gemm", 16, 512, 5 * 128))


def test_a_lone_gpu_is_launched_on_from_a_thread_with_no_context(fake):
    fake.gpus = fake.gpus[:1]
    launch(Problem("gemm", 16, 7168, 2048))
    assert [launched.context for launched in fake.launches] == [1] and not fake.contexts


def test_kernels_keep_to_the_code_that_a_launch_prefetches():
    """The GPU takes the first 64 KB. Only the widest tiles and 32-wide scales need a bit more.

    Some code is not part of a usual call: the report of bad routing, which comes last, the gates
    that were not asked for, and with 4-bit weights the loops for other numbers of tokens.
    """
    for config in embedded_configs(HOPPER):
        cubin = ELFFile(io.BytesIO(embedded_kernel(gemm_spec(config), HOPPER).read()))
        (size,) = (s.data_size for s in cubin.iter_sections() if s.name.startswith(".text"))
        is_wide = config.tile_m * config.tile_n >= 128 * 192 + (not config.is_gated)
        unused = 9 + 12 * config.is_gated + 7 * (len(config.widths) - 1)
        assert size <= ((77 if is_wide or config.is_narrow else 64) + unused) * 1024, config


def test_each_gpu_has_its_own_module_and_grid(fake):
    fake.contexts.append(1)
    for index in (1, 0, 1):
        launch(Problem("gemm", 4096, 7168, 2048), index)
    assert [(launched.context, launched.ctas) for launched in fake.launches] == [
        (2, 78),
        (1, 132),
        (2, 78),
    ]
    assert fake.contexts == [1] and len(fake.loads) == 2


@pytest.mark.parametrize("sms", [1, 5, 120])
def test_a_limit_on_sms_compiles_nothing(fake, counted, sms):
    for problem in Problem("gemm", 16, 576, 7168), Problem("gemm", 4000, 1336, 1808):
        launch(problem, sms=sms)
    assert all(launched.ctas <= sms for launched in fake.launches)
    assert counted() == {"embedded": 1, "generic": 1}


@pytest.mark.parametrize("op", OPS)
def test_tuning_keeps_the_fastest_and_frees_its_memory(fake, counted, op):
    config = find(UNSEEN._replace(op=op, n=1344, m_bucket=128))
    fastest = min((launched.cubin for launched in fake.launches), key=time_of)
    assert module_of(gemm_spec(config), HOPPER).cubin == fastest
    assert counted()["tuned"] == 1 and not fake.allocations and fake.peak_bytes < 512 << 20
    assert dg_aot.explain(100, 1344, 1808, op=op).config == config.name


@pytest.mark.parametrize("mode", ["", "tune"])
def test_a_server_tunes_only_as_it_starts_and_only_if_asked(fake, counted, monkeypatch, mode):
    monkeypatch.setenv("DG_AOT_ON_MISS", mode)
    monkeypatch.setattr(lookup, "_is_serving", True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(Shape, "signatures", lambda shape: [Signature(*shape[:3], 48)])
    census = Census("vLLM")
    for sizes in (7168, 2048), (1336, 1808):
        census.take_linear(Mock(shape=sizes, is_cuda=True))
    assert ("1 shapes are not tuned" in census.finish()) != bool(mode)
    assert counted()["embedded"] == counted()["tuned" if mode else "generic"] == 1
    fake.forget_launches()
    assert find(UNSEEN) and find(UNSEEN._replace(n=1344)) and not fake.launches
    assert counted()["generic"] == (1 if mode else 2)


def test_each_timed_call_follows_an_ordinary_kernel(fake):
    find(UNSEEN)
    *chains, alone = fake.graphs
    assert set(alone) == {("dg_aot_ordinary", False)}
    assert chains and all(
        chain == [alone[0], ("dg_aot_gemm", False)] * len(alone) for chain in chains
    )


def test_misses_become_a_table_with_their_winners(tmp_path, monkeypatch):
    winner = find(UNSEEN)
    monkeypatch.setenv("DG_AOT_ON_MISS", "generic")
    find(UNSEEN._replace(m_bucket=512))
    (table := tmp_path / "misses.toml").write_text(cli("shapes", "misses").stdout)
    tables = read_tables([table])
    assert tables.signatures() == [UNSEEN, UNSEEN._replace(m_bucket=512)]
    assert tables.tuned == [(device_at(0).gpu, {UNSEEN: winner})]


def test_one_call_tunes_every_step_of_its_bucket(fake, counted):
    steps = UNSEEN._replace(m_bucket=384).steps()
    find(steps[0])
    assert {launched.params.m for launched in fake.launches} == {288, 320, 384}
    fake.launches.clear()
    assert all(map(find, steps)) and not fake.launches and counted()["tuned"] == 1
    assert "m = [384]" in cli("shapes", "misses").stdout


def test_a_stored_result_for_a_bucket_serves_all_its_steps(counted):
    bucket, config = UNSEEN._replace(m_bucket=384), Config.parse("m128n128-w2-s5")
    store_result(Cache(), Result(Request(H100, bucket), config, 9.5))
    assert {find(step) for step in bucket.steps()} == {config}
    assert counted() == {"cached": 1}


def test_a_result_serves_only_its_own_gpu(counted):
    find(UNSEEN, 0), find(UNSEEN, 1)
    assert counted()["tuned"] == 2


def test_threads_that_miss_together_tune_once(counted):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(find, [UNSEEN] * 8))) == 1
    assert counted()["tuned"] == 1


def test_on_miss(monkeypatch, counted):
    monkeypatch.setenv("DG_AOT_ON_MISS", "error")
    find(IN_TABLE)
    with pytest.raises(dg_aot.MissError, match="n = 1336, k = 1808"):
        find(UNSEEN)
    monkeypatch.setenv("DG_AOT_ON_MISS", "generic")
    assert embedded_kernel(gemm_spec(find(UNSEEN)), HOPPER)
    assert counted() == {"embedded": 1, "generic": 1}


def test_with_no_memory_free_the_cost_model_picks(fake, counted, caplog):
    fake.free_bytes = 1 << 20
    find(UNSEEN)
    assert counted() == {"generic": 1} and "OUT_OF_MEMORY" in caplog.text


def test_with_no_compiler_a_generic_kernel_serves(monkeypatch, counted, caplog):
    monkeypatch.setenv("DG_AOT_NVRTC_PATH", "/nowhere")
    find(UNSEEN), find(UNSEEN._replace(n=8))
    assert counted() == {"generic": 2} and len(caplog.records) == 1


def test_an_unusable_cache_costs_one_warning(monkeypatch, counted, caplog):
    monkeypatch.setenv("DG_AOT_CACHE_DIR", "/dev/null/cache")
    find(UNSEEN)
    assert counted()["tuned"] == 1 and len(caplog.records) == 1


def test_a_capture_gets_a_generic_kernel_for_now(fake, counted):
    fake.is_capturing = True
    assert find_config(device_at(0), UNSEEN, 132, 0)[1] is False
    assert counted() == {"generic": 1} and not fake.peak_bytes
    fake.is_capturing = False
    find(UNSEEN)
    assert counted()["tuned"] == 1


def test_an_old_driver_needs_preload_before_a_capture(fake, monkeypatch):
    monkeypatch.setattr(driver.cuda, "CUDA_VERSION", 12090)
    fake.version, fake.is_capturing = 12020, True
    with pytest.raises(dg_aot.DriverError, match=r"dg_aot\.preload\(\)"):
        launch(IN_TABLE.typical_problem())
    fake.is_capturing = False
    dg_aot.preload()
    fake.is_capturing = True
    launch(IN_TABLE.typical_problem())
    assert len(fake.launches) == 1


def test_an_unsupported_gpu_or_driver_is_named(fake):
    with pytest.raises(dg_aot.DriverError, match=r"A100 with compute capability 8\.0.*Hopper"):
        find(IN_TABLE, 2)
    fake.version = 11080
    fake.forget()
    with pytest.raises(dg_aot.DriverError, match=r"CUDA 11\.8.*525"):
        find(IN_TABLE)


def test_few_groups_get_smaller_tiles(monkeypatch):
    monkeypatch.setenv("DG_AOT_ON_MISS", "generic")
    signature, device = Signature("batched", 512, 7168, 128), device_at(0)
    few, many = (find_config(device, signature, 132, 0, groups)[0] for groups in (1, 1024))
    assert few.tile_m * few.tile_n / few.split_k < many.tile_m * many.tile_n / many.split_k


def test_batch_invariance_never_splits_k(monkeypatch):
    narrow = Signature("gemm", 576, 7168, 16)
    assert find(narrow).split_k > 1
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    assert find(narrow).split_k == find(narrow._replace(n=584)).split_k == 1


RANK = """
import json, sys, time, dg_aot
from support import fake_driver
from dg_aot.cuda import driver
from dg_aot.matmul.problem import Signature
from dg_aot.tuning import lookup
fake_driver.FakeDriver()
if sys.argv[1:]:
    lookup.time_steps = lambda *_: (print("holding", flush=True), time.sleep(600))
config, _ = lookup.find_config(driver.device_at(0), Signature("gemm", 1336, 1808, 48), 132, 0)
print(json.dumps(dg_aot.stats() | {"config": config.name}))
"""


def start_rank(*arguments):
    command = [sys.executable, "-c", RANK, *arguments]
    return subprocess.Popen(command, cwd=PROJECT / "tests", stdout=subprocess.PIPE, text=True)


def reports_of(ranks):
    return [json.loads(rank.communicate(timeout=120)[0]) for rank in ranks]


@pytest.mark.slow
def test_sixteen_cold_ranks_compile_and_tune_once():
    reports = reports_of([start_rank() for _ in range(16)])
    assert len({report["config"] for report in reports}) == 1
    assert sum(report["tuned"] for report in reports) == 1
    assert sum(report["compiled"] > 0 for report in reports) == 1


@pytest.mark.slow
def test_ranks_go_on_when_the_one_that_tunes_is_killed():
    with start_rank("stall") as holder:
        assert holder.stdout.readline() == "holding\n"
        ranks = [start_rank() for _ in range(3)]
        os.kill(holder.pid, signal.SIGKILL)
    assert sorted(report["tuned"] for report in reports_of(ranks)) == [0, 0, 1]
