"""The benchmarks: their stored results and tables, and each suite's code on a small case.

Without a GPU, stand-ins replace torch's graphs and events. That runs every call and every check of
a result, but measures nothing.
"""

import contextlib
import itertools
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import PROJECT

import dg_aot

sys.path.append(str(PROJECT))
from benchmarks import (
    docs,
    four_bit,
    four_bit_models,
    gemm,
    host,
    lora,
    moe,
    moe_layers,
    operands,
    records,
    runner,
    timing,
)
from benchmarks import training as training_suites
from benchmarks.__main__ import main
from benchmarks.records import Results, Row
from benchmarks.suite import Options, WrongResultError
from benchmarks.tables import TABLES

STORED = records.load(docs.STORED)
ALONE = Options(peers=False)
FOUR_BIT_MODELS = (
    four_bit_models.Model("with biases", 10, 10, 2, 160, 96, 1.5, is_gpt_oss=True),
    four_bit_models.Model("split", 20, 8, 4, 128, 128, 1.5),
    four_bit_models.Model("INT4", 10, 10, 2, 128, 96, None, False, "int4", 32, "float"),
    four_bit_models.Model("W4A8", 10, 10, 2, 128, 96, None, False, "int4"),
    four_bit_models.Model("NVFP4", 10, 10, 2, 128, 96, 1.5, False, "nvfp4", 16, "float"),
)
SMALL_CASES = {
    "gemm.decode": (4, 128, 256),
    "gemm.contiguous": (2, 40, 128, 128),
    "gemm.masked": (2, 20, 128, 128),
    "gemm.sweep": (128, 128),
    "moe.even": ("small", 1),
    "moe.skewed": ("small", 5),
    "moe.gated": (3,),
    "four-bit.even": ("with biases", 1),
    "four-bit.skewed": ("split", 5),
    "four-bit.bf16": ("INT4", 1),
    "four-bit.bf16-skewed": ("NVFP4", 5),
    "four-bit.w4a8": ("W4A8", 5),
    "four-bit.int4": (128, 256, 3),
    "four-bit.mxfp8": (128, 256, 3),
    "recipes.decode": (2, 128, 128),
    "indexer.prefill": (5, 70, 16),
    "indexer.paged": (2, 128, 16),
    "indexer.ragged-paged": (3, 192, 16, 2),
    "indexer.prenorm": (70, 512),
    "norm.decode": (256, 3),
    "route.decode": ("gpt-oss-120b", 2),
    "route.prefill": ("GLM-4.6", 3),
    "training.wgrad": (128, 64, 256),
    "training.k-grouped": (2, 128, 64, 256),
    "training.lora": ("a small model", "FP32", 128, 256),
    "training.layers": ("a projection", 128, 128),
    "host.calls": ("calls",),
    "host.linear": ("linear layer",),
}


