"""A write of floats into a converted weight is quantised into its memory, or raises."""

import copy
import io
import pickle

import accelerate
import pytest
import safetensors.torch
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import set_module_tensor_to_device
from support import FP8, captured, error, mx_cases, same_bits, weight
from support.causal_lms import logits, small
from torch import nn

import dg_aot
from dg_aot.formats import FORMATS, PLAIN_FORMATS
from dg_aot.nn import Experts, Linear, convert
from dg_aot.weights.pieces import CODECS
from dg_aot.weights.rounding import to_mx

RECIPES = {
    "128x128": {},
    "row": {"block": (1, None)},
    "tensor": {"block": (None, None)},
    "32x32": {"block": (32, 32)},
    "1x32": {"block": (1, 32), "pow2_scales": True},
    **{name: {"format": name} for name, codec in CODECS.items() if codec.group <= 32},
}
recipes = pytest.mark.parametrize("recipe", RECIPES)
WRITES = {
    "copy_": lambda w, new: w.copy_(new),
    "data.copy_": lambda w, new: w.data.copy_(new),
    "data": lambda w, new: setattr(w, "data", new),
    "+=": lambda w, new: setattr(w, "data", w.data.__iadd__(new)),
    "rows": lambda w, new: w.__setitem__(slice(3, 140), new[3:140]),
    "transposed": lambda w, new: w.T[5:].mul_(3),
    "flat": lambda w, new: w.view(-1)[::2].zero_(),
    "chunks": lambda w, new: torch._foreach_copy_(w.chunk(4), new.chunk(4)),
    "mask": lambda w, new: w.__setitem__(new > 0, 0.1),
    "out": lambda w, new: torch.neg(new, out=w),
    "init": lambda w, new: nn.init.eye_(w),
}


def layer_in(recipe):
    return Linear.from_float(nn.Linear(160, 200, False), **RECIPES[recipe])


def addresses(layer):
    return [(w.codes.data_ptr(), w.scales.data_ptr()) for w in layer.parameters()]


def test_every_format_is_covered():
    """The prepared ones come from their list, but for larger groups of the same values."""
    assert {each.name for each in PLAIN_FORMATS} <= RECIPES.keys()


@recipes
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_way_to_write(device, recipe, mode):
    layer, x = layer_in(recipe), torch.randn(5, 160)
    places, within = addresses(layer), 0.17 if "4" in recipe else 0.06
    for name, write in WRITES.items():
        with mode():
            new, floats = torch.randn(200, 160) / 8, layer.weight.clone()
            write(layer.weight, new), write(floats, new)
        assert error(layer.weight, floats) < within and error(layer(x), x @ floats.T) < within, name
    assert addresses(layer) == places


@recipes
def test_a_whole_write_gives_the_bits_of_converting(device, recipe):
    floats = nn.Linear(160, 200, False).requires_grad_(False)
    expected = Linear.from_float(floats, **RECIPES[recipe]).state_dict()
    for target in lambda layer: layer.weight, lambda layer: layer.state_dict()["weight"].data:
        target(layer := layer_in(recipe)).copy_(floats.weight)
        assert all(map(same_bits, layer.state_dict().values(), expected.values()))


def test_a_write_leaves_the_other_blocks_and_experts_as_they_are(device):
    experts, stored = Experts(3, 256, 128, dtype=torch.bfloat16), weight(3, 256, 128)
    experts.load_state_dict({"down_proj": stored[0], "down_proj_scale": stored[1]}, strict=False)
    experts.down_proj[1, 130] = 0.25
    state = experts.state_dict()
    changed = state["down_proj_scale_inv"] != stored.scale
    kept = ~changed.repeat_interleave(128, 1)[..., 0]
    assert changed.flatten().tolist()[:3] == [False] * 3 and not changed[2].any()
    assert same_bits(*(t.view(torch.uint8)[kept] for t in (state["down_proj"], stored.data)))
    assert error(experts.down_proj[1, 130], torch.full([128], 0.25)) < 0.07


