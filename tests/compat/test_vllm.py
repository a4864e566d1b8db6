"""The plug-in in a real vLLM. Install it to run these; only its engine needs a GPU."""

import os
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import PROJECT, python, script
from support.causal_lms import small
from support.checkpoints import quantize
from support.servers import packed_model, served_model, sparse_model
from support.servers.served_model import (
    NEW_TOKENS,
    assert_right,
    needs,
    release_of,
    serve,
    write_checkpoint,
)
from support.shipped_families import FAMILIES, name_as_moonshot_does, write_family

import dg_aot

pytestmark = [needs("vllm"), pytest.mark.slow]
CENSUS = "dg_aot serves 8 linear layers and 2 expert layers"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", dense_layers=1)


@pytest.fixture
def plug_in_with_no_nvcc(tmp_path, monkeypatch):
    path = [each for each in os.get_exec_path() if not shutil.which("nvcc", path=each)]
    monkeypatch.delenv("DG_AOT_ON_MISS")
    return {"DG_AOT_PLUGIN": 1, "PATH": os.pathsep.join(path), "CUDA_HOME": tmp_path}


def layers(folder, *case, **variables):
    done = script("servers.vllm_layers", folder, *case, DG_AOT_PLUGIN=1, **variables)
    return done.stdout + done.stderr


@pytest.mark.parametrize("invariant", [False, True])
def test_its_loader_gives_the_layers_to_us(folder, invariant):
    log = layers(folder, "one", VLLM_TARGET_DEVICE="cpu", VLLM_BATCH_INVARIANT=int(invariant))
    assert log.count(f"{CENSUS} (fused with them: 6 norms") == 1
    assert (": model.layers.*.mlp.gate)" in log) == (invariant or release_of("vllm") >= (0, 30))
    assert f"served; batch-invariant: {invariant}" in log


@pytest.mark.parametrize("kind", FAMILIES)
def test_it_loads_what_we_write_and_gives_our_logits(tmp_path, kind):
    source, saved = tmp_path / "float", tmp_path / "saved"
    write_family(source, kind)
    runs = {
        tmp_path / "blocks": ["--block=128x128"],
        tmp_path / "rows": ["--block=row"],
        tmp_path / "skipped": ["--block=128x128", "--skip=experts", "--skip=down_proj"],
        tmp_path / "skipped-rows": ["--block=row", "--skip=experts"],
    }
    for target, options in runs.items():
        quantize(source, target, *options)
    dg_aot.nn.from_pretrained(source, block=(128, 128)).save_pretrained(saved)
    name_as_moonshot_does(saved)
    variables = {"DG_AOT_PLUGIN": 1, "VLLM_TARGET_DEVICE": "cpu"}
    printed = script("servers.vllm_written", source, *runs, saved, **variables).stdout
    assert len(re.findall(r"[1-9]\d* FP8 layers are right", printed)) == 5
    assert printed.count("the logits are right") == (0 if kind == "deepseek_v4" else 5)


@pytest.mark.parametrize("block", [(1, None), (None, None), (32, 32)], ids=str)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_its_loader_gives_us_the_other_recipes(tmp_path, block, where):
    if (block, where) == ((None, None), "cpu"):
        pytest.skip("vLLM loads these with one of its GPU kernels")
    folder = write_checkpoint(tmp_path / "model", dense_layers=1, block=block)
    assert CENSUS in layers(folder, "recipe", VLLM_TARGET_DEVICE=where)


@pytest.mark.parametrize("invariant", [False, True])
def test_its_options_are_handled_or_refused(folder, invariant):
    log = layers(folder, "options", VLLM_TARGET_DEVICE="cpu", VLLM_BATCH_INVARIANT=int(invariant))
    assert log.count("dg_aot serves 1 linear layers and 0 expert layers") == 1


def test_layers_that_are_left_to_its_deep_gemm_run_on_the_real_one(tmp_path):
    (tmp_path / "deep_gemm.py").write_text("""
calls, __path__ = [], []
def fp8_gemm_nt(*args, **options): calls.append("dense")
def m_grouped_fp8_gemm_nt_contiguous(*args, **options): calls.append("contiguous")
def fp8_m_grouped_gemm_nt_masked(*args, **options): calls.append("masked")
""")
    code = f"""
import sys
sys.path.append({str(PROJECT / "tests")!r})
import deep_gemm, dg_aot.compat, torch
from support import operand, weight
from vllm.plugins import load_general_plugins
from vllm.utils import deep_gemm as wrapper

load_general_plugins()
a, b, d, zeros = operand(1, 128, 128), weight(1, 8, 128), torch.zeros(1, 128, 8), torch.zeros(128)
rows = a[0][0], a[1][0]
wrapper.fp8_gemm_nt(rows, (b[0][0], b[1][0]), d[0])
wrapper.m_grouped_fp8_gemm_nt_contiguous(rows, b, d[0], zeros.int())
wrapper.fp8_m_grouped_gemm_nt_masked(a, b, d, zeros[:1].int(), 1)
assert deep_gemm.calls == ["dense", "contiguous", "masked"] and not d.any()
assert wrapper._fp8_fp4_mqa_logits_impl is dg_aot.compat.deep_gemm.fp8_fp4_mqa_logits
"""
    python(code, cwd=tmp_path, DG_AOT_PLUGIN=1, VLLM_TARGET_DEVICE="cpu")


