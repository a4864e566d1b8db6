import json
import os
import re
import sys

import pytest
import safetensors.torch
import torch
import transformers
from support import PROJECT, SQUARE, error, run, same_bits
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import dg_aot

MODEL = os.environ.get("TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": 96}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
FP8_CONFIG = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def tiny(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MIXTURE, **changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def logits(model):
    return model(torch.arange(40, device=model.device)[None]).logits


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_a_bf16_model(device, kind):
    model = tiny(kind)
    before, report = logits(model), dg_aot.nn.convert(model)
    assert list(report.skipped) == ["lm_head"] and error(logits(model), before) < 0.1
    assert ("model.layers.0.mlp.experts" in report.converted) == (kind == "qwen3_moe")


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_a_block_fp8_checkpoint(device, kind, tmp_path):
    original = tiny(kind)
    original.save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for key in [key for key in state if key.endswith("_proj.weight")]:
        state[key], state[f"{key}_scale_inv"] = dg_aot.quantize(state[key], SQUARE)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": FP8_CONFIG}))

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)
    assert list(dg_aot.nn.convert(model).skipped) == ["lm_head"]
    assert error(logits(model), logits(original)) < 0.1
    if device == "cuda":  # with no GPU, transformers dequantises as it loads
        key = "model.layers.0.self_attn.q_proj.weight"
        assert same_bits(model.state_dict()[key].cpu(), state[key])


def with_fp8_modules(block):
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    return replace_with_fp8_linear(tiny("qwen3_moe"), ["lm_head"], config, pre_quantized=True)


def test_fp8_modules_hand_over_their_weights_unchanged():
    source, model = tiny("qwen3_moe"), with_fp8_modules(SQUARE)
    dg_aot.nn.convert(source)
    model.load_state_dict(source.state_dict(), assign=True)
    dg_aot.nn.convert(model)
    assert isinstance(model.model.layers[0].mlp.experts, dg_aot.nn.Experts)
    assert same_bits(logits(model), logits(source))


def test_another_block_size_is_refused_by_name():
    model = with_fp8_modules((64, 64)).to_empty(device="cpu")
    with pytest.raises(ValueError, match="q_proj has the block size 64×64"):
        dg_aot.nn.convert(model)


def test_experts_with_another_activation_are_left():
    report = dg_aot.nn.convert(tiny("qwen3_moe", hidden_act="gelu"))
    assert "activation" in report.skipped["model.layers.0.mlp.experts"]


@pytest.mark.slow
def test_a_real_model_keeps_its_perplexity(device):
    if "TEST_MODEL" not in os.environ:
        try:
            transformers.utils.cached_file(MODEL, "model.safetensors")
        except Exception as cause:  # each version of the hub's client fails in its own way
            pytest.skip(f"set TEST_MODEL to a folder with {MODEL}: {type(cause).__name__}")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    done = run(sys.executable, PROJECT / "examples/generate.py", MODEL, "--tokens", 4, **hidden)
    print(done.stdout)
    assert f"on {device}" in done.stdout
    assert abs(float(re.search(r"ratio: ([\d.]+)", done.stdout)[1]) - 1) < 0.03


@pytest.mark.slow
def test_the_real_model_is_skipped_with_no_internet(monkeypatch, tmp_path):
    monkeypatch.delenv("TEST_MODEL", raising=False)
    test = f"{__file__}::test_a_real_model_keeps_its_perplexity[cpu]"
    offline = {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path}
    done = run(sys.executable, "-m", "pytest", "-rs", "-p", "no:cacheprovider", test, **offline)
    assert "1 skipped" in done.stdout and "set TEST_MODEL" in done.stdout
