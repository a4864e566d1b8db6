"""Whatever watches torch's operators sees ours: tracers, dispatch modes and autograd."""

import warnings

import pytest
import torch
from support import SQUARE, operand, same_bits, weight
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import dg_aot


def everything(x, weights):
    a, pair, b = (
        dg_aot.quantize(x),
        dg_aot.quantize(x.view(2, 4, 256)),
        dg_aot.quantize(weights, SQUARE),
    )
    counts, total = torch.full((2,), 4, device=x.device), torch.ones(8, 64, device=x.device)
    first = dg_aot.quantize(weights[0], SQUARE)
    dg_aot.gemm(a, first, out=total, accumulate=True)
    return (
        total,
        dg_aot.gemm(a, first),
        dg_aot.dequantize(dg_aot.silu_mul_quantize(x)),
        dg_aot.batched_gemm(pair, b),
        dg_aot.masked_gemm(pair, b, counts, 4),
        dg_aot.grouped_gemm(a, b, counts.cumsum(0)),
        dg_aot.contiguous_gemm(a, b, counts.new_ones(8)),
    )


def inputs():
    return torch.randn(8, 256), torch.randn(2, 64, 256)


def jit_trace(function, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(function, arguments, check_trace=False)


@pytest.mark.parametrize(
    "trace",
    [
        make_fx(everything),
        make_fx(everything, tracing_mode="fake"),
        make_fx(everything, tracing_mode="symbolic"),
        make_fx(everything, pre_dispatch=True),
        lambda *arguments: jit_trace(everything, *arguments),
    ],
    ids=["real", "fake", "symbolic", "pre_dispatch", "jit"],
)
def test_a_trace_records_the_operators(device, trace):
    traced, others = trace(*inputs()), inputs()
    assert "contiguous_gemm" in traced.code and "gemm_out" in traced.code
    assert all(map(same_bits, traced(*others), everything(*others)))


def test_a_dispatch_mode_sees_each_call_once(device):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            seen.append(str(function))
            return function(*arguments, **options or {})

    seen, x, b = [], torch.randn(4, 128), weight(64, 128)
    with Watcher():
        result = dg_aot.gemm(dg_aot.quantize(x), b)
        with pytest.raises(dg_aot.InputTypeError, match="x is a list"):
            dg_aot.quantize([1.0])
    assert seen == ["dg_aot.quantize.default", "dg_aot.gemm.default"]
    assert same_bits(result, dg_aot.gemm(dg_aot.quantize(x), b))


@pytest.mark.parametrize("op", ["gemm", "batched_gemm", "grouped_gemm", "operator"])
def test_autograd_notices_a_write_to_a_saved_tensor(device, op):
    out, factor = torch.ones(1, 4, 64), torch.ones((), requires_grad=True)
    a, b = operand(1, 4, 128), weight(1, 64, 128)
    rows, matrix = [t[0] for t in a], [t[0] for t in b]
    write = {
        "gemm": lambda: dg_aot.gemm(a, matrix, out=out),
        "batched_gemm": lambda: dg_aot.batched_gemm(a, b, out=out),
        "grouped_gemm": lambda: dg_aot.grouped_gemm(rows, b, torch.tensor([4]), out=out[0]),
        "operator": lambda: torch.ops.dg_aot.gemm_out(out, *a, *matrix, None, False),
    }[op]
    for _ in range(2):  # the second call is a prepared one
        loss = (out * factor).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_tensor_from_inference_mode_can_be_written(device):
    a, b = operand(4, 128), weight(64, 128)
    with torch.inference_mode():
        out = dg_aot.gemm(a, b, out=torch.empty(4, 64))
    assert same_bits(out, dg_aot.gemm(a, b, out_dtype=torch.float32))
