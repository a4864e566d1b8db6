"""Checkpoints as `convert` finds them, and as `save_pretrained` writes them afterwards."""

import copy
import io
import json
import shutil
import struct

import pytest
import safetensors.torch
import torch
import transformers
from support import FP8, SQUARE, TESTS, error, python, same_bits, widened
from support.causal_lms import KINDS, logits, small
from support.checkpoints import BLOCK_FP8, O_PROJ, assert_survives_saving, blocks, stored, write
from torch import nn

import dg_aot
from dg_aot.nn import Linear, convert

MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "ignore": ["lm_head"]}
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": _FLOAT8 | {"strategy": "block", "block_structure": [128, 128]},
            "input_activations": _FLOAT8
            | {"strategy": "group", "group_size": 128, "dynamic": True},
        }
    },
}


def compressed_blocks(key, weight):
    return blocks(key, weight, "_scale", lambda scale: scale.bfloat16())


def modelopt_blocks(key, weight):
    return blocks(key, weight, "_scale", lambda scale: scale[:, None, :, None])


def odd_blocks(key, weight):
    data, scale = per_tensor(key, weight).values()
    return {key: data, f"{key}_scale": scale.expand(3, 5)}


def per_tensor(key, weight):
    scale = weight.abs().max().float() / 448
    return {key: (weight / scale).clamp(-448, 448).to(FP8), f"{key}_scale": scale}


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "mixtral", "phi3", "deepseek_v3"])
def test_a_saved_model_gives_the_same_logits(load, tmp_path, kind):
    if kind == "deepseek_v3":
        pytest.importorskip("compressed_tensors")  # its small sizes take a scale for each row
    model = small(kind).to(load.device)
    convert(model, skip="layers.0.self_attn.o_proj")
    again = assert_survives_saving(model, load, tmp_path / "first")
    assert_survives_saving(again, load, tmp_path / "second", max_shard_size="100KB")
    first, second = (stored(tmp_path / name)[0] for name in ("first", "second"))
    assert first.keys() == second.keys()
    # Some releases of transformers widen a router's bias as they load it.
    assert [k for k in first if not same_bits(first[k].float(), second[k].float())] == []


def test_the_saved_files_are_a_standard_checkpoint(tmp_path):
    model = small("qwen3_moe")
    model.save_pretrained(tmp_path / "float")
    convert(model, skip=O_PROJ)
    model.save_pretrained(tmp_path / "fp8")
    (floats, _), (state, settings) = stored(tmp_path / "float"), stored(tmp_path / "fp8")
    assert settings.items() >= BLOCK_FP8.items()
    routers = {f"model.layers.{layer}.mlp.gate" for layer in range(2)}
    assert set(settings["modules_to_not_convert"]) == {O_PROJ, "lm_head", *routers}
    expected = dict(floats)
    for key in (key for key in floats if key.endswith("_proj.weight") and O_PROJ not in key):
        expected[key], expected[f"{key}_scale_inv"] = dg_aot.quantize(floats[key], SQUARE)
    assert state.keys() == expected.keys() and all(same_bits(state[k], expected[k]) for k in state)


