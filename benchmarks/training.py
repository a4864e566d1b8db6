"""Times weight gradients beside DeepGEMM's, and trainable layers and LoRA beside BF16."""

from __future__ import annotations

import copy
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import dg_aot
from benchmarks import lora
from benchmarks.operands import DEVICE, exact_product, normal
from benchmarks.records import Row, ratios
from benchmarks.suite import Case, Options, Suite, relative_error, require_close
from benchmarks.timing import Call, Chain, race

DENSE = (4096, 7168, 4096), (7168, 2048, 8192), (24576, 4096, 8192)
GROUPED = (8, 4096, 7168, 4096), (16, 7168, 2048, 2048), (32, 1536, 2048, 512)
# Qwen3-32B's q, k, v, o, gate, up and down.
LAYER = (8192, 5120), *[(1024, 5120)] * 2, (5120, 8192), *[(25600, 5120)] * 2, (5120, 25600)
TOKENS = 8192
_TOLERANCE = 2e-3
_CHECKED_ROWS = 64


class _Gradient(NamedTuple):
    ours: Callable[[], Any]
    theirs: Callable[[Any], Any]
    """Takes DeepGEMM's module."""
    result: Tensor
    """What both calls add to."""
    exact: Tensor
    """The last rows of each group's product, in FP64."""


def _last_rows(a: dg_aot.Quantized) -> tuple[Tensor, Tensor]:
    return a.data[-_CHECKED_ROWS:], a.scale[-_CHECKED_ROWS:]


def _dense(m: int, n: int, k: int) -> _Gradient:
    a, b, d = dg_aot.quantize(normal(m, k)), dg_aot.quantize(normal(n, k)), torch.zeros(m, n)
    return _Gradient(
        lambda: dg_aot.gemm(a, b, out=d, accumulate=True),
        lambda deep_gemm: deep_gemm.fp8_gemm_nt(tuple(a), tuple(b), d, d, recipe=(1, 1, 128)),
        d,
        exact_product(_last_rows(a), b),
    )


def _grouped(groups: int, m: int, n: int, mean_k: int) -> _Gradient:
    """DeepGEMM needs each group's K in whole blocks, and a matrix of its own."""
    draw = random.Random(groups)
    ks = [128 * round(mean_k * draw.uniform(0.7, 1.3) / 128) for _ in range(groups)]
    a, b = (dg_aot.quantize(normal(rows, sum(ks))) for rows in (m, n))
    flat = [(torch.cat([t.flatten() for t in q.data.split(ks, 1)]), q.scale) for q in (a, b)]
    sizes, d = torch.tensor(ks, dtype=torch.int32), torch.zeros(groups, m, n)
    ends = sizes.cumsum(0)
    parts = (dg_aot.dequantize(q).split(ks, 1) for q in (_last_rows(a), b))
    return _Gradient(
        lambda: dg_aot.k_grouped_gemm(a, b, ends, out=d, accumulate=True),
        lambda deep_gemm: deep_gemm.k_grouped_fp8_gemm_nt_contiguous(*flat, d, ks, sizes, d),
        d,
        torch.stack([x.double() @ y.double().T for x, y in zip(*parts, strict=True)]),
    )


def _measure_kernels(make: Callable[..., _Gradient], case: Case, options: Options) -> Iterator[Row]:
    with torch.device(DEVICE):
        ours, theirs, result, exact = make(*case)
    calls: dict[str, Call] = {"dg_aot": lambda _: ours()}
    if deep_gemm := options.peer("deep_gemm"):
        calls["DeepGEMM"] = lambda _: theirs(deep_gemm)
    for name, call in calls.items():
        result.zero_()
        call(0)
        require_close(name, relative_error(result[..., -_CHECKED_ROWS:, :], exact), _TOLERANCE)
    times = race({name: Chain(call, 4) for name, call in calls.items()})
    yield Row(case, times, ratios({"speed": (times.get("DeepGEMM"), times["dg_aot"])}))


def projection(n: int, k: int) -> tuple[nn.Module, list[Tensor]]:
    return nn.Linear(k, n, False, dtype=torch.bfloat16), [normal(TOKENS, k).requires_grad_()]


class _InTurn(nn.ModuleList):
    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def all_projections() -> tuple[nn.Module, list[Tensor]]:
    """As in a model, the host gets ahead of the small ones while the large ones run."""
    layers, inputs = zip(*(projection(*sizes) for sizes in LAYER), strict=True)
    return _InTurn(layers), [x for (x,) in inputs]


def experts() -> tuple[nn.Module, list[Tensor]]:
    """Qwen3-30B-A3B's, on transformers' grouped GEMMs."""
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    config = qwen.Qwen3MoeConfig(hidden_size=2048, moe_intermediate_size=768, num_experts=128)  # type: ignore[attr-defined]
    config._experts_implementation = "grouped_mm"
    layer = qwen.Qwen3MoeExperts(config).bfloat16()
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.02)
    shares, index = torch.rand(TOKENS, 128).topk(8)
    return layer, [
        normal(TOKENS, 2048).requires_grad_(),
        index,
        shares.bfloat16().requires_grad_(),
    ]


def time_layer(layer: nn.Module, inputs: list[Tensor], with_bf16: bool) -> dict[str, float]:
    """Forward and backward, eagerly and with the host's time."""
    dg_aot.nn.convert(ours := nn.Sequential(copy.deepcopy(layer)), trainable=True)
    layers, out = {"dg_aot": ours[0]} | ({"BF16": layer} if with_bf16 else {}), layer(*inputs)
    gradient = list(map(torch.randn_like, out if isinstance(out, list) else [out]))
    times: dict[str, list[float]] = {name: [] for name in layers}
    for _ in range(8):
        for name, each in random.sample(list(layers.items()), len(layers)):
            wanted = [x for x in (*inputs, *each.parameters()) if x.requires_grad]
            time.sleep(0.02)
            started = time.perf_counter()
            for _ in range(3):
                torch.autograd.grad(each(*inputs), wanted, gradient)
            torch.cuda.synchronize()
            times[name].append(1e6 * (time.perf_counter() - started) / 3)
    return {name: round(statistics.median(found[1:]), 1) for name, found in times.items()}


_EXPERTS = "Qwen3-30B-A3B's experts, over transformers' `grouped_mm`"
_IN_TURN = "Qwen3-32B's seven projections, in turn"
_LAYERS = (
    (_EXPERTS,),
    (_IN_TURN,),
    ("its gate, up or down alone", 25600, 5120),
    ("its gate, up or down alone", 5120, 25600),
    ("its q or o alone", 8192, 5120),
    ("its q or o alone", 5120, 8192),
    ("its k or v alone, which wait for the host", 1024, 5120),
)


def _measure_layer(case: Case, options: Options) -> Iterator[Row]:
    name, *sizes = case
    makers: dict[str, Any] = {_EXPERTS: experts, _IN_TURN: all_projections}
    with torch.device(DEVICE):  # while it holds, each call of torch's takes the host longer
        layer, inputs = makers.get(name, projection)(*sizes)
    times = time_layer(layer, inputs, options.peers)
    yield Row(case, times, ratios({"speed": (times.get("BF16"), times["dg_aot"])}))


SUITES = {
    "wgrad": Suite(DENSE, partial(_measure_kernels, _dense)),
    "k-grouped": Suite(GROUPED, partial(_measure_kernels, _grouped)),
    "lora": Suite(lora.CASES, lora.measure),
    "layers": Suite(_LAYERS, _measure_layer, lambda case: case[1:] in LAYER[:2]),
}
