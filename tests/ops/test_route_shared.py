"""The columns that `route` appends for shared experts, and `moe` with such experts."""

import math
from types import SimpleNamespace

import pytest
import torch
from support import FP8, SQUARE, error, widened
from support.late_writer import assert_waits
from support.routers import BF16, FP16, FP32, SIGMOID, TYPES, all_same, on_a_grid, operands

import dg_aot
from dg_aot import route
from dg_aot.ops.moe.params import DownParams, UpParams


@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_shared_experts_follow_the_chosen_ones_which_stay_as_they_are(device, tokens):
    x, router = operands(tokens, 140, 64)
    for given, count in ((x, router), 1), ((x.float(), router), 2), ((x @ router.T, None), 32):
        index, weights = route(*given, 5, scale=2.5, shared_experts=count)
        assert all_same((index[:, :5], weights[:, :5]), route(*given, 5, scale=2.5))
        assert index[:, 5:].tolist() == [list(range(140, 140 + count))] * tokens
        assert weights[:, 5:].tolist() == [[1.0] * count] * tokens


@pytest.mark.parametrize("tokens", [1, 10, 300])
def test_padding_goes_to_no_expert_and_changes_no_other_token(device, tokens):
    x, router = operands(tokens, 140, 64)
    padding = (torch.arange(2 * tokens) % 6 == 0)[::2]
    x[0] = math.nan
    for given in (x, router), (x.float(), router), (x @ router.T, None):
        index, weights = route(*given, 5, shared_experts=2, padding=padding)
        assert index[padding].eq(-1).all() and weights[padding].eq(0).all()
        expected = route(*given, 5, shared_experts=2)
        assert all_same((index[~padding], weights[~padding]), [e[~padding] for e in expected])
    for wrong in padding.int(), padding[None]:
        with pytest.raises(dg_aot.Error, match="padding"):
            route(x, router, 5, padding=wrong)


@pytest.mark.parametrize("gate_dtype", TYPES, ids=str)
def test_the_gate_is_as_exact_as_fp32(device, gate_dtype):
    for tokens, k, dtype in (1, 7168, BF16), (19, 1032, FP16), (3, 8, FP32), (301, 264, BF16):
        (x, router), gate = operands(tokens, 7, k, dtype), operands(1, 1, k, gate_dtype)[1]
        options = {"scale": 3.0, "logits_dtype": FP32}
        index, weights = route(x, router, 2, shared_experts=3, shared_gate=gate, **options)
        assert all_same((index[:, :2], weights[:, :2]), route(x, router, 2, **options))
        assert (weights[:, 2:] - (x.double() @ gate.double().T).sigmoid()).abs().max() < 2e-6


