"""PEFT's LoRA on a converted model, against the same adapter on the float one."""

import copy

import pytest
import torch
import transformers
from support import error, same_bits
from support.causal_lms import logits, small
from support.checkpoints import write
from support.four_bit_checkpoints import write_gpt_oss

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
    tokens = torch.arange(3, 67).view(2, 32).to(model.device)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def trained(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


SEVEN = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
STACKS = {"targets": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ADAPTERS = {
    "linear layers": ("llama", {"targets": "all-linear"}),
    "dora": ("llama", {"use_dora": True}),
    "embeddings": ("llama", {"targets": ["embed_tokens", "q_proj"]}),
    "conv1d": ("gpt2", {"targets": ["c_proj", "c_attn"], "fan_in_fan_out": True}),
    "through experts": ("qwen3_moe", {}),
    "seven names": ("qwen3_moe", {"targets": SEVEN}),
    "all of an moe": ("qwen3_moe", {"targets": "all-linear"}),
    "gpt-oss": ("gpt_oss", STACKS),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_gets_the_float_models_gradients(device, case):
    kind, options = ADAPTERS[case]
    ours, theirs = (adapted(m, **options) for m in (converted(kind), small(kind)))
    assert trained(ours).keys() == trained(theirs).keys()
    assert any(isinstance(each, Linear) for each in ours.modules()) or kind == "gpt2"
    loss(ours.eval()).backward(), loss(theirs.eval()).backward()
    flat = (torch.cat([p.grad.flatten() for p in trained(m).values()]) for m in (ours, theirs))
    assert error(*flat) < 0.25
    if case in ("seven names", "all of an moe"):
        assert any(p.grad.any() for name, p in trained(ours).items() if ".experts." in name)


@pytest.mark.parametrize("case", ADAPTERS)
@pytest.mark.parametrize("safe", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_merging_is_as_right_as_converting_the_merged_floats(device, case, safe):
    kind, options = ADAPTERS[case]
    models = converted(kind), dg_aot.nn.dequantize(converted(kind))
    ours, exact = (adapted(m, **options).eval() for m in models)
    for model in ours, exact:
        torch.manual_seed(2)
        for name, each in trained(model).items():
            if "lora_B" in name or "embedding_A" in name:
                torch.nn.init.normal_(each, std=0.2 if "experts" not in name else 0.05)
    ours, exact = (model.merge_and_unload(safe_merge=safe) for model in (ours, exact))
    expected = logits(exact)
    convert(exact)
    assert [type(each) for each in ours.modules()] == [type(each) for each in exact.modules()]
    assert error(logits(ours), expected) < 1.3 * error(logits(exact), expected)
    assert error(logits(ours), expected) < error(logits(converted(kind)), expected) / 1.5


@pytest.mark.parametrize("format", ["mxfp4", "int4-g32-float", "nvfp4-float"])
def test_merging_in_four_bits_gives_the_values_of_converting(device, format):
    convert(model := small("llama"), format=format)
    models = model, dg_aot.nn.dequantize(copy.deepcopy(model))
    ours, exact = (adapted(m, init_lora_weights=False).merge_and_unload() for m in models)
    convert(exact, format=format)
    for name, each in ours.named_parameters():
        if name.split(".")[-2] in ATTENTION:
            assert torch.equal(each, exact.get_parameter(name)), name


@pytest.mark.slow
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


def test_a_start_that_rewrites_the_weight():
    model = adapted(converted(), init_lora_weights="pissa").eval()
    assert error(logits(model), logits(small("llama"))) < 0.12


def test_a_classifiers_head_trains():
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_config(small("qwen3", pad_token_id=0).config)
    assert list(convert(model).skipped) == ["score"]
    model = adapted(model, task_type="SEQ_CLS")
    model(input_ids=torch.arange(3, 9)[None], labels=torch.tensor([1])).loss.backward()
    assert all(p.grad.any() for name, p in trained(model).items() if "lora_A" not in name)
    assert any("score" in name for name in trained(model))


def assert_trainer_trains(model, folder, device, targets):
    model = adapted(model, targets, task_type="CAUSAL_LM")
    first, tokens = loss(model).item(), torch.arange(3, 67).view(2, 32)
    arguments = transformers.TrainingArguments(
        folder, max_steps=6, learning_rate=1e-2, per_device_train_batch_size=2, report_to=[],
        use_cpu=device == "cpu", disable_tqdm=True, save_steps=6,
    )  # fmt: skip
    data = [{"input_ids": row, "labels": row} for row in tokens]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert loss(model).item() < first - 0.1
    assert (folder / "checkpoint-6" / "adapter_model.safetensors").is_file()


@pytest.fixture
def own_trainer():
    """accelerate keeps the first Trainer's device for the process."""
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(True)


@pytest.mark.slow
@pytest.mark.parametrize("targets", [ATTENTION, SEVEN], ids=["attention", "experts"])
def test_trainer_on_an_fp8_checkpoint(load, own_trainer, tmp_path, monkeypatch, targets):
    kind = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(kind, "is_trainable", False)  # as in transformers 5.17
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    write(tmp_path / "fp8", small("qwen3_moe"), settings | {"weight_block_size": [128, 128]})
    convert(model := load(tmp_path / "fp8"))
    assert_trainer_trains(model, tmp_path, load.device, targets)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_trainer_on_a_four_bit_checkpoint(own_trainer, tmp_path, where):
    write_gpt_oss(tmp_path / "model")
    model = dg_aot.nn.from_pretrained(tmp_path / "model", device_map=where)
    assert model.model.layers[0].mlp.experts.format == "mxfp4-float"
    assert_trainer_trains(model, tmp_path, where, ATTENTION)
