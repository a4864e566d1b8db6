"""Norms, routers and shared experts in a real vLLM. Install it to run these."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from support import script
from support.causal_lms import small
from support.checkpoints import BLOCK_FP8, stored
from support.servers import packed_model
from support.servers.served_model import needs, vllm_can_load

import dg_aot

pytestmark = [needs("vllm"), pytest.mark.slow]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

_SIZES = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts_per_tok": 3}
_GROUPED = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "n_shared_experts": 1}
_GROUPED |= {"routed_scaling_factor": 2.5}
# The GPU's kernels for latent attention take only the real model's sizes.
_LATENT = {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "head_dim": 64}
_LATENT |= {"qk_head_dim": 192, "kv_lora_rank": 512, "topk_method": "noaux_tc"}
_LATENT |= {"num_attention_heads": 16, "num_key_value_heads": 16}
_MINIMAX = {"num_local_experts": 16, "scoring_func": "sigmoid", "use_routing_bias": True}
_MINIMAX |= {"rotary_dim": 32}
# Each family's settings, and what the log says of it.
FAMILIES = {
    "qwen3_moe": ({"num_local_experts": 16, "norm_topk_prob": False}, "4 norms, 2 routers)"),
    "deepseek_v3": (_GROUPED | _LATENT, "4 norms, 1 routers, 1 shared experts)"),
    "glm4_moe": (_GROUPED | {"head_dim": 128}, "4 norms, 1 routers, 1 shared experts)"),
    "qwen3_next": (
        {"num_experts": 16, "shared_expert_intermediate_size": 256},
        "4 norms, 2 routers, 2 shared experts)",
    ),
    "minimax_m2": (_MINIMAX, "4 norms, 2 routers)"),
}


def write(folder, kind):
    """The checkpoint, and another in `other`. Biases and norms' weights are random too."""
    for seed, place in enumerate((folder, folder / "other")):
        model = small(kind, **_SIZES | FAMILIES[kind][0])
        torch.manual_seed(seed)
        for name, value in model.state_dict().items():
            mean = float(value.float().mean())
            value.normal_(mean * ("norm" in name), 0.2 if value.dim() == 1 else 0.06)
        dg_aot.nn.convert(model, block=(128, 128))
        model.save_pretrained(place)
        if kind == "deepseek_v3":
            keep_ragged_layers_in_fp8(model, place)
    return folder


def keep_ragged_layers_in_fp8(model, folder):
    """As DeepSeek's own checkpoints do. `save_pretrained` dequantises them."""
    ragged = {key: value for key, value in model.state_dict().items() if "_a_proj" in key}
    state = {key: value.clone() for key, value in (stored(folder)[0] | ragged).items()}
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": BLOCK_FP8}))


def skip_what_it_lacks(name, where):
    if not vllm_can_load(name, where):
        pytest.skip("this release cannot load or reload it here")


def check(case, rank, scratch, where, *folders):
    variables = {"DG_AOT_PLUGIN": 1, "VLLM_TARGET_DEVICE": where, "VLLM_CACHE_ROOT": scratch}
    name = "vllm_compiled" if case == "compiled" else "vllm_fused"
    done = script(f"servers.{name}", case, rank, scratch, *folders, **variables)
    assert done.stdout.count(" is right") == len(folders)
    return done.stdout + done.stderr


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_agrees_with_its_own_code(tmp_path, kind, where):
    skip_what_it_lacks(kind, where)
    assert FAMILIES[kind][1] in check("one", 0, tmp_path, where, write(tmp_path / kind, kind))


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", ["gpt-oss", "kimi", "deepseek-v4"])
def test_four_bit_experts_get_their_routers(tmp_path, name, where):
    skip_what_it_lacks(name, where)
    log = check("one", 0, tmp_path, where, packed_model.write(name, tmp_path))
    assert " routers)" in log


@pytest.mark.parametrize("where", DEVICES)
def test_its_compiler_runs_our_pass(tmp_path, where):
    """Only the output projections' tokens are quantised apart, inside `linear`."""
    folders = [write(tmp_path / kind, kind) for kind in ("qwen3_moe", "glm4_moe")]
    log = check("compiled", 0, tmp_path, where, *folders, packed_model.write("gpt-oss", tmp_path))
    assert "qwen3_moe is right, with 2 gemm, 2 linear, 4 rms_norm_quantize." in log
    assert "glm4_moe is right, with 1 gated_gemm, 3 gemm, 2 linear, 4 rms_norm_quantize." in log
    assert "gpt-oss is right, with 2 rms_norm_quantize." in log


@pytest.mark.parametrize("case", ["tp", "ep"])
def test_two_ranks(tmp_path, case):
    """Under expert parallelism a rank has whole experts, but only a share of the shared one."""
    folder = write(tmp_path / "glm4_moe", "glm4_moe")
    with ThreadPoolExecutor() as pool:
        logs = "".join(pool.map(lambda rank: check(case, rank, tmp_path, "cpu", folder), (0, 1)))
    assert ("1 routers, 1 shared experts)" if case == "tp" else "1 routers)") in logs
