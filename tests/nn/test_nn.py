import copy

import pytest
import safetensors.torch
import torch
from support import FP8, assert_close, error, product, same_bits, weight, widened
from torch import nn

import dg_aot
from dg_aot.nn import Experts, Linear, convert


def same_state(x, y):
    states = x.state_dict(), y.state_dict()
    return list(states[0]) == list(states[1]) and all(map(same_bits, *(s.values() for s in states)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_linear(device, dtype):
    plain, x = nn.Linear(272, 200, dtype=dtype), torch.randn(3, 7, 272, dtype=dtype)
    layer = Linear.from_float(plain)
    assert list(layer.state_dict()) == ["weight", "weight_scale_inv", "bias"]
    assert layer(x).dtype == dtype and error(layer(x), plain(x).detach()) < 0.05
    expected = product(dg_aot.quantize(x), (layer.weight, layer.weight_scale_inv)) + layer.bias
    assert_close(layer(x), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_sets_the_type_of_the_result(device, dtype, compiled):
    model, x = nn.Sequential(nn.Linear(256, 128)), torch.randn(5, 256)
    with torch.autocast(device, dtype), torch.no_grad():
        expected = model(x)
        convert(model)
        result = torch.compile(model, fullgraph=True, backend="eager", disable=not compiled)(x)
    assert result.dtype == expected.dtype == dtype and error(result, expected) < 0.05


def test_the_state_survives_files_and_copies(device, tmp_path):
    layer = Linear.from_float(nn.Linear(256, 130))
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "layer")
    for assign, where in (False, device), (True, "meta"):
        loaded = Linear(256, 130, device=where)
        loaded.load_state_dict(
            safetensors.torch.load_file(tmp_path / "layer", device), assign=assign
        )
        assert same_state(loaded, layer)
    assert same_state(copy.deepcopy(layer), layer)


@pytest.mark.parametrize(
    "cast",
    [
        lambda m: m.half(),
        lambda m: m.double(),
        lambda m: m.to(torch.bfloat16),
        lambda m: m.type(torch.float16),
        lambda m: m.to("cpu", torch.float16),
    ],
)
def test_casts_leave_weights_and_scales_alone(device, cast):
    experts = Experts.from_float(torch.randn(2, 32, 32), torch.randn(2, 32, 16))
    model = nn.Sequential(Linear.from_float(nn.Linear(32, 32)), experts)
    before = copy.deepcopy(model.state_dict())
    for name, value in cast(model).state_dict().items():
        assert value.device == model[0].bias.device
        assert (
            (value.dtype != torch.float32)
            if "bias" in name
            else same_bits(value.to(device), before[name])
        )


def test_moving_to_and_from_the_meta_device():
    layer = Linear(32, 8).to("meta", torch.float16).to_empty(device="cpu")
    assert [each.dtype for each in layer.state_dict().values()] == [FP8, torch.float32, torch.half]


@pytest.mark.parametrize("name", ["weight_scale_inv", "weight_scale", "scale"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e8m0fnu", "uint8"])
@pytest.mark.parametrize("assign", [False, True])
def test_loading_scales_of_each_name_and_type(name, dtype, assign):
    data, scale = weight(130, 256).data, 2.0 ** torch.tensor([[-9.0, 0], [3, -1]])
    stored = (scale.log2() + 127 if dtype == "uint8" else scale).to(getattr(torch, dtype))
    model, state = nn.Sequential(Linear(256, 130, False)), {"0.weight": data, f"0.{name}": stored}
    model.load_state_dict(state, assign=assign)
    assert same_bits(model[0].weight_scale_inv, scale) and f"0.{name}" in state


@pytest.mark.parametrize("shape", [(384, 512), (128, 512), (130, 128), (128, 128)])
def test_loading_modelopts_block_scales(shape):
    (data, scale), layer = weight(*shape), Linear(*shape[::-1], False)
    layer.load_state_dict({"weight": data, "weight_scale": scale[:, None, :, None]})
    assert same_bits(layer.weight_scale_inv, scale)


@pytest.mark.parametrize(
    ("data", "scale", "message"),
    [
        (FP8, (4, 8), "block size of 64×64"),
        (FP8, (256, 1), "block size of 1×512"),
        (FP8, (), "whole tensor"),
        (torch.bfloat16, (2, 4), "may or may not have been applied"),
        (torch.int8, (2, 4), "weight has dtype torch.int8"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(data, scale, message):
    layer = Linear.from_float(nn.Linear(512, 256, False))
    before, state = copy.deepcopy(layer), {"weight": torch.ones(256, 512).to(data)}
    with pytest.raises(dg_aot.Error, match=message):
        layer.load_state_dict(state | {"weight_scale_inv": torch.ones(scale)})
    assert same_state(layer, before)


def dense_experts(x, gate_up, down, chosen, weights):
    gate, up = torch.einsum("th,eih->tei", x, gate_up).chunk(2, -1)
    each = torch.einsum("tei,ehi->teh", nn.functional.silu(gate) * up, down)
    shares = ((chosen[..., None] == torch.arange(len(down))) * weights[..., None]).sum(1)
    return torch.einsum("te,teh->th", shares, each)


@pytest.mark.parametrize("tokens", [0, 1, 150])
def test_experts(device, tokens):
    gate_up, down = torch.randn(5, 288, 256) / 16, torch.randn(5, 256, 144) / 12
    experts, x = Experts.from_float(gate_up, down), torch.randn(tokens, 256).bfloat16()
    chosen, weights = torch.randint(-1, 6, (tokens, 3)), torch.rand(tokens, 3)
    chosen[:, 0] = 2
    result = experts(x[None], chosen[None], weights[None])
    assert result.shape == (1, tokens, 256) and result.dtype == x.dtype
    assert (
        not tokens
        or error(result[0], dense_experts(x.float(), gate_up, down, chosen, weights)) < 0.08
    )


@pytest.mark.gpu
def test_experts_never_wait_for_the_gpu():
    with torch.device("cuda"):
        experts = Experts.from_float(torch.randn(4, 256, 256), torch.randn(4, 256, 128))
        arguments = torch.randn(9, 256), torch.zeros(9, 2, dtype=torch.int64), torch.rand(9, 2)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = experts(*arguments)
        arguments[1].random_(4)
        graph.replay()
        assert same_bits(result, experts(*arguments))


@pytest.mark.gpu
def test_qwen3_32b_needs_only_embedded_kernels(monkeypatch):
    monkeypatch.setenv("DG_AOT_ON_MISS", "error")
    for n, k in (10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600):
        plain = nn.Linear(k, n, False, "cuda", torch.bfloat16).requires_grad_(False)
        layer = Linear.from_float(plain)
        for tokens in 16, 4096:
            x, graph = torch.randn(tokens, k, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = layer(x)
            graph.replay()
            assert error(result, plain(x)) < 0.05


def separate_projections():
    state = {}
    for expert in range(2):
        for name, shape in ("gate", (128, 256)), ("up", (128, 256)), ("down", (256, 128)):
            key = f"{expert}.{name}_proj.weight"
            state[key], state[f"{key}_scale_inv"] = weight(*shape)
    return state


def test_experts_load_separate_projections():
    state, experts = separate_projections(), Experts(2, 256, 128)
    experts.load_state_dict(state)
    up = widened((state["1.up_proj.weight"], state["1.up_proj.weight_scale_inv"]))
    assert torch.equal(widened((experts.gate_up_proj, experts.gate_up_proj_scale_inv))[1, 128:], up)
    del state["0.down_proj.weight"]
    with pytest.raises(ValueError, match=r"0\.down_proj\.weight"):
        experts.load_state_dict(state)


@pytest.mark.parametrize("in_first", ["0.", "up_proj", "scale_inv", "1.down_proj.weight_scale"])
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_layers_experts_may_come_in_two_files(in_first, where):
    state = {f"mlp.{key}": value for key, value in separate_projections().items()}
    whole, model = (nn.ModuleDict({"mlp": Experts(2, 256, 128, d)}) for d in ("cpu", where))
    whole.load_state_dict(state)
    for wanted in True, False:
        file = {key: value for key, value in state.items() if (in_first in key) == wanted}
        result = model.load_state_dict(file, strict=False, assign=where == "meta")
        assert result.missing_keys and not result.unexpected_keys
    assert same_state(model, whole)


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_float_weights_are_quantised_in_place(device, dtype, pow2):
    old, new = (nn.Sequential(nn.Linear(272, 130, dtype=dtype)) for _ in range(2))
    state = {key: value.cpu() for key, value in new.state_dict().items()}
    convert(old, pow2_scales=pow2), convert(new, pow2_scales=pow2)
    addresses = [each.data_ptr() for each in old.state_dict().values()]
    old.load_state_dict(state)
    assert same_state(old, new) and addresses == [
        each.data_ptr() for each in old.state_dict().values()
    ]
    assert state["0.weight"].dtype == dtype and len(state) == 2


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_experts_quantise_float_weights(device, stacked, assign):
    gate_up, down = torch.randn(2, 256, 144).bfloat16(), torch.randn(2, 144, 128).bfloat16()
    parts = {"gate": gate_up[:, :128], "up": gate_up[:, 128:], "down": down}
    state = {f"{i}.{name}_proj.weight": parts[name][i] for name in parts for i in range(2)}
    state = {"gate_up_proj": gate_up, "down_proj": down} if stacked else state
    experts = Experts(2, 144, 128, "meta" if assign else device)
    addresses = [each.data_ptr() for each in experts.state_dict().values()]
    experts.load_state_dict(state, assign=assign)
    assert same_state(experts, Experts.from_float(gate_up, down))
    assert assign or addresses == [each.data_ptr() for each in experts.state_dict().values()]


def test_experts_name_bad_shapes():
    with pytest.raises(ValueError, match=r"\[E, 2 I, H\]"):
        Experts.from_float(torch.ones(2, 32, 32), torch.ones(2, 32, 32))
    with pytest.raises(ValueError, match="top_k_index"):
        Experts(2, 32, 16)(torch.ones(3, 32), torch.ones(4, 1).long(), torch.ones(4, 1))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def mixed_model():
    shared = nn.Linear(32, 32)
    layers = {name: nn.Linear(32, 32) for name in ("first", "kept", "tied", "hooked")}
    model = nn.ModuleDict(layers | {"odd": nn.Linear(10, 4), "custom": Doubling(32, 32)})
    model["embedding"], model["attention"] = nn.Embedding(32, 32), nn.MultiheadAttention(32, 2)
    model["twice"] = nn.Sequential(shared, shared)
    model["tied"].weight = model["embedding"].weight
    model["hooked"].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("skip", ["kept", ["k*"], lambda name, _: name == "kept"])
def test_convert_reports_what_it_left_and_why(skip):
    model = mixed_model()
    report = convert(model, skip=skip)
    assert report.converted == ["first", "twice.0", "twice.1"]
    assert isinstance(model["first"], Linear) and model["twice"][0] is model["twice"][1]
    causes = {"kept": "skip", "tied": "embedding", "hooked": "hooks", "odd": "16"}
    causes |= {"custom": "forward", "attention.out_proj": "directly"}
    assert report.skipped.keys() == causes.keys()
    assert all(cause in report.skipped[name] for name, cause in causes.items())
    assert convert(model, skip=skip).converted == []


def test_a_layer_that_is_left_loads_the_state_of_a_converted_one():
    source, model = (nn.Sequential(nn.Linear(256, 130), nn.Linear(32, 32)) for _ in range(2))
    convert(source)
    convert(model, skip="0")
    state = source.state_dict()
    model.load_state_dict(state)
    assert same_state(model[1], source[1]) and same_bits(model[0].bias, source[0].bias)
    assert (
        error(model[0].weight.detach(), widened([state["0.weight"], state["0.weight_scale_inv"]]))
        < 1e-6
    )


def test_convert_refuses_bad_arguments(caplog):
    with pytest.raises(ValueError, match="from_float"):
        convert(nn.Linear(16, 16))
    with pytest.raises(TypeError, match="skip holds 3"):
        convert(mixed_model(), skip=3)
    convert(mixed_model(), skip="frist")
    assert "'frist', which matches no module" in caplog.text
