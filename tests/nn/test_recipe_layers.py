"""Layers and checkpoints with scales per row, per tensor and 32 wide."""

import json

import pytest
import torch
import transformers
from support import FP8, error, same_bits, widened
from support.causal_lms import logits, small
from support.checkpoints import O_PROJ, assert_survives_saving, stored, write
from torch import nn

import dg_aot
from dg_aot.nn import Experts, Linear, convert
from dg_aot.nn.layer import QuantizedModule
from dg_aot.tables.models import model_shapes

E8M0 = torch.float8_e8m0fnu
ROW, TENSOR = (1, None), (None, None)
TOKENS = {ROW: ROW, TENSOR: ROW, (32, 32): (1, 32), (1, 32): (1, 32)}
blocks = pytest.mark.parametrize("block", TOKENS, ids=str)
STATIC = 2.0**-4


@blocks
@pytest.mark.parametrize("pow2", [False, True])
def test_linear_gives_the_bits_of_its_two_operations(device, block, pow2):
    float_layer = nn.Linear(272, 200)
    layer = Linear.from_float(float_layer, block=block, pow2_scales=pow2).half()
    weight = dg_aot.quantize(float_layer.weight.detach(), block, pow2_scales=pow2)
    assert (layer.weight_scale_inv.dtype == E8M0) == (pow2 and block == (1, 32))
    for rows in 3, 3, 1, 1, 300:
        x = torch.randn(2, rows, 272, dtype=torch.bfloat16)[0]
        tokens = dg_aot.quantize(x, TOKENS[block], pow2_scales=pow2)
        assert same_bits(layer(x), dg_aot.gemm(tokens, weight, bias=layer.bias))


@blocks
@pytest.mark.parametrize("pow2", [False, True])
def test_float_weights_are_quantised_in_place(device, block, pow2):
    options = {"block": block, "pow2_scales": pow2}
    floats = nn.Linear(96, 64), torch.randn(3, 128, 96), torch.randn(3, 96, 64)
    model = nn.Sequential(Linear(96, 64, **options), Experts(3, 96, 64, **options))
    expected = nn.Sequential(
        Linear.from_float(floats[0], **options), Experts.from_float(*floats[1:], **options)
    )
    places = [each.data_ptr() for each in model.state_dict().values()]
    state = {"0.weight": floats[0].weight, "0.bias": floats[0].bias}
    model.load_state_dict(state | {"1.gate_up_proj": floats[1], "1.down_proj": floats[2]})
    assert places == [each.data_ptr() for each in model.state_dict().values()]
    assert all(map(same_bits, model.state_dict().values(), expected.state_dict().values()))
    with torch.device("meta"):
        again = nn.Sequential(Linear(96, 64, **options), Experts(3, 96, 64, **options))
    again.load_state_dict(model.state_dict(), assign=True)
    assert all(map(same_bits, again.state_dict().values(), expected.state_dict().values()))


@blocks
@pytest.mark.parametrize("assign", [False, True])
def test_experts_whose_parts_have_their_own_scales_are_exact(device, block, assign):
    state, exact, pow2 = {}, {}, block == (1, 32)
    for key in (f"{e}.{part}_proj.weight" for e in range(3) for part in ("gate", "up", "down")):
        q = dg_aot.quantize(torch.randn(64, 64) * torch.rand(()), block, pow2_scales=pow2)
        scale = q.scale.view(()) if block == TENSOR else q.scale
        state[key], state[f"{key}_scale"], exact[key] = q.data, scale, widened(q)
    experts = Experts(3, 64, 64, "meta" if assign else None, block=block, pow2_scales=pow2)
    experts.load_state_dict(state, assign=assign)
    stacks = (
        (experts.gate_up_proj, experts.gate_up_proj_scale_inv),
        (experts.down_proj, experts.down_proj_scale_inv),
    )
    held = torch.cat(list(map(widened, stacks)), 1)
    assert torch.equal(held.view(9, 64, 64), torch.stack(list(exact.values())))


def test_a_static_input_scale_is_loaded_used_and_kept_through_casts(device):
    weight, x = dg_aot.quantize(torch.randn(200, 272), TENSOR), torch.randn(5, 272) * 3
    layer = Linear(272, 200, False, block=TENSOR)
    state = {
        "weight": weight.data,
        "weight_scale": weight.scale[0],
        "input_scale": torch.tensor([0.011]),
    }
    layer.load_state_dict(state)
    expected = dg_aot.gemm(dg_aot.quantize(x, scale=0.011), weight, out_dtype=x.dtype)
    assert same_bits(layer.bfloat16()(x), expected)
    layer.load_state_dict({"weight": -dg_aot.dequantize(weight)})
    assert torch.allclose(layer(x), -expected, atol=1e-4)