@pytest.mark.slow
def test_transformers_loads_it_without_dg_aot(tmp_path):
    for kind in (kinds := ["qwen3", "qwen3_moe", "deepseek_v3"]):
        model = small(kind)
        torch.save(logits(model), tmp_path / f"{kind}.pt")
        convert(model, block=SQUARE)
        model.save_pretrained(tmp_path / kind)
    code = f"""
import runpy, sys, torch, transformers
logits = runpy.run_path("support/causal_lms.py")["logits"]  # its package would import dg_aot
for kind in {kinds}:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(kind, output_loading_info=True)
    expected = torch.load(kind + ".pt").float()
    assert not any(info.values()) and "dg_aot" not in sys.modules, info
    print(float((logits(model) - expected).norm() / expected.norm()))
""".replace("\nfor kind", f"\nimport os; os.chdir({str(tmp_path)!r})\nfor kind")
    errors = python(code, CUDA_VISIBLE_DEVICES="").stdout.split()
    assert len(errors) == len(kinds) and max(map(float, errors)) < 0.08


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_types_and_a_tied_head(load, tmp_path, dtype):
    model = small("qwen3", dtype, tie_word_embeddings=True).to(load.device)
    convert(model)
    assert_survives_saving(model, load, tmp_path)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_power_of_two_scales_are_recorded(load, tmp_path, kind):
    model = small(kind).to(load.device)
    convert(model, pow2_scales=True)
    assert_survives_saving(model, load, tmp_path)
    assert stored(tmp_path)[1]["scale_fmt"] == "ue8m0"


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_a_partly_converted_model(load, tmp_path, duplicate):
    model = small("qwen3").to(load.device)
    convert(model.model.layers[1])
    convert(model, skip="*")
    assert_survives_saving(duplicate(model), load, tmp_path)


def test_a_model_that_convert_never_saw_is_saved_in_float(tmp_path, caplog):
    model = small("qwen3_moe")
    convert(model.model)
    model.save_pretrained(tmp_path)
    assert stored(tmp_path)[1] is None and "saved dequantised" in caplog.text
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert same_bits(logits(again), logits(dg_aot.nn.dequantize(model)))


def test_a_given_state_dict_is_what_is_saved(load, tmp_path):
    model, other = small("qwen3_moe"), small("qwen3_moe", initializer_range=0.03)
    convert(model), convert(other)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    convert(again := load(tmp_path))
    assert same_bits(logits(again), logits(other.to(load.device)))


def test_transformers_is_not_patched():
    convert(small("qwen3"))
    assert transformers.PreTrainedModel.save_pretrained.__code__.co_filename.endswith(
        "modeling_utils.py"
    )


RELEASED = TESTS / "nn" / "released"
releases = pytest.mark.parametrize("release", ["3ba8e55", "3e152b1"])


@releases
def test_a_releases_state_dict_loads(device, release):
    """Each release wrote its own files, from a random Qwen3-MoE, with the logits that it gave."""
    old = torch.load(RELEASED / release / "state.pt", map_location=device)
    config = transformers.AutoConfig.from_pretrained(RELEASED / "3e152b1" / "checkpoint")
    del config.quantization_config
    config.name_or_path = ""
    convert(model := transformers.AutoModelForCausalLM.from_config(config).eval())
    model.load_state_dict(old["state"])
    state = model.state_dict()
    assert list(state) == list(old["state"]) and error(logits(model), old["logits"]) < 0.08
    assert all(
        x.dtype == state[k].dtype and same_bits(x, state[k]) for k, x in old["state"].items()
    )


@releases
def test_a_releases_checkpoint_loads(load, release):
    old = torch.load(RELEASED / release / "state.pt")
    convert(model := load(RELEASED / release / "checkpoint"))
    for name, weight in model.named_parameters():
        stored = old["state"][name]
        if stored.dtype == FP8:
            stored = widened((stored, old["state"][f"{name}_scale_inv"])).float().to(weight.dtype)
        assert torch.equal(weight.clone().cpu(), stored), name
    assert error(logits(model).cpu(), old["logits"]) < 0.08


def test_a_model_with_a_vision_tower(load, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    config = transformers.LlavaConfig(
        text_config=small("llama").config.to_dict(),
        vision_config=sizes | {"model_type": "clip_vision_model", "image_size": 32},
    )
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config, dtype=torch.bfloat16).to(load.device).eval()
    convert(model, skip="vision_tower")
    again = assert_survives_saving(model, lambda folder: load(folder, auto), tmp_path)
    state, settings = stored(tmp_path)
    floats = {key.removesuffix(".weight") for key in state if "vision" in key and "_proj.w" in key}
    assert floats and floats <= set(settings["modules_to_not_convert"])
    assert all(same_bits(x, again.state_dict()[key]) for key, x in model.state_dict().items())


