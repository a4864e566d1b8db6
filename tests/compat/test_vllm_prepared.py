"""MXFP4, INT4, NVFP4 and MXFP8 in a real vLLM. Install it to run these."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from support import cli, script
from support.checkpoints import stored
from support.servers import packed_model, real_model, served_model
from support.servers.served_model import NEW_TOKENS, needs, release_of, serve

pytestmark = [needs("vllm"), pytest.mark.slow]
RECIPES = {
    "gpt-oss": "mxfp4-bf16",
    "kimi": "int4-bf16",
    "deepseek-v4": "mxfp4",
    "four-bit": "int4-bf16, nvfp4-bf16, mxfp4-bf16",
    "ct-mxfp8": "mxfp8",
    "modelopt-nvfp4": "nvfp4-bf16",
    "modelopt-mxfp8": "mxfp8",
}
WHERE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("packed")
    return {name: packed_model.write(name, parent) for name in RECIPES}


def layers(case, rank, *folders, where="cpu", **variables):
    variables |= {"DG_AOT_PLUGIN": 1, "VLLM_TARGET_DEVICE": where}
    done = script("servers.vllm_packed", case, rank, *folders, **variables)
    return done.stdout + done.stderr


@pytest.mark.parametrize("where", WHERE)
def test_its_loader_gives_us_each_format_and_reloads_it(folders, tmp_path, where):
    names = [name for name in RECIPES if served_model.vllm_can_load(name, where)]
    log = layers("one", 0, tmp_path, *map(folders.get, names), where=where)
    assert all(f"{name} runs on {RECIPES[name]}." in log for name in names)
    assert "serves 6 linear layers and 3 expert layers" in log and "0 expert layers" not in log


def test_fp8_tokens_are_taken_where_there_are_kernels_for_them(folders, tmp_path):
    log = layers("one", 0, tmp_path, folders["four-bit"], DG_AOT_ACTIVATIONS="fp8")
    assert "four-bit runs on int4-bf16, nvfp4-bf16, mxfp4." in log


@pytest.mark.parametrize("where", WHERE)
def test_each_gate_is_right_with_biases_and_others_are_left(folders, tmp_path, where):
    assert "The gates are right" in layers("gates", 0, tmp_path, folders["gpt-oss"], where=where)


@pytest.mark.parametrize("case", ["tp", "ep"])
def test_two_ranks(folders, tmp_path, case):
    names = "gpt-oss", "four-bit", "modelopt-nvfp4", "ct-mxfp8"
    with ThreadPoolExecutor() as pool:
        logs = pool.map(lambda rank: layers(case, rank, tmp_path, *map(folders.get, names)), (0, 1))
    assert all(f"{name} runs on {RECIPES[name]}." in log for log in logs for name in names)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["on", "eager"])
@pytest.mark.parametrize("name", ["gpt-oss", "kimi", "four-bit", "ct-mxfp8"])
def test_its_engine_gives_the_models_log_probabilities(tmp_path, name, case):
    folder = packed_model.write(name, tmp_path)
    answers, log = serve("vllm_served", folder, case, DG_AOT_PLUGIN=1)
    assert "dg_aot serves" in log and "and 0 expert layers" not in log
    assert served_model.assert_right(folder, answers["together"]) < (0.1 if "8" in name else 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt-oss", "kimi", "deepseek-v4"])
def test_its_engine_agrees_with_its_own_kernels(tmp_path, name):
    """Other experts in the same model show what a fault would look like."""
    folder = packed_model.write(name, tmp_path)
    state, other = (stored(each)[0] for each in (folder, folder / "other"))
    state |= {key: value.clone() for key, value in other.items() if ".experts." in key}
    save_file(state, folder / "other/model.safetensors")
    with ThreadPoolExecutor() as pool:
        on, off = {"DG_AOT_PLUGIN": 1}, {"VLLM_DEEP_GEMM_WARMUP": "skip"}  # that takes minutes
        runs = (folder, "eager", on), (folder, "eager-off", off), (folder / "other", "eager", on)
        found = list(pool.map(lambda x: serve("vllm_served", *x[:2], **x[2]), runs))
    ours, theirs, other = (
        torch.tensor([p for _, chances in answers["together"] for p in chances[:-NEW_TOKENS]])
        for answers, _ in found
    )
    assert "dg_aot serves" in found[0][1] and "and 0 expert layers" not in found[0][1]
    assert "dg_aot serves" not in found[1][1]
    apart, fault = (float((each - theirs).abs().mean()) for each in (ours, other))
    print(f"{apart:.4f} from its own kernels, and {fault:.4f} with other experts")
    assert apart < min(0.1, fault / 5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt-oss", "four-bit"])
def test_its_engine_sleeps_and_reloads(tmp_path, name):
    if name == "gpt-oss" and release_of("vllm") < (0, 36):
        pytest.skip("vLLM 0.26 does not reload the attention's sinks, with or without the plug-in")
    folder = packed_model.write(name, tmp_path)
    answers, log = serve("vllm_served", folder, "sleep", folder / "other", DG_AOT_PLUGIN=1)
    assert "dg_aot serves" in log and "and 0 expert layers" not in log
    served_model.assert_sleeps_and_reloads(folder / "other", answers)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_real_model_keeps_its_perplexity(tmp_path, format):
    source, folder = real_model.downloaded(), tmp_path / format
    if format == "fp8":
        cli("quantize", source, folder, "--block", "row")
    else:
        real_model.write_int4(source, folder)
    shutil.copy(source / "tokenizer.json", folder)
    with ThreadPoolExecutor() as pool:
        runs = ("on", 1), ("off", 0)
        (ours, log), (theirs, _) = pool.map(
            lambda run: serve("real_model", folder, run[0], DG_AOT_PLUGIN=run[1]), runs
        )
    print(f"perplexity: {math.exp(ours):.3f}, and {math.exp(theirs):.3f} without us")
    assert "dg_aot serves 120 linear layers" in log
    assert abs(math.exp(ours - theirs) - 1) < 0.005 and math.exp(ours) < 200
