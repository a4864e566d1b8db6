"""What a backward pass launches, behind a late writer."""

import pytest
import torch
from late_writer import assert_waits
from test_gpu_runtime import on_the_gpu  # noqa: F401

import dg_aot
from dg_aot.families.gate import SILU
from dg_aot.ops.training import both_ways, gate_gradient

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("is_grouped", [False, True])
def test_weight_gradients(monkeypatch, is_grouped):
    def inputs():
        pairs = (dg_aot.quantize(torch.randn(rows, 1024)) for rows in (256, 512))
        return [*(t.contiguous() for q in pairs for t in q), torch.randint(1025, [4]).sort().values]

    def call(*tensors):
        a, b, ends = tensors[:2], tensors[2:4], tensors[4]
        return dg_aot.k_grouped_gemm(a, b, ends) if is_grouped else dg_aot.gemm(a, b)

    assert_waits(monkeypatch, inputs, call)


def test_quantising_both_ways(monkeypatch):
    assert_waits(
        monkeypatch,
        lambda: [torch.randn(64, 512), torch.randint(64, [256])],
        lambda x, index: both_ways(x, index, (1, 128), False, True)[1].data.view(torch.uint8),
    )


def test_the_gate_s_gradient(monkeypatch):
    def inputs():
        rows = (torch.randn(64, cols).bfloat16() for cols in (512, 256))
        return [*rows, torch.rand(64), torch.randint(64, [2])]

    assert_waits(monkeypatch, inputs, lambda *t: gate_gradient(*t[:3], t[3][0], SILU)[0])
