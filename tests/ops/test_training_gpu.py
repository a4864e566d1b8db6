"""What a backward pass launches: every kernel, and behind a late writer."""

import itertools

import pytest
import torch
from support import assert_close, columns, product, same_bits
from support.late_writer import assert_waits

import dg_aot
from dg_aot.dispatch.prepared import calls
from dg_aot.formats import SILU
from dg_aot.kernel import sm_limit
from dg_aot.ops.gated.op import gate_gradient
from dg_aot.ops.quantize.op import both_ways, transpose
from dg_aot.ops.wgrad import spec

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_the_gpu")]


@pytest.mark.parametrize("is_grouped", [False, True])
def test_weight_gradients(monkeypatch, is_grouped):
    def inputs():
        pairs = (dg_aot.quantize(torch.randn(rows, 1024)) for rows in (256, 512))
        return [*(t.contiguous() for q in pairs for t in q), torch.randint(1025, [4]).sort().values]

    def call(*tensors):
        a, b, ends = tensors[:2], tensors[2:4], tensors[4]
        return dg_aot.k_grouped_gemm(a, b, ends) if is_grouped else dg_aot.gemm(a, b)

    assert_waits(monkeypatch, inputs, call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("m", "n"), [(300, 520), (712, 392), (517, 264)])
def test_no_kernel_subtile_or_order_of_scales_changes_a_bit(monkeypatch, m, n, dtype):
    a, b, old = columns(m, 4200), columns(n, 4200), torch.randn(m, n).to(dtype)
    by_rows = a, (b.data, b.scale.contiguous())
    first = dg_aot.gemm(a, b, out=old.clone(), accumulate=True)
    assert_close(first, product(a, b) + old)
    new = dg_aot.gemm(a, b, out_dtype=dtype)
    for config, sms in itertools.product(spec.CONFIGS.values(), (2, 6, 8, 10, 16, 132)):
        monkeypatch.setattr(spec, "config_for", lambda *_, config=config: config)
        monkeypatch.setattr(sm_limit, "limit", sms)
        calls.forget_all()
        for pair in (a, b), by_rows:
            assert same_bits(dg_aot.gemm(*pair, out=old.clone(), accumulate=True), first)
            assert same_bits(dg_aot.gemm(*pair, out_dtype=dtype), new)


def test_quantising_both_ways(monkeypatch):
    assert_waits(
        monkeypatch,
        lambda: [torch.randn(64, 512), torch.randint(64, [256])],
        lambda x, index: both_ways(x, index, (1, 128), False, True)[1].data.view(torch.uint8),
    )


def test_transposing(monkeypatch):
    assert_waits(
        monkeypatch,
        lambda: [dg_aot.quantize(torch.randn(300, 512)).data],
        lambda data: transpose(data).view(torch.uint8),
    )


def test_the_gate_s_gradient(monkeypatch):
    def inputs():
        rows = (torch.randn(64, cols).bfloat16() for cols in (512, 256))
        return [*rows, torch.rand(64), torch.randint(64, [2])]

    assert_waits(monkeypatch, inputs, lambda *t: gate_gradient(*t[:3], t[3][0], SILU)[0])