@pytest.mark.parametrize("recipe", ["128x128", "mxfp4"])
@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.copy_(torch.ones(200, 160).to(FP8)),
        lambda layer: setattr(layer.weight, "data", torch.ones(200, 160).to(FP8)),
        lambda layer: setattr(layer.weight, "data", torch.ones(8, 160)),
        lambda layer: layer.weight.t_(),
        lambda layer: torch.neg(torch.ones(4, 160), out=layer.weight),
        lambda layer: torch.from_dlpack(layer.weight),
        lambda layer: layer.weight.apply_(abs),
        lambda layer: layer.state_dict()["weight"].copy_(torch.randn(200, 160).to(FP8)),
        lambda layer: layer.state_dict()["weight"][:8].fill_(1),
        lambda layer: layer.state_dict()["weight"].T.copy_(torch.ones(())),
        lambda layer: layer.state_dict()["weight"].__setitem__(0, 0.5),
        lambda layer: layer.state_dict()["weight"].__imul__(2),
        lambda layer: torch._foreach_copy_([layer.state_dict()["weight"]], [torch.ones(200, 160)]),
        lambda layer: setattr(layer.state_dict()["weight"], "data", torch.ones(200, 160)),
    ],
)
def test_a_write_that_would_be_misread_raises(recipe, write):
    before = copy.deepcopy(layer := layer_in(recipe))
    with pytest.raises(dg_aot.Error):
        write(layer)
    assert torch.equal(layer.weight, before.weight)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("way", ["named_parameters", "state_dict", "load_state_dict"])
def test_a_trainers_weights_are_copied_in(device, kind, way):
    model, trainer = small(kind), small(kind, initializer_range=0.03)
    convert(model)
    with torch.no_grad():
        if way == "load_state_dict":
            model.load_state_dict(trainer.state_dict())
        else:
            targets = dict(getattr(model, way)())
            for name, new in trainer.named_parameters():
                targets[name].copy_(new)
    convert(trainer)
    assert same_bits(logits(model), logits(trainer))


@pytest.mark.parametrize("source", ["floats", "codes"])
def test_loading_keeps_the_address_of_padded_rows(device, source):
    layer, other = layer_in("128x128"), layer_in("128x128")
    layer.weight.codes = torch.zeros(200, 256, dtype=torch.uint8).view(FP8)[:, :160]
    places, x = addresses(layer), torch.randn(5, 160)
    layer.load_state_dict(
        other.state_dict() if source == "codes" else {"weight": other.weight.clone()}
    )
    assert addresses(layer) == places and error(layer(x), other(x)) < 1e-3


@pytest.mark.gpu
@recipes
def test_a_captured_graph_sees_a_write(on_the_gpu, recipe):
    layer, x = layer_in(recipe), torch.randn(5, 160)
    before = layer(x)
    graph, result = captured(lambda: layer(x))
    layer.weight.neg_()
    graph.replay()
    assert error(result, -before) < 0.01


@recipes
def test_copies_files_and_moves_keep_the_values(device, recipe, tmp_path):
    layer, x = layer_in(recipe), torch.randn(5, 160)
    torch.save([layer.state_dict(), dict(layer.named_parameters())], file := io.BytesIO())
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "state")
    copies = [
        copy.deepcopy(layer).cpu().half().to(device).float(),
        pickle.loads(pickle.dumps(layer)),
    ]
    states = (
        *torch.load(io.BytesIO(file.getvalue())),
        safetensors.torch.load_file(tmp_path / "state", device),
    )
    assert type(states[0]["weight"]) is torch.Tensor
    for state in states:
        for where in "meta", device:
            copies.append(Linear(160, 200, False, where, **RECIPES[recipe]))
            copies[-1].load_state_dict(state, assign=where == "meta")
    copies.append(copy.deepcopy(layer).cpu())
    set_module_tensor_to_device(copies[-1], "weight", device)
    set_module_tensor_to_device(moved := copy.deepcopy(layer), "weight", "meta")
    assert type(moved.weight) is type(layer.weight) and moved.weight.codes.is_meta
    for each in (each.to(device) for each in copies):
        assert torch.equal(each.weight, layer.weight) and error(each(x), layer(x)) < 1e-6


