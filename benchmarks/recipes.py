"""Times linear layers in each scale recipe, BF16 in and out, beside BF16 and the servers' kernels.

python benchmarks/recipes.py --out results
"""

from __future__ import annotations

import argparse
import copy
import itertools
import json
import statistics
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from printing import table
from suites import ROTATION_BYTES, normal
from timing import Call, Chain, race
from torch import Tensor

import dg_aot

SHAPES = ((6144, 4096), (24576, 4096), (4096, 12288))  # of Qwen3-8B
ROWS = (1, 16, 128, 4096)
_TOLERANCE = 0.06  # both operands are quantised
_STATIC_SCALE = 6 / 448
# The weights' blocks. The tensor's tokens have a static scale, and 32-wide scales are powers of 2.
RECIPES: dict[str, Any] = {
    "128×128": (128, 128),
    "row": (1, None),
    "tensor": (None, None),
    "32×32": (32, 32),
    "1×32": (1, 32),
}
# A recipe, its peer at small M, and that at large M.
_PEERS = (
    ("row", "CUTLASS row", "CUTLASS row"),
    ("tensor", "CUTLASS tensor", "CUTLASS tensor"),
    ("row, two calls", "CUTLASS row", "CUTLASS row"),
    ("tensor, two calls", "CUTLASS tensor", "CUTLASS tensor"),
    ("row", "SGLang row", "SGLang row"),
    ("32×32", "128×128", "BF16"),
    ("32×32", "Triton 32×32", "Triton 32×32"),
    ("1×32", "128×128", "BF16"),
)

_Layer = Callable[[Tensor, int], Tensor]


def layers(weight: Tensor) -> dict[str, _Layer]:
    count = -(-ROTATION_BYTES // weight.numel())
    static = torch.full((1, 1), _STATIC_SCALE, device="cuda")

    def copies(block: Any) -> list[tuple[Tensor, Tensor]]:
        data, scale = dg_aot.quantize(weight, block)
        return [(data.clone(), scale.contiguous().clone()) for _ in range(count)]

    def ours(block: Any) -> _Layer:
        plain = torch.nn.Linear(weight.shape[1], len(weight), False, "meta")
        plain.weight = torch.nn.Parameter(weight)
        layer = dg_aot.nn.Linear.from_float(plain, pow2_scales=block[1] == 32, block=block)
        layer.input_scale = None if block[0] else torch.nn.Parameter(static[0], False)
        modules = [copy.deepcopy(layer) for _ in range(count)]
        return lambda x, i: modules[i % count](x)

    def two_calls(block: Any) -> _Layer:
        weights, scale = copies(block), None if block[0] else static
        return lambda x, i: dg_aot.gemm(dg_aot.quantize(x, block, scale=scale), weights[i % count])

    def cutlass(block: Any) -> _Layer:
        from vllm import _custom_ops as ops

        weights, given = copies(block), None if block[0] else static

        def call(x: Tensor, i: int) -> Tensor:
            a, a_scale = ops.scaled_fp8_quant(x, given, use_per_token_if_dynamic=True)
            b, b_scale = weights[i % count]
            return ops.cutlass_scaled_mm(a, b.T, a_scale, b_scale, x.dtype)  # type: ignore[no-any-return]

        return call

    def triton() -> _Layer:
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        weights = copies((32, 32))

        def call(x: Tensor, i: int) -> Any:
            (a, a_scale), (b, b_scale) = dg_aot.quantize(x, (1, 32)), weights[i % count]
            return fp8_utils.w8a8_triton_block_scaled_mm(a, b, a_scale, b_scale, [32, 32], x.dtype)

        return call

    def sglang() -> _Layer:
        from sglang.srt.layers.quantization.fp8_utils import apply_fp8_linear

        weights = [(data.T, scale) for data, scale in copies((1, None))]
        return lambda x, i: apply_fp8_linear(x, *weights[i % count], use_per_token_if_dynamic=True)

    floats = [weight.clone() for _ in range(count)]
    found = {name: ours(block) for name, block in RECIPES.items()}
    found |= {f"{name}, two calls": two_calls(RECIPES[name]) for name in ("row", "tensor")}
    found["BF16"] = lambda x, i: x @ floats[i % count].T
    if find_spec("vllm"):
        found |= {f"CUTLASS {name}": cutlass(RECIPES[name]) for name in ("row", "tensor")}
        found["Triton 32×32"] = triton()
    if find_spec("sglang"):
        found["SGLang row"] = sglang()
    return found


def measure(n: int, k: int, bare: bool) -> list[dict[str, Any]]:
    weight, rows = normal(n, k), []
    contenders, length = layers(weight), max(8, -(-ROTATION_BYTES // weight.numel()))
    for m in ROWS:
        x, calls = normal(m, k), dict[str, Call]()
        exact = x[-64:].double() @ weight.double().T
        for name, layer in contenders.items():
            if not (error := (layer(x, 0)[-64:] - exact).norm() / exact.norm()) <= _TOLERANCE:
                raise SystemExit(f"{name} has a relative error of {error:.1e} at {m}×{n}×{k}")
            calls[name] = lambda place, layer=layer, x=x: layer(x, place)  # type: ignore[misc]
        times = race({name: Chain(call, length, bare=bare) for name, call in calls.items()})
        rows.append({"m": m, "n": n, "k": k, "times_us": times})
    return rows


def report(rows: list[dict[str, Any]]) -> str:
    names = list(rows[0]["times_us"])
    cells = ([r["m"], r["n"], r["k"], *(f"{t:.1f}" for t in r["times_us"].values())] for r in rows)
    lines = [table(["M", "N", "K", *names], cells), ""]
    for (name, *peers), is_large in itertools.product(_PEERS, (False, True)):
        if (peer := peers[is_large]) in names:
            times = [row["times_us"] for row in rows if (row["m"] > 128) == is_large]
            leads = [each[peer] / each[name] for each in times]
            figures = f"{statistics.geometric_mean(leads):.3f}, at worst {min(leads):.3f}"
            lines.append(f"- {name} over {peer}, M {'>' if is_large else '≤'} 128: {figures}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--bare", action="store_true", help="with no ordinary kernel in between")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a Hopper GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    rows = [row for shape in SHAPES for row in measure(*shape, options.bare)]
    (options.out / "recipes.json").write_text(json.dumps(rows))
    print(torch.cuda.get_device_name(), report(rows), sep="\n")


if __name__ == "__main__":
    main()