def test_scales_that_the_layer_cannot_hold_are_refused():
    q = dg_aot.quantize(torch.randn(64, 256), (1, 32))
    state = {"weight": q.data, "weight_scale": q.scale}
    with pytest.raises(dg_aot.Error, match=r"make it with block=\(1, 32\)"):
        Linear(256, 64, False, block=ROW).load_state_dict(state)
    with pytest.raises(dg_aot.Error, match="pow2_scales=False"):
        Linear(256, 64, False, block=(1, 32), pow2_scales=True).load_state_dict(state)
    with pytest.raises(dg_aot.Error, match=r"\(1, None\)"):
        Linear(256, 64, block=(1, 128))


@blocks
def test_gradients_pass_through(device, block):
    floats = nn.Linear(160, 200, False), torch.randn(3, 96, 160) / 12, torch.randn(3, 160, 48) / 7
    x, index = torch.randn(40, 160, requires_grad=True), torch.randint(3, (40, 1))
    gate, up = torch.einsum("th,tih->ti", x, floats[1][index[:, 0]]).chunk(2, -1)
    mixed = torch.einsum("ti,thi->th", nn.functional.silu(gate) * up, floats[2][index[:, 0]])
    ours = Experts.from_float(*floats[1:], block=block)(x, index, torch.ones(40, 1))
    for result, exact in (
        (Linear.from_float(floats[0], block=block)(x), floats[0](x)),
        (ours, mixed),
    ):
        seed = torch.randn_like(exact)
        gradients = (torch.autograd.grad(each, x, seed)[0] for each in (result, exact))
        assert error(*gradients) < 0.1


def form(block, name="weight_scale", shape=None, dtype=torch.float32, inputs=None):
    def tensors(key, weight):
        data, scale = dg_aot.quantize(weight, block, pow2_scales=dtype.itemsize == 1)
        scale = scale.to(E8M0).view(dtype) if dtype.itemsize == 1 else (scale * 1.003).to(dtype)
        stem = key.removesuffix("weight")
        state = {key: data, stem + name: scale.contiguous() if shape is None else scale.view(shape)}
        return state | ({stem + inputs: torch.full(shape, STATIC, dtype=dtype)} if inputs else {})

    return tensors


def fp8(**more):
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "modules_to_not_convert": ["lm_head"],
    } | more


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


STATIC_FP8 = fp8(activation_scheme="static")
NARROW = {"scale_fmt": "ue8m0"}
FORMS = {
    "fp8 with no block": (TENSOR, STATIC_FP8, form(TENSOR, shape=(), inputs="input_scale")),
    "mistral": (
        TENSOR,
        STATIC_FP8 | {"weight_block_size": None},
        form(TENSOR, "weight_scale_inv", (), torch.bfloat16, "activation_scale"),
    ),
    "modelopt": (TENSOR, modelopt("FP8"), form(TENSOR, shape=(), inputs="input_scale")),
    "modelopt rows": (ROW, modelopt("FP8_PER_CHANNEL_PER_TOKEN"), form(ROW, shape=(-1,))),
    "modelopt mxfp8": ((1, 32), modelopt("MXFP8"), form((1, 32), dtype=torch.uint8)),
    "deepseek": (
        (32, 32), fp8(weight_block_size=[32, 32], **NARROW), form((32, 32), "scale", dtype=E8M0)
    ),
    "mxfp8": (
        (1, 32),
        fp8(quant_method="mxfp8", weight_block_size=[1, 32], **NARROW),
        form((1, 32), "weight_scale_inv", dtype=torch.uint8),
    ),
}  # fmt: skip


def dequantised(original, state):
    """The float model that a checkpoint stands for, by the tests' own arithmetic."""
    floats = {key: value for key, value in state.items() if "scale" not in key}
    for key in [key for key, value in floats.items() if value.dtype == FP8]:
        names = f"{key}_scale", f"{key}_scale_inv", key.replace("weight", "scale")
        scale = next(state[name] for name in names if name in state)
        floats[key] = widened(
            (floats[key], scale if scale.dim() == 2 else scale.view(-1, 1))
        ).float()
    config = type(original.config).from_dict(original.config.to_dict())
    vars(config).pop("quantization_config", None)
    return type(original).from_pretrained(
        None, config=config, state_dict=floats, dtype=torch.float32
    )


