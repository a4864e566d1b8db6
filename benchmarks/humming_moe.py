"""MoE and linear layers with 4-bit weights on Humming 0.1.21, with the launches of vLLM 0.36.

Humming has the GEMMs, and one kernel that gates and may quantise. The tokens are sorted by the
kernels of vLLM 0.26, which loads with torch 2.11. Only its library is loaded, and not its Python.
"""

from __future__ import annotations

import importlib.util
import json
import math
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.four_bit_models import (
    NVFP4_GLOBAL_SCALE,
    OAI_SLOPE,
    Model,
    Routing,
    Stack,
    distinct_weights,
)
from benchmarks.operands import DEVICE
from benchmarks.timing import Call

_WEIGHTS = {
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "int4": {"dtype": "uint4"},
}
_SORTING_LIBRARY = "_moe_C_stable_libtorch.abi3.so"
_ints = partial(torch.empty, dtype=torch.int32, device=DEVICE)


def scales(model: Model) -> dict[str, int | None]:
    """For the end of each variant's name, the columns that share one of the tokens' scales. Zero is
    all of them, and None leaves the tokens in BF16."""
    if model.activations == "float":
        return {"": None}
    return {", scales by token": 0, ", scales by 128": 128}


@cache
def _vllm_kernels() -> Any:
    spec = importlib.util.find_spec("vllm")
    if not (spec and spec.submodule_search_locations):
        raise ImportError("Humming's layer sorts tokens with vLLM's kernels: install vLLM 0.26")
    torch.ops.load_library(str(Path(next(iter(spec.submodule_search_locations)), _SORTING_LIBRARY)))
    return torch.ops._moe_C


