"""A small FP8 checkpoint for the servers to load, and what it should give."""

import importlib.metadata
import importlib.util
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import dg_aot
from support import error, script, widened

HIDDEN, EXPERTS, TOP_K, VOCABULARY = 512, 8, 4, 512
PROMPTS = [[(7 * i * i + length) % VOCABULARY for i in range(length)] for length in (5, 40, 700)]
NEW_TOKENS = 12


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def release_of(package):
    return tuple(map(int, importlib.metadata.version(package).split(".")[:2]))


def vllm_can_load(model, where):
    """And reload it, with the options that the tests of its loader give."""
    is_new, is_latent = model in ("minimax_m2", "deepseek-v4"), model in ("deepseek_v3", "kimi")
    return release_of("vllm") >= (0, 36) or not (is_new or (is_latent and where == "cpu"))


def write_checkpoint(folder, dense_layers, seed=0, block=(128, 128), expert_width=256):
    """Qwen3-MoE, of three layers."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", hidden_size=HIDDEN, intermediate_size=1024, moe_intermediate_size=expert_width,
        num_experts=EXPERTS, num_experts_per_tok=TOP_K, norm_topk_prob=True,
        mlp_only_layers=list(range(dense_layers)), num_hidden_layers=3,
        num_attention_heads=4, num_key_value_heads=2, head_dim=128,
        vocab_size=VOCABULARY, max_position_embeddings=1024, initializer_range=0.04,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    dg_aot.nn.convert(model, block=block)
    model.save_pretrained(folder)
    return folder


def exact_weights(folder):
    state = load_file(f"{folder}/model.safetensors")
    scales = {key.partition("_scale")[0]: state.pop(key) for key in list(state) if "_scale" in key}
    return {
        key: widened((value, scales[key])) if key in scales else value.double()
        for key, value in state.items()
    }


def exact_mlp(weights, name, x):
    gate, up, down = (weights[f"{name}.{part}_proj.weight"] for part in ("gate", "up", "down"))
    x = x.double().cpu()
    return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


def routed_tokens(tokens):
    """x, ids and weights. The last token is padding, whose ids are -1."""
    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, HIDDEN, generator=generator).bfloat16()
    weights, ids = torch.rand(tokens, EXPERTS, generator=generator).topk(TOP_K)
    ids[-1] = -1
    return x, ids.int(), weights


def exact_experts(weights, layer, x, ids, factors):
    return sum(
        (factors * (ids == e)).sum(1, keepdim=True).cpu()
        * exact_mlp(weights, f"model.layers.{layer}.mlp.experts.{e}", x)
        for e in range(EXPERTS)
    )


def assert_near(result, expected):
    """The activations are quantised twice."""
    assert result.shape == expected.shape
    found = error(result.cpu(), expected)
    assert found < 0.06, found


def _in_fp32(folder):
    if (folder / "exact").exists():  # as packed_model.py writes it
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(folder / "exact", dtype=torch.float32, attn_implementation="eager")
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    return transformers.Qwen3MoeForCausalLM.from_pretrained(
        None, config=config, state_dict=exact_weights(folder), dtype=torch.float32
    )


def log_prob_error(folder, answers):
    """The mean distance from FP32, of all tokens and of the decoded ones.

    An answer is its tokens, and the log-probabilities of all but the first.
    """
    model, distances = _in_fp32(folder), []
    for tokens, log_probs in answers:
        tokens = torch.tensor(tokens)
        with torch.no_grad():
            exact = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
        distances.append((exact[:, 0] - torch.tensor(log_probs)).abs())
    decoded = torch.cat([each[-NEW_TOKENS:] for each in distances])
    return float(torch.cat(distances).mean()), float(decoded.mean())


def serve(name, folder, case, *more, **variables):
    """An engine's answers, and its log."""
    path = folder / f"{case}{variables.get('RANK', '')}.json"
    done = script(f"servers.{name}", folder, path, case, *more, **variables)
    return json.loads(path.read_text()), done.stdout + done.stderr


def assert_right(folder, answers):
    """FP8 activations alone give about 0.04, and another model's weights over 0.7."""
    errors = log_prob_error(folder, answers)
    assert max(errors) < 0.1, errors
    return errors[0]


def assert_alike(folder, ours, theirs, most=1.15):
    """On the prompts, since a decoded token may differ, and then all behind it."""
    prompts = (
        torch.tensor([p for _, log_probs in answers for p in log_probs[:-NEW_TOKENS]])
        for answers in (ours, theirs)
    )
    distance = float(torch.sub(*prompts).abs().mean())
    errors = assert_right(folder, ours), assert_right(folder, theirs)
    print(f"from FP32: {errors[0]:.4f}, and {errors[1]:.4f} without us; {distance:.4f} apart")
    assert errors[0] < most * errors[1] and distance < 1.3 * most * errors[1]


def assert_sleeps_and_reloads(other_folder, answers):
    assert answers["woken"] == answers["restored"] == answers["alone"]
    assert_right(other_folder, answers["reloaded"])