def test_the_gates_logit_is_rounded_as_the_routers_are(device):
    x, gate = on_a_grid(5, 264, step=2**-2).to(BF16), on_a_grid(1, 264, step=2**-7)
    for dtype in TYPES:
        options = {"shared_experts": 1, "shared_gate": gate, "logits_dtype": dtype}
        weights = route(x, operands(1, 4, 264)[1], 1, **options)[1]
        exact = (x.double() @ gate.double().T).to(dtype).double().sigmoid()
        torch.testing.assert_close(weights[:, 1:].double(), exact, rtol=1e-6, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_token_keeps_its_shared_experts_and_spoils_only_its_own_gate(device, bad):
    x, router = operands(3, 8, 64)
    x[1, 9] = bad
    index, weights = route(x, router, 2, shared_experts=1, shared_gate=router[:1])
    assert index[:, 2].tolist() == [8] * 3 and weights[:, 2].isnan().tolist() == [0, 1, 0]


def test_views_and_batches_change_no_bit_of_a_gate(device):
    (x, router), wide = operands(300, 8, 1304), operands(1, 1, 2608)[1]
    for gate in wide[:, 3:1307], wide[:, ::2]:
        few = route(x[-6:].view(2, 3, -1), router, 1, shared_experts=1, shared_gate=gate)[1]
        many = route(x, router, 1, shared_experts=1, shared_gate=gate.clone())[1]
        assert few.shape == (2, 3, 2) and torch.equal(few[..., 1].flatten(), many[-6:, 1])


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "inner"),
    [(256, 8, 7168, 256), (160, 8, 5120, 384), (384, 8, 7168, 256), (512, 10, 4096, 128)],
    ids=["DeepSeek-V3", "GLM-4.6", "Kimi-K2", "Qwen3.5-397B"],
)
def test_a_few_tokens_take_one_launch_and_moes_two(fake, experts, top_k, hidden, inner, tokens):
    x, router, gate = (torch.empty(rows, hidden, dtype=BF16) for rows in (tokens, experts, 1))
    stacks = [
        (torch.empty(experts + 1, n, k, dtype=FP8), torch.empty(experts + 1, n // 128, k // 128))
        for n, k in ((2 * inner, hidden), (hidden, inner))
    ]
    dg_aot.moe(x, *stacks, *route(x, router, top_k, shared_experts=1, shared_gate=gate))
    routing, up, down = fake.launches
    assert (type(up.params), type(down.params)) == (UpParams, DownParams) and not fake.conversions
    p = routing.params
    assert (p.shared_gate.data, p.columns) == (gate.data_ptr(), top_k + 1)
    assert (p.first_shared_cta - p.product_ctas, routing.ctas - p.first_shared_cta) == (
        tokens,
        math.ceil(tokens / 8),
    )


def stacked(gate_up, down, shared_gate_proj, shared_up_proj, shared_down_proj, n):
    """As in docs/decoding-step.md."""
    halves = [half.unflatten(0, (n, -1)) for half in (shared_gate_proj, shared_up_proj)]
    columns = shared_down_proj.unflatten(1, (n, -1)).transpose(0, 1)
    return torch.cat([gate_up, torch.cat(halves, 1)]), torch.cat([down, columns])


BLOCKS = {  # the class, the shared expert's width in experts, and the router's options
    "deepseek_v3": ("DeepseekV3MoE", 1, {**SIGMOID, "groups": 4, "top_groups": 2, "scale": 2.5}),
    "glm4_moe": ("Glm4MoeMoE", 2, {**SIGMOID, "scale": 2.5}),
    "qwen2_moe": ("Qwen2MoeSparseMoeBlock", 4, {"renormalize": False, "logits_dtype": FP32}),
    "qwen3_5_moe": ("Qwen3_5MoeSparseMoeBlock", 1, {"logits_dtype": FP32}),
}


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [7, 300])
@pytest.mark.parametrize("family", BLOCKS)
def test_route_and_moe_give_what_transformers_block_gives(device, family, tokens):
    (name, n, options), experts, top_k, hidden, inner = BLOCKS[family], 16, 3, 256, 128
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = SimpleNamespace(
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts),
        num_experts_per_tok=top_k,
        hidden_size=hidden,
        hidden_act="silu",
        moe_intermediate_size=inner,
        shared_expert_intermediate_size=n * inner,
        n_shared_experts=n,
        norm_topk_prob=options.get("renormalize", True),
        n_group=options.get("groups", 1),
        topk_group=options.get("top_groups", 1),
        routed_scaling_factor=options.get("scale"),
        _experts_implementation="eager",
    )
    block = getattr(module, name)(config).requires_grad_(False)
    block.gate.weight.copy_(on_a_grid(experts, hidden, step=2**-7))
    if hasattr(block, "shared_expert_gate"):
        shared, gate = block.shared_expert, block.shared_expert_gate.weight
        options = {**options, "shared_gate": gate.normal_(0, hidden**-0.5)}
    else:
        shared, bias = block.shared_experts, block.gate.e_score_correction_bias
        options = {**options, "choice_bias": bias.normal_(0, 0.1)}
    parts = block.experts.gate_up_proj, block.experts.down_proj
    parts += shared.gate_proj.weight, shared.up_proj.weight, shared.down_proj.weight
    quantized = [dg_aot.quantize(part.normal_(0, 0.06), SQUARE) for part in parts]
    for part, own in zip(parts, quantized, strict=True):
        own.scale.mul_(0.5 + torch.rand(own.scale.shape))  # so that a misplaced scale shows
        part.copy_(widened(own))
    values, scales = (stacked(*each, n) for each in zip(*quantized, strict=True))
    x = on_a_grid(tokens, hidden, step=2**-2).to(BF16)
    index, weights = route(x, block.gate.weight.to(BF16), top_k, shared_experts=n, **options)
    stacks, expected = list(zip(values, scales, strict=True)), block(x.float()[None])[0]
    assert error(dg_aot.moe(x, *stacks, index, weights), expected) < 0.06
    assert error(dg_aot.moe(x, *stacks, index[:, :-1], weights[:, :-1]), expected) > 0.2


@pytest.mark.gpu
@pytest.mark.usefixtures("on_the_gpu")
@pytest.mark.parametrize("tokens", [1, 40, 300])
def test_the_gate_waits_for_a_late_writer(monkeypatch, tokens):
    def call(x, router, gate):
        return torch.cat(route(x, router, 8, shared_experts=2, shared_gate=gate))

    def inputs():
        return [*operands(tokens, 256, 2048), operands(1, 1, 2048)[1]]

    assert_waits(monkeypatch, inputs, call)
