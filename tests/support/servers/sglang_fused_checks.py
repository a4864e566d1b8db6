"""Compares our norms and routers with SGLang's own, in its real layers.

python -m support.servers.sglang_fused_checks FOLDER
"""

import copy
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from support import error, same_bits
from support.servers import packed_model, sglang_checkpoints
from support.servers.sglang_process import DEVICE, load, rows, start, traced

# isort: split
from sglang.srt.compilation.torch_compile_decoration import _to_torch
from sglang.srt.models.deepseek_v2 import DeepseekV2MoE

from dg_aot.compat.servers.routers import MOST_TOKENS
from dg_aot.compat.servers.sglang_models import BLOCKS, DECODER_LAYERS, kind_of
from dg_aot.compat.servers.sglang_plugin import share_out

FUSED = {
    "llama": "4 norms", "qwen2": "4 norms", "qwen3": "4 norms", "gpt-oss": "2 norms, 2 routers",
    "qwen2_moe": "4 norms, 2 routers", "qwen3_moe": "4 norms, 2 routers",
    "qwen3_5_moe_text": "4 norms, 2 routers", "minimax_m2": "4 norms, 2 routers",
    "qwen3_next": "4 norms, 2 routers, 2 shared experts",
    "glm4_moe": "4 norms, 1 routers, 1 shared experts",
    "deepseek_v3": "4 norms, 1 routers, 1 shared experts",
}  # fmt: skip


def compiled(function, module):
    """As SGLang compiles for its piecewise graphs: one whole graph for any number of tokens."""
    torch.compiler.reset()
    graph = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")

    def run(*operands):
        _to_torch(module, reverse=False, num_tokens=len(operands[0]))
        with torch.compiler.set_stance("default"):
            result = graph(*operands)
        _to_torch(module, reverse=True, num_tokens=len(operands[0]))
        return result

    return run


def check_norm(theirs, ours):
    x, residual, extra = rows(5), rows(5), rows(5)
    for operands in (x,), (x, residual), (x, residual, extra):
        expected, before = theirs(*map(torch.clone, operands)), torch.stack(operands)
        result, ran = traced(ours, *operands)
        assert ran.lower() == "n" and torch.equal(before, torch.stack(operands))
        assert type(result) is type(expected)
        assert error(torch.cat([*result]), torch.cat([*expected]).double()) < 0.006


def check_pair(norm, linear):
    def step(x, residual, between=lambda floats: floats):
        return linear(between(norm(x, residual)[0]))[0]

    x, residual = rows(5), rows(5)
    expected, ran = traced(step, x, residual, torch.clone)  # as when ranks gather the floats
    assert ran in ("Nqg", "Nl"), ran
    for function in step, compiled(step, norm):
        result, ran = traced(function, x, residual)
        assert ran == "Ng" and same_bits(result, expected), ran


def routed(block, x):
    """The block's result, its operations, and what each expert weighs for each token in the end."""
    with patch.object(block.experts, "forward", wraps=block.experts.forward) as forward:
        result, ran = traced(block, x.clone())
    weights, ids = forward.call_args.args[1][:2]
    weights = weights.float() * (block.experts.moe_runner_config.routed_scaling_factor or 1)
    shares = weights.new_zeros(len(x), block.experts.num_experts)
    return result, ran, shares.scatter(1, ids.long(), weights)


def check_block(theirs, ours):
    for count in 1, MOST_TOKENS, MOST_TOKENS + 1:
        x = rows(count)
        (expected, _, their_shares), (result, ran, shares) = routed(theirs, x), routed(ours, x)
        assert ("rm" in ran) == (count <= MOST_TOKENS), ran
        # Logits in BF16 tie now and then.
        is_same = ((shares > 0) == (their_shares > 0)).all(1)
        assert is_same.float().mean() > 0.95
        torch.testing.assert_close(shares[is_same], their_shares[is_same], rtol=0.03, atol=0)
        assert error(result[is_same], expected[is_same].double()) < 0.01
    gate = getattr(ours, "gate", None) or ours.router

    def choose(x):
        logits = gate(x)
        return ours.topk(x, logits[0] if type(logits) is tuple else logits)[:2]

    graph = compiled(choose, ours)
    for count in 7, MOST_TOKENS + 1:
        x = rows(count)
        result, ran = traced(graph, x)
        assert ran == "r", ran
        # On a GPU, many tokens' FP32 logits are summed in another order.
        rtol = 1e-4 if x.is_cuda and count > MOST_TOKENS else 0
        torch.testing.assert_close([t[:7] for t in result], list(choose(x[:7])), rtol=rtol, atol=0)


def check_model(folder):
    theirs, ours = load(folder), load(folder)
    line = share_out(ours)
    assert f"(fused with them: {FUSED[folder.name]})" in line, line
    for name, module in theirs.named_modules():
        twin, kind = ours.get_submodule(name), kind_of(module)
        unseen.discard(kind)
        if kind in BLOCKS:
            check_block(module, twin)
        if kind in DECODER_LAYERS:
            check_norm(module.post_attention_layernorm, twin.post_attention_layernorm)
        if kind in DECODER_LAYERS and folder.name != "gpt-oss":  # whose attention is in floats
            check_norm(module.input_layernorm, twin.input_layernorm)
            check_pair(twin.input_layernorm, twin.get_submodule(DECODER_LAYERS[kind]))
        if kind in DECODER_LAYERS and hasattr(getattr(twin, "mlp", None), "gate_up_proj"):
            check_pair(twin.post_attention_layernorm, twin.mlp.gate_up_proj)
    return theirs


def deepseek_v4_block(model, layer_id):
    """With V3's experts, and no shared one. The first layer looks its experts up."""
    config, own = copy.copy(model.config), model.model.layers[1].mlp
    config.scoring_func, config.num_hash_layers, config.n_shared_experts = "sqrtsoftplus", 1, 0
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(DEVICE):
        block = DeepseekV2MoE(config, layer_id, model.quant_config, is_deepseek_v4=True)
    torch.set_default_dtype(torch.float32)
    block._forward_shared_experts = lambda *_, **__: None  # SGLang 0.5 expects one
    for name, value in block.named_parameters():
        if not name.startswith("topk."):
            value.copy_(own.get_parameter(name)[: len(value)])
    block.experts.quant_method.process_weights_after_loading(block.experts)
    return block


parent, unseen = Path(sys.argv[1]), {*DECODER_LAYERS, *BLOCKS}
folders = [sglang_checkpoints.write(kind, parent) for kind in sglang_checkpoints.MODELS]
start(parent / "qwen3_moe")
with torch.no_grad():
    for folder in packed_model.gpt_oss(parent / "gpt-oss"), *folders:
        print(folder.name, flush=True)
        last = check_model(folder)
    assert not unseen, unseen
    v4, hashed = deepseek_v4_block(last, 1), deepseek_v4_block(last, 0)
    assert "1 routers" in share_out(v4) and "routers with a HashTopK" in share_out(hashed)
    check_block(deepseek_v4_block(last, 1), v4)
