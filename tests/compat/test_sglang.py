"""The plug-in in a real SGLang, whose engine runs in spawned processes. Install it to run these."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import python, script
from support.servers import packed_model, served_model, sglang_checkpoints
from support.servers.served_model import assert_right, needs, release_of, serve, write_checkpoint

pytestmark = [needs("sglang"), pytest.mark.slow]
CENSUS = "dg_aot serves 6 linear layers and 3 expert layers"
FUSED, STEPS = " (fused with them: 6 norms, 3 routers)", ("Ng", "nrm")
ON = {"cpu": {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": 1}, "cuda": {}}
on_both = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def folder(tmp_path):
    """SGLang's Qwen3-MoE has no dense layers."""
    return write_checkpoint(tmp_path / "model", dense_layers=0)


def served(folder, case, *more, device, census=CENSUS + FUSED, steps=STEPS, **variables):
    """`steps` are runs of operations that it must have called, as sglang_trace.py spells them."""
    variables |= ON[device] | {"TRACE_FOLDER": folder}
    answers, log = serve("sglang_served", folder, case, *more, DG_AOT_PLUGIN=1, **variables)
    assert log.count(census) == 1 and "leaves a call" not in log
    ran = " ".join(path.read_text() for path in folder.glob("*.trace"))
    assert all(step in ran for step in steps) and not re.search("N[^g]", ran), ran[-200:]
    assert_right(folder, answers["together"])
    return answers


@on_both
def test_its_engine_sleeps_and_reloads(folder, tmp_path, where):
    """It sleeps only on a GPU."""
    other = write_checkpoint(tmp_path / "other", dense_layers=0, seed=1)
    served_model.assert_sleeps_and_reloads(other, served(folder, "sleep", other, device=where))


@pytest.mark.gpu
def test_scales_for_each_row(tmp_path):
    """SGLang loads these only on a GPU."""
    folder = write_checkpoint(tmp_path / "model", dense_layers=0, block=(1, None))
    served(folder, "on", device="cuda")


@pytest.mark.parametrize("case", ["tp", "ep"])
def test_two_ranks(folder, case):
    served(folder, case, device="cpu", SGLANG_CPU_OMP_THREADS_BIND="0|1")


PACKED = {
    "gpt-oss": (0, 2), "kimi": (0, 1), "ct-int4": (2, 1), "fp4": (4, 2), "fp4-experts": (2, 1),
    "mxfp8": (2, 1), "modelopt-nvfp4": (2, 1),
}  # fmt: skip


def served_packed(name, parent, case, **options):
    is_new = name.startswith("fp4") or (name, options["device"]) == ("mxfp8", "cuda")
    if is_new and release_of("sglang") < (1, 0):
        pytest.skip("SGLang 0.5 does not load these on Hopper")
    folder = packed_model.write(name, parent)
    census = "dg_aot serves {} linear layers and {} expert layers".format(*PACKED[name])
    steps = ["rm", *["Ng"] * (name in ("fp4-experts", "mxfp8"))]  # whose attention takes FP8 tokens
    return folder, served(folder, case, folder / "other", census=census, steps=steps, **options)


@pytest.mark.parametrize("name", PACKED)
@on_both
def test_its_engine_serves_and_reloads_prepared_weights(tmp_path, name, where):
    if (name, where) == ("kimi", "cpu"):
        pytest.skip("SGLang has no latent attention in plain torch")
    folder, answers = served_packed(name, tmp_path, "sleep", device=where)
    served_model.assert_sleeps_and_reloads(folder / "other", answers)


@pytest.mark.parametrize("case", ["tp", "ep"])
@pytest.mark.parametrize("name", ["gpt-oss", "ct-int4"])
def test_two_ranks_with_prepared_weights(tmp_path, name, case):
    served_packed(name, tmp_path, case, device="cpu", SGLANG_CPU_OMP_THREADS_BIND="0|1")


def test_shards_that_cut_blocks(tmp_path):
    if release_of("sglang") < (1, 0):
        pytest.skip("SGLang 0.5 does not load these")
    folder = write_checkpoint(tmp_path / "model", dense_layers=0, expert_width=384)
    served(folder, "tp", device="cpu", SGLANG_CPU_OMP_THREADS_BIND="0|1")


