"""Checkpoints in MXFP4, INT4 and NVFP4: loaded, converted, trained through and saved."""

import copy
import json
from functools import partial

import pytest
import torch
import transformers
from support import error, float_cases, same_bits
from support import four_bit_checkpoints as written
from support.causal_lms import logits
from support.checkpoints import stored

import dg_aot
from dg_aot.nn import Experts, Linear, convert, from_pretrained

WRITERS = {
    "gpt-oss": (written.write_gpt_oss, "mxfp4-float"),
    "DeepSeek-V4": (written.write_deepseek_v4, "mxfp4"),
    "Kimi-K2.5": (written.write_kimi_k25, "int4-g32-float"),
    "ModelOpt": (written.write_modelopt_nvfp4, "nvfp4-float"),
    "W4A16": (partial(written.write_compressed, preset="W4A16"), "int4-g128-float"),
    "NVFP4": (partial(written.write_compressed, preset="NVFP4A16"), "nvfp4-float"),
    "MXFP4": (partial(written.write_compressed, preset="MXFP4A16"), "mxfp4-float"),
}


def float_model(model, exact):
    config = copy.deepcopy(model.config)
    return type(model).from_pretrained(None, config=config, state_dict=exact, dtype=torch.float32)


def experts_of(model):
    return [each for each in model.modules() if isinstance(each, Experts)]


def assert_is_exact(model, exact):
    """compressed-tensors unpacks into BF16."""
    for name, values in exact.named_parameters():
        own = model.get_parameter(name).clone().float().cpu()
        assert torch.allclose(own, values.cpu(), 2**-7, 0), name


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_it_loads_runs_and_saves_as_it_came(device, tmp_path, name):
    write, format = WRITERS[name]
    state = write(tmp_path / "theirs")
    options = {"device_map": device}
    model, info = from_pretrained(tmp_path / "theirs", **options, output_loading_info=True)
    assert not any(info.values()) and {each.format for each in experts_of(model)} == {format}
    assert_is_exact(model, exact := float_model(model, state))
    assert error(logits(model).cpu(), logits(exact).cpu()) < (0.1 if format == "mxfp4" else 0.03)
    model.save_pretrained(tmp_path / "ours")
    theirs, ours = (stored(tmp_path / each)[0] for each in ("theirs", "ours"))
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not same_bits(ours[key], theirs[key].to(ours[key].dtype))] == []
    assert [k for k in ours if ours[k].dtype != theirs[k].dtype and theirs[k].itemsize != 2] == []
    configs = [json.loads((tmp_path / at / "config.json").read_text()) for at in ("theirs", "ours")]
    for key in "quantization_config", "expert_dtype", "text_config":
        assert configs[0].get(key) == configs[1].get(key)
    assert same_bits(logits(from_pretrained(tmp_path / "ours", **options)), logits(model))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in WRITERS if name != "ModelOpt"])
def test_convert_adopts_what_transformers_loaded(load, tmp_path, name):
    """transformers cannot load ModelOpt's packed weights, nor gpt-oss's without a hub."""
    options = {"device_map": load.device}
    WRITERS[name][0](tmp_path)
    expected = from_pretrained(tmp_path, **options)
    if name == "gpt-oss":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = type(expected).from_pretrained(tmp_path, **options)
    assert 0.15 < convert(model).share < 1
    if name == "DeepSeek-V4" and transformers.__version__.startswith("5.17"):
        # That release leaves in 16 bits what the model wants in FP32.
        assert error(logits(model), logits(expected)) <= 0.06
    else:
        assert same_bits(logits(model), logits(expected))
    assert same_bits(logits(copy.deepcopy(model)), logits(model))


