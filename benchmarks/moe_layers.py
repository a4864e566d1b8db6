"""The whole MoE layer's cases, and each library's call for one."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dg_aot
from benchmarks.operands import DEVICE, normal
from benchmarks.suite import Options
from dg_aot import Quantized

Layer = Callable[[Tensor, int, Tensor, Tensor], Tensor]
"""Takes the tokens, which copy of the weights to use, the index and the router's weights."""

COPIES = 2


class Model(NamedTuple):
    name: str
    experts: int
    hidden: int
    inner: int
    top_k: int = 8
    block: Any = (128, 128)


MODELS = (
    Model("Qwen3-30B-A3B", 128, 2048, 768),
    Model("DeepSeek-V3, TP 8", 256, 7168, 256),
    Model("Qwen3-235B-A22B, TP 4", 128, 4096, 384),
)
OTHER_RECIPES = (
    MODELS[0]._replace(name="scales for each row", block=(1, None)),
    MODELS[0]._replace(name="32×32", block=(32, 32)),
)
TOKENS = (1, 16, 128, 1024, 8192)


@lru_cache(1)
def weights_of(model: Model) -> list[tuple[Quantized, ...]]:
    """Equal copies of gate_up and down."""
    shapes = (2 * model.inner, model.hidden), (model.hidden, model.inner)
    pair = [
        dg_aot.quantize(normal(model.experts, n, k).div_(math.sqrt(k)), model.block)
        for n, k in shapes
    ]
    return [tuple(Quantized(q.data.clone(), q.scale.clone()) for q in pair) for _ in range(COPIES)]


def routing(experts: int, top_k: int, tokens: int, skewed: bool) -> tuple[Tensor, Tensor]:
    """Skewed, one expert in ten gets half of each token's choices."""
    order, hot = torch.randperm(experts, device=DEVICE), round(experts / 10)
    half = top_k // 2
    pools = [(order[:hot], half), (order[hot:], top_k - half)]
    chosen = [
        pool[torch.rand(tokens, len(pool), device=DEVICE).topk(count).indices]
        for pool, count in (pools if skewed else [(order, top_k)])
    ]
    return torch.cat(chosen, 1).int(), torch.randn(tokens, top_k, device=DEVICE).softmax(1)


def exact_layer(model: Model, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """In FP64, with no activation quantised."""
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in index.unique().tolist():
        gate_up, down = (
            dg_aot.dequantize((q.data[expert], q.scale[expert])).double()
            for q in weights_of(model)[0]
        )
        gate, up = (x.double() @ gate_up.T).chunk(2, 1)
        factor = (weights * (index == expert)).sum(1, keepdim=True)
        total += factor * (torch.nn.functional.silu(gate) * up) @ down.T
    return total


def layers(model: Model, options: Options) -> dict[str, Layer]:
    copies = weights_of(model)

    def ours(x: Tensor, copy: int, index: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = copies[copy]
        return dg_aot.moe(x, gate_up, down, index, weights)

    return {"dg_aot": ours, **(_vllm_layers(model) if options.has_peer("vllm") else {})}


def _vllm_layers(model: Model) -> dict[str, Layer]:
    """vLLM 0.26's: Triton with its own tiles, and with those that it ships for the H200, and
    DeepGEMM."""
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"  # which would slow Triton's layer down
    from vllm.model_executor.layers import fused_moe
    from vllm.model_executor.layers.fused_moe import config as settings
    from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
    from vllm.model_executor.layers.fused_moe.prepare_finalize import no_dp_ep
    from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT
    from vllm.v1.worker import workspace

    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(torch.device("cuda"))
        # It frees its memory when it grows, under the graphs that use it.
        workspace.current_workspace_manager().get_simultaneous(((6 << 30,), torch.uint8))
        DeepGemmQuantScaleFMT.init_oracle_cache()
    silu, copies = fused_moe.MoEActivation.SILU, weights_of(model)
    moe = settings.FusedMoEConfig(
        *(model.experts, model.top_k, model.hidden, model.inner, model.experts, model.experts),
        *(silu, "cuda", settings.RoutingMethodType.Default),
        *(settings.FusedMoEParallelConfig.make_no_parallel(), torch.bfloat16),
    )

    by_rows = {"per_act_token_quant": True, "per_out_ch_quant": True}
    recipe: dict[str, Any] = {"block_shape": list(model.block)} if model.block[1] else by_rows

    def layer(kind: Any, tiles: dict[str, Any] | None = None) -> Layer:
        scales = (
            settings.fp8_w8a8_moe_quant_config(up.scale, down.scale, **recipe)
            for up, down in copies
        )
        kernels = [
            FusedMoEKernel(no_dp_ep.MoEPrepareAndFinalizeNoDPEPModular(), kind(moe, each))
            for each in scales
        ]

        def call(x: Tensor, copy: int, index: Tensor, weights: Tensor) -> Tensor:
            nearest = tiles and tiles[min(tiles, key=lambda tokens: abs(int(tokens) - len(x)))]
            with fused_moe.override_config(nearest):
                operands = x, *(q.data for q in copies[copy]), weights, index
                result: Tensor = kernels[copy].apply(*operands, silu, model.experts, None, False)
            return result

        return call

    found = {"Triton": layer(TritonExperts)}
    if model.block != (128, 128):
        return found
    found["DeepGEMM"] = layer(DeepGemmExperts)
    name = f"E={model.experts},N={model.inner},device_name=NVIDIA_H200,dtype=fp8_w8a8"
    path = Path(fused_moe.__file__).with_name("configs") / f"{name},block_shape=[128,128].json"
    if path.exists():
        tiles = {key: value for key, value in json.loads(path.read_text()).items() if key.isdigit()}
        found["Triton, H200 tiles"] = layer(TritonExperts, tiles)
    return found
