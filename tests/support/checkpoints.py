"""Writes and reads quantised checkpoints."""

import json

import safetensors.torch
from typer.testing import CliRunner

import dg_aot
from dg_aot.cli.app import app
from dg_aot.nn import convert
from support import SQUARE, same_bits
from support.causal_lms import logits

O_PROJ = "model.layers.0.self_attn.o_proj"
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def blocks(key, weight, name="_scale_inv", reshape=lambda scale: scale):
    """The scales are no BF16 numbers, so quantising the weight again would not find them."""
    data, scale = dg_aot.quantize(weight, SQUARE)
    return {key: data, key + name: reshape(scale * 1.001).contiguous()}


def write(folder, model, settings, form=blocks, floats="no layer"):
    """Writes a quantised checkpoint without dg_aot's saving, and returns its tensors."""
    model.save_pretrained(folder)
    state = safetensors.torch.load_file(folder / "model.safetensors")
    for key in [key for key in state if key.endswith("_proj.weight") and floats not in key]:
        state |= form(key, state[key])
    state = {key: tensor.clone() for key, tensor in state.items()}
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    if settings:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return state


def quantize(*arguments):
    """Runs `dg-aot quantize` in this process, and returns its report."""
    words = ["quantize", *map(str, arguments), "--json"]
    return json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)


def stored(folder):
    files = [safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")]
    settings = json.loads((folder / "config.json").read_text()).get("quantization_config")
    return {key: tensor for file in files for key, tensor in file.items()}, settings


def assert_survives_saving(model, load, folder, **options):
    before, layers = logits(model), [type(module) for module in model.modules()]
    model.save_pretrained(folder, **options)
    assert same_bits(logits(model), before)
    again = load(folder)
    convert(again)
    assert [type(module) for module in again.modules()] == layers
    assert again.dtype == model.dtype and same_bits(logits(again), before)
    return again