def assert_is_taken_as_it_is(original, load, folder, block):
    state, settings = stored(folder / "theirs")
    model, exact = load(folder / "theirs"), dequantised(original, state)
    report = convert(model)
    assert report.converted and O_PROJ in report.converted
    for name, layer in model.named_modules():
        for weight in layer.weight_names if isinstance(layer, QuantizedModule) else ():
            pair = layer.get_parameter(weight), getattr(layer, f"{weight}_scale_inv")
            expected = exact.get_parameter(f"{name}.{weight}")
            assert layer.block == block and torch.equal(widened(pair).float().cpu(), expected)
    is_static = any(key.endswith(("input_scale", "activation_scale")) for key in state)
    assert (model.get_submodule(O_PROJ).input_scale is not None) == is_static
    assert error(logits(model).cpu(), logits(exact)) < 0.1
    assert_survives_saving(model, load, folder / "ours")
    saved, saved_settings = stored(folder / "ours")
    assert saved_settings == settings and saved.keys() == state.keys()
    assert [k for k in state if not same_bits(saved[k], state[k])] == []
    recipe = "x".join(map(str, block)) if block[1] else "row"
    assert {shape.recipe for shape in model_shapes(folder / "theirs", [1], fused=False)} == {recipe}


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("name", FORMS)
def test_a_checkpoint_is_converted_exactly_and_saved_in_its_form(load, tmp_path, kind, name):
    original, (block, settings, tensors) = small(kind), FORMS[name]
    write(tmp_path / "theirs", original, settings, tensors)
    if (name, kind) == ("mistral", "qwen3_moe") and not load.dequantises:
        pytest.skip("transformers cannot stack experts' scales that have no dimension")
    assert_is_taken_as_it_is(original, load, tmp_path, block)


@pytest.mark.parametrize(
    ("scheme", "block"), [("FP8_DYNAMIC", ROW), ("FP8", TENSOR), ("MXFP8", (1, 32))]
)
def test_a_checkpoint_that_compressed_tensors_wrote(load, tmp_path, scheme, block):
    library = pytest.importorskip("compressed_tensors")
    quantization = library.quantization
    original, model = small("qwen3"), small("qwen3")
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        scale = dg_aot.quantize(layer.weight.detach(), block, pow2_scales=bool(block[1])).scale
        layer.weight_scale.data.copy_(scale.view(layer.weight_scale.shape))
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(STATIC)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "theirs")
    compressor.update_config(tmp_path / "theirs")
    assert_is_taken_as_it_is(original, load, tmp_path, block)


def test_fbgemms_form_without_its_library(tmp_path):
    """transformers refuses its config then, so the model is loaded as a float one."""

    def load(folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        del config.quantization_config
        return transformers.AutoModelForCausalLM.from_pretrained(folder, config=config)

    original = small("llama")
    settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    write(tmp_path / "theirs", original, settings, form(ROW))
    assert_is_taken_as_it_is(original, load, tmp_path, ROW)


@pytest.mark.parametrize("name", ["fp8 with no block", "modelopt"])
def test_a_layer_that_is_skipped_gets_its_scale_and_is_saved_in_float(load, tmp_path, name):
    original = small("qwen3")
    state = write(tmp_path / "theirs", original, *FORMS[name][1:])
    model = load(tmp_path / "theirs")
    convert(model, skip=O_PROJ)
    exact = dequantised(original, state).get_submodule(O_PROJ).weight
    assert error(model.get_submodule(O_PROJ).weight.detach().cpu(), exact.detach()) < 3e-3
    model.save_pretrained(tmp_path / "ours")
    assert O_PROJ in convert(again := load(tmp_path / "ours")).skipped
    assert same_bits(logits(again), logits(model))
    assert O_PROJ in json.dumps(stored(tmp_path / "ours")[1])


def test_modelopts_own_file_is_read_and_written(tmp_path):
    write(tmp_path / "theirs", original := small("qwen3"), None, FORMS["modelopt"][2])
    own = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (tmp_path / "theirs/hf_quant_config.json").write_text(json.dumps(own))
    assert_is_taken_as_it_is(
        original, transformers.AutoModelForCausalLM.from_pretrained, tmp_path, TENSOR
    )
    assert json.loads((tmp_path / "ours/hf_quant_config.json").read_text()) == own


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize(
    ("block", "pow2"), [*((b, False) for b in TOKENS), ((1, 32), True)], ids=str
)
def test_a_float_model_takes_any_block(load, tmp_path, kind, block, pow2):
    if not block[1]:
        pytest.importorskip("compressed_tensors")
    model = small(kind).to(load.device)
    expected = logits(model)
    convert(model, block=block, pow2_scales=pow2)
    assert model.get_submodule(O_PROJ).block == block and error(logits(model), expected) < 0.12
    assert_survives_saving(model, load, tmp_path)


def test_a_model_that_mixes_blocks_is_not_saved(tmp_path):
    model = small("qwen3")
    convert(model.model.layers[0], block=ROW)
    convert(model, block=(128, 128))
    with pytest.raises(dg_aot.UnsupportedError, match=r"mixes block=\(1, None\)"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
