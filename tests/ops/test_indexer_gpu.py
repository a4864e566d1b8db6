"""The indexer in CUDA graphs."""

import pytest
import torch
from support import captured
from support.indexer_cases import assert_logits, decode, exact, exact_paged, prefill
from support.late_writer import assert_waits

import dg_aot
from dg_aot.compat import deep_gemm

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_the_gpu")]


def test_a_graph_follows_the_lengths():
    first, second = prefill(50, 3000), decode(6, 2, 3000)
    graph, results = captured(lambda: (dg_aot.mqa_logits(*first), dg_aot.paged_mqa_logits(*second)))
    for most in 3001, 1, 70:
        first[4].random_(most), second[3].random_(most), second[4].random_(len(second[1]))
        graph.replay()
        assert_logits(results[0], exact(*first))
        assert_logits(results[1], exact_paged(*second))


def test_prefill_behind_a_late_writer(monkeypatch):
    def inputs():
        q, k, *rest = prefill(32, 1024)
        return [q, *k, *rest]

    assert_waits(monkeypatch, inputs, lambda q, *t: dg_aot.mqa_logits(q, t[:2], *t[2:]))


def test_decode_behind_a_late_writer(monkeypatch):
    assert_waits(
        monkeypatch, lambda: decode(4, 1, 1024)[:-1], lambda *t: dg_aot.paged_mqa_logits(*t, 1024)
    )


def test_the_product_ahead_of_a_norm_behind_a_late_writer(monkeypatch):
    def call(a, b):
        d, squares = torch.empty(4, 16, 24), torch.empty(4, 16)
        deep_gemm.tf32_hc_prenorm_gemm(a, b, d, squares, 4)
        return d

    assert_waits(
        monkeypatch, lambda: [torch.randn(16, 4096).bfloat16(), torch.randn(24, 4096)], call
    )
