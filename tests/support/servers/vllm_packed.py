"""Loads checkpoints of packed_model.py with vLLM's loader, and checks the layers against FP64.

python -m support.servers.vllm_packed CASE RANK SCRATCH CHECKPOINT...
"""

import re
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm.model_executor.layers.fused_moe import RoutedExperts

from dg_aot.compat.servers.held import held_by
from support import error
from support.servers import packed_model, vllm_gates
from support.servers.served_model import routed_tokens
from support.servers.vllm_process import config_for, device, load, reload, summed
from support.servers.vllm_stand_ins import stand_in_for_its_kernels

case, rank, scratch, *folders = sys.argv[1:]


def tolerance(layer):
    return 0.01 if held_by(layer).recipe.endswith("bf16") else 0.06


def check_experts(name, layer, exact):
    x, ids, weights = (each.to(device) for each in routed_tokens(9))
    result = summed(layer.quant_method.apply(layer, x, weights, ids, None, None))
    number = re.search(r"layers\.(\d+)", name)[1]
    found = error(result, packed_model.exact_experts(exact, number, x, ids, weights))
    assert found < tolerance(layer), (name, found)


def check_linear(name, layer, exact):
    """This rank's rows of the fused layer, or the sum over the ranks' columns."""
    x, place = routed_tokens(9)[0].to(device), (layer.tp_size, layer.tp_rank)
    if name.endswith("qkv_proj"):
        parts = (exact[name.replace("qkv", side) + ".weight"] for side in "qkv")
        weight = torch.cat([part.chunk(place[0])[place[1]] for part in parts])
        result = layer(x)[0]
        if case == "one":
            compiled = torch.compile(layer.quant_method.apply, fullgraph=True, backend="eager")
            assert torch.equal(compiled(layer, x), result)
            torch.compiler.reset()
    else:
        weight, part = exact[f"{name}.weight"], x.chunk(place[0], 1)[place[1]].contiguous()
        result = summed(layer.quant_method.apply(layer, part))
    found = error(result.cpu(), x.double().cpu() @ weight.double().T)
    assert found < tolerance(layer), (name, found)


def check(model, folder):
    exact = load_file(folder / "exact/model.safetensors")
    for name, layer in model.named_modules():
        if held_by(layer):
            (check_experts if isinstance(layer, RoutedExperts) else check_linear)(
                name, layer, exact
            )


def check_memory(layers):
    """Beside the checkpoint's bits, there are only a scale and a bias for each row."""
    for layer in layers:
        matrices = held_by(layer).matrices
        bits = 8 if held_by(layer).recipe == "mxfp8" else 4.5
        shapes = [each.weights.shape for each in matrices]
        most = sum(
            shape.numel() / shape[-1] * (8 + -(-shape[-1] // 64) * 8 * bits) for shape in shapes
        )
        assert sum(each.untyped_storage().nbytes() for each in layer.parameters()) <= most + 2**15


def check_moved_experts(model):
    """vLLM balances the ranks' load by moving rows of `get_expert_weights`."""
    *_, layer = (each for each in model.modules() if isinstance(each, RoutedExperts))
    x, ids, weights = (each.to(device) for each in routed_tokens(5))
    before = layer.quant_method.apply(layer, x, weights, ids, None, None)
    for rows in layer.get_expert_weights():
        rows.copy_(torch.cat([rows[-1:], rows[:-1]]))
    moved = torch.where(ids < 0, ids, (ids + 1) % layer.local_num_experts)
    assert error(layer.quant_method.apply(layer, x, weights, moved, None, None), before) < 0.005


def check_checkpoint(folder):
    config = config_for(folder, case)
    model = load(config, int(rank), Path(scratch) / case)
    layers = list(filter(held_by, model.modules()))
    check(model, folder)
    check_memory(layers)
    if case == "one":
        check_moved_experts(model)
    for each in (each for layer in layers for each in layer.parameters()):
        each.view(-1).view(torch.uint8).fill_(255)  # the deepest sleep keeps none of them
    reload(config, model, folder / "other")
    check(model, folder / "other")
    print(f"{folder.name} runs on {', '.join(dict.fromkeys(held_by(x).recipe for x in layers))}.")


if device == "cpu":
    stand_in_for_its_kernels()
if case == "gates":
    load(config_for(folders[0], case), 0, Path(scratch) / case)
    vllm_gates.check_all(config_for(folders[0], case))
else:
    for each in folders:
        check_checkpoint(Path(each))
