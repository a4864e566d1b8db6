"""The MXFP4 and MXFP8 recipes in tables, and the format of each layer of a checkpoint."""

import json

import pytest
from support import TESTS

import dg_aot
from dg_aot.cli.meta_model import built_layers
from dg_aot.matmul.problem import Signature
from dg_aot.tables import embedded
from dg_aot.tables.models import model_shapes
from dg_aot.tables.shapes import Shape
from dg_aot.tables.tuned import read_tables

QWEN = json.loads((TESTS / "models/qwen3-30b-a3b.json").read_text())
ATTENTION, EXPERTS = {(5120, 2048), (2048, 4096)}, {(1536, 2048), (2048, 768)}
GPT_OSS = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 2,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
}
MXFP4 = {"type": "float", "num_bits": 4, "group_size": 32, "scale_dtype": "torch.uint8"}
MXFP8, NVFP4 = MXFP4 | {"num_bits": 8}, MXFP4 | {"group_size": 16}
INT4, ROWS = MXFP4 | {"type": "int"}, {"type": "float", "num_bits": 8, "strategy": "channel"}


@pytest.fixture
def listed(tmp_path):
    def run(config, tp=1, op=None, **options):
        """Each recipe's sizes. The notes are left in `run.notes`."""
        (tmp_path / "config.json").write_text(json.dumps(config))
        run.notes, found = [], {}
        options |= {"build": built_layers, "note": run.notes.append}
        for shape in model_shapes(tmp_path, [tp], **options):
            if op in (None, shape.op):
                found.setdefault(shape.recipe, set()).add((shape.n, shape.k))
        return found

    return run


def compressed(*groups, ignore=(), tokens=ROWS):
    schemes = {
        f"group_{i}": {"targets": targets, "weights": weights, "input_activations": tokens}
        for i, (targets, weights) in enumerate(groups)
    }
    return {"quant_method": "compressed-tensors", "config_groups": schemes, "ignore": list(ignore)}


def mixed(attention, experts):
    names = {f"self_attn.{side}_proj": attention for side in "qkvo"} | {"mlp.experts": experts}
    layers = {f"model.layers.3.{name}": {"quant_algo": algo} for name, algo in names.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("settings", "expected", "left"),
    [
        (compressed((["Linear"], MXFP4)), {"mxfp4": ATTENTION | EXPERTS}, ""),
        (compressed((["Linear"], MXFP8)), {"mxfp8": ATTENTION | EXPERTS}, ""),
        (
            compressed((["Linear"], MXFP4), ignore=["re:.*self_attn.*"]),
            {"mxfp4": EXPERTS},
            "floats",
        ),
        (
            compressed((["Linear"], MXFP4), ignore=["model.layers.0.self_attn.o_proj"]),
            {"mxfp4": ATTENTION | EXPERTS},
            "",
        ),
        (
            compressed((["Linear"], ROWS), ([r"re:.*experts\.\d+\.\w+_proj$"], MXFP4)),
            {"row": ATTENTION, "mxfp4": EXPERTS},
            "",
        ),
        (compressed((["Linear"], ROWS), (["re:.*experts.*"], INT4)), {"row": ATTENTION}, "INT4"),
        *(
            (compressed((["Linear"], weights), tokens=tokens), {recipe: ATTENTION | EXPERTS}, "")
            for weights, tokens, recipe in [
                (INT4, None, "int4-bf16"),
                (INT4 | {"group_size": 128, "actorder": "weight"}, None, "int4-bf16"),
                (MXFP4, None, "mxfp4-bf16"),
                (MXFP4, MXFP4, "mxfp4-bf16"),
                (NVFP4, NVFP4, "nvfp4-bf16"),
                (ROWS, None, "row"),
            ]
        ),
        ({"quant_algo": "NVFP4"}, {"nvfp4-bf16": ATTENTION | EXPERTS}, ""),
        (
            {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
            {"mxfp8": ATTENTION | EXPERTS},
            "",
        ),
        (
            {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"},
            {"mxfp8": ATTENTION, "nvfp4-bf16": EXPERTS},
            "",
        ),
        ({"quant_algo": "MXFP8", "exclude_modules": ["*self_attn*"]}, {"mxfp8": EXPERTS}, "floats"),
        (mixed("FP8", "MXFP8"), {"row": ATTENTION, "mxfp8": EXPERTS}, ""),
        (mixed("MXFP8", "W4A8_AWQ"), {"mxfp8": ATTENTION}, "W4A8_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": None}, {"128x128": ATTENTION | EXPERTS}, ""),
    ],
)
def test_each_layer_gets_its_checkpoints_format(listed, settings, expected, left):
    assert listed(QWEN | {"quantization_config": settings}) == expected
    assert bool(listed.notes) == bool(left)
    assert all(f"is left out: it is stored as {left}" in note for note in listed.notes)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (compressed((["Linear"], INT4)), "INT4 with quantised tokens"),
        (compressed((["Linear"], INT4 | {"symmetric": False})), "INT4 with zero points"),
        (compressed((["Linear"], INT4 | {"actorder": "group"})), "INT4 with reordered groups"),
        (compressed((["Linear"], INT4 | {"num_bits": 8})), "INT8"),
        (compressed((["Linear"], MXFP8), tokens=None), "MXFP8 with tokens that are not quantised"),
        ({"quant_method": "awq", "bits": 4}, "AWQ"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "FP8 in 64×64 blocks"),
    ],
)
def test_an_unknown_format_is_named_and_takes_no_default(listed, settings, name):
    with pytest.raises(dg_aot.TableError, match="no layer that dg_aot can run"):
        listed(QWEN | {"quantization_config": settings})
    assert f"stored as {name}, which dg_aot has no recipe for" in listed.notes[0]


