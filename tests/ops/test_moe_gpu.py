"""`moe` and `gated_gemm` in graphs, streams and memory, on a real GPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_close, captured, operand, product, same_bits
from support.late_writer import behind_late_writer
from support.moe_cases import assert_matches, exact, layer, small

import dg_aot
from dg_aot.cuda.driver import current_device
from dg_aot.matmul.launch import GemmLaunch
from dg_aot.matmul.sm90.config import Config
from dg_aot.matmul.sm90.space import generic_configs, suits
from dg_aot.ops.gated.trial import gated_trials
from dg_aot.ops.gemm.checks import GemmArguments, check_gemm

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_the_gpu")]


def test_gated_kernels_that_keep_k_whole_agree_to_the_bit():
    for trial in gated_trials(current_device()):
        configs = [c for c in generic_configs() if c.split_k == 1 and suits(c, trial.problem)]
        expected = trial.run(configs[0]) if configs else None  # row scales have no kernel for moe
        for config in configs[1:]:
            for sms in [*range(2, 12), None] if config.is_gated else [None]:
                assert same_bits(trial.run(config, sms), expected), (config, sms)


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("m128n48-w2-s8-k4-row", (None, None)),
        ("m128n64-w2-s7-k3", (128, 128)),
        ("m64n32-w1-s8-k8", (128, 128)),
    ],
)
def test_splits_of_k_add_up_the_same_in_every_row(name, block):
    """`moe` gives out its rows in no fixed order."""
    config = Config.parse(name)
    row, b = operand(1, 2048, block=(1, block[1])), operand(200, 2048, block=block)
    a = [tensor.repeat(300, 1) for tensor in row]
    out, device = torch.empty(300, 200), current_device()
    checked = check_gemm(GemmArguments("gemm", a, b, out, None, None))
    tensors = a[0], a[1], b[0], b[1], out
    launch = GemmLaunch(config, device, checked.layout, device.sms)
    launch.start(checked.layout, 0, *(tensor.data_ptr() for tensor in tensors))
    assert_close(out[:1], product(row, b))
    assert same_bits(out, out[:1].expand_as(out))


@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (16, 2), (100, 4), (8192, 5)])
def test_it_runs_only_our_kernels_and_keeps_no_memory(tokens, launches):
    operands = layer(tokens, 16, 2048, 768, top_k=8)
    out = dg_aot.moe(*operands)
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        dg_aot.moe(*operands, out=out)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert len(names) == launches and all(name.startswith("dg_aot") for name in names)
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("tokens", [1, 12, 300, 3000])
def test_a_graph_follows_the_routing(tokens):
    x, gate_up, down, index, weights = operands = layer(tokens, 20, top_k=6)
    graph, result = captured(lambda: dg_aot.moe(*operands))
    for low, high in (0, 20), (7, 8), (20, 30), (-5, 25):
        x.normal_(), index.random_(low, high), weights.uniform_()
        graph.replay()
        assert_matches(result, exact(x, gate_up, down, index, weights))


def test_many_tokens_stay_under_2_gb():
    x, gate_up, down, index, weights = operands = layer(70_001, 8, 7168, 256, top_k=8)
    out = torch.empty_like(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    dg_aot.moe(*operands, out=out)
    assert torch.cuda.max_memory_allocated() - before < 2e9
    some = slice(None, None, 250)
    assert_matches(out[some], exact(x[some], gate_up, down, index[some], weights[some]))


def test_experts_past_2_to_the_31():
    _, gate_up, down, *_ = layer(1, 1, 7168, 2048)
    stacks = [
        dg_aot.Quantized(*(torch.zeros(160, *t.shape[1:], dtype=t.dtype) for t in q))
        for q in (gate_up, down)
    ]
    for stack, last in zip(stacks, (gate_up, down), strict=True):
        stack.data[-1:], stack.scale[-1:] = last
    for tokens in 2, 40:
        x, weights = torch.randn(tokens, 7168).bfloat16(), torch.rand(tokens, 1)
        index = torch.full((tokens, 1), 159)
        expected = exact(x, gate_up, down, index * 0, weights)
        assert_matches(dg_aot.moe(x, *stacks, index, weights), expected)


@pytest.mark.parametrize("tokens", [1, 16, 200, 6000, "gated"])
def test_behind_a_kernel_that_signals_early_and_writes_late(monkeypatch, tokens):
    def version():
        if tokens == "gated":
            return [t.contiguous() for t in (*operand(3000, 512), *small(8192, 512))]
        x, gate_up, down, index, weights = layer(tokens, 8, 512, 256, top_k=4)
        return [x, *gate_up, *down, index, weights]

    def call(*tensors):
        if tokens == "gated":
            return dg_aot.dequantize(dg_aot.gated_gemm(tensors[:2], tensors[2:]), torch.bfloat16)
        return dg_aot.moe(tensors[0], tensors[1:3], tensors[3:5], *tensors[5:])

    versions = version(), version()
    expected = [call(*tensors) for tensors in versions]
    graph, results = behind_late_writer(monkeypatch, versions, call, 20)
    for _ in range(30):
        graph.replay()
        assert all(map(torch.equal, results, itertools.cycle(expected)))


@pytest.mark.parametrize("tokens", [3, 100])
def test_a_chain_of_layers_that_reuses_its_scratch(tokens):
    x, *rest = layer(tokens, 16, 2048, 768)

    def chain(wait):
        y = x
        for _ in range(6):
            y = dg_aot.moe(y, *rest, limit=1.0)
            wait()
        return y

    expected = chain(torch.cuda.synchronize)
    graph, result = captured(lambda: chain(lambda: None))
    for _ in range(100):
        graph.replay()
        assert same_bits(result, expected)


def test_threads_share_the_launches():
    _, gate_up, down, *_ = layer(1)
    inputs = [layer(tokens) for tokens in (2, 2, 30, 31, 31, 35)]
    calls = [(x, gate_up, down, index, weights) for x, _, _, index, weights in inputs]
    expected = [dg_aot.moe(*call) for call in calls]
    torch.cuda.synchronize()

    def work(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [dg_aot.moe(*call) for _ in range(100)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(6) as pool:
        for wanted, results in zip(expected, pool.map(work, calls), strict=True):
            assert all(same_bits(result, wanted) for result in results)


@pytest.mark.parametrize("sms", [1, 3, 100])
def test_a_limit_on_sms(sms):
    dg_aot.set_num_sms(sms)
    try:
        for tokens in 1, 9, 200:
            operands = layer(tokens, hidden=1040)
            assert_matches(dg_aot.moe(*operands), exact(*operands))
    finally:
        dg_aot.set_num_sms(None)


def test_unseen_shapes_are_tuned(monkeypatch):
    monkeypatch.setenv("DG_AOT_ON_MISS", "tune")
    before, operands = dg_aot.stats()["tuned"], layer(50, 6, 1168, 320)
    assert_matches(dg_aot.moe(*operands), exact(*operands))
    dg_aot.gated_gemm(operand(600, 1168), small(2304, 1168))
    assert dg_aot.stats()["tuned"] == before + 3