def test_a_layer_of_part_blocks_is_saved_in_float(load, tmp_path, caplog):
    model = small("qwen3", intermediate_size=192).to(load.device)
    convert(model, block=SQUARE)
    assert_survives_saving(model, load, tmp_path)
    state, settings = stored(tmp_path)
    assert state["model.layers.0.mlp.up_proj.weight"].dtype == torch.bfloat16
    assert "model.layers.0.mlp.up_proj" in settings["modules_to_not_convert"]
    assert "6 of 14 layers" in caplog.text


def with_another_size(model):
    model.model.layers[0].mlp.up_proj = Linear(128, 512, bias=False)


def with_an_added_layer(model):
    model.model.extra = Linear(128, 128)


def with_no_weights(model):
    model.model.layers[0].to("meta")


@pytest.mark.parametrize(
    ("sizes", "change", "message"),
    [
        ({"hidden_size": 192}, lambda model: None, "whole number of blocks"),
        ({}, with_another_size, "up_proj.weight differs"),
        ({}, with_an_added_layer, "extra.weight differs"),
        ({}, with_no_weights, "not loaded"),
    ],
)
def test_saving_raises_where_no_right_file_exists(tmp_path, sizes, change, message):
    model = small("qwen3", **sizes)
    convert(model, block=SQUARE)
    change(model)
    with pytest.raises(dg_aot.UnsupportedError, match=message):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_float_model_is_saved_as_ever(tmp_path):
    convert(small("qwen3"))
    small("qwen3").save_pretrained(tmp_path)
    state, settings = stored(tmp_path)
    assert settings is None and {tensor.dtype for tensor in state.values()} == {torch.bfloat16}


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize(
    ("settings", "form"),
    [(BLOCK_FP8, blocks), (MODELOPT, modelopt_blocks), (COMPRESSED, compressed_blocks)],
    ids=["fp8", "modelopt", "compressed-tensors"],
)
def test_a_checkpoint_is_loaded_converted_and_saved_again(load, tmp_path, kind, settings, form):
    if settings is COMPRESSED:
        pytest.importorskip("compressed_tensors")
    original = small(kind)
    listed = {"modules_to_not_convert" if settings is BLOCK_FP8 else "ignore": ["lm_head", O_PROJ]}
    state = write(tmp_path / "theirs", original, settings | listed, form, floats=O_PROJ)
    model = load(tmp_path / "theirs")
    assert convert(model).skipped.keys() == {"lm_head", O_PROJ}
    assert error(logits(model).cpu(), logits(original)) < 0.12
    assert_survives_saving(model, load, tmp_path / "ours")
    saved, saved_settings = stored(tmp_path / "ours")
    assert saved_settings.items() >= BLOCK_FP8.items()
    assert all(same_bits(saved[key], state[key]) for key in state if key.endswith(".weight"))


@pytest.mark.parametrize(
    ("key", "pattern"),
    [
        ("modules_to_not_convert", "o_proj"),
        ("modules_to_not_convert", "model.layers.*.self_attn.o_proj"),
        ("ignored_layers", "self_attn.o_proj"),
        ("ignore", "re:.*o_proj$"),
        ("exclude_modules", "*o_proj*"),
        ("no_list", "at all"),
    ],
)
def test_what_a_checkpoint_keeps_stays_in_bf16(load, tmp_path, key, pattern):
    original = small("qwen3")
    write(tmp_path, original, BLOCK_FP8 | {key: [pattern, "lm_head"]}, floats="o_proj")
    model = load(tmp_path)
    report = convert(model)
    assert len(report.converted) == 12
    assert ("checkpoint lists" if key != "no_list" else "unquantised") in report.skipped[O_PROJ]
    weights = (each.get_submodule(O_PROJ).weight.cpu() for each in (model, original))
    assert same_bits(*weights) and error(logits(model).cpu(), logits(original)) < 0.12


