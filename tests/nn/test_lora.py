"""PEFT's LoRA on a converted model, against the same adapter on the float one."""

import copy
import warnings

import pytest
import torch
from support import error, python, same_bits
from support.causal_lms import logits, small

import dg_aot
from dg_aot.nn import Linear, convert

peft = pytest.importorskip("peft")
ATTENTION = ["q_proj", "v_proj", "o_proj"]


def converted(kind="llama"):
    model = small(kind)
    convert(model)
    return model


def adapted(model, targets=ATTENTION, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))


def loss(model):
    tokens = torch.arange(3, 67).view(2, 32)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def trained(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize(("kind", "targets"), [("llama", "all-linear"), ("qwen3_moe", ATTENTION)])
def test_an_adapter_gets_the_float_models_gradients(kind, targets):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "dg_aot")
        ours, theirs = (adapted(m, targets) for m in (converted(kind), small(kind)))
    assert trained(ours).keys() == trained(theirs).keys()
    assert all(map(same_bits, *([p.data for p in trained(m).values()] for m in (ours, theirs))))
    assert type(ours.get_base_model().model.layers[0].self_attn.q_proj.base_layer) is Linear
    loss(ours).backward(), loss(theirs).backward()
    flat = (torch.cat([p.grad.flatten() for p in trained(m).values()]) for m in (ours, theirs))
    assert error(*flat) < 0.2


def test_training_saving_and_loading(tmp_path):
    model = adapted(converted(), "all-linear")
    model.gradient_checkpointing_enable()
    optimiser, first = torch.optim.AdamW(trained(model.train()).values(), 1e-2), loss(model).item()
    for _ in range(8):
        loss(model).backward()
        optimiser.step(), optimiser.zero_grad()
    assert loss(model).item() < first - 1
    model.eval().save_pretrained(tmp_path)
    expected = logits(model)
    assert same_bits(logits(peft.PeftModel.from_pretrained(converted(), tmp_path)), expected)
    assert same_bits(logits(copy.deepcopy(model)), expected)
    (other := converted()).load_adapter(tmp_path)
    assert error(logits(other), expected) < 0.1 < error(logits(converted()), expected)
    merged = peft.PeftModel.from_pretrained(small("llama"), tmp_path).merge_and_unload()
    assert error(logits(merged), expected) < 0.1
    assert same_bits(logits(model.unload()), logits(converted()))


def test_merging_says_why_not():
    model = adapted(converted(), init_lora_weights=False).eval()
    before = logits(model)
    with pytest.raises(dg_aot.UnsupportedError, match="merge it into the float model"):
        model.merge_and_unload()
    assert same_bits(logits(model), before)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"use_dora": True}, "Dora"),
        ("llama", {"init_lora_weights": "pissa"}, "pissa"),
        ("llama", {"targets": [], "target_parameters": ["q_proj.weight"]}, "target_parameters"),
        ("qwen3_moe", {"targets": "all-linear"}, "the experts model.layers.0.mlp.experts"),
    ],
)
def test_what_needs_a_float_weight_is_refused(kind, options, message):
    model = converted(kind)
    with pytest.raises(dg_aot.UnsupportedError, match=message):
        adapted(model, **options)
    assert same_bits(logits(model), logits(converted(kind)))


def test_a_second_adapter_is_checked_too():
    with pytest.raises(dg_aot.UnsupportedError, match="Dora"):
        adapted(converted()).add_adapter(
            "other", peft.LoraConfig(target_modules=ATTENTION, use_dora=True)
        )


@pytest.mark.slow
def test_peft_may_be_imported_last():
    python("""
import sys, torch, dg_aot
model = torch.nn.Sequential(dg_aot.nn.Linear(32, 8))
assert "peft" not in sys.modules
import peft
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
model(torch.ones(1, 32)).sum().backward()
assert model.base_model.model[0].lora_B["default"].weight.grad.any()
""")
