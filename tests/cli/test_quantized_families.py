"""What the writer makes of each family, in transformers' loader. vLLM's is in `test_vllm.py`."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import FP8, SQUARE, error, same_bits
from support.causal_lms import KINDS, logits, small
from support.checkpoints import quantize, stored
from support.shipped_families import FAMILIES, write_family

from dg_aot import UnsupportedError
from dg_aot.nn import from_pretrained


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


def assert_loads_right(model, folder):
    """transformers 5.17 mixes the types of some families' floats, which autocast mends."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.quantization_config["quant_method"] == "fp8":
        config.quantization_config["dequantize"] = True  # or a GPU's kernels would be needed
    theirs, info = type(model).from_pretrained(folder, config=config, output_loading_info=True)
    assert not any(info.values())
    ours = from_pretrained(folder)
    with torch.autocast("cpu", enabled=transformers.__version__.startswith("5.17")):
        theirs, ours, exact = map(logits, (theirs, ours, model))
    assert error(theirs, ours) < 0.1 and error(ours, exact) < 0.12


@pytest.mark.slow
@pytest.mark.parametrize("block", ["128x128", "row"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_shipped_family_gives_our_logits(source, target, kind, block):
    if block == "row":
        pytest.importorskip("compressed_tensors")
    model = write_family(source, kind)
    quantize(source, target, "--block", block)
    assert_loads_right(model, target)


@pytest.mark.parametrize("kind", ["deepseek_v4", "kimi_k25"])
def test_save_pretrained_keeps_the_sources_names(source, target, kind):
    model = write_family(source, kind)
    from_pretrained(source, block=SQUARE).save_pretrained(target)
    names = {name for name in stored(target)[0] if not name.endswith("_scale_inv")}
    assert names == stored(source)[0].keys()
    assert_loads_right(model, target)


@pytest.mark.slow
def test_a_family_that_transformers_fp8_loader_fails_is_written_for_its_other(source, target):
    pytest.importorskip("compressed_tensors")
    (model := small("lfm2_moe")).save_pretrained(source)
    quantize(source, target, "--block", "128x128")
    assert stored(target)[1]["quant_method"] == "compressed-tensors"
    assert_loads_right(model, target)
    ours = from_pretrained(source, block=SQUARE, pow2_scales=True)
    ours.save_pretrained(saved := target.with_name("saved"))
    assert_loads_right(model, saved)
    assert same_bits(logits(from_pretrained(saved)), logits(ours))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "block"), [("hrm_text", "128x128"), ("llama4_text", "row")])
def test_what_transformers_would_not_load_is_refused(source, target, kind, block):
    small(kind).save_pretrained(source)
    with pytest.raises(UnsupportedError, match=r"transformers cannot load .* splits"):
        quantize(source, target, "--block", block)
    assert list(source.parent.iterdir()) == [source]


def test_a_type_that_borrows_anothers_class_keeps_its_own_names(source, target):
    if "exaone" not in KINDS:
        pytest.skip("this transformers lacks EXAONE")
    small("exaone").save_pretrained(source)
    quantize(source, target)
    assert_loads_right(transformers.AutoModelForCausalLM.from_pretrained(source), target)


def test_kimis_tower_stays_in_float_and_is_listed_as_it_is_stored(source, target):
    write_family(source, "kimi_k25")
    quantize(source, target, "--block", "128x128")
    tensors, settings = stored(target)
    assert all(x.startswith("language_model") for x in tensors if tensors[x].dtype == FP8)
    assert "vision_tower.encoder.blocks.0.wqkv" in settings["modules_to_not_convert"]


@pytest.mark.parametrize(("block", "dtype"), [("128x128", FP8), ("row", torch.bfloat16)])
def test_deepseek_v4s_grouped_projection_is_fp8_only_in_blocks(source, target, block, dtype):
    write_family(source, "deepseek_v4")
    quantize(source, target, "--block", block)
    assert stored(target)[0]["layers.0.attn.wo_a.weight"].dtype == dtype


def test_float_experts_are_listed_as_loaders_ask_for_them(source, target):
    small("qwen3_moe").save_pretrained(source)
    tensors = {name: each.clone() for name, each in stored(source)[0].items()}
    tensors["mtp.mlp.experts.down_proj"] = torch.ones(4, 128, 128)
    save_file(tensors, source / "model.safetensors")
    quantize(source, target, "--skip", "layers.1.mlp.experts")
    listed = {name for name in stored(target)[1]["modules_to_not_convert"] if "experts" in name}
    ends = "", ".0.gate_proj", ".0.up_proj", ".0.down_proj"
    assert listed == {f"{at}.mlp.experts{end}" for at in ("mtp", "model.layers.1") for end in ends}
