"""Prepared weights, biases and the gates under torch.compile, torch.export and opcheck."""

import io
import math

import pytest
import torch
from support import float_cases, operand, same_bits, weight
from support.mx_cases import FORMATS, checkpoint
from torch._dynamo.testing import CompileCounterWithBackend

import dg_aot

each_format = pytest.mark.parametrize("format", FORMATS)
ops = torch.ops.dg_aot


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


FOR_FLOATS = {str(kind): kind for kind in (float_cases.NVFP4, float_cases.INT4)}


def stacks(format):
    if kind := FOR_FLOATS.get(format):
        return tuple(float_cases.weights(kind, 2, *shape)[0] for shape in ((192, 160), (160, 96)))
    return checkpoint(format, 2, 192, 160).prepared(), checkpoint(format, 2, 160, 96).prepared()


def every_operation(x, gate_up, down):
    x, operand = (x.half(), lambda t: t) if down.activations == "float" else (x, dg_aot.quantize)
    a, index = operand(x), (x[:, :2] > 0).long()
    experts = torch.zeros_like(index[:, 0])
    ends, heads = (experts + 1).sum().repeat(2), operand(torch.stack([x, -x]))
    bias = torch.ones(2, 160, device=x.device)
    gated = dg_aot.gated_gemm(a, gate_up[1], activation="situ")
    return (
        dg_aot.gemm(gated, down[1], bias=bias[0]),
        dg_aot.gemm(a, gate_up[0], out=x.new_ones(x.shape[0], 192), accumulate=True),
        dg_aot.batched_gemm(heads, gate_up),
        dg_aot.masked_gemm(heads, gate_up, ends, 4),
        dg_aot.grouped_gemm(a, gate_up, ends),
        dg_aot.contiguous_gemm(a, gate_up, experts, out=x.new_ones(x.shape[0], 192)),
        dg_aot.moe(x, gate_up, down, index, x[:, :2], activation="swiglu_oai", down_bias=bias),
        dg_aot.dequantize(down, torch.bfloat16),
    )


class Holder(torch.nn.Module):
    def __init__(self, gate_up, down):
        super().__init__()
        self.gate_up, self.down = gate_up, down

    def forward(self, x):
        return every_operation(x, self.gate_up, self.down)


class Taker(torch.nn.Module):
    def forward(self, x, gate_up, down):
        return every_operation(x, gate_up, down)


def assert_same(found, expected):
    assert all(same_bits(*pair) for pair in zip(found, expected, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("format", [*FORMATS, "nvfp4-g16"])
@pytest.mark.parametrize("place", ["closure", "attribute", "argument"])
def test_one_graph_serves_any_m_and_reloaded_weights(device, format, place):
    both, counter = stacks(format), CompileCounterWithBackend("aot_eager")
    function, rest = {
        "closure": (lambda x: every_operation(x, *both), ()),
        "attribute": (Holder(*both), ()),
        "argument": (every_operation, both),
    }[place]
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    compiled(torch.randn(7, 160), *rest)
    graphs = counter.frame_count
    for m in 5, 12, 70:
        x = torch.randn(m, 160)
        assert_same(compiled(x, *rest), every_operation(x, *both))
        other = stacks(format)[0]
        both[0].reload(*other.to_checkpoint(), other.global_scale)
    assert counter.frame_count == graphs


def test_other_weights_of_one_form_need_no_new_graph(device):
    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(5, 160)
    compiled = torch.compile(every_operation, backend=counter, fullgraph=True)
    for format, count in ("mxfp4", 1), ("mxfp4", 1), ("mxfp8", 2):
        both = stacks(format)
        assert_same(compiled(x, *both), every_operation(x, *both))
        assert counter.frame_count == count


@pytest.mark.slow
@pytest.mark.parametrize("format", [*FORMATS, "int4-g32"])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("place", ["attribute", "argument"])
def test_an_exported_program_can_be_saved(device, format, strict, place):
    both, x = stacks(format), torch.randn(5, 160)
    module, rest = (Holder(*both), ()) if place == "attribute" else (Taker(), both)
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, (x, *rest), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    loaded, x = torch.export.load(io.BytesIO(file.getvalue())).module(), torch.randn(9, 160)
    assert_same(loaded(x, *rest), every_operation(x, *both))
    if place == "attribute":  # export has taken the module's attributes apart
        assert same_bits(module.down.to_checkpoint()[0], both[1].to_checkpoint()[0])


def samples(format):
    (gate_up, down), a, heads = stacks(format), operand(128, 160), operand(2, 8, 160)
    one, both, form = gate_up[0], (gate_up.data, gate_up.scale), (format, 160)
    one, routing = (one.data, one.scale), (torch.ones(128, 2).int(), torch.rand(128, 2))
    plain_down, biases = weight(2, 160, 192), (torch.randn(2, 192), torch.randn(2, 160))
    gate = "swiglu_oai", 7.0, False
    second = down.data, down.scale
    return [
        (ops.gemm, *a, *one, None, torch.float16, *form),
        (ops.gemm_out, torch.zeros(128, 192), *a, *one, None, True, *form),
        (ops.batched_gemm, *heads, *both, *form),
        (ops.grouped_gemm, *a, *both, torch.tensor([5, 128]), *form),
        (ops.contiguous_gemm, *a, *both, torch.ones(128).int(), *form),
        (ops.masked_gemm_out, torch.zeros(2, 8, 192), *heads, *both, routing[0][0], 4, *form),
        (ops.gated_gemm, *a, *one, "relu2", math.inf, False, *form),
        (ops.dequantize, *both, torch.float16, *form),
        (ops.moe, *a, *both, *second, *routing, *gate, *biases, *form, format, 96),
        (ops.moe, *a, *both, *plain_down, *routing, "relu2", math.inf, True, None, None, *form),
        (ops.moe, *a, *weight(2, 192, 160), *weight(2, 160, 96), *routing, *gate, biases[0]),
        *(
            (ops.gated_gemm, *operand(5, 160, block=block), *operand(192, 160, block=block), *gate)
            for block in ((1, None), (1, 32))
        ),
    ]


@each_format
def test_opcheck(device, format, monkeypatch):
    # opcheck looks for mutated inputs with allclose, which torch lacks for FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda x, y, **k: allclose(x.double(), y.double(), **k))
    for op, *arguments in samples(format):
        assert set(torch.library.opcheck(op, tuple(arguments)).values()) == {"SUCCESS"}, op


def test_an_operator_refuses_tensors_that_are_not_what_it_is_told(device):
    a, b = operand(4, 160), checkpoint("mxfp4", 40, 160).prepared()
    shifted = torch.cat([b.data.flatten()[:8], b.data.flatten()])[8:].view_as(b.data)
    for data, form, message in [
        (b.data, ("int4", 160), "must be 'mxfp4' or 'mxfp8'"),
        (b.data, ("mxfp8", 160), "needs torch.float8_e4m3fn"),
        (b.data, ("mxfp4", 150), "a multiple of 32"),
        (b.data[:2], ("mxfp4", 160), r"needs \[3, 3, 544\]"),
        (b.data.transpose(0, 1), ("mxfp4", 160), "call .contiguous"),
        (shifted, ("mxfp4", 160), "aligned to 16 bytes"),
    ]:
        with pytest.raises(dg_aot.Error, match=message):
            ops.gemm(*a, data, b.scale, None, torch.bfloat16, *form)
