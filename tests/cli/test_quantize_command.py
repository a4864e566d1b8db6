"""`dg-aot quantize`, against `convert` and against transformers' own loader."""

import errno
import json
import math
import os
import shutil
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import error, same_bits
from support.causal_lms import logits, small
from support.checkpoints import quantize

import dg_aot
from dg_aot.checkpoints import job, matrices, shards

BLOCKS = {"128x128": (128, 128), "row": (1, None), "tensor": (None, None), "1x32": (1, 32)}
SIZES = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 256, "num_hidden_layers": 2}
EXPERTS = {"moe_intermediate_size": 128}


def saved(folder, kind="qwen3", **sizes):
    model = small(kind, **SIZES | sizes)
    model.save_pretrained(folder, max_shard_size="300KB")
    return model


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def edit(folder, change):
    """Changes the shard that holds the last layer's `down_proj`."""
    name = "model.layers.1.mlp.down_proj.weight"
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    path = folder / index["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors, name)
    save_file(tensors, path)
    return path


@pytest.fixture
def source(tmp_path):
    saved(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "new" / "target"


@pytest.mark.parametrize("block", BLOCKS)
def test_it_writes_what_convert_and_save_pretrained_do(device, tmp_path, target, block):
    model = saved(tmp_path / "source", "qwen3_moe", **EXPERTS)
    report = quantize(tmp_path / "source", target, "--block", block, "--skip", "o_proj")
    assert report["converted"] == dg_aot.nn.convert(model, "o_proj", block=BLOCKS[block]).converted
    assert 0.02 < report["worst_error"] < 0.03
    model.save_pretrained(tmp_path / "saved")
    found, expected = tensors_in(target), tensors_in(tmp_path / "saved")
    assert found.keys() == expected.keys()
    assert all(same_bits(found[name], expected[name]) for name in expected)
    configs = [json.loads((at / "config.json").read_text()) for at in (target, tmp_path / "saved")]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]


@pytest.mark.parametrize(
    ("kind", "sizes", "block"),
    [
        ("qwen3", {}, "128x128"),
        ("qwen3_moe", EXPERTS, "128x128"),
        ("llama", {"hidden_size": 192, "tie_word_embeddings": True}, "row"),
    ],
)
def test_transformers_loads_it_in_a_format_that_suits(tmp_path, target, kind, sizes, block):
    if block == "row":
        pytest.importorskip("compressed_tensors")
    model = saved(tmp_path / "source", kind, **sizes)
    assert quantize(tmp_path / "source", target)["block"] == block
    loaded = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.bfloat16)
    assert error(logits(loaded), logits(model)) < 0.1


def test_all_else_comes_through_and_the_source_stays(source, target):
    others = {"mtp.fc.weight": torch.randn(3, 5), "odd": torch.tensor(True), "no": torch.ones(0)}
    edit(source, lambda tensors, _: tensors.update(others))
    config = json.loads((source / "config.json").read_text()) | {"Unknown": ["é", None]}
    (source / "config.json").write_text(json.dumps(config), "utf-8-sig")
    (source / "templates").mkdir()
    for name in "tokenizer.json", "templates/chat.jinja", "pytorch_model.bin":
        (source / name).write_text(name)
    before = contents(source)
    quantize(source, target)
    assert contents(source) == before and list(target.parent.iterdir()) == [target]
    assert all(torch.equal(tensors_in(target)[name], each) for name, each in others.items())
    written = json.loads((target / "config.json").read_text())
    assert "mtp.fc" in written.pop("quantization_config")["modules_to_not_convert"]
    assert written == config
    files = contents(target)
    assert {"tokenizer.json", "templates/chat.jinja"} <= files.keys()
    assert "pytorch_model.bin" not in files


def test_layers_that_the_servers_fuse_share_a_format(source, target):
    left = quantize(source, target, "--skip", "layers.0.self_attn.k_proj")["skipped"]
    assert "fuse it with k_proj" in left["model.layers.0.self_attn.q_proj"]
    weights = tensors_in(target)
    kinds = [weights[f"model.layers.{i}.self_attn.v_proj.weight"].itemsize for i in (0, 1)]
    assert kinds == [2, 1]


def test_a_full_disk_leaves_nothing_that_loads_and_the_run_goes_on(monkeypatch, source, target):
    write, written = job.write_shard, []

    def until_full(path, *rest):
        written.append(path.name)
        if len(written) == 2:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *rest)

    monkeypatch.setattr(job, "write_shard", until_full)
    with pytest.raises(dg_aot.InputValueError, match="is full"):
        quantize(source, target)
    assert not target.exists() and not list(target.parent.rglob("*.safetensors"))
    report = quantize(source, target)
    assert written.count("0.shard") == 1 and written.count("1.shard") == 2
    assert report == quantize(source, target.with_name("fresh"))
    assert contents(target) == contents(target.with_name("fresh"))