@pytest.mark.parametrize("adapts_experts", [True, False])
def test_the_log_leaves_it_the_experts_that_have_lora(folder, adapts_experts):
    targets = "gate_up_proj,down_proj" if adapts_experts else "down_proj"  # it needs both
    _, log = serve(
        "sglang_served", folder, "lora", targets, DG_AOT_PLUGIN=1, CUDA_VISIBLE_DEVICES=""
    )
    assert log.count(CENSUS.replace("3 expert", "0 expert") if adapts_experts else CENSUS) == 1
    assert ("3 (experts with LoRA: model.layers.*.mlp.experts)" in log) == adapts_experts
    assert ("3 routers" in log) != adapts_experts


@pytest.mark.gpu
def test_its_engine_agrees_with_its_own_kernels(folder):
    with ThreadPoolExecutor() as pool:
        off = pool.submit(serve, "sglang_served", folder, "off", SGLANG_ENABLE_JIT_DEEPGEMM=0)
        ours = served(folder, "on", device="cuda")
    for batch in "together", "alone":
        served_model.assert_alike(folder, ours[batch], off.result()[0][batch])


@pytest.mark.gpu
def test_its_engine_is_batch_invariant(folder):
    census = f"{CENSUS} (fused with them: 3 norms)"
    answers = served(folder, "invariant", device="cuda", census=census, steps=["Ng"])
    assert answers["together"] == answers["alone"]


@on_both
def test_the_rows_of_an_all_to_all_go_to_our_gemms(where):
    code = f"""
import sglang.srt.managers.scheduler, torch
from sglang.srt.layers import deep_gemm_wrapper as theirs
from sglang.srt.plugins import load_plugins
from support import assert_close, operand, product, weight

load_plugins()
torch.set_default_device({where!r})
a, b, out = operand(2, 128, 256), weight(2, 64, 256), torch.zeros(2, 2, 128, 64).bfloat16()
assert theirs.grouped_gemm_nt_f8f8bf16_masked(a, b, out[0], torch.tensor([128, 128]), 64) is None
rows, m_indices = tuple(t.flatten(0, 1) for t in a), torch.arange(256) // 128
theirs.grouped_gemm_nt_f8f8bf16_contig(rows, b, out[1].view(256, 64), m_indices)
assert_close(out, product(a, b).expand(2, -1, -1, -1))
"""
    assert "leaves a call" not in python(code, DG_AOT_PLUGIN=1).stderr


@on_both
def test_its_options_are_handled_or_refused(where):
    script("servers.sglang_options_checks", where, DG_AOT_PLUGIN=1)


@on_both
@pytest.mark.parametrize("checks", ["fused", "left"])
def test_its_norms_and_routers(tmp_path, checks, where):
    script(f"servers.sglang_{checks}_checks", tmp_path, DG_AOT_PLUGIN=1, **ON[where])


OTHER_MODELS = {
    "qwen3": "4 norms", "llama": "4 norms", "qwen2_moe": "4 norms, 2 routers",
    "minimax_m2": "4 norms, 2 routers", "qwen3_next": "4 norms, 2 routers, 2 shared experts",
    "glm4_moe": "4 norms, 1 routers, 1 shared experts",
    "deepseek_v3": "4 norms, 1 routers, 1 shared experts",
}  # fmt: skip


@on_both
@pytest.mark.parametrize("kind", OTHER_MODELS)
def test_its_engine_fuses_the_norms_and_routers_of(tmp_path, kind, where):
    if where == "cpu" and kind in ("minimax_m2", "qwen3_next", "deepseek_v3"):
        pytest.skip("SGLang does not have their attention in plain torch")
    folder, fused = sglang_checkpoints.write(kind, tmp_path), OTHER_MODELS[kind]
    steps = ["Ng", *["rm"] * ("routers" in fused)]
    answers = served(folder, "on", device=where, census=f"with them: {fused})", steps=steps)
    assert_right(folder, answers["alone"])  # whose short prompts go through `route`


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["piecewise", "breakable"])
def test_its_other_graphs(folder, case):
    assert_right(folder, served(folder, case, device="cuda")["alone"])


@pytest.mark.gpu
def test_its_compiled_decoding(tmp_path):
    """SGLang 0.5 cannot compile Qwen3-MoE's rotary embedding for decoding."""
    folder, fused = sglang_checkpoints.write("qwen2_moe", tmp_path), OTHER_MODELS["qwen2_moe"]
    answers = served(folder, "compiled", device="cuda", census=f"{fused})", steps=["Ng", "rm"])
    assert_right(folder, answers["alone"])
