"""What a saved checkpoint keeps of its source, and the state dicts of other tools."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import FP8, SQUARE, error, same_bits, widened
from support.causal_lms import logits, small
from support.checkpoints import BLOCK_FP8, O_PROJ, assert_survives_saving, stored, write
from torch import nn

import dg_aot
from dg_aot.nn import Linear, convert, from_pretrained

Auto = transformers.AutoModelForCausalLM
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}


def per_tensor(key, weight):
    data, scale = dg_aot.quantize(weight, (None, None))
    inputs = {key.replace("weight", "input_scale"): torch.tensor(0.02)}
    return {key: data, f"{key}_scale": scale.view(())} | inputs


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    state = {key: each.clone() for key, each in load_file(path).items()}
    save_file(state | tensors, path, {"format": "pt"})


def converted(folder, **options):
    convert(model := Auto.from_pretrained(folder), **options)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes", "group"),
    [
        ("qwen3_5_text", {}, ["linear_attn.in_proj_a", "linear_attn.in_proj_b"]),
        ("deepseek_v3", {}, ["self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"]),
    ],
)
def test_layers_that_the_servers_fuse_are_saved_alike(load, tmp_path, kind, sizes, group):
    convert(model := small(kind, **sizes).to(load.device), block=SQUARE)
    assert_survives_saving(model, load, tmp_path)
    state, settings = stored(tmp_path)
    for name in (f"model.layers.0.{child}" for child in group):
        assert state[f"{name}.weight"].dtype == torch.bfloat16
        assert name in settings["modules_to_not_convert"]


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "block"), [(192, (1, None)), (128, SQUARE)])
def test_the_default_block_suits_the_model(tmp_path, hidden, block):
    pytest.importorskip("compressed_tensors")
    convert(model := small("llama", hidden_size=hidden))
    assert model.get_submodule(O_PROJ).block == block
    assert_survives_saving(model, Auto.from_pretrained, tmp_path)
    assert stored(tmp_path)[0][f"{O_PROJ}.weight"].dtype == FP8


def test_a_few_small_layers_do_not_change_the_default_block():
    convert(model := small("qwen3_5_text"))
    assert model.model.layers[0].linear_attn.in_proj_a.block == SQUARE


def test_a_state_in_blocks_loads_where_the_default_is_rows():
    old, new = (small("qwen3_moe", hidden_size=192, initializer_range=r) for r in (0.03, 0.02))
    convert(old, block=SQUARE), convert(new)
    new.load_state_dict(old.state_dict())
    assert same_bits(logits(new), logits(old))


def own_scales(key, weight):
    data, scale = dg_aot.quantize(weight, SQUARE, pow2_scales=True)
    return {key: (data.float() / 2).to(FP8), f"{key}_scale_inv": scale * 2}


@pytest.mark.slow
def test_weights_in_part_blocks_are_never_rounded_twice(load, tmp_path):
    state = write(tmp_path / "theirs", small("qwen3", intermediate_size=336), BLOCK_FP8, own_scales)
    convert(model := load(tmp_path / "theirs"))
    again = assert_survives_saving(model, load, tmp_path / "ours")
    assert all(same_bits(each.cpu(), state[key]) for key, each in again.state_dict().items())
    plain = Auto.from_pretrained(tmp_path / "ours", device_map="cpu")
    key = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(plain.get_parameter(key), model.get_parameter(key).cpu())


def test_the_partners_of_a_skipped_layer_keep_their_bits(tmp_path):
    write(tmp_path / "theirs", small("qwen3"), BLOCK_FP8, own_scales)
    model = from_pretrained(tmp_path / "theirs", skip="k_proj")
    model.save_pretrained(tmp_path / "ours")
    assert stored(tmp_path / "ours")[0]["model.layers.0.self_attn.q_proj.weight"].itemsize == 2
    assert same_bits(logits(from_pretrained(tmp_path / "ours")), logits(model))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["float", "fp8", "modelopt"])
@pytest.mark.parametrize("make", [converted, from_pretrained])
def test_all_else_comes_through(tmp_path, source, make):
    model, theirs = small("qwen3"), tmp_path / "theirs"
    others = {"mtp.fc.weight": torch.randn(16, 32).bfloat16()}
    if source == "float":
        model.save_pretrained(theirs)
    elif source == "fp8":
        write(theirs, model, BLOCK_FP8 | {"novel": [1]})
        others |= own_scales("mtp.mlp.up_proj.weight", torch.randn(128, 128))
    else:
        write(theirs, model, MODELOPT | {"kv_cache_scheme": {"num_bits": 8}}, per_tensor)
        others["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.3)
    add_tensors(theirs, others)
    (before, settings), model = stored(theirs), make(theirs)
    shutil.rmtree(theirs)
    copy.deepcopy(model).save_pretrained(tmp_path / "ours")
    after, saved_settings = stored(tmp_path / "ours")
    assert all(same_bits(after[key], before[key]) for key in (before if settings else others))
    if settings:
        assert saved_settings == settings and after.keys() == before.keys()
    else:
        assert "mtp.fc" in saved_settings["modules_to_not_convert"]


def test_a_part_of_a_model_takes_no_strangers_along(tmp_path):
    small("qwen3").save_pretrained(tmp_path / "theirs")
    model = from_pretrained(
        tmp_path / "theirs", num_hidden_layers=1, layer_types=["full_attention"]
    )
    model.save_pretrained(tmp_path / "ours")
    assert not [key for key in stored(tmp_path / "ours")[0] if "layers.1" in key]


@pytest.mark.slow
def test_fp8_experts_are_not_called_fp4(load, tmp_path):
    model = small("deepseek_v4", torch.float32, o_groups=2).to(load.device)
    model.config.expert_dtype = "fp4"
    convert(model, block=SQUARE)
    assert_survives_saving(model, load, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["expert_dtype"] == "fp8"


def test_experts_save_the_input_scales_that_they_last_loaded(tmp_path):
    state = write(tmp_path / "theirs", small("qwen3_moe"), MODELOPT, per_tensor)
    model = converted(tmp_path / "theirs")
    changed = {k: torch.tensor(0.5) for k in state if k.endswith("input_scale") and ".2." not in k}
    assert not model.load_state_dict(changed, strict=False).unexpected_keys
    model.save_pretrained(tmp_path / "ours")
    saved = stored(tmp_path / "ours")[0]
    assert [key for key, each in (state | changed).items() if not same_bits(saved[key], each)] == []


def test_floats_under_settings_for_fp8_are_read_again(load, tmp_path):
    write(tmp_path, original := small("qwen3_moe"), BLOCK_FP8, floats="proj")
    convert(model := load(tmp_path)), convert(original.to(load.device))
    assert same_bits(logits(model), logits(original))


def test_experts_that_a_checkpoint_keeps_in_float_run_in_float(load, tmp_path):
    write(tmp_path, original := small("qwen3_moe"), BLOCK_FP8, floats="experts")
    assert "unquantised" in convert(model := load(tmp_path)).skipped["model.layers.0.mlp.experts"]
    assert type(model.model.layers[0].mlp.experts) is type(original.model.layers[0].mlp.experts)
    assert error(logits(model).cpu(), logits(original)) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, "int4-g32-float"])
def test_a_layer_that_is_left_takes_any_converted_ones_state(format):
    source, model = small("gpt_oss", initializer_range=0.03), small("gpt_oss")
    convert(source, format=format), convert(model, skip="*")
    model.load_state_dict(source.state_dict())
    assert same_bits(logits(model), logits(dg_aot.nn.dequantize(source)))


@pytest.mark.slow
@pytest.mark.parametrize("option", [{"subfolder": "fp8"}, {"variant": "fp8"}], ids=str)
def test_a_checkpoint_beside_another(tmp_path, option):
    original, theirs = small("qwen3"), tmp_path / "fp8"
    small("qwen3", initializer_range=0.03).save_pretrained(tmp_path)
    state = write(theirs, original, MODELOPT, per_tensor)
    if "variant" in option:
        (theirs / "model.safetensors").rename(tmp_path / "model.fp8.safetensors")
        (theirs / "config.json").rename(tmp_path / "config.json")
    convert(model := Auto.from_pretrained(tmp_path, **option))
    assert same_bits(model.state_dict()[f"{O_PROJ}.weight"], state[f"{O_PROJ}.weight"])
    assert same_bits(logits(from_pretrained(tmp_path, **option)), logits(model))


def test_a_checkpoint_that_the_model_did_not_come_from_is_ignored(tmp_path):
    write(tmp_path / "other", small("qwen3", initializer_range=0.03), MODELOPT, per_tensor)
    (model := small("qwen3")).config.name_or_path = str(tmp_path)
    convert(model)
    assert model.get_submodule(O_PROJ).block == SQUARE


@pytest.mark.slow
@pytest.mark.parametrize("block", [SQUARE, (None, None)], ids=str)
def test_stacked_and_transposed_experts(tmp_path, block):
    text = small("qwen3_moe", hidden_size=384).config.to_dict()
    text = {key: each for key, each in text.items() if key not in ("model_type", "rope_parameters")}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    auto = transformers.AutoModelForImageTextToText
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "theirs")
    state, exact = stored(tmp_path / "theirs")[0], {}
    for key in [key for key in state if ".experts." in key]:
        data, scale = dg_aot.quantize(state[key].mT.contiguous(), block)
        state |= {
            key: data,
            f"{key}_weight_scale": (scale if block[0] else scale.flatten()).clone(),
        }
        exact[key] = widened((data, scale)).mT
    add_tensors(tmp_path / "theirs", {key: each.contiguous() for key, each in state.items()})
    convert(model := auto.from_pretrained(tmp_path / "theirs"))
    for each in model, from_pretrained(tmp_path / "theirs"):
        for key, values in exact.items():
            assert torch.equal(each.get_parameter(key), values.float().bfloat16())
    model.save_pretrained(tmp_path / "ours")
    saved = stored(tmp_path / "ours")[0]
    assert saved.keys() == state.keys() and all(same_bits(saved[k], state[k]) for k in state)


@pytest.mark.parametrize("how", ["convert", "by hand"])
def test_comfyuis_names(how):
    model, x = nn.Sequential(nn.Linear(256, 256, False)), torch.randn(3, 256)
    if how == "convert":
        convert(model)
    else:
        model[0] = Linear(256, 256, False, block=(None, None))
    weight = dg_aot.quantize(torch.randn(256, 256), (None, None))
    state = {"0.weight": weight.data, "0.scale_weight": weight.scale.view(())}
    assert not any(model.load_state_dict(state | {"0.scale_input": torch.tensor(0.02)}, False))
    tokens = dg_aot.quantize(x, scale=0.02)
    assert same_bits(model(x), dg_aot.gemm(tokens, weight, out_dtype=x.dtype))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_a_model_on_disk(tmp_path):
    (original := small("qwen3_moe")).save_pretrained(tmp_path / "float")
    places = {"model.layers": "disk", "lm_head": "disk", "model.embed_tokens": "cpu"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    options = {"device_map": places, "offload_folder": tmp_path / "offload"}
    model = Auto.from_pretrained(tmp_path / "float", **options)
    assert convert(model).converted == convert(original).converted
    assert same_bits(logits(model), logits(original))
    model.save_pretrained(tmp_path / "fp8")
    assert same_bits(logits(converted(tmp_path / "fp8")), logits(original))


def test_a_model_on_the_meta_device(tmp_path):
    floats, original = small("qwen3_moe").state_dict(), small("qwen3_moe")
    model = copy.deepcopy(original).to("meta")
    assert convert(model).converted == convert(original).converted
    with pytest.raises(dg_aot.UnsupportedError, match="not loaded"):
        model.save_pretrained(tmp_path / "early")
    model.load_state_dict(floats, assign=True)
    model.model.rotary_emb = original.model.rotary_emb
    assert same_bits(logits(model), logits(original))
