"""`dg-aot plan`, and the table of models that the docs take from it."""

import json

import pytest
from support import PROJECT, TESTS, cli

import dg_aot
from dg_aot.cli.meta_model import built_layers, config_defaults
from dg_aot.compat.servers import rules
from dg_aot.compat.servers.planning import plan_for
from dg_aot.tables import embedded
from dg_aot.tables.shapes import Shape
from dg_aot.tables.tuned import Tables

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SMALL = {
    "model_type": "qwen3_moe", "hidden_size": 256, "num_attention_heads": 4, "head_dim": 128,
    "num_key_value_heads": 4, "intermediate_size": 1024, "moe_intermediate_size": 384,
    "num_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 3, "mlp_only_layers": [0],
    "vocab_size": 1000, "quantization_config": FP8,
}  # fmt: skip
ATTENTION, DENSE, EXPERTS = 3 * 4 * 512 * 256, 3 * 1024 * 256, 2 * 2 * 3 * 384 * 256
ALL = ATTENTION + DENSE + EXPERTS + 2 * 8 * 256 + 1000 * 256
CURRENT = {
    "gpt-oss-20b": 1, "gpt-oss-120b": 2, "DeepSeek-V4-Flash": 4, "DeepSeek-V4-Pro": 8,
    "Kimi-K2.5": 8, "GLM-5": 8, "MiniMax-M2.7": 4,
}  # fmt: skip


@pytest.fixture
def planned(tmp_path):
    def run(tp=1, ep=1, build=None, **changes):
        """The plan, and its kinds by name."""
        (tmp_path / "config.json").write_text(json.dumps(SMALL | changes))
        plan = plan_for(tmp_path, tp, ep, build, lambda _: {}, print)
        return plan, {kind.name: kind for kind in plan.counts}

    return run


def compressed(weights, ignore=()):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": ignore}


@pytest.mark.parametrize(("tp", "ep"), [(1, 1), (2, 1), (4, 4)])
def test_the_share_counts_each_layer_and_the_chosen_experts(planned, tp, ep):
    plan, kinds = planned(tp, ep)
    assert plan.served_share == pytest.approx((ATTENTION + DENSE + EXPERTS) / ALL)
    assert sum(plan.shares.values()) == pytest.approx(1)
    counts = {name: plan.counts[kinds[name]] for name in ("qkv_proj", "down_proj", "router")}
    assert counts == {"qkv_proj": 3, "down_proj": 1, "router": 2}


def test_a_shape_of_the_tables_may_be_untuned(planned, monkeypatch):
    steps = Tables([Shape("gemm", 1536, 256)], []).steps()
    index = json.loads(json.dumps(embedded.for_the_index({None: dict.fromkeys(steps)})))
    monkeypatch.setattr(embedded, "_tables", lambda: index)
    kinds = planned()[1]
    assert kinds["qkv_proj"][-2:] == (True, False) and kinds["o_proj"][-2:] == (False, False)


def test_a_shard_that_cuts_blocks_runs_in_small_ones_if_those_fit(planned):
    assert planned(2)[1]["expert down_proj"][1:5] == (256, 192, "32x32", None)
    kinds = planned(4, moe_intermediate_size=448, intermediate_size=768)[1]
    assert all("inside a block" in kinds[f"{x}gate_up_proj"].obstacle for x in ("", "expert "))


@pytest.mark.parametrize(
    ("changes", "share", "obstacle"),
    [
        ({"quantization_config": None}, 0, rules.NOT_FP8),
        ({"quantization_config": {"quant_method": "awq"}}, 0, rules.OTHER_FORMAT),
        ({"hidden_act": "gelu"}, ATTENTION + DENSE, "the activation gelu"),
        ({"num_experts": 2048}, None, "not 1 to 1024 experts"),
        (
            {"quantization_config": compressed({"type": "float", "strategy": "channel"})},
            0,
            "FP8 with tokens that are not quantised",
        ),
        (
            {"quantization_config": compressed({"num_bits": 4, "group_size": 32}, ["re:.*attn"])},
            DENSE + EXPERTS,
            None,
        ),
        (
            {"quantization_config": FP8 | {"ignored_layers": ["model.layers.1.self_attn"]}},
            ATTENTION * 2 / 3 + DENSE + EXPERTS,
            None,
        ),
    ],
)
def test_it_says_why_experts_are_left(planned, changes, share, obstacle):
    plan, kinds = planned(**changes)
    assert kinds["expert gate_up_proj"].obstacle == kinds["expert down_proj"].obstacle == obstacle
    assert share is None or plan.served_share == pytest.approx(share / ALL)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": None}, "num_experts_per_tok"),
        ({"num_hidden_layers": 10**9}, "over the limit"),
        ({"tp": 3}, "does not divide"),
        ({"tp": 3, "ep": 3}, "does not divide num_experts"),
    ],
)
def test_bad_input_is_named(planned, changes, message):
    with pytest.raises(dg_aot.TableError, match=message):
        planned(**changes)


@pytest.mark.slow
def test_the_command_tells_which_shapes_the_wheel_has(tmp_path):
    config = json.loads((TESTS / "models/qwen3-8b.json").read_text())
    config |= {"quantization_config": FP8, "num_hidden_layers": 36, "vocab_size": 151936}
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 11136}))
    report = json.loads(cli("plan", tmp_path, "--json").stdout)
    found = {x["name"]: (x["served"], x["in_tables"], x["tuned"]) for x in report["layers"]}
    assert found["qkv_proj"] == (True, True, True) and found["down_proj"] == (True, False, False)
    assert found["output head"] == (False, None, None)
    last = cli("plan", tmp_path).stdout.splitlines()[-1]
    assert (
        last == f"dg_aot serves {report['served_share']:.1%} of a token's weight multiplications."
    )


@pytest.mark.slow
def test_the_docs_have_the_table_of_current_models():
    lines = ["| model | TP | served as | share | left to the server |", "| --- " * 5 + "|"]
    for name, tp in CURRENT.items():
        path = TESTS / f"models/{name.lower()}.json"
        plan = plan_for(path, tp, 1, built_layers, config_defaults, print)
        recipes = dict.fromkeys(f"`{kind.format}`" for kind in plan.counts if not kind.obstacle)
        left = dict.fromkeys(kind.obstacle for kind in plan.counts if kind.obstacle)
        cells = name, tp, ", ".join(recipes), f"{plan.served_share:.0%}", "; ".join(left)
        lines.append(f"| {' | '.join(map(str, cells))} |".replace(rules.NOT_FP8, "floats"))
    table = "\n".join(lines)
    assert table in (PROJECT / "docs/serving.md").read_text(), f"the table is now:\n{table}"
