"""`dg-aot shapes`, on models of any architecture."""

import json
import sys
import time
from typing import NamedTuple

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import FP8, PROJECT, cli, python

import dg_aot
from dg_aot.cli.app import main
from dg_aot.dispatch.cpu import CpuBackend
from dg_aot.tables.tuned import read_tables


class Result(NamedTuple):
    code: int
    shapes: list
    notes: str

    def sizes(self, op="gemm"):
        assert self.code == 0, self.notes
        return {(shape.n, shape.k) for shape in self.shapes if shape.op == op}


@pytest.fixture
def from_model(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, on a path or on a config that it saves."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(model, *options):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = tmp_path
        arguments = ["dg-aot", "shapes", "from-model", model, *options]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        printed, notes = capsys.readouterr()
        if stop.value.code:
            assert not printed
            return Result(stop.value.code, [], notes)
        (tmp_path / "table.toml").write_text(printed)
        return Result(0, read_tables([tmp_path / "table.toml"]).shapes, notes)

    return run


def attention(hidden, heads, kv_heads, width, **more):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "head_dim": width}
    return sizes | {"num_key_value_heads": kv_heads, "num_hidden_layers": 4} | more


def latent(hidden, heads, q_rank, plain, value, **more):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": heads}
    ranks = {"q_lora_rank": q_rank, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    widths = {"qk_nope_head_dim": plain, "v_head_dim": value, "num_hidden_layers": 4}
    return sizes | ranks | widths | more


def mlp(hidden, width):
    return {(2 * width, hidden), (hidden, width)}


DELTA_NET = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 2}
DEEPSEEK_V32 = latent(
    7168, 128, 1536, 128, 128, model_type="deepseek_v32", intermediate_size=18432,
    moe_intermediate_size=2048, n_routed_experts=256, index_n_heads=64, index_head_dim=128,
)  # fmt: skip
PHI_4 = attention(5120, 40, 10, 128, model_type="phi3", intermediate_size=17920)