def _padded(stack: Stack, n: int, k: int) -> Stack:
    """With zero weights. Their scale is one of the others, since Humming looks at the range."""
    rows, columns = n - stack.data.shape[1], k - 2 * stack.data.shape[2]
    return Stack(
        pad(stack.data, (0, columns // 2, 0, rows)),
        pad(stack.scale, (0, columns // stack.group, 0, rows), value=float(stack.scale.max())),
        None if stack.bias is None else pad(stack.bias, (0, rows)),
        stack.format,
    )


def _gemm_layer(stack: Stack, scale_group: int | None, is_dense: bool = False) -> Any:
    """It may take the stack's memory."""
    from humming.layer import HummingLayer

    experts, n, half_k = stack.data.shape
    tokens = {} if scale_group is None else {"dtype": "float8e4m3", "group_size": scale_group}
    with torch.device("meta"):
        layer = HummingLayer(
            shape_n=n,
            shape_k=2 * half_k,
            weight_config={**_WEIGHTS[stack.format], "group_size": stack.group},
            input_config=tokens,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=None if is_dense else experts,
            has_bias=stack.bias is not None,
            torch_dtype=torch.bfloat16,
        )
    tensors: dict[str, Any] = {
        "weight": stack.data,
        "weight_scale": stack.scale,
        "bias": stack.bias,
    }
    tensors["weight_scale_2"] = torch.full((experts,), NVFP4_GLOBAL_SCALE, device=DEVICE)
    for name, like in list(layer.named_parameters()):
        typed = tensors[name].contiguous().view(like.dtype).view(like.shape)
        setattr(layer, name, torch.nn.Parameter(typed, requires_grad=False))
    layer.transform(allow_inplace=True)
    return layer


def linear(stack: Stack) -> Any:
    """The product of BF16 tokens and the stack's first matrix, in memory of its own."""
    return _gemm_layer(stack.repeated(1), None, is_dense=True)


def picked(gemm: Any, rows: int, **compute: Any) -> dict[str, str]:
    """A GEMM's options for Humming's pick at this size. Without one, it would compile the kernels
    for every size."""
    from humming.tune import get_heuristics_config

    pick = get_heuristics_config(gemm.humming_config, shape_m=rows, **compute)
    return {"compute_config": json.dumps(compute), "tuning_config": json.dumps(pick)}


def compile_pick(gemm: Any, rows: int, **compute: Any) -> None:
    from humming.kernel.humming import HummingKernel

    options = picked(gemm, rows, **compute)
    HummingKernel.prepare_kernels(gemm.humming_config.to_str(), **options, device=0)


def _quantized(gemm: Any, x: Tensor, **options: Any) -> dict[str, Tensor]:
    """BF16 tokens stay as they are, and take a launch only to be gated or scattered."""
    from humming.forward import may_process_input

    values, by_group, by_token = may_process_input(gemm.humming_config, x, **options)
    return {"inputs": values, "input_scale": by_token if by_group is None else by_group}


def _gate_options(model: Model) -> dict[str, str]:
    """Humming takes the gate as a CUDA expression of `a` and `b`. This one uses fast maths."""
    slope, shift = (OAI_SLOPE, " + 1.f") if model.is_gpt_oss else (1, "")
    gate, up = "a", "b"
    if limit := model.limit:
        gate, up = f"fminf(a, {limit}f)", f"fminf(fmaxf(b, -{limit}f), {limit}f)"
    exp2 = '[](float t) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(t)); return t; }'
    power = f"{exp2}({gate} * {-slope / math.log(2):.9f}f)"
    return {
        "activation_type": "binary_interleaved" if model.is_gpt_oss else "binary_split",
        "activation_impl": f"__fdividef({gate}, 1.f + {power}) * ({up}{shift})",
    }


class HummingMoe:
    """One model's weights in Humming's layout. `indexed` and `grouped` are each a `Layer`."""

    def __init__(self, model: Model, scale_group: int | None) -> None:
        self._model, self._scale_group, self._gate = model, scale_group, _gate_options(model)
        # Scales by 128 need whole groups. The tokens arrive padded, which is not timed.
        self._hidden, inner = (s + -s % (scale_group or 1) for s in (model.hidden, model.inner))
        gate_up, down = distinct_weights(model)
        if model.is_gpt_oss:
            gate_up = gate_up.interleaved()
        stacks = _padded(gate_up, 2 * inner, self._hidden), _padded(down, self._hidden, inner)
        self._up, self._down = (
            _gemm_layer(stack.repeated(model.own_experts), scale_group) for stack in stacks
        )
        experts = torch.arange(model.experts, dtype=torch.int32, device=DEVICE)
        is_split = model.own_experts < model.experts
        self._expert_map = experts.where(experts < model.own_experts, -1) if is_split else None

    def _rows(self, tokens: int) -> int:
        model = self._model
        return math.ceil(tokens * model.top_k * model.own_experts / model.experts)

    def _compute(self, layout: str) -> dict[str, Any]:
        if layout == "indexed":
            return {"gemm_type": layout}
        scales = {"use_m_major_input_scale": True} if self._scale_group else {}
        return {"gemm_type": "grouped_contiguous", **scales}

    def _tuned(self, gemm: Any, layout: str, tokens: int) -> tuple[Any, int]:
        """The GEMM with Humming's pick for this size, and the rows of that pick's tile."""
        options = picked(gemm, self._rows(tokens), **self._compute(layout))
        tile_rows = json.loads(options["tuning_config"])["block_shape"][0]
        return partial(gemm, valid_shape_m=self._rows(tokens), **options), tile_rows

    def compile_down(self, layout: str, tokens: int) -> None:
        compile_pick(self._down, self._rows(tokens), **self._compute(layout))

    def _tiles(self, index: Tensor, tile_rows: int) -> dict[str, Tensor]:
        """The choices, sorted by expert and padded to whole tiles."""
        experts, choices = self._model.experts, index.numel()
        most = choices + min(choices, experts) * (tile_rows - 1)
        ids, owners, count = _ints(most), _ints(math.ceil(most / tile_rows)), _ints(1)
        _vllm_kernels().moe_align_block_size(
            index, experts, tile_rows, ids, owners, count, self._expert_map
        )
        return {"sorted_ids": ids, "expert_ids": owners, "num_tokens_padded": count}

    def _own_rows(self, index: Tensor) -> dict[str, Any]:
        """Options with which the gate skips other ranks' rows, where vLLM has it do so.

        vLLM 0.36 gets these places from its sorting kernel at no cost, so they are not timed.
        """
        sms = torch.cuda.get_device_properties().multi_processor_count
        if self._expert_map is None or index.numel() <= 2 * sms:
            return {}
        rows = torch.arange(index.numel(), dtype=torch.int32, device=DEVICE)
        places = rows.where(index.flatten() < self._model.own_experts, -1)
        return {"layout": "scatter", "scatter_idx": places.view(-1, 1)}

    def indexed(self, x: Tensor, routings: Sequence[Routing]) -> Call:
        """The GEMMs gather and scatter their rows."""
        from benchmarks.weighted_sum import weighted_sum

        model, x = self._model, pad(x, (0, self._hidden - x.shape[1]))
        up, up_rows = self._tuned(self._up, "indexed", len(x))
        down, down_rows = self._tuned(self._down, "indexed", len(x))
        own_rows = [self._own_rows(index) for index, _ in routings]
        own_experts = 0 if self._expert_map is None else model.own_experts

        def call(place: int) -> Tensor:
            index, weights = routings[place]
            tiles = {rows: self._tiles(index, rows) for rows in {up_rows, down_rows}}
            both = up(**_quantized(self._up, x), **tiles[up_rows], top_k=model.top_k)
            inner = _quantized(self._down, both, **self._gate, **own_rows[place])
            results = down(**inner, **tiles[down_rows], top_k=1)
            return weighted_sum(results, index, weights, own_experts)[:, : model.hidden]

        return call

    def grouped(self, x: Tensor, routings: Sequence[Routing]) -> Call:
        """The quantiser copies each token to its experts' rows, which the GEMMs read in order."""
        model, x, kernels = self._model, pad(x, (0, self._hidden - x.shape[1])), _vllm_kernels()
        up, down = (self._tuned(gemm, "grouped", len(x))[0] for gemm in (self._up, self._down))
        shape, choices = (len(x), model.top_k), len(x) * model.top_k
        numbers = torch.arange(choices, dtype=torch.int32, device=DEVICE).view(shape)
        offsets = torch.empty(model.own_experts + 1, dtype=torch.int64, device=DEVICE)
        places, scratch_bytes = _ints(shape), kernels.moe_permute_sort_workspace_size
        scratch = (
            *(_ints(choices), _ints(scratch_bytes(choices, model.experts), dtype=torch.int8)),
            *(_ints(shape) for _ in range(3)),
        )
        # vLLM 0.26's sort also moves the tokens, so it gets the narrowest that it takes.
        narrow, moved = x.new_zeros(len(x), 8), x.new_empty(choices, 8)
        valid = {"num_valid_tokens": offsets[-1:], "m_major_scale": bool(self._scale_group)}

        def call(place: int) -> Tensor:
            index, weights = routings[place]
            kernels.moe_permute_with_scratch(
                *(narrow, index, numbers, self._expert_map, model.experts, model.own_experts),
                *(model.top_k, moved, offsets, places, *scratch),
            )
            tokens = _quantized(self._up, x, layout="scatter", scatter_idx=places, **valid)
            both = up(**tokens, expert_layout=offsets)
            inner = _quantized(self._down, both, **self._gate, **valid)
            results, out = down(**inner, expert_layout=offsets), torch.empty_like(x)
            kernels.moe_unpermute(results, weights, places.flatten(), offsets, model.top_k, out)
            return out[:, : model.hidden]

        return call


def layouts(model: Model, tokens: int) -> list[str]:
    """The methods of `HummingMoe` that may be the faster at this size. Each compiles kernels."""
    if model.own_experts == model.experts:
        return ["indexed", "grouped"] if tokens > 128 else ["indexed"]
    return ["indexed"] * (tokens <= 2048) + ["grouped"] * (tokens >= 128)