@pytest.mark.slow
def test_a_killed_run_leaves_nothing_that_loads_and_goes_on(source, target):
    """A pipe in place of the third shard holds the run at that point, until it is killed."""
    work = target.with_name("target.partial")
    quantize(source, fresh := target.with_name("fresh"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(job, "write_shard", Mock(side_effect=RuntimeError))
        quantize(source, target)
    os.mkfifo(work / "2.shard")
    with subprocess.Popen([sys.executable, "-m", "dg_aot", "quantize", source, target]) as process:
        while not (work / "1.done").exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    assert process.returncode == -9 and not target.exists()
    assert not [*work.rglob("*.safetensors"), *work.rglob("config.json")]
    (work / "2.shard").unlink()
    (work / "2.shard").write_bytes(b"half")
    finished = (work / "0.shard").stat()
    quantize(source, target)
    assert contents(target) == contents(fresh) and not work.exists()
    assert min(target.glob("*.safetensors")).stat().st_mtime_ns == finished.st_mtime_ns


def test_a_mended_shard_or_another_block_redoes_only_what_it_must(monkeypatch, source, target):
    path = edit(source, lambda t, name: t[name][5].fill_(math.nan))
    for block in "row", "128x128":
        with pytest.raises(dg_aot.InputValueError, match="NaN"):
            quantize(source, target, "--block", block)
    edit(source, lambda t, name: t[name].nan_to_num_())
    monkeypatch.setattr(job, "write_shard", write := Mock(wraps=job.write_shard))
    quantize(source, target)
    files = sorted(source.glob("*.safetensors"))
    assert write.call_count == len(files) - files.index(path) < len(files)
    quantize(source, target.with_name("fresh"))
    assert contents(target) == contents(target.with_name("fresh"))


def test_a_shard_that_changed_since_it_was_written_is_written_again(monkeypatch, source, target):
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(job.Job, "_assemble", Mock(side_effect=KeyError))
        quantize(source, target)
    edit(source, lambda t, name: t[name].neg_())
    quantize(source, target)
    quantize(source, target.with_name("fresh"))
    assert contents(target) == contents(target.with_name("fresh"))


@pytest.mark.parametrize("is_source", [False, True])
def test_a_partial_folder_that_is_not_its_own_is_left_alone(source, is_source):
    before = contents(other := shutil.copytree(source, source.with_name("new.partial")))
    with pytest.raises(dg_aot.InputValueError, match="holds other files"):
        quantize(other if is_source else source, source.with_name("new"))
    assert contents(other) == before


def test_only_the_models_own_weights_in_other_forms_are_not_copied(source, target):
    left = "model.fp16.safetensors", "optimizer.pt", "checkpoint-5/config.json", ".git/HEAD"
    kept = "2_Dense/pytorch_model.bin", "speech/model.safetensors", "speech/config.json"
    for name in *left, *kept:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    quantize(source, target)
    assert contents(target).keys() == contents(source).keys() - set(left)


def test_a_shards_metadata_comes_through(source, target):
    path = edit(source, lambda *_: None)
    save_file({k: v.clone() for k, v in load_file(path).items()}, path, {"license": "mine"})
    quantize(source, target)
    assert safe_open(target / path.name, "pt").metadata() == {"format": "pt", "license": "mine"}


def test_an_index_beside_a_single_file_counts_only_if_its_shards_do(tmp_path, source, target):
    small("qwen3", **SIZES, initializer_range=0.1).save_pretrained(single := tmp_path / "single")
    shard = min(source.glob("*.safetensors"))
    shutil.copy(single / "model.safetensors", source)
    with pytest.raises(dg_aot.InputValueError, match="two checkpoints"):
        quantize(source, target)
    shard.unlink()
    quantize(source, target)
    quantize(single, tmp_path / "fresh")
    found, expected = contents(target), contents(tmp_path / "fresh")
    assert found.keys() == expected.keys()
    assert found["model.safetensors"] == expected["model.safetensors"]


def test_the_config_may_name_the_weights_file(tmp_path, target):
    (model := small("qwen3")).save_pretrained(source := tmp_path / "source")
    (source / "model.safetensors").rename(source / "own.safetensors")
    save_file({"other": torch.ones(1)}, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["transformers_weights"] = "own.safetensors"
    (source / "config.json").write_text(json.dumps(config))
    quantize(source, target)
    assert error(logits(dg_aot.nn.from_pretrained(target)), logits(model)) < 0.1


def test_shards_whose_names_count_more_than_their_index_are_whole(source, target):
    expected = logits(dg_aot.nn.from_pretrained(source))
    for path in list(source.glob("*.safetensors")):
        path.rename(path.with_name(path.name.replace("-of-0", "-of-1")))
    index = source / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("-of-0", "-of-1"))
    quantize(source, target)
    assert all(same_bits(logits(dg_aot.nn.from_pretrained(x)), expected) for x in (source, target))


@pytest.mark.parametrize("block", ["128x128", "tensor"])
def test_stacks_and_small_pieces_give_the_same_bits(monkeypatch, device, tmp_path, target, block):
    model = saved(tmp_path / "split", "qwen3_moe", moe_intermediate_size=256)
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    quantize(tmp_path / "split", tmp_path / "expected", "--block", block)
    monkeypatch.setattr(matrices, "_VALUES_AT_ONCE", {"cpu": 5000, "cuda": 5000})
    monkeypatch.setattr(matrices, "_COPIED_AT_ONCE", 999)
    quantize(tmp_path / "stacked", target, "--block", block)
    found, expected = tensors_in(target), tensors_in(tmp_path / "expected")
    assert found.keys() == expected.keys()
    assert all(same_bits(found[name], expected[name]) for name in expected)


def test_it_maps_no_file_so_a_shard_may_be_larger_than_memory(monkeypatch, source, target):
    monkeypatch.setattr(shards, "safe_open", opened := Mock(wraps=safe_open))
    quantize(source, target)
    assert {call.kwargs.get("backend") for call in opened.call_args_list} == {"pread"}


def test_nan_in_a_float_layer_is_named_unless_that_is_skipped(tmp_path, target):
    model = small("qwen3")
    model.lm_head.weight.data[3] = math.nan
    model.save_pretrained(tmp_path / "source")
    with pytest.raises(dg_aot.InputValueError, match=r"lm_head\.weight holds NaN"):
        quantize(tmp_path / "source", target)
    quantize(tmp_path / "source", target, "--skip", "lm_head")
    assert same_bits(tensors_in(target)["lm_head.weight"], model.lm_head.weight.data)


def test_a_source_that_is_no_known_model_is_named(source, target):
    with pytest.raises(dg_aot.InputValueError, match="hf download"):
        quantize("Qwen/Qwen3-8B", target)
    (source / "config.json").write_text('{"model_type": "mine"}')
    with pytest.raises(dg_aot.UnsupportedError, match=r"'mine'.*trust_remote_code"):
        quantize(source, target)


def test_deepseek_v4s_experts_are_called_fp8(tmp_path, target):
    model = small("deepseek_v4", o_groups=2)
    model.config.expert_dtype = "fp4"
    model.save_pretrained(tmp_path / "source")
    quantize(tmp_path / "source", target, "--block", "128x128")
    assert json.loads((target / "config.json").read_text())["expert_dtype"] == "fp8"


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda at: edit(at, lambda t, name: t[name][5].fill_(math.nan)), "down_proj.* NaN"),
        (lambda at: edit(at, lambda t, name: t.pop(name)), "down_proj.* no file holds"),
        (lambda at: edit(at, lambda t, name: t.update({name: t[name].char()})), "is torch.int8"),
        (lambda at: edit(at, lambda *_: None).unlink(), "which is missing"),
        (lambda at: [p.unlink() for p in sorted(at.glob("model*"))[-2:]], "shards, and no index"),
        (lambda at: (p := edit(at, lambda *_: None)).write_bytes(p.read_bytes()[:-9]), "cut short"),
    ],
)
def test_a_damaged_source_is_named(source, target, harm, message):
    harm(source)
    with pytest.raises(dg_aot.Error, match=message):
        quantize(source, target)
    assert not target.exists()


def test_it_overwrites_nothing_and_rounds_nothing_twice(source, target):
    quantize(source, target)
    before = contents(target)
    for folders, message in (
        ((source, target), "never overwritten"),
        ((source, source / "fp8"), "lies in the source"),
        ((target, target.with_name("again")), "rounded twice"),
    ):
        with pytest.raises(dg_aot.InputValueError, match=message):
            quantize(*folders)
    assert contents(target) == before


def test_a_null_quantization_config_counts_as_none(source, target):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    config = json.loads((source / "config.json").read_text())
    inner = {"quantization_config": None}
    (source / "config.json").write_text(json.dumps(config | inner | {"text_config": inner}))
    assert len(dg_aot.nn.convert(model).converted) == 14
    (source / "config.json").write_text(json.dumps(config | inner))
    assert len(quantize(source, target)["converted"]) == 14
