"""`from_pretrained`, against transformers' own loading and `convert`."""

import json

import pytest
import torch
import transformers
from support import FP8, same_bits
from support.causal_lms import KINDS, logits, small
from support.checkpoints import BLOCK_FP8, O_PROJ, blocks, stored, write

import dg_aot
from dg_aot.nn import Experts, Linear, convert, from_pretrained
from dg_aot.nn.hf import swapping

Auto = transformers.AutoModelForCausalLM


def assert_loads_as_convert_gives(folder, device="cpu", **options):
    model, info = from_pretrained(folder, device_map=device, output_loading_info=True, **options)
    convert(other := Auto.from_pretrained(folder, device_map=device), **options)
    assert not any(info.values()) and not model.training and model.dtype == other.dtype
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys() and all(same_bits(ours[k], theirs[k]) for k in ours)
    assert same_bits(logits(model), logits(other))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt2", "gpt_oss"])
def test_a_float_checkpoint(device, tmp_path, kind):
    small(kind).save_pretrained(tmp_path, max_shard_size="400KB")
    assert_loads_as_convert_gives(tmp_path, device)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS[1::12])
def test_any_family(tmp_path, kind):
    try:
        small(kind).save_pretrained(tmp_path)
        model, info = Auto.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(info.values()) and logits(model).isfinite().all()
    except Exception as cause:
        pytest.skip(f"transformers cannot save and load it small: {cause!r:.100}")
    assert_loads_as_convert_gives(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"skip": "o_proj", "include": "lm_head"}, {"block": (1, 32)}, {"format": "mxfp4"}]
)
def test_the_options_of_convert(tmp_path, options):
    small("qwen3", tie_word_embeddings=True).save_pretrained(tmp_path)
    assert_loads_as_convert_gives(tmp_path, **options)


def test_an_fp8_checkpoint_keeps_its_bits(load, tmp_path):
    state = write(tmp_path / "theirs", small("qwen3_moe"), BLOCK_FP8, floats=O_PROJ)
    model = assert_loads_as_convert_gives(tmp_path / "theirs", load.device)
    assert type(model.model.layers[1].mlp.experts) is Experts
    model.save_pretrained(tmp_path / "ours")
    saved = stored(tmp_path / "ours")[0]
    assert saved.keys() == state.keys() and all(same_bits(saved[k], state[k]) for k in state)


def test_the_float_model_is_never_held(tmp_path, monkeypatch):
    small("qwen3_moe").save_pretrained(tmp_path)
    held, real = [], swapping.replacement

    def replacement(name, old, *rest):
        held.extend(each.is_meta for each in old.parameters())
        return real(name, old, *rest)

    monkeypatch.setattr(swapping, "replacement", replacement)
    model = from_pretrained(tmp_path)
    assert held == [True] * 12 and not any(each.is_meta for each in model.parameters())
    assert not [name for name, _ in model.named_buffers() if "rotary" not in name]


def test_the_options_of_transformers(tmp_path):
    small("qwen3").save_pretrained(tmp_path)
    options = {"dtype": torch.float16, "attn_implementation": "eager", "rms_norm_eps": 0.5}
    model = from_pretrained(str(tmp_path), device_map="auto", local_files_only=True, **options)
    assert model.get_submodule(O_PROJ).weight.dtype == logits(model).dtype == torch.float16
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    with pytest.raises(dg_aot.InputValueError, match="takes no trainable"):
        from_pretrained(tmp_path, trainable=True)
    with pytest.raises(dg_aot.UnsupportedError, match="device map"):
        from_pretrained(tmp_path, device_map={"": "disk"})


def int8(key, weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    return {key: (weight / scale).round().clamp(-127, 127).char(), f"{key}_scale": scale}


def with_extra(suffix):
    return lambda key, w: blocks(key, w) | {key.replace("weight", suffix): torch.ones(w.shape[1])}


ROTATED = {"config_groups": {"r": {"type": "hadamard", "apply": [{"location": "input"}]}}}
W8 = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}
INT8 = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]}
INT8 |= {"quantization_status": "compressed", "config_groups": {"all": W8}}


@pytest.mark.parametrize(
    ("settings", "form", "named"),
    [
        ({"quant_method": "quux"}, blocks, "quux"),
        ({"quant_method": "quux"}, lambda key, weight: {}, "quux"),
        ({"quant_method": "modelopt", "quant_algo": "FP6"}, blocks, "FP6"),
        (INT8, int8, "stored as int8"),
        (BLOCK_FP8, lambda key, weight: {key: weight.to(FP8)}, "no scales"),
        (BLOCK_FP8, with_extra("pre_quant_scale"), "pre_quant_scale"),
        (BLOCK_FP8, with_extra("weight_zero_point"), "weight_zero_point"),
        (BLOCK_FP8, with_extra("weight_g_idx"), "weight_g_idx"),
        (BLOCK_FP8 | {"transform_config": ROTATED}, blocks, "transform_config"),
    ],
)
def test_what_it_cannot_apply_is_refused_by_name(tmp_path, settings, form, named):
    write(tmp_path, small("qwen3", num_hidden_layers=1, layer_types=None), settings, form)
    with pytest.raises(dg_aot.UnsupportedError, match=named):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("settings", "form", "named"),
    [({"quant_method": "quux"}, lambda key, weight: {}, "quux"), (INT8, int8, "stored as int8")],
)
def test_convert_leaves_an_unknown_format_by_name(tmp_path, settings, form, named):
    pytest.importorskip("compressed_tensors")
    write(tmp_path, small("qwen3"), settings, form)
    before = list((model := Auto.from_pretrained(tmp_path)).parameters())
    report = convert(model)
    assert not report.converted and named in report.skipped[O_PROJ]
    assert list(map(id, model.parameters())) == list(map(id, before))


def test_a_config_that_does_not_describe_the_files(tmp_path):
    small("qwen3").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"intermediate_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(dg_aot.InputValueError, match=r"gate_proj.* config\.json describes"):
        from_pretrained(tmp_path)


def test_a_layer_that_is_skipped_gets_its_true_floats(tmp_path):
    state = write(tmp_path, small("qwen3"), BLOCK_FP8)
    layer = from_pretrained(tmp_path, skip="o_proj").get_submodule(O_PROJ)
    pair = state[f"{O_PROJ}.weight"], state[f"{O_PROJ}.weight_scale_inv"]
    assert not isinstance(layer, Linear)
    assert same_bits(layer.weight.detach(), dg_aot.dequantize(pair, torch.bfloat16))
