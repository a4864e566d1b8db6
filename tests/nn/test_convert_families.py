"""`convert` on transformers' own models, built small."""

import copy
import math

import pytest
import torch
import transformers
from support import FP8, error
from support.causal_lms import KINDS, logits, small
from torch import nn

from dg_aot.nn import convert


def with_rounded_weights(model, names):
    """The float model with FP8's rounding in those layers' weights, and no code of dg_aot's."""
    model = copy.deepcopy(model)
    for module in {model.get_submodule(name) for name in names}:
        for weight in (weight for weight in module.parameters() if weight.dim() > 1):
            scale = weight.detach().abs().max().float().clamp(min=1e-30) / 448
            weight.data = ((weight.data / scale).clamp(-448, 448).to(FP8).float() * scale).to(
                weight
            )
    return model


def assert_converts(model, run=logits):
    """Some random models amplify any rounding, so each is held to what rounding costs it."""
    original, before = copy.deepcopy(model), run(model)
    report = convert(model)
    after = run(model)
    rounding = error(run(with_rounded_weights(original, report.converted)), before)
    assert error(after, before) <= 2.5 * rounding + 0.01
    assert model.dtype == original.dtype and after.dtype == before.dtype
    linears = {name for name, module in original.named_modules() if isinstance(module, nn.Linear)}
    assert linears <= {*report.converted, *report.skipped}
    return report


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_causal_lm(kind):
    try:
        model = small(kind)
        logits(model)
    except Exception as cause:
        pytest.skip(f"it cannot be built small: {cause!r:.100}")
    report = assert_converts(model)
    assert not [name for name in report.converted if name.endswith("lm_head")]


@pytest.mark.parametrize(
    ("kind", "layer", "cause"),
    [
        ("longcat_flash", "router.classifier", "router"),
        ("deepseek_v32", "indexer.weights_proj", "fp32"),
        ("mamba", "mixer.dt_proj", "state-space"),
    ],
)
def test_a_family_with_a_layer_to_leave(kind, layer, cause):
    report = assert_converts(small(kind))
    reasons = [why for name, why in report.skipped.items() if name.endswith(layer)]
    assert reasons and all(cause in why for why in reasons)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "deepseek_v3", "gemma4_text", "gpt_neox"])
def test_a_plain_family_leaves_only_its_head(kind):
    assert len(assert_converts(small(kind)).skipped) == 1


@pytest.mark.parametrize(
    ("change", "gate"),
    [
        ({}, ("silu", 10.0)),
        ({"limit": 0.7}, ("silu", 0.7)),
        ({"limit": math.inf}, ("silu", None)),
        ({"act_fn": nn.GELU("tanh"), "limit": 7}, ("gelu_tanh", 7.0)),
        ({"act_fn": transformers.activations.NewGELUActivation()}, ("gelu_tanh", 10.0)),
        ({"act_fn": nn.GELU()}, None),
        ({"act_fn": nn.ReLU()}, None),
        ({"act_fn": nn.Sequential(nn.SiLU(), nn.Hardtanh(-5, 5))}, None),
    ],
)
def test_clamped_and_gelu_gated_experts(change, gate):
    model = small("deepseek_v4")
    experts = model.model.layers[0].mlp.experts
    for name, value in change.items():
        setattr(experts, name, value)
    arguments = 9 * torch.randn(9, experts.hidden_dim), torch.ones(9, 1).long(), torch.rand(9, 1)
    arguments = [t.to(model.dtype) if t.is_floating_point() else t for t in arguments]
    before, report = experts(*arguments).detach(), convert(model)
    new = model.model.layers[0].mlp.experts
    if gate is None:
        assert new is experts and "activation" in report.skipped["model.layers.0.mlp.experts"]
    else:
        assert (new.activation, new.limit) == gate and error(new(*arguments), before) < 0.15


@pytest.mark.parametrize("activation", ["relu", "gated-gelu"])
def test_t5(device, activation):
    sizes = {"d_model": 128, "d_ff": 256, "d_kv": 64, "num_heads": 2, "vocab_size": 96}
    config = transformers.T5Config(num_layers=2, feed_forward_proj=activation, **sizes)
    model, tokens = transformers.T5ForConditionalGeneration(config), torch.arange(40)[None]
    run = torch.no_grad()(lambda model: model(tokens, decoder_input_ids=tokens).logits)
    report = assert_converts(model.bfloat16().eval(), run)
    assert {name.rpartition(".")[2] for name in report.skipped} == {"wo", "lm_head"}


class Projector(transformers.PreTrainedModel):
    config_class = transformers.PretrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.second(self.first(x.to(self.dtype)))


def test_a_model_that_starts_with_a_linear_layer_keeps_its_dtype():
    model, x = Projector(transformers.PretrainedConfig()).bfloat16(), torch.randn(4, 32)
    report = assert_converts(model, torch.no_grad()(lambda model: model(x)))
    assert report.converted == ["first", "second"]


def test_a_model_inside_a_module_of_the_user():
    model = nn.ModuleDict({"lm": small("deepseek_v32")})
    before, report = logits(model.lm), convert(model)
    assert {"lm.lm_head", "lm.model.layers.0.self_attn.indexer.weights_proj"} == {
        name for name in report.skipped if "layers.1" not in name
    }
    assert error(logits(model.lm), before) < 0.12


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_adapters_run_and_can_still_be_merged(options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, target_modules=["q_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(small("llama"), config).eval()
    before, report = logits(model), assert_converts(model)
    assert len(report.converted) == 14 and not any("lora" in name for name in report.converted)
    assert error(logits(model.merge_and_unload()), before) < 0.12


@pytest.mark.slow
def test_generation_and_a_compiled_forward():
    model, prompt = small("qwen3_moe"), torch.arange(3, 9)[None]
    convert(model)
    assert model.generate(prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 9)
    expected = logits(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert error(logits(model), expected) < 0.01