@recipes
def test_a_weight_and_its_scale_are_an_operand(device, recipe):
    experts = Experts.from_float(
        torch.randn(2, 64, 160), torch.randn(2, 160, 32), **RECIPES[recipe]
    )
    layer, x = layer_in(recipe), torch.randn(5, 160)
    pair = layer.weight, layer.weight_scale_inv
    if recipe.endswith("float"):
        tokens = x = x.bfloat16()
    elif recipe.startswith("int4"):
        tokens = dg_aot.quantize(x := x.bfloat16(), pow2_scales=layer.pow2_scales)
    else:
        block = FORMATS["row" if recipe == "tensor" else recipe].token_block
        tokens = dg_aot.quantize(x, block, pow2_scales=layer.pow2_scales)
    stacks = [
        (getattr(experts, n), getattr(experts, f"{n}_scale_inv")) for n in experts.weight_names
    ]
    routing = torch.ones(5, 1).long(), torch.ones(5, 1)
    for _ in range(2):
        assert torch.equal(dg_aot.dequantize(pair), layer.weight)
        assert error(dg_aot.gemm(tokens, pair, out_dtype=x.dtype), layer(x)) < 1e-6
        mixed = dg_aot.moe(x, *stacks, *routing, pow2_scales=layer.pow2_scales)
        assert same_bits(mixed, experts(x, *routing))
    if not layer.format:
        assert torch.equal(dg_aot.dequantize([each[1] for each in stacks[1]]), experts.down_proj[1])


@recipes
@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("is_from_a_file", [False, True])
def test_codes_may_be_copied_into_a_state_dict(device, recipe, order, is_from_a_file):
    layer, other = layer_in(recipe), layer_in(recipe)
    state, given = layer.state_dict(), other.state_dict()
    for key in order(state):
        state[key].copy_(given[key].clone() if is_from_a_file else given[key])
    assert torch.equal(layer.weight, other.weight)
    layer.load_state_dict(state)
    assert torch.equal(layer.weight, other.weight)


@recipes
def test_a_state_dict_keeps_a_write_and_brings_its_scales(device, recipe):
    layer, other, floats = layer_in(recipe), layer_in(recipe), nn.Linear(160, 200, False).weight
    (state := layer.state_dict())["weight"].copy_(floats * 5)
    layer.load_state_dict(state)
    assert error(layer.weight, floats.detach() * 5) < 0.17
    other.state_dict()["weight"].copy_(state["weight"])
    assert torch.equal(other.weight, layer.weight)
    assert torch.equal(floats.detach().copy_(state["weight"]), layer.weight)


def test_a_float_model_takes_a_state_dicts_real_values(device):
    model, plain = small("qwen3_moe"), small("qwen3_moe", initializer_range=0.03)
    convert(model)
    plain.load_state_dict(model.state_dict(), strict=False)
    assert same_bits(logits(plain), logits(dg_aot.nn.dequantize(model)))


@recipes
def test_new_data_leaves_the_old_with_whoever_holds_it(device, recipe):
    layer, new = layer_in(recipe), torch.randn(200, 160)
    before, places, old = layer.weight.clone(), addresses(layer), layer.weight.data
    layer.weight.data = new
    assert error(layer.weight, new) < 0.17 and torch.equal(old, before)
    layer.weight.data = old
    old.data = new
    assert torch.equal(layer.weight, before) and addresses(layer) == places


