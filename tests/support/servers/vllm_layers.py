"""Builds a model with vLLM's own loader, and checks its layers against FP64. It needs no GPU.

python -m support.servers.vllm_layers CHECKPOINT CASE [RANK]
"""

import copy
import json
import os
import sys
from pathlib import Path

import torch
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.utils.deep_gemm import fp8_einsum

import dg_aot
from dg_aot.compat.servers.startup import Census
from dg_aot.compat.servers.vllm_experts import DgAotExperts, DgAotMaskedExperts
from dg_aot.compat.servers.vllm_linear import DgAotLinearKernel, count_linear
from dg_aot.compat.servers.vllm_rows import DgAotRowKernel
from support.servers import vllm_options_checks
from support.servers.served_model import (
    EXPERTS,
    assert_near,
    exact_experts,
    exact_mlp,
    exact_weights,
    write_checkpoint,
)
from support.servers.served_model import routed_tokens as cpu_tokens
from support.servers.vllm_process import config_for, device, load, reload, summed

folder, case, rank = Path(sys.argv[1]), sys.argv[2], int((*sys.argv, 0)[3])
config = config_for(folder, case, **json.loads(os.environ.get("ENGINE_OPTIONS", "{}")))
exact = None if case == "load" else exact_weights(folder)


def routed_tokens(tokens):
    return [tensor.to(device) for tensor in cpu_tokens(tokens)]


def check_layers(mlp, experts):
    holder = getattr(mlp.down_proj, "scheme", mlp.down_proj.quant_method)
    assert type(holder.fp8_linear) in (DgAotLinearKernel, DgAotRowKernel)
    assert type(experts.quant_method.moe_kernel.fused_experts) is DgAotExperts
    mlp.down_proj.reduce_results = False
    for tokens in 2, 70:
        x, ids, weights = routed_tokens(tokens)
        assert_near(summed(mlp(x)), exact_mlp(exact, "model.layers.0.mlp", x))
        result = experts.quant_method.apply(experts, x, weights, ids, None, None)
        experts.quant_method.apply(experts, -x, weights, ids, None, None)  # must not overwrite it
        assert_near(summed(result), exact_experts(exact, 1, x, ids, weights))


def check_what_an_all_to_all_hands_over(layer):
    """Tokens in FP8, for experts that are placed in turn among two ranks."""
    ours = copy.copy(layer.quant_method.moe_kernel.fused_experts)
    ours._is_local = False
    x, ids, weights = routed_tokens(30)
    placement = torch.arange(2 * EXPERTS, dtype=torch.int32, device=device)
    placement = torch.where(placement % 2 == 1, placement // 2, -1)
    ids[::3, 0] = -1
    out, (data, scale) = torch.empty_like(x), dg_aot.quantize(x)
    ours.apply(
        *(out, data, layer.w13_weight, layer.w2_weight, weights),
        *(torch.where(ids < 0, 2, 2 * ids.long() + 1), layer.activation, placement, scale, False),
    )
    assert_near(out, exact_experts(exact, 1, x, ids, weights))


def check_masked_rows(layer):
    from vllm.model_executor.layers.fused_moe.prepare_finalize import batched

    sizes = {"max_num_tokens": 64, "num_dispatchers": 1}
    kernel = FusedMoEKernel(
        batched.BatchedPrepareAndFinalize(**sizes, num_local_experts=EXPERTS, rank=0),
        DgAotMaskedExperts(layer.moe_config, layer.quant_method.moe_quant_config, **sizes),
    )
    x, ids, weights = routed_tokens(50)
    operands = x, layer.w13_weight, layer.w2_weight, weights, ids
    result = kernel.apply(*operands, layer.activation, EXPERTS, None, False)
    assert_near(result, exact_experts(exact, 1, x, ids, weights))


def check_a_hook_on_the_rows(layer):
    """A model may replace the weighted sum, as with a norm of each expert's row."""
    ours = layer.quant_method.moe_kernel.fused_experts
    if not hasattr(ours, "_run_post_gemm2_hook"):
        return

    def hook(routes, output):
        places = routes.expanded_idx_to_permuted_idx.long()
        weights = routes.expert_weights * (places >= 0)
        output.copy_((routes.gemm2_permuted[places].abs() * weights[..., None]).sum(1))

    x, ids, weights = routed_tokens(9)
    each = (exact_experts(exact, 1, x, ids[:, [k]], weights[:, [k]]) for k in range(ids.shape[1]))
    ours.post_gemm2_hook = hook
    result = layer.quant_method.apply(layer, x, weights, ids, None, None)
    ours.post_gemm2_hook = None
    assert_near(result, sum(map(torch.abs, each)))


def check_a_weight_for_einsum(layer, name):
    """DeepSeek-V4 marks `wo_a` so, and then multiplies by its weights itself."""
    layer.is_bmm, layer.bmm_batch_size = True, 2
    layer.quant_method.process_weights_after_loading(layer)
    x = torch.randn(7, 2, layer.weight.shape[-1], device=device).bfloat16()
    weights, out = (layer.weight, layer.weight_scale_inv), x.new_empty(7, 2, layer.weight.shape[1])
    fp8_einsum("bhr,hdr->bhd", dg_aot.quantize(x), weights, out, recipe=(1, 128, 128))
    stack = exact[f"{name}.weight"].unflatten(0, (2, -1))
    assert_near(out, torch.einsum("bhr,hdr->bhd", x.double().cpu(), stack))
    count_linear(census := Census("vLLM"), name, layer)
    assert "serves 1 linear" in census.finish()


model = load(config, rank, folder / case)
if case == "load":
    sys.exit()
first, second, _ = model.model.layers
check_layers(first.mlp, experts := second.mlp.experts.routed_experts)
if case == "one":
    other = write_checkpoint(folder.with_name("other"), dense_layers=1, seed=1)
    reload(config, model, other)
    exact.update(exact_weights(other))
    check_layers(first.mlp, experts)
    check_what_an_all_to_all_hands_over(experts)
    check_a_hook_on_the_rows(experts)
    check_a_weight_for_einsum(first.self_attn.o_proj, "model.layers.0.self_attn.o_proj")
if len(experts.w2_weight.mT[0]) == 192:  # a shard that cuts the checkpoint's blocks
    assert experts.quant_method.moe_kernel.fused_experts.block_shape == [32, 32]
if case == "options":
    with set_current_vllm_config(config):
        vllm_options_checks.check_all(config, first.mlp.down_proj, experts)
if device == "cuda" and case == "one":
    with set_current_vllm_config(config):
        check_masked_rows(experts)
assert "dg_aot serves" in envs.compile_factors()["DG_AOT_PLUGIN"]
print("served; batch-invariant:", dg_aot.settings.batch_invariant())
