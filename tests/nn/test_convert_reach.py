"""The kinds of layer that `convert` takes, its report, and the way back to floats."""

import copy

import pytest
import torch
import transformers
from support import error, same_bits
from support.causal_lms import logits, small
from support.checkpoints import write
from torch import nn

import dg_aot
from dg_aot.nn import Linear, convert, dequantize

KINDS = {
    "gpt2": "attn.c_attn",
    "gpt_oss": "mlp.experts",
    "llama4_text": "feed_forward.experts",
    "nemotron_h": "mixer.experts",
    "deepseek_v4": "self_attn.o_a_proj",
}
SIZES = {"deepseek_v4": {"o_groups": 2}}
kinds = pytest.mark.parametrize("kind", KINDS)


def layer_of(model, kind):
    return next(each for name, each in model.named_modules() if name.endswith(KINDS[kind]))


def with_biases(kind):
    model = small(kind, torch.float32, **SIZES.get(kind, {}))
    for name, each in layer_of(model, kind).named_parameters():
        nn.init.normal_(each, std=0.5 if "bias" in name else 0.1)
    return model


@kinds
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_familys_own_layer(device, kind, format):
    model = with_biases(kind)
    old = copy.deepcopy(layer_of(model, kind))
    convert(model, skip=lambda name, _: not name.endswith(KINDS[kind]), format=format)
    new = layer_of(model, kind)
    if format and kind == "deepseek_v4":
        assert type(new) is type(old)
        return
    assert type(new).__module__.startswith("dg_aot")
    for name, floats in old.named_parameters():
        assert error(new.get_parameter(name), floats.detach()) < (0.15 if format else 0.04)
        floats.data = new.get_parameter(name).clone()
    inputs = [torch.randn(36, 128, requires_grad=True)]
    if kind == "deepseek_v4":
        inputs = [torch.randn(2, 9, old.n_groups, old.in_features, requires_grad=True)]
    elif kind in ("gpt_oss", "nemotron_h"):
        old.config._experts_implementation = "eager"
        inputs += [torch.rand(36, 4).topk(2).indices, torch.rand(36, 2, requires_grad=True)]
    ours, exact = new(*inputs), old(*inputs)
    wanted, seed = [each for each in inputs if each.requires_grad], torch.randn_like(exact)
    gradients = (torch.autograd.grad(each, wanted, seed) for each in (ours, exact))
    assert error(ours.detach(), exact.detach()) < 0.07 and max(map(error, *gradients)) < 0.1


@kinds
def test_dequantize_gives_the_float_layers_back(kind):
    model = with_biases(kind)
    original = copy.deepcopy(model)
    convert(model)
    floats = {name: each.clone() for name, each in model.named_parameters()}
    assert dequantize(model) is model and not hasattr(model, "hf_quantizer")
    assert [type(each) for each in model.modules()] == [type(each) for each in original.modules()]
    assert list(model.state_dict()) == list(original.state_dict())
    original.load_state_dict(floats, strict=False)
    assert same_bits(logits(model), logits(original))


def test_a_models_own_dequantize_after_an_fp8_checkpoint(load, tmp_path):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    write(
        tmp_path / "fp8",
        original := small("qwen3_moe"),
        settings | {"weight_block_size": [128, 128]},
    )
    convert(model := load(tmp_path / "fp8"))
    model.dequantize()
    assert [type(each) for each in model.modules()] == [type(each) for each in original.modules()]
    assert error(logits(model).cpu(), logits(original)) < 0.1
    model.save_pretrained(tmp_path / "float")
    assert same_bits(logits(load(tmp_path / "float")), logits(model))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, "qwen3"])
def test_a_familys_own_layer_and_the_head_are_saved(tmp_path, kind):
    model = small(kind, tie_word_embeddings=kind == "qwen3", **SIZES.get(kind, {}))
    assert "lm_head" in convert(model, include="lm_head", block=(128, 128)).converted
    model.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for name, floats in model.named_parameters():
        assert (
            error(again.get_parameter(name).detach().nan_to_num(), floats.detach()) < 0.01
            or not floats.any()
        ), name


def test_include_takes_a_tied_head_and_leaves_the_embedding():
    model = small("qwen3", tie_word_embeddings=True)
    before, embedding = logits(model), model.model.embed_tokens.weight.clone()
    assert not convert(model, include="lm_head").skipped and type(model.lm_head) is Linear
    assert torch.equal(model.model.embed_tokens.weight, embedding)
    assert error(logits(model), before) < 0.12


@pytest.mark.parametrize(
    ("kind", "task", "heads"),
    [
        ("qwen3", "TokenClassification", {"score"}),
        ("bert", "QuestionAnswering", {"qa_outputs"}),
        ("bert", "MaskedLM", {"cls.predictions.transform.dense", "cls.predictions.decoder"}),
        ("roberta", "SequenceClassification", {"classifier.dense", "classifier.out_proj"}),
    ],
)
def test_every_tasks_head_is_left(kind, task, heads):
    model = getattr(transformers, f"AutoModelFor{task}").from_config(small(kind).config)
    report = convert(model)
    assert report.skipped.keys() == heads and all("head" in why for why in report.skipped.values())


def test_the_report_groups_layers_and_gives_their_share():
    blocks = (nn.Sequential(nn.Linear(32, 32, False), nn.Linear(32, 96, False)) for _ in range(3))
    model = nn.ModuleDict(
        {"blocks": nn.ModuleList(nn.ModuleDict({"a": a, "b": b}) for a, b in blocks)}
    )
    assert str(convert(model, skip="b")).splitlines() == [
        "converted 3 layers, with 25.0% of the weights, and left 3",
        "  blocks.*.b (3 layers): it matches `skip`",
    ]


@pytest.mark.parametrize(
    "options", [{"format": "int4"}, {"format": "mxfp4", "block": (1, 32)}, {"include": [3]}]
)
def test_bad_options_change_nothing(options):
    model = nn.Sequential(layer := nn.Linear(32, 32))
    with pytest.raises(dg_aot.Error):
        convert(model, **options)
    assert model[0] is layer


def flux(diffusers):
    model = diffusers.FluxTransformer2DModel(
        1, 16, None, 1, 1, 32, 2, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )  # fmt: skip
    tensors = torch.randn(1, 8, 16), torch.randn(1, 4, 32), torch.randn(1, 32), torch.rand(1)
    return model, (*tensors, torch.zeros(8, 3), torch.zeros(4, 3))


def wan(diffusers):
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=64, in_channels=4, out_channels=4, text_dim=32,
        freq_dim=32, ffn_dim=256, num_layers=4,
    )  # fmt: skip
    return model, (torch.randn(1, 4, 2, 4, 4), torch.tensor([3]), torch.randn(1, 5, 32))


@pytest.mark.slow
@pytest.mark.parametrize("make", [flux, wan])
@torch.no_grad()
def test_diffusers_attention(make, tmp_path):
    model, inputs = make(pytest.importorskip("diffusers"))
    before, report = model.eval()(*inputs)[0], convert(model)
    assert report.share > 0.9 and not [name for name in report.skipped if "attn" in name]
    assert error(model(*inputs)[0], before) < 0.1
    model.save_pretrained(tmp_path)
    assert error(type(model).from_pretrained(tmp_path)(*inputs)[0], before) < 0.1
    model.fuse_qkv_projections()
    assert error(model(*inputs)[0], before) < 0.1