@pytest.mark.parametrize("case", ["tp", "ep"])
def test_two_ranks(folder, case):
    with ThreadPoolExecutor() as pool:
        logs = pool.map(lambda rank: layers(folder, case, rank, VLLM_TARGET_DEVICE="cpu"), (0, 1))
    assert "".join(logs).count(CENSUS) == 1


def test_shards_that_cut_blocks(tmp_path):
    if release_of("vllm") < (0, 29):
        pytest.skip("vLLM does not load these")
    folder = write_checkpoint(tmp_path / "model", dense_layers=1, expert_width=384)
    with ThreadPoolExecutor() as pool:
        logs = pool.map(lambda rank: layers(folder, "tp", rank, VLLM_TARGET_DEVICE="cpu"), (0, 1))
    assert "".join(logs).count(CENSUS) == 1


@pytest.mark.gpu
def test_it_gives_us_what_it_quantises_while_loading(tmp_path):
    small("qwen3_moe").save_pretrained(tmp_path)
    log = layers(tmp_path, "load", ENGINE_OPTIONS='{"quantization": "fp8"}')
    assert re.search("dg_aot serves [46] linear layers and 2 expert", log)  # 6 with the routers


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["tp", "ep"])
@pytest.mark.parametrize("name", ["fp8", "gpt-oss", "ct-int4"])
def test_two_ranks_on_one_gpu_agree_with_one(folder, tmp_path, name, case):
    """NCCL takes ranks with different host ids for two hosts, and talks over the loopback."""
    folder = folder if name == "fp8" else packed_model.write(name, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    meeting |= {"WORLD_SIZE": 2, "LOCAL_RANK": 0, "VLLM_ALLREDUCE_USE_SYMM_MEM": 0}

    def on(rank):
        own = {"RANK": rank, "NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": 1}
        return serve("vllm_served", folder, case, DG_AOT_PLUGIN=1, **meeting | own)

    with ThreadPoolExecutor() as pool:
        one = pool.submit(serve, "vllm_served", folder, "eager", DG_AOT_PLUGIN=1)
        (two, log), _ = pool.map(on, (0, 1))
    assert "dg_aot serves" in log and "and 0 expert layers" not in log
    served_model.assert_alike(folder, two["together"], one.result()[0]["together"], 1.5)


@pytest.mark.gpu
def test_its_layers_on_the_gpu(folder):
    assert "served" in layers(folder, "one")


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(128, 128), (1, None)], ids=str)
def test_its_engine_agrees_with_its_own_kernels(tmp_path, block, plug_in_with_no_nvcc):
    folder = write_checkpoint(tmp_path / "model", dense_layers=1, block=block)
    with ThreadPoolExecutor() as pool:
        off = pool.submit(serve, "vllm_served", folder, "off", VLLM_USE_DEEP_GEMM=0)
        ours, log = serve("vllm_served", folder, "on", **plug_in_with_no_nvcc)
    theirs, their_log = off.result()
    assert log.count(CENSUS) == 1 and "dg_aot serves" not in their_log
    assert ours["fused"] == (block == (128, 128))
    assert ours["stats"] == ours["stats at start"]
    assert ours["stats"]["generic"] and not (ours["stats"]["tuned"] or ours["stats"]["compiled"])
    for batch in "together", "alone":
        served_model.assert_alike(folder, ours[batch], theirs[batch])


@pytest.mark.gpu
def test_its_engine_sleeps_and_reloads(folder, tmp_path, plug_in_with_no_nvcc):
    other = write_checkpoint(tmp_path / "other", dense_layers=1, seed=1)
    answers, log = serve("vllm_served", folder, "sleep", other, **plug_in_with_no_nvcc)
    assert CENSUS in log
    served_model.assert_sleeps_and_reloads(other, answers)


@pytest.mark.gpu
def test_its_eager_engine_is_batch_invariant(folder, plug_in_with_no_nvcc):
    variables = plug_in_with_no_nvcc | {"VLLM_BATCH_INVARIANT": 1}
    answers, log = serve("vllm_served", folder, "eager", **variables)
    assert CENSUS in log and answers["together"] == answers["alone"]
    assert_right(folder, answers["together"])


@pytest.mark.gpu
def test_sparse_attention_needs_no_deep_gemm(tmp_path, plug_in_with_no_nvcc):
    """A model that picks the wrong keys shows what a fault would look like."""
    right, wrong = (sparse_model.write_checkpoint(tmp_path / str(s), s) for s in (1, -1))
    with ThreadPoolExecutor() as pool:
        started = [
            pool.submit(serve, "vllm_sparse", right, "on", **plug_in_with_no_nvcc),
            pool.submit(serve, "vllm_sparse", right, "off", VLLM_USE_DEEP_GEMM=0),
            pool.submit(serve, "vllm_sparse", wrong, "on", **plug_in_with_no_nvcc),
        ]
    ours, theirs, faulty = (each.result()[0] for each in started)

    def distance(first, second, part):
        rows = [[p for _, chances in each[1:] for p in chances[part]] for each in (first, second)]
        return float(torch.sub(*torch.tensor(rows)).abs().mean())

    sparse = slice(sparse_model.SELECTED, -NEW_TOKENS)
    apart, fault = (distance(each["first"], theirs["first"], sparse) for each in (ours, faulty))
    as_prompts = [(tokens, chances[:-NEW_TOKENS]) for tokens, chances in ours["again"]]
    decoded = distance(ours["first"], as_prompts, slice(-NEW_TOKENS, None))
    print(f"{apart:.4f} from DeepGEMM, {decoded:.4f} when decoded, {fault:.4f} with wrong keys")
    assert max(apart, decoded) < min(0.1, fault / 3)
