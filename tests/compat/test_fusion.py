"""The pass that joins our operators and an MLP's SiLU, on the graphs that Inductor is given."""

import pytest
import torch
from support import error, weight, widened
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch.nn.functional import gelu, silu

import dg_aot
from dg_aot.compat.servers.fusion import fuse
from dg_aot.dispatch.operators import operators


def plain(wide):
    return silu(wide[..., :128]) * wide[..., 128:], None


@pytest.fixture(params=[None, select_decomp_table], ids=["whole", "decomposed"])
def fused(request):
    """Checks the result, and returns the operators that are left."""

    def run(gate, bias=None):
        called, gate_up = [], weight(256, 128)

        def mlp(x):
            wide = dg_aot.gemm(dg_aot.quantize(x), gate_up, bias=bias)
            values, other = gate(wide)
            return dg_aot.quantize(values), other

        def compiler(module, inputs):
            (gemm,) = module.graph.find_nodes(op="call_function", target=operators.gemm.default)
            gemm.append(a := gemm.args[0])  # out of order, as vLLM's fusions leave a graph
            fuse(module.graph)
            gemm.prepend(a)
            module.graph.eliminate_dead_code()
            module.recompile()
            names = [str(node.target).split(".") for node in module.graph.nodes]
            called.extend(name[1] for name in names if name[0] == "dg_aot")
            return module

        torch.compiler.reset()
        backend = aot_autograd(fw_compiler=compiler, decompositions=request.param)
        x = torch.randn(9, 128).bfloat16() / 16
        torch._dynamo.mark_dynamic(x, 0)
        result, other = torch.compile(mlp, backend=backend, fullgraph=True)(x)
        expected, expected_other = mlp(x)
        assert error(widened(result), widened(expected)) < 0.025
        assert other is None or torch.equal(other, expected_other)
        return called

    return run


def through_the_pass(function):
    """The compiled function, and a list that gets the nodes of our operators."""
    nodes = []

    class Pass(CustomGraphPass):
        def __call__(self, graph):
            fuse(graph)
            graph.eliminate_dead_code()
            nodes.extend(node for node in graph.nodes if str(node.target).startswith("dg_aot."))

        def uuid(self):
            return None

    torch.compiler.reset()
    options = {"post_grad_custom_post_pass": Pass()}
    return torch.compile(function, fullgraph=True, dynamic=True, options=options), nodes


def test_an_mlp_becomes_a_gated_gemm(fused):
    assert fused(plain) == ["quantize", "gated_gemm"]


def test_a_gemm_with_a_bias_or_another_reader_stays(fused):
    apart = ["linear", "silu_mul_quantize"]
    assert fused(plain, bias=torch.randn(256)) == apart
    assert fused(lambda wide: (plain(wide)[0], wide + 1)) == apart
    assert fused(lambda wide: (plain(wide)[0], wide)) == apart


@pytest.mark.parametrize(
    "gate",
    [
        lambda wide: silu(wide[..., 128:]) * wide[..., :128],
        lambda wide: gelu(wide[..., :128]) * wide[..., 128:],
        lambda wide: silu(wide[..., :64]) * wide[..., 64:128],
        lambda wide: silu(wide[..., ::2]) * wide[..., 1::2],
        lambda wide: silu(wide[..., :128].clamp(max=1)) * wide[..., 128:],
        lambda wide: silu(wide[..., :128]) * (wide + 1)[..., 128:],
    ],
)
def test_any_other_gate_stays(fused, gate):
    assert fused(lambda wide: (gate(wide), None)) == ["linear", "quantize"]


@pytest.mark.parametrize(
    ("block", "is_shared", "joined"),
    [((128, 128), False, True), ((128, 128), True, False), ((32, 32), False, False)],
)
def test_a_gemm_takes_in_the_quantize_that_only_it_reads(device, block, is_shared, joined):
    b, bias = dg_aot.quantize(torch.randn(64, 256), block), torch.randn(64)

    def layer(x):
        a = dg_aot.quantize(x * 3, (1, block[1]), pow2_scales=True)
        return dg_aot.gemm(a, b, bias=bias, out_dtype=torch.float16), a.scale if is_shared else x

    compiled, nodes = through_the_pass(layer)
    for tokens in 7, 7, 33, 1:
        x = torch.randn(256, tokens).half().T
        assert all(map(torch.equal, compiled(x), layer(x)))
    assert (operators.linear.default in [node.target for node in nodes]) == joined


@pytest.mark.slow
@pytest.mark.parametrize("block", [(128, 128), (32, 32), (1, None)], ids=str)
@pytest.mark.parametrize("keeps_floats", [False, True])
def test_a_norm_takes_in_the_quantize_behind_it(device, block, keeps_floats):
    b, norm_weight = dg_aot.quantize(torch.randn(64, 256), block), torch.randn(256)

    def layer(x, residual):
        normed = dg_aot.rms_norm_quantize(x, norm_weight, 1e-6, residual=residual, block=None)
        a = dg_aot.quantize(normed.floats, (1, block[1]), pow2_scales=True)
        return dg_aot.gemm(a, b), normed.residual, normed.floats if keeps_floats else x

    compiled, nodes = through_the_pass(layer)
    for tokens in 7, 33:
        operands = torch.randn(2, tokens, 256).bfloat16().unbind()
        assert all(map(torch.equal, compiled(*operands), layer(*operands)))
    norm, gemm = nodes
    assert norm.args[4] is gemm.args[2] and norm.args[-1] == keeps_floats
