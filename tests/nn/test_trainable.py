"""Layers that train in FP8, against the same layers in FP32."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from support import FP8, error, same_bits, script
from support.causal_lms import logits
from support.trained_model import WAYS, batch, gradients_of, tiny_model

import dg_aot
from dg_aot.nn import convert


def trainable(model):
    model = copy.deepcopy(model)
    assert len(convert(model, trainable=True).converted) == 12
    return model


def assert_near(ours, exact, within=0.2):
    """The roundings of two layers, forward and backward, add up to about 0.14."""
    assert ours.keys() == exact.keys()
    assert max(error(ours[name], exact[name]) for name in exact) < within


def test_the_parameters_stay_as_they_are():
    model = tiny_model()
    before = dict(model.named_parameters())
    convert(model, trainable=True)
    assert list(model.state_dict()) == list(before)
    assert all(weight is before[name] for name, weight in model.named_parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_s_gradients(device, dtype):
    model, tokens = tiny_model(), batch()
    ours = gradients_of(trainable(model).to(dtype), tokens)
    assert {each.dtype for each in ours.values()} == {dtype}
    assert_near(ours, gradients_of(model, tokens))


@pytest.mark.parametrize("shape", [(48,), (0, 48), (301, 48), (2, 3, 48)])
@pytest.mark.parametrize("n", [1, 50, 256])
@pytest.mark.parametrize("frozen", [None, "x", "weight"])
def test_a_linear_layer(device, shape, n, frozen):
    exact, x, mixture = (
        torch.nn.Sequential(torch.nn.Linear(48, n)),
        torch.randn(shape),
        torch.randn(*shape[:-1], n),
    )
    convert(ours := copy.deepcopy(exact), trainable=True)
    found = []
    for (layer,) in ours, exact:
        inputs = {"x": x.clone().requires_grad_(), "weight": layer.weight, "bias": layer.bias}
        wanted = [
            each
            for name, each in inputs.items()
            if each.requires_grad_(name != frozen).requires_grad
        ]
        found.append(torch.autograd.grad(layer(inputs["x"]).mul_(mixture).sum(), wanted))
    for result, expected in zip(*found, strict=True):
        assert result.shape == expected.shape
        assert error(result, expected) < 0.06 if x.numel() else not result.any()


def test_a_layer_of_experts(device):
    model, routing = tiny_model(), (torch.randint(4, (300, 3)), torch.rand(300, 3))
    x, mixture, found = torch.randn(300, 128), torch.randn(300, 128), []
    for each in trainable(model), model:
        layer = each.model.layers[1].mlp.experts
        wanted = x.requires_grad_(), routing[1].requires_grad_(), *layer.parameters()
        found.append(torch.autograd.grad(layer(x, *routing), wanted, mixture))
    assert max(map(error, *found)) < 0.08


def test_experts_of_other_ranks_and_no_tokens(device):
    layer = trainable(tiny_model()).model.layers[1].mlp.experts
    for tokens in 0, 9:
        x, shares = (
            torch.randn(tokens, 128).requires_grad_(),
            torch.rand(tokens, 3).requires_grad_(),
        )
        layer.zero_grad()
        layer(x, torch.tensor([-1, 2, 99]).expand(tokens, 3), shares).sum().backward()
        for weight in layer.parameters():
            assert weight.grad.flatten(1).any(1).tolist() == [False, False, bool(tokens), False]
        assert shares.grad.any(0).tolist() == [False, bool(tokens), False]
        assert x.grad.isfinite().all()


def test_a_nan_token_reaches_only_the_experts_that_it_chose(device):
    layer = trainable(tiny_model()).model.layers[1].mlp.experts
    x, index = torch.randn(40, 128), torch.arange(40)[:, None] % 4
    x[6] = torch.nan
    layer(x, index, torch.rand(40, 1)).square().sum().backward()
    for weight in layer.parameters():
        assert weight.grad.isnan().flatten(1).any(1).tolist() == [False, False, True, False]


def test_the_same_bits_again_and_under_checkpointing(device):
    model, tokens = trainable(tiny_model()), batch()
    first = gradients_of(model, tokens)
    model.gradient_checkpointing_enable()
    again = gradients_of(model, tokens)
    assert all(same_bits(first[name], again[name]) for name in first if "proj" in name)


def test_autocast(device):
    model, tokens = tiny_model(), batch()
    exact = gradients_of(model, tokens)
    with torch.autocast(device, torch.bfloat16):
        assert_near(gradients_of(trainable(model), tokens), exact)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(device, backend):
    torch.compiler.reset()
    model = tiny_model()
    ours = trainable(model)
    for layer in ours.model.layers:
        layer.mlp.compile(fullgraph=True, backend=backend)
    for tokens in batch(), batch()[:, :37]:
        assert_near(gradients_of(ours, tokens), gradients_of(model, tokens))


def test_activations_are_saved_in_fp8():
    layers, saved = trainable(tiny_model()).model.layers, []
    x, index = torch.randn(256, 128).requires_grad_(), torch.randint(4, (256, 2))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layers[0].mlp.up_proj(x), layers[1].mlp.experts(x, index, torch.rand(256, 2))
    large = [t for t in saved if t.numel() > 1024 and not isinstance(t, torch.nn.Parameter)]
    assert [t.dtype for t in large] == [FP8, FP8]


def test_it_learns_saves_and_then_serves(device, tmp_path):
    model, tokens = trainable(tiny_model()), batch()[:, :24]
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(12):
        losses.append(model(tokens, labels=tokens).loss)
        optimizer.zero_grad(), losses[-1].backward(), optimizer.step()
    assert losses[-1] < losses[0] / 2
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, device_map=device).state_dict()
    assert all(same_bits(value, loaded[name]) for name, value in model.state_dict().items())
    with torch.no_grad():
        trained = model(tokens).logits
        assert len(convert(model).converted) == 12
        assert same_bits(model(tokens).logits, trained)


def test_a_model_initialises_weights_that_were_converted_on_the_meta_device():
    with torch.device("meta"):
        convert(model := tiny_model(), trainable=True)
    for weight in model.to_empty(device="cpu").parameters():
        weight.detach().fill_(torch.nan)
    model.init_weights()
    assert [name for name, weight in model.named_parameters() if weight.isnan().any()] == []


@pytest.mark.parametrize("hooked", [False, True])
def test_pickles_and_accelerates_hooks_run_in_fp8(hooked):
    model, tokens = tiny_model(), batch()
    expected = gradients_of(trainable(model), tokens)
    for layer in model.model.layers.modules() if hooked else ():
        add_hook_to_module(layer, AlignDevicesHook("cpu"))
    convert(model, trainable=True)
    found = gradients_of(model if hooked else pickle.loads(pickle.dumps(model)), tokens)
    assert all(same_bits(found[name], expected[name]) for name in expected if "proj" in name)


@pytest.mark.parametrize("source", ["argument", "config"])
def test_power_of_two_scales_last_from_training_to_serving(source):
    model, exact = tiny_model(), tiny_model()
    if source == "config":
        model.config.quantization_config = {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    convert(model, trainable=True, pow2_scales=source == "argument" or None)
    convert(exact, pow2_scales=True, block=(128, 128))
    assert same_bits(logits(model), logits(exact))
    convert(model)
    assert same_bits(logits(model), logits(exact))


@pytest.mark.parametrize("x", [torch.ones(()), torch.ones(5, 32), torch.ones(5, 64).double(), [1]])
def test_a_bad_input_is_refused(x):
    convert(model := torch.nn.Sequential(torch.nn.Linear(64, 40)), trainable=True)
    with pytest.raises(dg_aot.Error, match=r"shape|dtype|Tensor"):
        model(x)


def test_what_has_no_master_weights_is_refused():
    model = tiny_model()
    with pytest.raises(dg_aot.InputValueError, match="needs \\(128, 128\\)"):
        convert(model, trainable=True, block=(1, None))
    convert(model)
    with pytest.raises(dg_aot.InputValueError, match="needs float weights"):
        convert(model, trainable=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "ranks"), [("cpu", 2), ("cpu", 1), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
def test_ddp_fsdp2_and_tensor_parallelism(tmp_path, where, ranks):
    pytest.importorskip("peft")
    with ThreadPoolExecutor() as pool:
        logs = pool.map(
            lambda rank: script("trained_model", tmp_path, rank, ranks, where), range(ranks)
        )
    for done in logs:
        assert re.findall(r"passed (\w+)", done.stdout) == [way.__name__ for way in WAYS], (
            done.stderr
        )
