"""Entries that are not tuned yet, and `dg-aot tune`, on a stand-in for the driver."""

import json
import os
import signal
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support.fake_driver import FakeDriver, time_of

import dg_aot
from dg_aot import build
from dg_aot.cli.tune import tune
from dg_aot.compat.servers.startup import Census
from dg_aot.cuda.driver import device_at
from dg_aot.gpus import H100, HOPPER
from dg_aot.kernel.loading import embedded_kernel
from dg_aot.matmul.problem import Signature
from dg_aot.matmul.spec import gemm_spec
from dg_aot.tables import embedded
from dg_aot.tables.shapes import Shape, format_table
from dg_aot.tables.tuned import Tables, read_tables
from dg_aot.tuning import lookup, measure, whole_table
from dg_aot.tuning.results import Request
from dg_aot.tuning.selection import embedded_choice, generic_choice

DENSE = Shape("gemm", 512, 512, (8, 16))
EXPERTS = [Shape("moe", 1472, 2880, (32,), "", each) for each in ("mxfp4", "int4-bf16")]


@pytest.fixture(autouse=True)
def fake(monkeypatch):
    fake = FakeDriver(monkeypatch.setattr)
    yield fake
    fake.forget()


@pytest.fixture
def table(tmp_path):
    def write(*shapes):
        (tmp_path / "mine.toml").write_text(format_table(shapes))
        return [tmp_path / "mine.toml"]

    return write


def ship(monkeypatch, *shapes):
    """As if the wheel had only these shapes, with no tuning results."""
    picks = build._all_picks(Tables(list(shapes), [], is_shipped=True))
    index = json.loads(json.dumps(embedded.for_the_index(picks)))
    monkeypatch.setattr(embedded, "_tables", lambda: index)
    return picks


def test_a_shipped_entry_that_is_not_tuned_adds_no_kernel_and_changes_no_pick(monkeypatch):
    ((gpu, picks),) = ship(monkeypatch, DENSE, *EXPERTS).items()
    assert gpu is None and len(picks) == 8 and not any(picks.values())
    for request in (Request(H100, step) for step in picks):
        assert embedded_choice(request) == generic_choice(request)._replace(origin="embedded")
    assert all(build._all_picks(Tables([DENSE], []))[None].values())  # a user's own table


def test_a_server_counts_such_entries_and_tunes_them_only_if_asked(fake, monkeypatch):
    ship(monkeypatch, EXPERTS[1])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))

    def start(mode):
        monkeypatch.setenv("DG_AOT_ON_MISS", mode)
        monkeypatch.setattr(lookup, "_choices", {})
        fake.forget_launches()
        census = Census("vLLM")
        census._take("expert", Mock(is_cuda=True), EXPERTS[1])
        return "1 shapes are not tuned" in census.finish(), bool(fake.launches)

    outcomes = [start(mode) for mode in ("", "error", "tune", "")]
    assert outcomes == [(True, False), (True, False), (False, True), (False, False)]


@pytest.mark.parametrize("way", ["Ctrl-C", "SIGTERM", "--seconds"])
def test_tune_resumes_after_an_interruption(table, monkeypatch, capsys, way):
    real, calls, clock = measure.time_kernels, [], SimpleNamespace(monotonic=lambda: 2 * len(calls))
    monkeypatch.setattr("dg_aot.cli.tune.time", clock)

    def interrupted_once(*arguments):
        calls.append(arguments[2].m)
        if len(calls) == 2 and way != "--seconds":
            os.kill(os.getpid(), signal.SIGINT if way == "Ctrl-C" else signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(measure, "time_kernels", interrupted_once)
    paths, options = table(DENSE), {"quick": True, "embedded": True}
    if way == "--seconds":
        tune(paths, seconds=1, **options)
        assert "tuned 1 signatures, and kept 0; 1 are left" in capsys.readouterr().out
    else:
        with pytest.raises(KeyboardInterrupt):
            tune(paths, **options)
    tune(paths, **options)
    assert calls.count(8) == 1 and capsys.readouterr().out.endswith("1 signatures, and kept 1\n")
    assert len(read_tables(paths).tuned[0].configs) == 2


def test_a_file_of_another_gpu_is_refused(table, tmp_path):
    (out := tmp_path / "out.toml").write_text('version = 1\ngpu = "NVIDIA H20"\nsms = 78')
    with pytest.raises(dg_aot.TableError, match="--out"):
        tune(table(DENSE), out)


def test_a_quick_run_keeps_the_fastest_of_its_kernels_and_compiles_none(fake, table):
    paths, compiled = table(DENSE._replace(recipe="row"), *EXPERTS), dg_aot.stats()["compiled"]
    tune(paths, quick=True, embedded=True)
    tables = read_tables(paths)
    ((_, picks),) = tables.tuned
    assert set(picks) == set(tables.steps()) and dg_aot.stats()["compiled"] == compiled
    assert not fake.allocations
    fake.forget_launches()
    ((step, times),) = whole_table.time_buckets(
        device_at(0), tables.steps()[:1], measure.launch_for, is_quick=True, may_compile=False
    )
    fastest = min((launched.cubin for launched in fake.launches), key=time_of)
    winner = next(iter(times[step]))
    assert embedded_kernel(gemm_spec(winner), HOPPER).read() == fastest


def test_decoding_is_tuned_first_and_rare_sizes_last():
    known, new = (7168, 2048), (1344, 1808)
    ordered = [
        Signature("moe", *new, 64),
        Signature("gemm", *known, 512),
        Signature("gemm", *new, 8192),
        Signature("masked", *new, 8),
        Signature("moe", *new, 1280),
    ]
    assert whole_table.by_value(ordered[::-1], H100) == ordered
