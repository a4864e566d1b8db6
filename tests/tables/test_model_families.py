"""`shapes from-model` on the families that need only a config."""

import json
import re

import pytest
import torch
import transformers
from support import PROJECT

from dg_aot import TableError
from dg_aot.cli.meta_model import built_layers
from dg_aot.tables.models import model_shapes
from dg_aot.tables.reader import read_toml
from dg_aot.tables.shapes import shapes_in
from dg_aot.tables.tuned import read_tables
from dg_aot.tuning import scratch

MODELS = PROJECT / "tests/models"
SHIPPED = sorted(path.stem for path in (PROJECT / "shapes").glob("*.toml"))


def sizes(path, tp=1, ep=1, op="gemm", **options):
    return {(s.n, s.k) for s in model_shapes(path, [tp], ep, **options) if s.op == op}


def config_with(tmp_path, base, **changes):
    config = json.loads((MODELS / f"{base}.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_deepseek_v3():
    path = MODELS / "deepseek-v3.json"
    attention = {(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384)}
    experts = {(4096, 7168), (7168, 2048)}
    assert sizes(path) == attention | experts | {(36864, 7168), (7168, 18432)}
    assert {(2112, 7168), (3072, 1536), (4096, 512), (7168, 2304)} < sizes(path, 8)
    assert sizes(path, 8, op="masked") == {(512, 7168), (7168, 256)}
    assert sizes(path, 8, 8, "grouped") == sizes(path, 8, 32, "contiguous") == experts
    assert {(576, 7168), (1536, 7168), (18432, 7168)} < sizes(path, fused=False)


def test_other_families(tmp_path):
    qwen = {(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)}
    assert sizes(MODELS / "qwen3-32b.json") == qwen
    assert sizes(MODELS / "qwen3-235b-a22b.json", 8) == {(1280, 4096), (4096, 1024)}
    assert (1280, 8192) in sizes(MODELS / "llama-3.1-70b.json", 8)
    mixtral = config_with(tmp_path, "qwen3-8b", model_type="mixtral", num_local_experts=8)
    assert sizes(mixtral, 2, op="grouped") == {(12288, 4096), (4096, 6144)}
    glm = config_with(tmp_path, "deepseek-v3", model_type="glm4_moe", head_dim=128)
    assert {(49152, 7168), (36864, 7168), (4096, 7168)} < sizes(glm)
    kimi = config_with(tmp_path, "deepseek-v3", model_type="kimi_k2", num_attention_heads="64")
    assert (12288, 1536) in sizes(kimi)
    text = json.loads((MODELS / "qwen3-32b.json").read_text()) | {"model_type": "qwen3_vl_text"}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}), "utf-8-sig")
    assert sizes(tmp_path) == qwen
    named = config_with(tmp_path, "qwen3-32b", model_type=None, architectures=["Qwen3ForCausalLM"])
    assert sizes(named) == qwen


@pytest.mark.parametrize(
    ("changes", "tp", "ep", "message"),
    [
        ({"model_type": "mamba"}, 1, 1, "architecture 'mamba' is unknown"),
        ({"hidden_size": None}, 1, 1, "'hidden_size' is missing"),
        ({}, 3, 1, "--tp 3 does not divide num_attention_heads"),
        ({}, 1, 3, "--ep 3 does not divide num_experts"),
        ({}, 32, 1, "K = 24"),
    ],
)
def test_a_bad_model(tmp_path, changes, tp, ep, message):
    with pytest.raises(TableError, match=f"config.json: .*{message}"):
        sizes(config_with(tmp_path, "qwen3-30b-a3b", **changes), tp, ep)


def shipped_for(name):
    shapes = shapes_in(read_toml(PROJECT / "shapes" / f"{name}.toml"))
    return {signature for shape in shapes for signature in shape.signatures()}