@recipes
def test_an_empty_weight_is_filled_in_parts(device, recipe):
    layer, new = layer_in(recipe).to("meta"), torch.randn(200, 160)
    torch.use_deterministic_algorithms(True)  # new memory then holds NaN
    try:
        layer.to_empty(device=device)
    finally:
        torch.use_deterministic_algorithms(False)
    layer.weight[:72], layer.weight[72:] = new[:72], new[72:]
    assert error(layer.weight, new) < 0.17


@pytest.mark.parametrize("way", ["cpu", "disk", "dispatch"])
@pytest.mark.parametrize(
    ("kind", "format"),
    [("qwen3_moe", None), ("gpt2", None), ("gpt_oss", "mxfp4"), ("llama", "nvfp4-float")],
)
def test_accelerate_offloads_a_converted_model(device, tmp_path, way, kind, format):
    convert(model := small(kind), format=format)
    tokens = torch.arange(3, 19)[None]
    expected = model(tokens).logits.detach()
    with torch.device("cpu"):
        if way == "cpu":
            accelerate.cpu_offload(model, device)
        elif way == "disk":
            accelerate.disk_offload(model, tmp_path, device)
        else:
            places = dict.fromkeys(dict(model.named_children()), "disk")
            accelerate.dispatch_model(model, places, device, offload_dir=tmp_path)
        assert all(each.is_meta for each in model.parameters())
        assert all(same_bits(model(tokens).logits.detach(), expected) for _ in range(2))
        accelerate.hooks.remove_hook_from_submodules(model)
    assert same_bits(model.to(device)(tokens).logits.detach(), expected)


def test_codes_that_accelerate_brings_alone_are_refused():
    model, x = nn.Sequential(layer_in("128x128")), torch.randn(5, 160)
    other, expected = copy.deepcopy(model), model(x)
    options = {"preload_module_classes": ["Sequential"]}
    with pytest.raises(dg_aot.Error, match="named_parameters"):
        accelerate.cpu_offload(model, "cpu", **options)(x)
    accelerate.cpu_offload(other, "cpu", state_dict=dict(other.named_parameters()), **options)
    assert same_bits(other(x), expected)


def test_accelerates_hooks_stay_through_converting_and_back(caplog):
    model, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(5, 32)
    add_hook_to_module(model[0], AlignDevicesHook("cpu", tied_params_map={}))
    before = model(x).detach()
    for change in convert, dg_aot.nn.dequantize:
        change(model)
        assert hasattr(model[0], "_hf_hook") and 0 < error(model(x).detach(), before) < 0.06
    assert not caplog.records


def test_a_layer_follows_a_new_parameter(caplog):
    layer, x = layer_in("128x128"), torch.randn(5, 160)
    expected = x @ layer.weight.T
    layer.weight = nn.Parameter(layer.weight[:64], False)
    assert error(layer(x), expected[:, :64]) < 1e-6 and "runs in float" in caplog.text


@pytest.mark.parametrize("format", mx_cases.FORMATS)
def test_floats_round_to_the_nearest_that_their_group_holds(device, format):
    floats = torch.randn(64, 96) * 2.0 ** torch.randint(-20, 20, (64, 1))
    stored = mx_cases.Checkpoint(*to_mx(floats, FORMATS[format]), format)
    codes = torch.arange(256, dtype=torch.uint8).view(1, -1)
    ones = torch.full((1, 16 if format == "mxfp4" else 8), 127, dtype=torch.uint8)
    grid = mx_cases.Checkpoint(codes, ones, format).values().nan_to_num(0).unique()
    scale = (2.0 ** (stored.scale.double() - 127)).repeat_interleave(32, 1)
    least = ((floats / scale)[..., None] - grid).abs().amin(-1)
    assert torch.allclose((stored.values() - floats).abs() / scale, least, atol=1e-9)
    assert ((floats / scale).abs().view(64, 3, 32).amax(-1) > grid.max() / 2).all()