def test_a_bad_pattern_is_named(listed):
    with pytest.raises(dg_aot.TableError, match=r"'\(' is no regular expression"):
        listed(QWEN | {"quantization_config": compressed((["re:("], MXFP4))})


@pytest.mark.parametrize(("dtype", "recipe"), [("fp4", "mxfp4"), ("fp8", "128x128")])
def test_only_expert_dtype_tells_deepseek_v4s_experts(listed, dtype, recipe):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    config = {"model_type": "deepseek_v4", "num_hidden_layers": 4, "expert_dtype": dtype}
    config["quantization_config"] = settings
    assert listed(config, 4, "moe") == {recipe: {(1024, 4096)}}
    assert listed(config, 4, "gemm").keys() == {"128x128"}


def test_gpt_oss_has_only_its_experts_in_four_bits(listed, monkeypatch):
    assert listed(GPT_OSS) == {"mxfp4-bf16": {(5760, 2880), (2880, 2880)}}
    assert listed(GPT_OSS | {"dtype": "float16"}, 4) == {"mxfp4-fp16": {(1472, 2880), (2880, 736)}}
    monkeypatch.setenv("DG_AOT_ACTIVATIONS", "fp8")
    assert listed(GPT_OSS, op="moe") == {"mxfp4": {(5760, 2880)}}


def test_kimi_has_only_its_routed_experts_in_int4(listed):
    text = json.loads((TESTS / "models/kimi-k2.5.json").read_text())
    assert listed({"text_config": text}, 8) == {"int4-bf16": {(512, 7168), (7168, 256)}}


def test_a_converted_model_runs_mxfp8_as_it_is_stored(listed):
    config = QWEN | {"quantization_config": {"quant_method": "mxfp8"}}
    assert listed(config, fused=False).keys() == {"1x32"}