def documented(name):
    """The cells of the model's row in the docs' list of tables."""
    docs = (PROJECT / "docs/serving.md").read_text().lower().partition("## the shipped tables")[2]
    (row,) = re.findall(rf"(?m)^\| {name} \|(.*)\|(.*)\|(.*)\|$", docs)
    return row


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tokens"),
    [(name, "declared") for name in SHIPPED] + [("gpt-oss-20b", "fp8"), ("gpt-oss-120b", "fp8")],
)
def test_the_shipped_tables_cover_what_the_docs_say(monkeypatch, name, tokens):
    monkeypatch.setenv("DG_AOT_ACTIVATIONS", tokens)
    config, shipped, row = MODELS / f"{name}.json", shipped_for(name), documented(name)
    whole, parallel = ([int(size) for size in re.findall(r"\d+", cell)] for cell in row[:2])
    cases = [(tp, 1, True) for tp in whole] + [(tp, tp, True) for tp in parallel]
    for tp, ep, fused in cases + [(1, 1, False)] * ("yes" in row[2]):
        shapes = model_shapes(config, [tp], ep, fused=fused, build=built_layers)
        assert {s for shape in shapes for s in shape.signatures()} <= shipped, (tp, ep, fused)


@pytest.mark.slow
def test_all_that_can_be_timed_is_tuned_on_the_h200():
    tables = read_tables([PROJECT / "shapes"])
    (tuned,) = (table.configs for table in tables.tuned if table.gpu.name == "NVIDIA H200")
    left = [s for s in tables.signatures() if s not in tuned]
    assert not [s for s in left if s.op != "masked" or scratch.fits(s.typical_problem())]


@pytest.mark.parametrize(("name", "tp"), [("llama-3.1-70b", 8), ("qwen3-8b", 1), ("qwen3-32b", 4)])
def test_some_shipped_tables_cover_a_scale_for_the_tensor(tmp_path, name, tp):
    shipped = shipped_for(name)
    config = config_with(tmp_path, name, quantization_config={"quant_method": "fp8"})
    wanted = {s for shape in model_shapes(config, [tp]) for s in shape.signatures()}
    assert {signature.recipe for signature in wanted} == {"row"} and wanted <= shipped


def test_each_family_has_defaults_of_its_own(tmp_path):
    def qkv(**config):
        config |= {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 512}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return model_shapes(tmp_path, [1])[0].n

    assert qkv(model_type="qwen3", num_key_value_heads=8) == 4096
    assert qkv(model_type="mistral") == (16 + 2 * 8) * 64
    assert qkv(model_type="llama") == qkv(model_type="mistral", num_key_value_heads=None) == 3072


REQUIRED = {
    "hidden_size": 3072,
    "num_attention_heads": 64,
    "intermediate_size": 1280,
    "moe_intermediate_size": 384,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 80,
    "num_hidden_layers": 4,
}


@pytest.mark.parametrize("layers", [1, 4])
@pytest.mark.parametrize(
    "kind",
    [
        *("deepseek_v2", "deepseek_v3", "glm4", "glm4_moe", "glm4v_text", "glm4v_moe_text"),
        *("llama", "mistral", "mixtral", "qwen2", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3"),
        *("qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"),
    ],
)
def test_a_family_has_the_layers_and_defaults_of_transformers(tmp_path, kind, layers):
    experts = {"mixtral": "num_local_experts"}.get(kind, "n_routed_experts")
    given = REQUIRED | {"num_experts" if "qwen" in kind else experts: 8}
    given["num_hidden_layers"] = layers
    (tmp_path / "config.json").write_text(json.dumps(given | {"model_type": kind}))
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **given))
    linears = {tuple(m.weight.shape) for m in model.modules() if type(m) is torch.nn.Linear}
    assert sizes(tmp_path, fused=False) == linears
    stacks = {tuple(weight.shape[1:]) for weight in model.parameters() if weight.dim() == 3}
    assert sizes(tmp_path, op="grouped") == stacks


@pytest.mark.parametrize("key", ["intermediate_size", "n_routed_experts", "v_head_dim"])
def test_a_missing_key_is_named(tmp_path, key):
    with pytest.raises(TableError, match=f"'{key}' is missing"):
        sizes(config_with(tmp_path, "deepseek-v3", **{key: None}))


def test_a_known_family_with_an_indexer(tmp_path):
    sparse = config_with(tmp_path, "deepseek-v3", index_n_heads=64, index_head_dim=128)
    added = sizes(sparse, 8) - sizes(MODELS / "deepseek-v3.json", 8)
    assert added == {(8192, 1536), (128, 7168), (64, 7168)}
