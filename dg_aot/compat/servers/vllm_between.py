"""Finds what lies between our layers in a loaded model: norms, gates, routers, shared experts."""

from __future__ import annotations

from typing import Any

from dg_aot.compat.servers import vllm_norms, vllm_routers
from dg_aot.compat.servers.held import held_by
from dg_aot.compat.servers.norms import Reader
from dg_aot.compat.servers.startup import Census
from dg_aot.compat.servers.vllm_experts import DgAotExperts
from dg_aot.compat.servers.vllm_kernel import name_of
from dg_aot.compat.servers.vllm_linear import DgAotLinearKernel, kernel_of
from dg_aot.compat.servers.vllm_mlps import take_mlp
from dg_aot.compat.servers.vllm_prepared import loading_obstacle
from dg_aot.compat.servers.vllm_shared import SharedExpert
from dg_aot.dispatch.operands import FLOAT_TYPES


def fuse(model: Any, config: Any, census: Census) -> set[Any]:
    """Returns the gates that it has counted. With LoRA, vLLM goes on to replace the layers."""
    if config.lora_config:
        return set()
    modules, gates = dict(model.named_modules()), set()
    for name, block in modules.items():
        if name_of(block) in vllm_routers.BLOCKS and _has_our_experts(block.experts):
            gate = vllm_routers.gate_of(block)
            if getattr(gate._parameters.get("weight"), "dtype", None) not in FLOAT_TYPES:
                continue  # it counts as any quantised layer
            gates.add(gate)
            if obstacle := vllm_routers.router_obstacle(block):
                own = next(key for key, child in block.named_children() if child is gate)
                census.leave(f"{name}.{own}", obstacle)
            elif shared := _fuse_block(block, config, census):
                gates.add(shared.gate)
    if not vllm_norms.is_compiled(model):
        for layer in modules.values():
            if name_of(layer) in vllm_norms.LAYERS:
                _fuse_norms(layer, census)
            take_mlp(layer)
    return gates


def _has_our_experts(runner: Any) -> bool:
    layer = getattr(runner, "routed_experts", None)
    kernel = layer and getattr(layer.quant_method, "moe_kernel", None)
    return isinstance(kernel and kernel.fused_experts, DgAotExperts)


def _fuse_block(block: Any, config: Any, census: Census) -> SharedExpert | None:
    # The pool of a server that can sleep would keep the old stacks' memory too.
    may_move = not (loading_obstacle(config) or config.model_config.enable_sleep_mode)
    shared = SharedExpert.taken_from(block.experts) if may_move else None
    vllm_routers.take_router(block, shared)
    census.fuse("routers")
    if shared:
        census.fuse("shared experts")
    return shared


def _fuse_norms(layer: Any, census: Census) -> None:
    parts = dict(layer.named_modules(remove_duplicate=False))
    for norm_name, names in vllm_norms.READERS.items():
        name = next((each for each in names if each in parts), None)
        if name is None or norm_name not in parts:
            continue
        norm, reader = parts[norm_name], _reader(parts[name])
        if reader:
            # The reader may be called from any module of its parent, such as a wrapper.
            parent = parts[name.partition(".")[0]]
            reader = reader._replace(path=(norm, *parent.modules()))
        if (reader or _has_our_experts(parts[name])) and vllm_norms.take_norm(norm, reader):
            census.fuse("norms")


def _reader(layer: Any) -> Reader | None:
    if held := held_by(layer):
        return held.reader() if held.is_prepared else None
    kernel = hasattr(layer, "quant_method") and kernel_of(layer)
    return kernel.reader(layer) if isinstance(kernel, DgAotLinearKernel) else None
