"""`route`, against transformers' own routers and a plain Python one."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import captured, weight
from support.late_writer import assert_waits
from support.routers import BF16, FP16, FP32, SIGMOID, TYPES, all_same, on_a_grid, operands

import dg_aot
from dg_aot import route
from dg_aot.ops.route import call as route_call

SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def plain_choice(keys, top_k, groups, top_groups, adds_two):
    """One token's experts. Python's sort is stable, so the lower index wins a tie."""
    size = len(keys) // groups
    best = [sorted(keys[g * size : (g + 1) * size])[-1 - adds_two :] for g in range(groups)]
    ranks = [float(torch.tensor(each, device="cpu").sum()) for each in best]
    kept = sorted(range(groups), key=lambda g: -ranks[g])[:top_groups]
    allowed = (expert for expert in range(len(keys)) if expert // size in kept)
    return sorted(allowed, key=lambda expert: -keys[expert])[:top_k]


ROUTERS = {  # the class, experts, top_k, H, and the options that docs/decoding-step.md gives
    "qwen3_moe": ("Qwen3MoeTopKRouter", 128, 8, 2048, {}),
    "qwen2_moe": ("Qwen2MoeTopKRouter", 60, 4, 2048, {"renormalize": False}),
    "qwen3_5_moe": ("Qwen3_5MoeTopKRouter", 512, 10, 4096, {}),
    "gpt_oss": ("GptOssTopKRouter", 32, 4, 2880, {}),
    "deepseek_v3": (
        *("DeepseekV3TopkRouter", 256, 8, 7168),
        {**SIGMOID, "groups": 8, "top_groups": 4, "scale": 2.5},
    ),
    "deepseek_v4": (
        *("DeepseekV4TopKRouter", 384, 6, 7168),
        {"scoring": "sqrtsoftplus", "logits_dtype": FP32, "scale": 1.5},
    ),
    "glm4_moe": ("Glm4MoeTopkRouter", 160, 8, 5120, {**SIGMOID, "scale": 2.5}),
    "kimi_linear": ("KimiLinearTopkRouter", 896, 16, 2304, {**SIGMOID, "scale": 2.446}),
}


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [29, 300])
@pytest.mark.parametrize("family", ROUTERS)
def test_it_picks_what_transformers_picks(device, family, tokens):
    name, experts, top_k, hidden, options = ROUTERS[family]
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = SimpleNamespace(
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts),
        num_experts_per_tok=top_k,
        hidden_size=hidden,
        norm_topk_prob=options.get("renormalize", True),
        n_group=options.get("groups", 1),
        topk_group=options.get("top_groups", 1),
        routed_scaling_factor=options.get("scale"),
        scoring_func=options.get("scoring"),
    )
    dtype = options.get("logits_dtype", BF16)
    router = getattr(module, name)(config).to(dtype).requires_grad_(False)
    x = on_a_grid(tokens, hidden, step=2**-2).to(BF16)
    router.weight.copy_(on_a_grid(experts, hidden, step=2**-8))
    for own, theirs in ("bias", "bias"), ("choice_bias", "e_score_correction_bias"):
        if hasattr(router, theirs):
            options = {**options, own: getattr(router, theirs).normal_(0, 0.1)}
    index, weights = route(x, router.weight.to(BF16), top_k, **options)
    # A GPU's BF16 product may round its partial sums, so the model's code runs on the CPU.
    with torch.device("cpu"):
        logits, their_weights, their_index = router.cpu()(x.cpu().to(dtype))
    index, weights = index.cpu().long(), weights.cpu()
    if dtype == BF16:
        # Its logits often tie, and torch.topk leaves open who wins.
        assert torch.equal(logits.gather(1, index), logits.gather(1, their_index))
        assert torch.equal(index, logits.argsort(dim=1, descending=True, stable=True)[:, :top_k])
        torch.testing.assert_close(weights, their_weights.float(), rtol=2**-8 + 1e-5, atol=0)
    else:
        (index, order), (their_index, their_order) = index.sort(), their_index.sort()
        assert torch.equal(index, their_index)
        torch.testing.assert_close(weights.gather(1, order), their_weights.gather(1, their_order))


@st.composite
def rules(draw):
    groups = draw(st.sampled_from([1, 1, 2, 3, 8, 13, 32]))
    size = draw(
        st.integers(
            2, draw(st.sampled_from([4, 128 // groups, 32 << (32 // groups).bit_length() - 1]))
        )
    )
    top_groups = draw(st.integers(1, groups))
    return groups * size, draw(st.integers(1, min(size * top_groups, 32))), groups, top_groups


def assert_follows_the_rule(rule, scoring, renormalize, has_bias, tokens, multiplies):
    """The logits have few values, so that most choices are ties."""
    experts, top_k, groups, top_groups = rule
    x, router = (
        on_a_grid(tokens, 8, step=0.25).to(BF16),
        torch.randint(-1, 2, (experts, 8)).to(BF16),
    )
    logits = (x.double() @ router.double().T).float()
    # These biases outweigh any score, so that no last bit of one decides.
    bias = 8.0 * torch.randint(-1, 2, (experts,)) if has_bias else None
    if has_bias and groups > 1:
        bias += 32 * torch.randperm(groups).repeat_interleave(experts // groups)
    options = {"groups": groups, "top_groups": top_groups, "choice_bias": bias, "scale": 1.5}
    given = (x, router) if multiplies else (logits, None)
    index, weights = route(*given, top_k, scoring=scoring, renormalize=renormalize, **options)
    scores = SCORES[scoring](logits.double())
    keys = scores.float() + bias if has_bias else logits
    expected = [plain_choice(row, top_k, groups, top_groups, has_bias) for row in keys.tolist()]
    assert index.tolist() == expected
    shares = scores.gather(1, index.long())
    shares = shares / shares.sum(1, keepdim=True) if renormalize else shares
    torch.testing.assert_close(weights.double(), 1.5 * shares, rtol=2e-6, atol=0)


each_rule = given(
    rules(), st.sampled_from(list(SCORES)), *[st.booleans()] * 2, st.integers(1, 19), st.booleans()
)


@pytest.mark.slow
@each_rule
def test_any_rule_with_ties_to_the_lower_index(rule, scoring, renormalize, bias, tokens, product):
    assert_follows_the_rule(rule, scoring, renormalize, bias, tokens, product)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_the_gpu")
@settings(max_examples=200)
@each_rule
def test_any_rule_on_the_gpu(rule, scoring, renormalize, bias, tokens, product):
    assert_follows_the_rule(rule, scoring, renormalize, bias, tokens, product)


@pytest.mark.parametrize("weight_dtype", TYPES, ids=str)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_the_product_is_as_exact_as_fp32(device, dtype, weight_dtype):
    for tokens, experts, k in (1, 32, 7168), (19, 7, 2888), (3, 1, 8), (1100, 32, 264):
        x, router = operands(tokens, experts, k, dtype, weight_dtype)
        bias = torch.randn(experts).to(weight_dtype)
        index, weights = route(x, router, experts, renormalize=False, bias=bias, **SIGMOID)
        exact = (x.double() @ router.double().T + bias.double()).sigmoid()
        assert (weights - exact.gather(1, index.long())).abs().max() < 2e-6
        assert (index.sort().values == torch.arange(experts)).all()
        assert (weights.diff() <= 0).all()


def test_logits_are_rounded_to_the_operands_type_unless_told(device):
    x, router = torch.zeros(1, 8, dtype=BF16), torch.zeros(2, 8, dtype=BF16)
    x[0, :2], router[:, 0], router[1, 1] = 1, 1, 2**-10
    assert route(x, router, 1)[0].item() == 0
    assert route(x, router, 1, logits_dtype=FP32)[0].item() == 1
    assert route(x, router.float(), 1)[0].item() == 1
    with torch.autocast(device, FP16):
        assert route(x.expand(300, -1), router / 64, 1, logits_dtype=FP32)[0].all()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("scoring", SCORES)
def test_a_bad_token_gets_valid_experts_and_nan_weights(device, scoring, bad):
    for tokens, dtype in (3, BF16), (3, FP32), (300, BF16):
        x, router = operands(tokens, 40, 64, dtype)
        options = {"scoring": scoring, "groups": 4, "top_groups": 2, "choice_bias": torch.rand(40)}
        good = route(x, router, 5, **options)
        x[1, 9] = bad
        index, weights = route(x, router, 5, **options)
        assert index[1].tolist() == [0, 1, 2, 3, 4] and weights[1].isnan().all()
        assert all_same((index[::2], weights[::2]), [each[::2] for each in good])
        router[33, 0] = bad
        assert route(x, router, 5, scoring=scoring)[1].isnan().all()


@pytest.mark.parametrize("name", ["bias", "choice_bias"])
@pytest.mark.parametrize("scoring", SCORES)
def test_minus_infinity_in_a_bias_bars_an_expert_and_nan_shows(device, scoring, name):
    x, router = operands(3, 9, 64)
    bias = torch.full((9,), -math.inf)
    bias[[2, 7]] = 0
    index, weights = route(x, router, 3, scoring=scoring, **{name: bias})
    assert (index[:, :2].sum(1) == 9).all() and not index[:, 2].any() and weights.isfinite().all()
    for bad in math.nan, math.inf:
        bias[8] = bad
        index, weights = route(x, router, 3, scoring=scoring, **{name: bias})
        assert (index == torch.arange(3)).all() and weights.isnan().all()


def test_views_give_the_bits_of_their_copies(device):
    x, router = operands(150, 48, 264)
    x, bias = x.view(10, 15, -1), torch.randn(48, 3)[:, 1]
    for cut in (slice(0, 128), slice(3, 131), slice(0, 256, 2)):
        for views in (x[:2, :9, cut], router[:, cut]), (x[..., cut], router[:, cut]):
            copies = (view.contiguous() for view in views)
            found = route(*views, 4, bias=bias)
            assert all_same(found, route(*copies, 4, bias=bias.contiguous()))
            assert found[0].shape == (*views[0].shape[:-1], 4)
    assert all_same(route(x[0, :, 1:49], None, 4), route(x[0, :, 1:49].contiguous(), None, 4))


def test_a_tokens_bits_do_not_depend_on_its_batch_if_asked(device, monkeypatch):
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    x, router = operands(1100, 256, 520 if device == "cpu" else 7168)
    whole = route(x, router, 8, **SIGMOID)
    for rows in slice(1050, 1051), slice(3, 20), slice(900, 1100):
        assert all_same(route(x[rows], router, 8, **SIGMOID), [each[rows] for each in whole])


@pytest.mark.parametrize("scoring", SCORES)
def test_few_and_many_tokens_logits_give_the_same_bits(device, scoring):
    for experts, groups in (120, 6), (256, 8), (384, 1), (1000, 4):
        logits, options = 3 * torch.randn(260, experts), {"scoring": scoring}
        options |= {"groups": groups, "top_groups": -(-groups // 2), "choice_bias": logits[0] / 9}
        many = route(logits, None, 9, **options)
        assert all_same(route(logits[-40:], None, 9, **options), [each[-40:] for each in many])


def test_many_tokens_take_several_launches_that_cover_them_once(fake, monkeypatch):
    monkeypatch.setattr(route_call, "_MOST_SCRATCH_BYTES", 100 << 12)
    x, router = operands(250, 128, 64, weight_dtype=FP32)
    index, _ = route(x, router, 8, shared_experts=1)
    seen = [(each.params.tokens, each.params.x.data, each.params.index) for each in fake.launches]
    runs = (100, 0), (100, 100), (50, 200)
    assert seen == [(count, x[at].data_ptr(), index[at].data_ptr()) for count, at in runs]


def test_only_a_promised_weight_that_needs_no_copy_is_read_early(fake):
    x, wide = operands(2, 16, 72)[0][:, :64].contiguous(), operands(1, 16, 72)[1]
    for router in wide[:, :64], wide[:, 1:65], wide[:, 8:], wide[:, :64].T.contiguous().T:
        for promised in False, True:
            route(x, router, 2, constant_weight=promised)
            params = fake.launches[-1].params
            assert params.weight_is_constant == (
                promised and params.weight.data == router.data_ptr()
            )
    assert [each.params.weight_is_constant for each in fake.launches[1::2]] == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(())}, "must be .*H"),
        ({"x": torch.ones(3, 16, dtype=torch.float64)}, "x has dtype"),
        ({"router_weight": torch.ones(16, 8)}, "router_weight has shape"),
        ({"router_weight": torch.ones(1025, 16)}, "1 to 1024"),
        ({"router_weight": torch.ones(8, 16, device="meta")}, "one device"),
        ({"x": torch.ones(3, 12), "router_weight": torch.ones(8, 12)}, "multiple of 8"),
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": 9}, "must be 1 to 8"),
        ({"top_k": 33, "router_weight": torch.ones(64, 16)}, "must be 1 to 32"),
        ({"top_k": 2.0}, "must be an int"),
        ({"scoring": "relu"}, "scoring is 'relu'"),
        ({"bias": torch.ones(7)}, "bias has shape"),
        ({"choice_bias": [0.0] * 8}, "choice_bias is a list"),
        ({"groups": 3, "top_groups": 1}, "divide the 8 experts"),
        ({"groups": 2}, "top_groups must say"),
        ({"groups": 2, "top_groups": 3}, "top_groups is 3"),
        ({"groups": 8, "top_groups": 1}, "must be 1 to 1"),
        ({"groups": 8, "top_groups": 4, "choice_bias": torch.ones(8)}, "at least two"),
        ({"groups": 3, "top_groups": 1, "router_weight": torch.ones(900, 16)}, "256 experts at"),
        ({"scale": math.inf}, "scale is inf"),
        ({"logits_dtype": torch.int32}, "logits_dtype is"),
        ({"shared_experts": -1}, "must be 0 to 32"),
        ({"shared_experts": 33}, "must be 0 to 32"),
        ({"shared_experts": True}, "must be an int"),
        ({"shared_gate": torch.ones(1, 16)}, "shared_experts must say"),
        ({"shared_experts": 1, "shared_gate": torch.ones(16)}, "shared_gate has shape"),
        ({"shared_experts": 1, "shared_gate": torch.ones(1, 16).long()}, "shared_gate has dtype"),
        ({"shared_experts": 1, "shared_gate": torch.ones(1, 16), "router_weight": None}, "logits"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"x": torch.ones(3, 16), "router_weight": torch.ones(8, 16), "top_k": 2}
    route(**arguments)
    with pytest.raises(dg_aot.Error, match=message):
        route(**arguments | change)


@pytest.mark.slow
def test_it_compiles_whole_with_dynamic_tokens(device):
    def step(x, router, bias):
        options = {"groups": 4, "top_groups": 2, "shared_experts": 2, "shared_gate": router[:1]}
        return route(x, router, 3, choice_bias=bias, scale=2.5, **options, **SIGMOID)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 3, 200:
        arguments = *operands(tokens, 16, 64), torch.randn(16)
        assert all_same(compiled(*arguments), step(*arguments))


@pytest.mark.gpu
@pytest.mark.usefixtures("on_the_gpu")
@pytest.mark.parametrize(
    ("tokens", "multiplies"),
    [(1, True), (40, True), (100, True), (1000, True), (40, False), (300, False)],
)
def test_it_waits_for_a_late_writer(monkeypatch, tokens, multiplies):
    def call(x, router, bias, choice_bias):
        given = (x, router) if multiplies else (x[:, :256], None)
        return torch.cat(route(*given, 8, bias=bias, choice_bias=choice_bias, **SIGMOID))

    assert_waits(monkeypatch, lambda: [*operands(tokens, 256, 2048), *torch.randn(2, 256)], call)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_the_gpu")
@pytest.mark.parametrize("tokens", [1, 9, 32, 300])
def test_a_layer_of_norm_router_and_experts_behind_a_late_writer(monkeypatch, tokens):
    gate_up, down = weight(32, 512, 1024), weight(32, 1024, 256)
    router = operands(1, 32, 1024)[1]

    def layer(x, gains):
        normed = dg_aot.rms_norm_quantize(x, gains, 1e-6, block=None).floats
        finish()
        choice = route(normed, router, 4, constant_weight=True)
        finish()
        return dg_aot.moe(normed, gate_up, down, *choice)

    def finish():
        """The expected results come from kernels that run one at a time."""
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()

    assert_waits(monkeypatch, lambda: [operands(tokens, 1, 1024)[0], torch.randn(1024)], layer)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_the_gpu")
@pytest.mark.parametrize(
    ("tokens", "dtype"), [(64, BF16), (130, BF16), (512, BF16), (4096, BF16), (1100, FP32)], ids=str
)
def test_graphs_that_run_side_by_side_never_take_each_others_or_old_sums(tokens, dtype):
    """All of them are captured on one stream."""
    router, streams = operands(1, 256, 7168, dtype)[1], [torch.cuda.Stream() for _ in range(3)]
    inputs = [operands(tokens, 1, 7168)[0] for _ in streams]
    route(inputs[0], router, 8)
    graphs = [captured(lambda x=x: [route(x, router, 8) for _ in range(9)]) for x in inputs]
    for _ in range(20):
        expected = [route(x.normal_(), router, 8) for x in inputs]
        torch.cuda.synchronize()
        for stream, (graph, _) in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for own, (_, results) in zip(expected, graphs, strict=True):
            assert all(all_same(result, own) for result in results)