def stand_in_for_cuda(monkeypatch):
    """A graph takes less time than the one captured before, so every net time is positive."""
    delays = itertools.count(1000, -1)

    def nothing(*_, **__):
        pass

    def event(**_):
        delay = next(delays)
        return SimpleNamespace(record=nothing, elapsed_time=lambda _: delay)

    graph = SimpleNamespace(capture_begin=nothing, capture_end=nothing, replay=nothing)
    for name, value in {
        "Event": event,
        "CUDAGraph": lambda: graph,
        "stream": lambda _: contextlib.nullcontext(),
        "synchronize": nothing,
        "get_device_name": lambda: "CPU",
        "get_device_properties": lambda: SimpleNamespace(multi_processor_count=132),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(timing, "_stream", nothing)
    monkeypatch.setattr(timing, "_larger_than_l2", lambda: torch.zeros(1))
    monkeypatch.setattr(timing, "_activations", lambda: torch.zeros(1))
    monkeypatch.setattr(timing, "_ordinary_kernels", lambda n: timing.Chain(nothing, n))
    monkeypatch.setattr(timing.time, "sleep", nothing)
    monkeypatch.setattr(timing, "_BURSTS", 1)
    monkeypatch.setattr(timing, "_BURST_CALLS", 2)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def small(request, monkeypatch):
    if request.param != operands.DEVICE:
        pytest.skip("the benchmarks run on the GPU where there is one")
    if "lora" in request.node.name:  # transformers reads torch.cuda's classes as it is imported
        pytest.importorskip("peft")
    if request.param == "cpu":
        stand_in_for_cuda(monkeypatch)
    monkeypatch.setattr(operands, "ROTATION_BYTES", 1 << 15)
    monkeypatch.setattr(gemm, "SWEPT_MS", [1, 8, 9])
    monkeypatch.setitem(moe._BY_NAME, "small", moe_layers.Model("small", 10, 128, 128, top_k=2))
    for model in FOUR_BIT_MODELS:
        monkeypatch.setitem(four_bit._BY_NAME, model.name, model)
    monkeypatch.setattr(moe, "_MLP", (256, 128))
    monkeypatch.setattr(training_suites, "TOKENS", 128)
    monkeypatch.setattr(lora, "TOKENS", 32)
    for name, value in {"_WIDTH": 128, "_MOST_ROWS": 32, "_NEW_ROW_COUNTS": 3}.items():
        monkeypatch.setattr(host, name, value)


def measure(name):
    return list(runner.plan([name], ALONE)[name].measure(SMALL_CASES[name], ALONE))


@pytest.mark.parametrize("name", SMALL_CASES)
def test_a_suite_checks_and_times_dg_aot_alone(small, name):
    contenders = {contender for row in measure(name) for contender in row.values}
    others = {contender for contender in contenders if not contender.startswith("dg_aot")}
    assert contenders - others
    assert others <= {"torch", "two calls"}


def test_a_wrong_result_is_not_timed(small, monkeypatch):
    right = dg_aot.gemm
    monkeypatch.setattr(dg_aot, "gemm", lambda *a, **k: right(*a, **k).mul_(1.01))
    with pytest.raises(WrongResultError, match="dg_aot has a relative error"):
        measure("gemm.decode")


def test_a_row_outlives_a_contender_that_is_wrong_or_raises(small, monkeypatch):
    def zeros(x, chain):
        return lambda place: torch.zeros_like(x)

    peers = {"Humming wrong": zeros, "Humming broken": None}
    monkeypatch.setattr(four_bit, "_peers", lambda *_: peers)
    monkeypatch.setattr(Options, "has_peer", lambda *_: True)
    rows = four_bit.SUITES["even"].measure(("split", 1), Options())
    row = next(rows)
    assert list(row.values) == list(row.errors) == ["dg_aot"] and 0 < row.errors["dg_aot"] < 0.07
    with pytest.raises(RuntimeError, match="no time for Humming wrong; Humming broken"):
        next(rows)


def test_the_four_bit_reference_reads_the_low_nibble_first():
    with torch.device(operands.DEVICE):
        data = torch.zeros(1, 1, 32, dtype=torch.uint8)
        data[0, 0, 0], data[0, 0, 16] = 0xF1, 0x05
        stack = four_bit_models.Stack(data, torch.tensor([[[128, 126]]]).byte(), None)
        weights = stack.multiply(torch.eye(64).double(), 0)[:, 0]
    assert weights[[0, 1, 32, 33]].tolist() == [1, -12, 1.5, 0]


@pytest.mark.parametrize("model", four_bit_models.MODELS, ids=lambda model: model.name)
def test_calls_for_one_token_share_no_expert_of_this_rank(model):
    index = torch.cat([index for index, _ in four_bit_models.routings(model, 1, False)])
    own = index[index < model.own_experts]
    assert index.shape == (24, model.top_k)
    assert len(own.unique()) == len(own) == (24 if "EP" in model.name else index.numel())


def test_a_run_stores_its_rows_and_outlives_a_failed_case(small, monkeypatch, tmp_path, capsys):
    def measure(case, options):
        yield Row(case, {"dg_aot": 6 / case[0]})

    suite = replace(gemm.SUITES["decode"], cases=[(2,), (0,), (3,)], measure=measure)
    monkeypatch.setitem(gemm.SUITES, "decode", suite)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert main(["gemm.decode", "--no-peers", "--out", str(tmp_path)]) == 1
    (stored,) = records.load(tmp_path).values()
    assert stored.rows == [Row((2,), {"dg_aot": 3}), Row((3,), {"dg_aot": 2})]
    assert stored.versions == {"torch": torch.__version__, "dg_aot": dg_aot.__version__}
    printed = capsys.readouterr()
    assert "gemm.decode 3: dg_aot 2 µs" in printed.out
    assert "gemm.decode 0 failed" in printed.err


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_stored_results(page):
    text = page.read_text("utf-8")
    assert docs.with_tables(text, STORED) == text, "run `python -m benchmarks docs`"
    written_by_hand = docs.MARKED.sub("", text)
    assert not re.findall(r"^\|.*\d(?:×\W|\s(?:µs|ms|s)\b).*", written_by_hand, re.MULTILINE)


def test_every_table_is_shown_and_every_stored_suite_can_be_run():
    text = "".join(page.read_text("utf-8") for page in docs.PAGES)
    assert {match[2] for match in docs.MARKED.finditer(text)} == set(TABLES)
    assert set(STORED) <= set(runner.plan(runner.OPERATIONS, Options()))


def test_a_suite_is_summed_up_by_its_geometric_mean_and_its_worst_row():
    rows = [Row((1,), ratios={"speed": 1}), Row((2,), ratios={"speed": 4})]
    assert (records.mean(rows), records.worst(rows)) == pytest.approx((2, 1))


def test_compare_gives_ratios_by_row_and_by_suite(tmp_path, capsys):
    for folder, times in {"before": (10, 20, 5), "after": (20, 10.2)}.items():
        rows = [Row((m,), {"dg_aot": time, "peer": 1}) for m, time in enumerate(times)]
        records.save(tmp_path / folder, "gemm.decode", Results("H100", {}, rows))
    assert main(["compare", str(tmp_path / "before"), str(tmp_path / "after")]) == 0
    printed = capsys.readouterr().out
    assert "| gemm.decode | 1 | dg_aot | 20 | 10.2 | 0.510 |" in printed
    assert "| gemm.decode | dg_aot | 2 | 1.010 | 2.000 | within 2% |" in printed
    assert "before holds, and that are left out: 1" in printed
    assert "peer" not in printed


def test_cases_are_chosen_by_suite_pattern_and_quick(capsys):
    main(["gemm.decode", "moe.even", "--list", "--quick", "--only", " 576 |V3.* 16$"])
    assert capsys.readouterr().out.splitlines() == [
        *(f"gemm.decode {m} 576 7168" for m in (1, 16, 128)),
        "moe.even DeepSeek-V3, TP 8 16",
    ]


def test_other_numbers_of_tokens_can_be_asked_for(capsys):
    main(["four-bit.even", "--list", "--tokens", "4,300", "--only", "oss"])
    assert capsys.readouterr().out.splitlines() == [
        f"four-bit.even gpt-oss-120b {tokens}" for tokens in (4, 300)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gem"], "none of gemm, moe"),
        (["gemm.small"], "only decode, mid"),
        (["gemm", "--only", "("], "no regular expression"),
        (["gemm", "--only", "nothing"], "leave no case"),
        (["moe", "--tokens", "0"], "positive numbers"),
        (["compare", "one"], "compare BEFORE AFTER"),
        (["compare", "one", "two"], "hold no time of dg_aot"),
    ],
)
def test_a_wrong_command_line_is_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
