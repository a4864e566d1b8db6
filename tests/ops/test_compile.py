import ast
import io
from pathlib import Path

import pytest
import torch
from support import SQUARE, assert_passes_opcheck, operand, same_bits, weight

import dg_aot
from dg_aot.compat import deep_gemm

ops = torch.ops.dg_aot


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def other_options():
    """Those that no sample of test_contract.py has."""
    a, b = operand(128, 256), weight(72, 256)
    layer = *weight(2, 64, 256), *weight(2, 256, 32), torch.ones(128, 2).int(), torch.rand(128, 2)
    return {
        "gated_gemm": (*a, *b, "gelu_tanh", 7.0, True),
        "moe_out": (torch.zeros(128, 256), *a, *layer, "silu", 7.0, False),
        "quantize": (torch.randn(3, 5, 200), 1, False),
        "silu_mul_quantize": (torch.randn(5, 512), True),
        "dequantize": (*b, torch.bfloat16),
        "gemm": (*a, *b, torch.randn(72), torch.float16),
        "gemm_out": (torch.zeros(128, 72), *a, *b, None, True),
    }


@pytest.mark.parametrize("name", other_options())
def test_opcheck_with_other_options(device, name):
    assert_passes_opcheck(getattr(ops, name), other_options()[name])


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = dg_aot.nn.Linear.from_float(torch.nn.Linear(256, 256))
        self.experts = dg_aot.nn.Experts.from_float(
            torch.randn(4, 256, 256), torch.randn(4, 256, 128)
        )
        self.weights = torch.nn.Parameter(torch.randn(2, 64, 256), requires_grad=False)

    def forward(self, x, chosen):
        b = dg_aot.quantize(self.weights, SQUARE)
        a, pair = dg_aot.quantize(x), dg_aot.quantize(torch.stack([x, -x]))
        counts = torch.full((2,), x.shape[0], device=x.device)
        total = torch.ones(x.shape[0], 64, device=x.device)
        dg_aot.gemm(a, dg_aot.quantize(self.weights[0], SQUARE), out=total, accumulate=True)
        return (
            self.linear(x),
            total,
            dg_aot.dequantize(a, torch.float16),
            dg_aot.dequantize(dg_aot.gated_gemm(a, (b.data[0], b.scale[0]), limit=9.0)),
            dg_aot.batched_gemm(pair, b),
            dg_aot.masked_gemm(pair, b, counts, x.shape[0]),
            dg_aot.grouped_gemm(a, b, counts),
            dg_aot.contiguous_gemm(a, b, torch.ones_like(chosen[:, 0])),
            self.experts(x, chosen, torch.ones_like(chosen, dtype=x.dtype)),
        )


def inputs(rows):
    return torch.randn(rows, 256), torch.randint(0, 4, (rows, 2))


def check(model, traced, rows):
    arguments = inputs(rows)
    for result, expected in zip(traced(*arguments), model(*arguments), strict=True):
        assert same_bits(result, expected)


@pytest.mark.slow
def test_compile_with_dynamic_shapes(device):
    model = Everything()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    check(model, compiled, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (8, 33, 130):
            check(model, compiled, rows)


@pytest.mark.gpu
def test_compile_into_cuda_graphs():
    with torch.device("cuda"), torch.no_grad():
        model = Everything()
        compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
        for _ in range(4):
            check(model, compiled, 16)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    model, rows, file = Everything(), torch.export.Dim("rows", min=2, max=4096), io.BytesIO()
    program = torch.export.export(model, inputs(6), dynamic_shapes=[{0: rows}] * 2, strict=strict)
    torch.export.save(program, file)
    check(model, torch.export.load(file).module(), 19)


def test_traced_code_gives_isinstance_no_union():
    """Before 2.10, torch.compile cannot trace `A | B` on types."""
    package = Path(dg_aot.__file__).parent
    layers = [path for path in package.glob("nn/*.py") if b"def forward" in path.read_bytes()]
    unions = [
        f"{path.name}:{node.lineno}"
        for path in (*package.glob("ops/*.py"), *package.glob("compat/**/*.py"), *layers)
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("isinstance", "issubclass")
        and any(isinstance(part, ast.BitOr) for part in ast.walk(node.args[1]))
    ]
    assert not unions


def test_the_stand_in_compiles_whole():
    def layer(x, w, routing, counts):
        a, b = deep_gemm.per_token_cast_to_fp8(x, True), deep_gemm.per_block_cast_to_fp8(w)
        a = a[0], deep_gemm.get_mn_major_tma_aligned_tensor(a[1])
        heads, experts = (a[0][None], a[1][None]), (b[0][None], b[1][None])
        d = [torch.zeros(128, 64) for _ in range(4)]
        deep_gemm.fp8_gemm_nt(a, b, d[0], d[0] + 1, recipe=[1, 128, 128], alpha=0.5)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, experts, d[1], routing)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, experts, d[2], counts, use_psum_layout=True)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(heads, experts, d[3][None], counts, 8)
        return torch.stack(d)

    given = torch.randn(128, 256), torch.randn(64, 256), torch.zeros(128).int(), torch.tensor([9])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(*given), layer(*given))


def test_bad_operands_raise_when_compiled():
    compiled = torch.compile(dg_aot.gemm, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="K is 128 in one and 256"):
        compiled(operand(4, 128), weight(8, 256))