# Each model's config, a TP size, and the dense and the expert GEMMs of one of those ranks.
SERVED = {
    "DeepSeek-V3.2": (
        DEEPSEEK_V32,
        8,
        {(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)}
        | {(8192, 1536), (128, 7168), (64, 7168)} | mlp(7168, 2304) | mlp(7168, 256),
        mlp(7168, 256),
    ),
    "DeepSeek-V4": (
        attention(
            4096, 64, 1, 512, model_type="deepseek_v4", q_lora_rank=1024, o_lora_rank=1024,
            o_groups=8, moe_intermediate_size=2048, compress_ratios=[0, 0, 4, 128],
            index_n_heads=64, index_head_dim=128,
        ),
        4,
        {(1536, 4096), (8192, 1024), (4096, 2048)}
        | {(2048, 4096), (1024, 4096), (512, 4096), (64, 4096)} | mlp(4096, 512),
        mlp(4096, 512),
    ),
    "GLM-5": (
        latent(
            6144, 64, 2048, 192, 256, model_type="glm_moe_dsa", intermediate_size=12288,
            moe_intermediate_size=2048, index_n_heads=32, index_head_dim=128,
        ),
        8,
        {(2624, 6144), (2048, 2048), (3584, 512), (6144, 2048)}
        | {(4096, 2048), (128, 6144), (32, 6144)} | mlp(6144, 1536) | mlp(6144, 256),
        mlp(6144, 256),
    ),
    "Qwen3-Next": (
        attention(
            2048, 16, 2, 256, model_type="qwen3_next", moe_intermediate_size=512,
            shared_expert_intermediate_size=512, **DELTA_NET,
        ),
        4,
        {(2048 + 2 * 256, 2048), (2048, 1024), (3072, 2048), (16, 2048)} | mlp(2048, 128),
        mlp(2048, 128),
    ),
    "Qwen3.5": (
        {
            "model_type": "qwen3_5",
            "text_config": attention(2560, 16, 4, 256, intermediate_size=9216, **DELTA_NET),
            "vision_config": {
                "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560, "depth": 2
            },
        },
        2,
        {(5120, 2560), (2560, 2048), (6144, 2560), (32, 2560)} | mlp(2560, 4608)
        | {(1536, 1024), (1024, 512), (2048, 1024), (1024, 2048), (2048, 4096)},
        set(),
    ),
    "MiniMax-M2": (
        attention(3072, 48, 8, 128, model_type="minimax_m2", intermediate_size=1536),
        4,
        {(2048, 3072), (3072, 1536)},
        mlp(3072, 384),
    ),
    "Gemma 3": (
        {
            "model_type": "gemma3",
            "text_config": {"hidden_size": 2560, "intermediate_size": 10240},
            "vision_config": SIGLIP | {"num_attention_heads": 16, "vision_use_head": False},
        },
        1,
        {(4096, 2560), (2560, 2048)} | mlp(2560, 10240)
        | {(3456, 1152), (1152, 1152), (4304, 1152), (1152, 4304)},
        set(),
    ),
    "Llama 4": (
        {
            "model_type": "llama4",
            "text_config": attention(
                5120, 40, 8, 128, intermediate_size=8192, intermediate_size_mlp=16384,
                interleave_moe_layer_step=2,
            ),
            "vision_config": {
                "hidden_size": 1408, "intermediate_size": 5632, "vision_output_dim": 4096,
                "num_hidden_layers": 2,
            },
        },
        8,
        {(896, 5120), (5120, 640)} | mlp(5120, 2048) | mlp(5120, 1024)
        | {(528, 1408), (1408, 176), (704, 1408), (1408, 704)}
        | {(512, 5632), (4096, 512), (640, 4096)},
        mlp(5120, 1024),
    ),
    "Phi-4": (PHI_4, 20, {(512, 5120), (5120, 256)} | mlp(5120, 896), set()),
    "Kimi-Linear": (
        latent(
            2304, 32, None, 128, 128, model_type="kimi_linear", intermediate_size=9216,
            moe_intermediate_size=1024, head_dim=72, num_experts=256, first_k_dense_replace=1,
            linear_attn_config={
                "num_heads": 32, "head_dim": 128, "kda_layers": [1, 2, 3], "full_attn_layers": [4]
            },
        ),
        2,
        {(6144, 2304), (16, 2304), (128, 2304), (6144 + 16 + 128, 2304), (2048, 128), (2304, 2048)}
        | {(3072, 2304), (576, 2304), (4096, 512)} | mlp(2304, 4608) | mlp(2304, 512),
        mlp(2304, 512),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SERVED)
def test_todays_models_as_servers_run_them(from_model, name):
    config, tp, dense, experts = SERVED[name]
    result = from_model(config, "--tp", tp)
    assert result.sizes() == dense
    assert result.sizes("grouped") == result.sizes("masked") == experts
    assert result.sizes("batched") == ({(1024, 4096)} if name == "DeepSeek-V4" else set())
    assert "unknown" not in result.notes


def test_experts_stay_whole_under_ep(from_model):
    assert from_model(DEEPSEEK_V32, "--tp", 8, "--ep", 8).sizes("masked") == mlp(7168, 2048)
    assert from_model(DEEPSEEK_V32, "--tp", 8, "--ep", 2).sizes("masked") == mlp(7168, 512)
    assert "--ep 3 does not divide" in from_model(DEEPSEEK_V32, "--ep", 3).notes
    assert "no experts" in from_model(PHI_4, "--ep", 2).notes


def test_a_long_quantization_config_changes_no_shape(from_model, tmp_path):
    kept = [f"model.layers.{layer}.self_attn.o_proj" for layer in range(45_000)]
    config = PHI_4 | {"quantization_config": {"quant_method": "fp8", "ignored_layers": kept}}
    result = from_model(config, "--unfused")
    assert (tmp_path / "config.json").stat().st_size > 1_500_000
    assert result.sizes() == {(7680, 5120), (5120, 5120)} | mlp(5120, 17920)


def test_the_class_stands_in_for_an_unknown_model_type(from_model):
    named = PHI_4 | {"model_type": "phi_fork", "architectures": ["Phi3ForCausalLM"]}
    assert from_model(named).sizes() == from_model(PHI_4).sizes()


def test_glm4_runs_gate_and_up_as_one(from_model):
    config = attention(4096, 32, 2, 128, model_type="glm4", intermediate_size=13696)
    assert from_model(config, "--unfused").sizes() == {(4096, 4096), (256, 4096)} | mlp(4096, 13696)


def small(kind, **more):
    sizes = attention(128, 4, 2, 48, intermediate_size=320, vocab_size=200, pad_token_id=0)
    return sizes | {"model_type": kind, "num_hidden_layers": 2} | more


EXPERTS = {"moe_intermediate_size": 80, "num_experts_per_tok": 2}
SMALL_LATENT = EXPERTS | {
    "num_key_value_heads": 4, "q_lora_rank": 112, "kv_lora_rank": 32, "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32, "v_head_dim": 64, "n_routed_experts": 4, "n_shared_experts": 3,
    "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "head_dim": 16,
}  # fmt: skip
SMALL_TOWER = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
SMALL_TOWER |= {"num_hidden_layers": 2, "image_size": 28, "patch_size": 14}
SMALL = [
    small("qwen3"),
    small("glm4"),
    small("phi3"),
    small("qwen3_moe", num_experts=4, mlp_only_layers=[0], **EXPERTS),
    small("deepseek_v3", **SMALL_LATENT),
    small(
        "qwen3_next", num_experts=4, shared_expert_intermediate_size=144, **EXPERTS,
        layer_types=["linear_attention", "full_attention"], linear_num_key_heads=2,
        linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=16,
    ),
    small("llama4_text", num_local_experts=2, intermediate_size_mlp=272, moe_layers=[1]),
    {
        "model_type": "llava",
        "text_config": small("llama"),
        "vision_config": SMALL_TOWER | {"model_type": "clip_vision_model"},
        "image_token_index": 199,
    },
    {
        "model_type": "gemma3",
        "text_config": small("gemma3_text"),
        "vision_config": SMALL_TOWER | {"vision_use_head": False},
        "image_token_index": 199,
        "mm_tokens_per_image": 4,
    },
]  # fmt: skip


def built(config):
    config = json.loads(json.dumps(config))
    config = transformers.AutoConfig.for_model(config.pop("model_type"), **config)
    sees = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return auto.from_config(config).eval()


def kind_of(config):
    return config["model_type"]


@pytest.mark.parametrize("config", SMALL, ids=kind_of)
def test_the_unfused_table_is_what_a_converted_model_runs(from_model, monkeypatch, config):
    model, ran, gemm = built(config), set(), CpuBackend.gemm
    dg_aot.nn.convert(model)

    def record(backend, a, b, *rest):
        ran.add(tuple(b.data.shape))
        gemm(backend, a, b, *rest)

    monkeypatch.setattr(CpuBackend, "gemm", record)
    image = {"pixel_values": torch.randn(1, 3, 28, 28)} if "vision_config" in config else {}
    with torch.no_grad():
        model(input_ids=torch.tensor([[5, 199, 199, 199, 199, 6]]), **image)
    result = from_model(config, "--unfused")
    assert result.sizes() | result.sizes("grouped") == ran
    assert not image or (176, 64) in ran


@pytest.mark.parametrize("config", SMALL, ids=kind_of)
def test_saved_shards_give_the_table_of_their_config(from_model, tmp_path, config):
    built(config).save_pretrained(tmp_path / "saved", max_shard_size="300KB")
    saved = tmp_path / "saved/config.json"
    tps = [1, 4] if kind_of(config) in ("qwen3", "phi3", "llava") else [1]
    expected = from_model(saved, "--tp", *tps)
    unknown = json.loads(saved.read_text()) | {"model_type": "novel", "architectures": ["Novel"]}
    saved.write_text(json.dumps(unknown))
    result = from_model(saved.parent, "--tp", *tps)
    assert len(list(saved.parent.glob("*.safetensors"))) > 1 and "safetensors" in result.notes
    assert (result.sizes(), result.sizes("masked")) == (expected.sizes(), expected.sizes("masked"))


def test_gpt2s_transposed_weights(from_model, tmp_path):
    config = {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_inner": 96, "n_layer": 1}
    built(config).save_pretrained(tmp_path)
    for path in tmp_path, tmp_path / "model.safetensors":
        assert from_model(path, "--tp", 2).sizes() == {(96, 64), (64, 32), (48, 64), (64, 48)}


def write_header(path, shapes):
    """A safetensors file that ends after its header."""
    entries = {f"{name}.weight": {"dtype": "BF16", "shape": size} for name, size in shapes.items()}
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    return path


def test_only_a_checkpoints_gemms_are_listed(from_model, tmp_path):
    def fp8(name, *shape):
        scale = torch.zeros(*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))
        return {name: torch.zeros(shape, dtype=FP8), f"{name}_scale_inv": scale}

    tensors = {
        "embed.weight": torch.zeros(48, 256),
        "head.weight": torch.zeros(48, 256),
        "layers.0.attn.q_norm.weight": torch.zeros(4, 64),
        "layers.0.attn.conv1d.weight": torch.zeros(512, 1, 4),
        "layers.0.attn.wo.scale": torch.zeros(16, 16),
        "layers.0.ffn.gate.weight": torch.zeros(2, 256),
        "layers.3.ffn.experts.0.w1.weight": torch.zeros(32, 128, dtype=torch.int8),
        **fp8("layers.0.attn.wo.weight", 256, 2048),
        **fp8("layers.1.ffn.experts.gate_up_proj", 2, 256, 1024),
        **fp8("layers.1.ffn.experts.down_proj", 2, 512, 256),
        **fp8("layers.2.ffn.experts.gate_up_proj", 2, 256, 256),
        **fp8("layers.2.ffn.experts.down_proj", 2, 256, 128),
    }
    for expert in range(2):
        for part, shape in {"w1": (384, 256), "w3": (384, 256), "w2": (256, 384)}.items():
            tensors |= fp8(f"layers.0.ffn.experts.{expert}.{part}.weight", *shape)
    save_file(tensors, tmp_path / "weights.safetensors")
    for path in tmp_path, tmp_path / "weights.safetensors":
        result = from_model(path, "--ep", 2)
        assert result.sizes() == {(256, 2048)}
        assert result.sizes("grouped") == mlp(256, 384) | mlp(256, 512) | mlp(256, 128)
        assert "layers.*.ffn.experts.*.w1.weight is left out: it is stored as I8" in result.notes


@given(
    kv_heads=st.sampled_from([1, 2, 4, 8]),
    group=st.sampled_from([1, 2, 8]),
    tp=st.sampled_from([1, 2, 4, 8, 16]),
    width=st.sampled_from([64, 128, 256]),
    is_one=st.booleans(),
)
def test_heads_are_shared_out_or_copied(from_model, tmp_path, kv_heads, group, tp, width, is_one):
    heads = kv_heads * group
    rows = {"q_proj": heads * width, "k_proj": kv_heads * width, "v_proj": kv_heads * width}
    rows = {"qkv_proj": sum(rows.values())} if is_one else rows
    shapes = {f"layers.0.attn.{name}": [n, 528] for name, n in rows.items()}
    shapes["layers.0.attn.o_proj"] = [528, heads * width]
    write_header(tmp_path / "model.safetensors", shapes)
    result = from_model({"num_attention_heads": heads}, "--tp", tp)
    if heads % tp:
        assert result.code == 2 and f"--tp {tp} does not divide num_attention_heads" in result.notes
        return
    mine, my_kv = heads // tp, max(1, kv_heads // tp)
    assert result.sizes() == {((mine + 2 * my_kv) * width, 528), (528, mine * width)}
    is_cut = any(part * width % 128 for part, of in [(mine, heads), (my_kv, kv_heads)] if part < of)
    assert ("scale blocks" in result.notes) == is_cut


def test_a_checkpoint_needs_its_heads_only_to_split_them(from_model, tmp_path):
    rows = {"q_proj": 512, "k_proj": 128, "v_proj": 128, "o_proj": 512}
    write_header(tmp_path / "model.safetensors", {f"attn.{x}": [n, 512] for x, n in rows.items()})
    assert from_model(tmp_path).sizes() == {(768, 512), (512, 512)}
    result = from_model(tmp_path, "--tp", 2)
    assert result.code == 2 and "needs num_attention_heads" in result.notes


def test_unknown_sharding_is_named_once(from_model, tmp_path):
    shapes = {f"layers.{i}.{name}": [512, 256] for i in range(3) for name in ("blend", "x.proj")}
    path = write_header(tmp_path / "model.safetensors", shapes)
    assert from_model(path).notes == ""
    result = from_model(path, "--tp", 2, 4)
    assert result.sizes() == {(512, 256)}
    assert result.notes.splitlines() == [
        f"dg-aot: layers.*.{name} is listed whole, since its sharding is unknown"
        for name in ("blend", "x.proj")
    ]


def test_a_shard_that_cuts_a_scale_block_is_named(from_model):
    path = PROJECT / "tests/models/qwen3-30b-a3b.json"
    assert from_model(path, "--tp", 2).notes == from_model(path, "--tp", 4, "--ep", 4).notes == ""
    result = from_model(path, "--tp", 4)
    assert result.sizes("grouped") == mlp(2048, 192)
    assert "--tp 4 cuts mlp.experts.down_proj into shards of 192" in result.notes


def test_a_tower_that_cannot_be_split_stays_whole(from_model):
    tower = SIGLIP | {"num_attention_heads": 6, "vision_use_head": False}
    result = from_model(SERVED["Gemma 3"][0] | {"vision_config": tower}, "--tp", 4)
    assert {(1024, 2560), (3456, 1152), (1152, 4304)} < result.sizes()
    assert "the vision layers are listed whole" in result.notes


@pytest.mark.parametrize("text", [PHI_4, small("qwen3")], ids=kind_of)
def test_a_tower_that_is_left_out_is_named(from_model, text):
    result = from_model({"model_type": "novel", "text_config": text, "vision_config": {}})
    assert result.sizes() == from_model(text).sizes()
    assert "only the language model is listed" in result.notes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "novel"}, "does not know it; check the config, install a transformers"),
        ({"model_type": None}, "'model_type' is missing"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, over the limit of 1024"),
        ({"vision_config": {"depth": 10**9}}, "depth is 1000000000, over the limit of 1024"),
        ({"num_experts": 10**9}, "num_experts is 1000000000, over the limit of 65536"),
        ({"intermediate_size": 2**32}, "neither may pass"),
        (attention(1000, 5, 5, 200, intermediate_size=8), "no layer that dg_aot"),
    ],
)
def test_a_bad_config_is_refused_quickly(from_model, changes, message):
    started = time.process_time()
    result = from_model(PHI_4 | changes)
    assert result.code == 2 and message in result.notes and "config.json" in result.notes
    assert time.process_time() - started < 10


