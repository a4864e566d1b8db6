"""The indexer in CUDA graphs."""

import pytest
import torch
from indexer_cases import assert_logits, decode, exact, exact_paged, prefill
from support import PROJECT, same_bits
from test_gpu_runtime import captured, on_the_gpu  # noqa: F401

import dg_aot
from dg_aot.compat import deep_gemm
from dg_aot.cuda import launch

pytestmark = pytest.mark.gpu


def test_a_graph_follows_the_lengths():
    first, second = prefill(50, 3000), decode(6, 2, 3000)
    graph, results = captured(lambda: (dg_aot.mqa_logits(*first), dg_aot.paged_mqa_logits(*second)))
    for most in 3001, 1, 70:
        first[4].random_(most), second[3].random_(most), second[4].random_(len(second[1]))
        graph.replay()
        assert_logits(results[0], exact(*first))
        assert_logits(results[1], exact_paged(*second))


def _prefill():
    q, k, *rest = prefill(32, 1024)
    return [q, *k, *rest], lambda q, data, scale, *rest: dg_aot.mqa_logits(q, (data, scale), *rest)


def _decode():
    return decode(4, 1, 1024)[:-1], lambda *tensors: dg_aot.paged_mqa_logits(*tensors, 1024)


def _prenorm():
    def call(a, b):
        d, squares = torch.empty(4, 16, 24), torch.empty(4, 16)
        deep_gemm.tf32_hc_prenorm_gemm(a, b, d, squares, 4)
        return d

    return [torch.randn(16, 4096).bfloat16(), torch.randn(24, 4096)], call


@pytest.mark.parametrize("make", [_prefill, _decode, _prenorm])
def test_behind_a_kernel_that_writes_late(monkeypatch, make):
    monkeypatch.setattr(launch, "_is_captured_behind_others", lambda stream: False)
    versions, (call, _) = zip(make(), make(), strict=True)
    expected = torch.stack([call(*tensors) for tensors in versions] * 10)
    sources = [torch.cat([t.flatten().view(torch.uint8) for t in each]) for each in versions]
    live = torch.zeros_like(sources[0])
    pieces = live.split([tensor.nbytes for tensor in versions[0]])
    views = [p.view(t.dtype).view(t.shape) for p, t in zip(pieces, versions[0], strict=True)]
    writer = dg_aot.KernelBuilder(PROJECT / "tests/late_writer.cu", "copy_late").build()

    def step(turn):
        writer.launch([live, sources[turn % 2], len(live) // 16], 16, 256)
        return call(*views)

    graph, results = captured(lambda: [step(turn) for turn in range(20)])
    for _ in range(40):
        graph.replay()
        assert same_bits(torch.stack(results), expected)