def test_a_list_matches_whole_parts_of_a_name():
    model = small("qwen3", num_hidden_layers=11, layer_types=None)
    model.config.quantization_config = {"ignored_layers": ["model.layers.1", "mlp.gate", "_proj"]}
    assert {name[:15] for name in convert(model).skipped} == {"model.layers.1.", "lm_head"}


@pytest.mark.parametrize("key", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
def test_what_a_model_keeps_in_fp32_is_left(key):
    model = small("qwen3")
    setattr(model, key, ["o_proj"])
    assert convert(model).skipped[O_PROJ] == f"the model lists it in {key}"


@pytest.mark.parametrize("has_settings", [True, False])
def test_dropped_scales_of_another_form_are_refused_by_name(tmp_path, has_settings):
    settings = MODELOPT | {"quant_algo": "FP8"}
    write(tmp_path, small("qwen3"), settings if has_settings else None, odd_blocks)
    if not has_settings:  # ModelOpt's older exports have a file of their own
        own = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(dg_aot.InputValueError, match=r"FP8\).*\[3, 5\]"):
        convert(model)
    assert not any(isinstance(module, Linear) for module in model.modules())


def test_dropped_scales_that_cannot_be_found_are_refused(tmp_path):
    write(tmp_path / "gone", small("qwen3"), MODELOPT, modelopt_blocks)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "gone")
    shutil.rmtree(tmp_path / "gone")
    with pytest.raises(dg_aot.InputValueError, match=r"modelopt.*without their scales"):
        convert(model)


def test_a_weight_that_was_changed_after_loading_is_not_read_again(tmp_path):
    write(tmp_path, small("qwen3"), BLOCK_FP8)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    changed = model.get_submodule(O_PROJ).weight.detach().neg_().clone()
    convert(model)
    layer = model.get_submodule(O_PROJ)
    assert error(dg_aot.dequantize((layer.weight, layer.weight_scale_inv)), changed) < 0.01


def misalign(path):
    """Pads the header, so that the data starts 8 bytes past a multiple of 16."""
    raw = path.read_bytes()
    (size,) = struct.unpack("<Q", raw[:8])
    header = raw[8 : 8 + size] + b" " * (-size % 16)
    path.write_bytes(struct.pack("<Q", len(header)) + header + raw[8 + size :])


def test_a_mapped_file_may_start_anywhere(load, tmp_path):
    original = small("qwen3_moe")
    write(tmp_path, original, BLOCK_FP8)
    misalign(tmp_path / "model.safetensors")
    model = load(tmp_path)
    convert(model)
    assert error(logits(model).cpu(), logits(original)) < 0.12


def test_a_state_dict_in_a_mapped_file_may_start_anywhere(tmp_path):
    layer, x = Linear.from_float(nn.Linear(256, 256, False)), torch.randn(3, 256)
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "layer")
    misalign(tmp_path / "layer")
    state, loaded = safetensors.torch.load_file(tmp_path / "layer"), Linear(256, 256, False, "meta")
    assert state["weight"].data_ptr() % 16 == 8
    loaded.load_state_dict(state, assign=True)
    assert same_bits(loaded(x), layer(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS[::4] + [k for k in ("ergo", "qwen4_text") if k in KINDS])
def test_any_family_is_saved_rightly_or_not_at_all(tmp_path, kind):
    try:
        small(kind).save_pretrained(tmp_path / "float")
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
        expected = logits(model)
    except Exception as cause:
        pytest.skip(f"transformers cannot save and load it small: {cause!r:.100}")
    if not convert(model).converted:
        pytest.skip("it has no layer to convert")
    try:
        model.save_pretrained(tmp_path / "fp8")
    except dg_aot.UnsupportedError:
        assert not (tmp_path / "fp8").exists()
        return
    config = transformers.AutoConfig.from_pretrained(tmp_path / "fp8")
    if (settings := getattr(config, "quantization_config", {})).get("quant_method") == "fp8":
        settings["dequantize"] = True
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", config=config)
    assert error(logits(again), expected) < 1.5 * error(logits(model), expected) + 0.01
    convert(again)
    assert same_bits(logits(again), logits(model))