@pytest.mark.slow
def test_mxfp4_takes_fp8_tokens_where_that_is_asked_for(tmp_path):
    written.write_gpt_oss(tmp_path)
    usual, model = from_pretrained(tmp_path), from_pretrained(tmp_path, format="mxfp4")
    assert {each.format for each in experts_of(model)} == {"mxfp4"}
    assert torch.equal(experts_of(model)[0].down_proj, experts_of(usual)[0].down_proj)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "W4A16", "NVFP4"])
def test_changed_and_skipped_layers_are_saved_as_they_are(tmp_path, name):
    WRITERS[name][0](tmp_path / "theirs")
    model = from_pretrained(tmp_path / "theirs", skip=["layers.0.mlp", "k_proj"])
    for weight in experts_of(model)[0].parameters():
        weight.copy_(torch.randn(weight.shape) / 20)
    model.save_pretrained(tmp_path / "ours")
    again = from_pretrained(tmp_path / "ours")
    assert [each.format for each in experts_of(again)] == [WRITERS[name][1]]
    for key, weight in model.named_parameters():
        assert torch.allclose(again.get_parameter(key).clone(), weight.clone(), 2**-7, 0), key


@pytest.mark.parametrize("format", ["mxfp4-float", "nvfp4-float", "int4-g32-float"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_float_tokens_and_their_gradients(device, format, dtype):
    layer = Linear.from_float(torch.nn.Linear(160, 200, dtype=dtype), format=format)
    stacks = torch.randn(3, 128, 160) / 12, torch.randn(3, 160, 64) / 8
    experts = Experts.from_float(*stacks, format=format)
    x, index = torch.randn(40, 160, dtype=dtype, requires_grad=True), torch.randint(3, (40, 1))
    first, second = (getattr(experts, name).clone()[index[:, 0]] for name in experts.weight_names)
    gate, up = torch.einsum("th,tih->ti", x.float(), first).chunk(2, -1)
    mixed = torch.einsum("ti,thi->th", torch.nn.functional.silu(gate) * up, second)
    for result, exact in (
        (layer(x), x.float() @ layer.weight.float().T + layer.bias),
        (experts(x, index, torch.ones(40, 1)), mixed),
    ):
        assert result.dtype == dtype and error(result.detach(), exact.detach()) < 0.01
        seed = torch.randn_like(exact)
        gradients = (torch.autograd.grad(y, x, seed.to(y.dtype))[0] for y in (result, exact))
        assert error(*gradients) < 0.1


@pytest.mark.parametrize("kind", float_cases.KINDS, ids=str)
def test_a_state_dict_has_the_checkpoints_bits_and_a_write_keeps_other_rows(device, kind):
    format = f"{kind if kind.format == 'int4' else kind.format}-float"
    weight, layer = float_cases.checkpoint(kind, 40, 256), Linear(256, 40, False, format=format)
    assert not layer.weight.any()
    state = {"weight": weight.data, "weight_scale": weight.scale}
    state |= {} if weight.global_scale is None else {"weight_scale_2": weight.global_scale}
    layer.load_state_dict(state)
    layer.weight[0] = 0.5
    own = layer.state_dict()
    assert same_bits(own["weight"].view(torch.uint8)[1:].cpu(), weight.data[1:].cpu())
    assert same_bits(own["weight_scale_inv"][1:].cpu(), weight.scale[1:].cpu())
    assert error(layer.weight[0], torch.full([256], 0.5)) < 0.1


def test_mxfp4_for_fp8_tokens_keeps_its_values_through_a_state_dict():
    data = torch.randint(256, (32, 128), dtype=torch.uint8) * (torch.rand(32, 1) > 0.1)
    state = {"weight": data, "weight_scale": torch.randint(80, 130, (32, 8), dtype=torch.uint8)}
    first, second = (Linear(256, 32, False, format="mxfp4") for _ in range(2))
    first.load_state_dict(state)
    second.load_state_dict(first.state_dict())
    assert torch.equal(first.weight, second.weight)
    assert dg_aot.prepare_weights(*state.values(), "mxfp4", activations="fp8").rounded