@pytest.mark.slow
def test_a_model_of_too_many_modules_is_refused(from_model):
    result = from_model({"model_type": "switch_transformers", "num_experts": 60_000})
    assert result.code == 2 and "over 50000 modules" in result.notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"", "no valid safetensors header"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.safetensors", b'\x08\0\0\0\0\0\0\0{"a": 1}', "no valid safetensors header"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "b"}}', "'b', which is missing"),
        ("model.safetensors.index.json", b'{"weight_map": 1}', "weight_map must"),
    ],
)
def test_a_bad_checkpoint(from_model, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    result = from_model(tmp_path)
    assert result.code == 2 and message in result.notes and name in result.notes


def test_a_checkpoints_own_code_never_runs(from_model, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    assert from_model(PHI_4 | own | {"attn_implementation": "own"}).sizes()
    assert from_model(PHI_4 | own | {"model_type": "own"}).code == 2
    assert not (tmp_path / "ran").exists()


def test_without_transformers(tmp_path):
    code = "import sys; sys.modules['transformers'] = None; from dg_aot.cli.app import main; "
    code += f"sys.argv[1:] = ['shapes', 'from-model', {str(tmp_path)!r}]; main()"
    (tmp_path / "config.json").write_text(json.dumps(PHI_4))
    done = python(code, check=False)
    assert done.returncode == 2 and "install a transformers" in done.stderr
    write_header(tmp_path / "model.safetensors", {"layers.0.mlp.down_proj": [5120, 17920]})
    assert "k = 17920" in python(code).stdout


def test_infinity_as_transformers_saves_it(from_model, tmp_path):
    transformers.AutoConfig.for_model("mamba2", num_hidden_layers=1).save_pretrained(tmp_path)
    result = from_model(tmp_path, "--tp", 2)
    assert (4096, 4096) in result.sizes() and "mixer.in_proj is listed whole" in result.notes


@pytest.mark.parametrize("options", ["--tp=1 8", "--tp 1 8", "--tp=1 --tp=8", "--tp=8 1 --ep=1"])
def test_each_way_to_list_tp_sizes(from_model, options):
    path = PROJECT / "tests/models/qwen3-8b.json"
    expected = from_model(path).sizes() | from_model(path, "--tp", 8).sizes()
    assert from_model(path, *options.split()).sizes() == expected


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_check_fails_when_there_is_nothing_to_check(tmp_path, flags):
    (tmp_path / "empty.toml").write_text("version = 1\n")
    for path in tmp_path / "empty.toml", PROJECT / "shapes/tuned/h200-132sm.toml", tmp_path:
        done = cli("shapes", "check", path, *flags, check=False)
        assert done.returncode == 2 and "nothing was checked" in done.stderr and not done.stdout