@pytest.mark.parametrize(
    "tensors",
    [
        {
            "mlp.experts.gate_up_proj_blocks": ("U8", [2, 192, 8, 16]),
            "mlp.experts.gate_up_proj_scales": ("U8", [2, 192, 8]),
            "mlp.experts.down_proj_blocks": ("U8", [2, 256, 3, 16]),
            "mlp.experts.down_proj_scales": ("U8", [2, 256, 3]),
        },
        *(
            {
                f"ffn.experts.{expert}.{name}.{part}": (dtype, [n, k // per_byte])
                for expert in range(2)
                for name, n, k in (("w1", 96, 256), ("w3", 96, 256), ("w2", 256, 96))
                for (part, dtype), per_byte in zip(parts, (2, 32), strict=True)
            }
            for parts in (
                [("weight", "I8"), ("scale", "F8_E8M0")],
                [("weight_packed", "U8"), ("weight_scale", "U8")],
            )
        ),
    ],
)
def test_headers_alone_tell_mxfp4(tmp_path, tensors):
    found = from_headers(tmp_path, tensors)
    assert {("moe", 192, 256, "mxfp4-bf16"), ("grouped", 256, 96, "mxfp4-bf16")} <= found
    assert {each[1:] for each in found} == {(192, 256, "mxfp4-bf16"), (256, 96, "mxfp4-bf16")}


def from_headers(folder, tensors, settings=None):
    entries = {f"layers.0.{name}": {"dtype": d, "shape": s} for name, (d, s) in tensors.items()}
    header, path = json.dumps(entries).encode(), folder / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return {(*shape[:3], shape.recipe) for shape in model_shapes(path, [1])}


def test_headers_tell_nvfp4_and_with_the_config_int4(tmp_path):
    nvfp4 = {"proj.weight": ("U8", [96, 128]), "proj.weight_scale": ("F8_E4M3", [96, 16])}
    int4 = {"other.weight_packed": ("I32", [64, 32]), "other.weight_scale": ("BF16", [64, 2])}
    assert from_headers(tmp_path, nvfp4 | int4) == {("gemm", 96, 256, "nvfp4-bf16")}
    settings = compressed((["Linear"], INT4), tokens=None)
    assert from_headers(tmp_path, int4, settings) == {("gemm", 64, 256, "int4-bf16")}


def table(tmp_path, op, recipe, k=256):
    text = f'version = 1\n[[shape]]\nop = "{op}"\nrecipe = "{recipe}"\nn = 192\nk = {k}\nm = 8\n'
    (tmp_path / "table.toml").write_text(text)
    return read_tables([tmp_path / "table.toml"])


@pytest.mark.parametrize(
    ("recipe", "kernels"),
    [*((name, name) for name in ("mxfp4", "mxfp8", "1x32")), ("row", "mxfp8"), ("tensor", "mxfp8")],
)
def test_a_moe_entry_stands_for_both_gemms_on_the_kernels_that_serve_it(tmp_path, recipe, kernels):
    assert table(tmp_path, "moe", recipe).signatures() == [
        Signature("moe", 192, 256, 8, kernels),
        Signature("moe_down", 256, 96, 8, kernels),
    ]


def test_a_moe_entry_with_fp16_tokens_has_a_second_gemm_in_bf16():
    assert Shape("moe", 192, 256, (8,), recipe="int4-fp16").signatures() == [
        Signature("moe", 192, 256, 8, "int4-fp16"),
        Signature("moe_down", 256, 96, 8, "int4-bf16"),
    ]


@pytest.mark.parametrize(
    ("op", "runs"),
    [
        ("gemm", ("gemm", "int4-fp16")),
        ("masked", ("masked", "int4-fp16")),
        ("gated", ("gemm", "int4-fp16")),
        ("moe", ("moe", "int4-bf16")),
    ],
)
def test_int4_with_fp8_tokens_stands_for_the_kernels_that_run(tmp_path, op, runs):
    assert table(tmp_path, op, "int4-fp8").signatures() == table(tmp_path, *runs).signatures()
    found = dg_aot.explain(8, 192, 256, op=op, format="int4-fp8")
    assert found == dg_aot.explain(8, 192, 256, op=runs[0], format=runs[1])


def test_an_entry_for_mxfp4_covers_tokens_with_one_scale_each(monkeypatch):
    listed = Shape("moe", 192, 256, (8, 4096), recipe="mxfp4").signatures()
    by_tokens = [each for each in listed if each.recipe == "mxfp4-row"]
    assert [each[:4] for each in by_tokens] == [
        ("moe", 192, 256, 4096),
        ("moe_down", 256, 96, 4096),
    ]
    assert len(listed) == 6
    grouped = Shape("grouped", 192, 256, recipe="mxfp4").signatures()
    monkeypatch.setattr(embedded, "is_in_tables", grouped.count)
    assert embedded.is_covered(by_tokens[0])


def test_explain_follows_moe_to_tokens_with_one_scale_each(monkeypatch):
    assert dg_aot.explain(4096, 192, 256, op="moe", format="mxfp4").config.endswith("mxfp4-row")
    monkeypatch.setenv("DG_AOT_BATCH_INVARIANT", "1")
    assert dg_aot.explain(4096, 192, 256, op="moe", format="mxfp4").config.endswith("mxfp4")


def test_a_grouped_entry_of_rows_covers_moe(tmp_path, monkeypatch):
    monkeypatch.setattr(
        embedded, "is_in_tables", table(tmp_path, "grouped", "row").signatures().count
    )
    assert embedded.is_covered(Signature("moe", 192, 256, 8, "mxfp8"))
    assert not embedded.is_covered(Signature("moe", 192, 256, 8, "mxfp4"))
    assert not embedded.is_covered(Signature("grouped", 192, 256, 8, "mxfp8"))


def test_mxfp4_needs_whole_groups(tmp_path):
    with pytest.raises(dg_aot.TableError, match="mxfp4 needs a multiple of 32"):
        table(tmp_path, "gemm", "mxfp4", 720)
    with pytest.raises(dg_aot.InputValueError, match="multiple of 32"):
        dg_aot.explain(8, 192, 720, format="mxfp4")


@pytest.mark.parametrize(
    ("op", "options", "recipe"),
    [
        ("gemm", {"format": "row"}, "row"),
        ("gemm", {"format": "mxfp4"}, "mxfp4"),
        ("gated", {"format": "mxfp8"}, "mxfp8"),
        ("gated", {"block": (1, None)}, "row"),
        ("moe", {"block": (1, None)}, "mxfp8"),
        ("moe", {"format": "1x32"}, "1x32"),
        ("gemm", {"format": "int4-bf16"}, "int4-bf16"),
        ("gated", {"format": "nvfp4-fp16"}, "nvfp4-fp16"),
        ("moe", {"format": "mxfp4-fp16"}, "mxfp4-fp16"),
        ("moe_down", {"format": "mxfp4-fp16"}, "mxfp4-bf16"),
    ],
)
def test_explain_names_a_kernel_of_the_format(op, options, recipe):
    found = dg_aot.explain(8, 192, 256, op=op, **options)
    assert found.signature.endswith(f"recipe={recipe}") and found.config.endswith(recipe)


def test_explain_takes_one_name_for_the_weights():
    with pytest.raises(dg_aot.InputValueError, match="pass only one"):
        dg_aot.explain(8, 192, 256, block=(1, 32), format="mxfp8")
    with pytest.raises(dg_aot.InputValueError, match=r"must be one of .*mxfp4"):
        dg_aot.explain(8, 192, 256, format="int4")
