"""Runs whole mixtures of experts against the reference."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch.cpu import CpuBackend
from dg_aot.dispatch.operands import Quantized
from dg_aot.dispatch.trials import CPU, REQUANTIZED_TOLERANCE, Sample, relative_error, uneven
from dg_aot.formats import PER_ROW, SILU, WEIGHT_BLOCK, Block
from dg_aot.matmul.sm90.config import Config
from dg_aot.ops.moe.checks import check_moe
from dg_aot.ops.moe.few_tokens import FewTokens
from dg_aot.ops.moe.op import moe
from dg_aot.ops.moe.reference import mix_experts
from dg_aot.ops.moe.spec import DOWN_CONFIGS, UP_CONFIGS, down_spec, up_spec
from dg_aot.ops.quantize.op import quantize

# Tokens, top_k, experts, H, I and the type. Both H and I end within a block.
_FEW = ((1, 2, 5, 1296, 48, torch.float16), (13, 6, 70, 9232, 304, torch.bfloat16))
_MANY = ((40, 3, 5, 1296, 48, torch.float32), (2100, 6, 70, 1040, 192, torch.bfloat16))
_OTHERS = (
    (90, 3, 5, 1296, 48, torch.bfloat16, PER_ROW),
    (90, 3, 5, 1296, 48, torch.float16, (1, 32)),
)


def _operands(
    where: torch.device,
    tokens: int,
    top_k: int,
    experts: int,
    hidden: int,
    inner: int,
    dtype: torch.dtype,
    block: Block = WEIGHT_BLOCK,
) -> tuple[Tensor, Quantized, Quantized, Tensor, Tensor]:
    """`moe`'s operands. Some choices are other ranks' experts, and some are made twice."""
    gate_up, down = (
        quantize(uneven((experts, n, k), where) / (4 * math.sqrt(k)), block)
        for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    pairs = torch.arange(tokens * top_k, device=where).view(tokens, top_k)
    index = (pairs * (pairs + 1) // 2 + 2) % (experts + 2) - 1
    weights = uneven((tokens, top_k), where).sigmoid()
    return uneven((tokens, hidden), where).to(dtype), gate_up, down, index, weights


SAMPLES = (
    Sample(
        "moe",
        moe,
        lambda tokens: _operands(CPU, tokens, 3, 5, 272, 48, torch.bfloat16),
        REQUANTIZED_TOLERANCE,
        takes_out=True,
    ),
)


class Trial:
    def __init__(self, device: Device, *case: Any) -> None:
        """`case` is the arguments of `_operands`, from `tokens` on."""
        self._device, self._operands = device, _operands(torch.device("cuda", device.index), *case)
        self._x, _, _, self._index, self._weights = self._operands
        self._layout = check_moe(SILU, False, *self._operands, None).layout
        self._expected = torch.empty_like(self._x)
        rest = self._operands[1:]
        mix_experts(CpuBackend(), self._layout, self._x, None, *rest, self._expected)

    def run(self, configs: tuple[Config, Config] | None, sms: int | None = None) -> Tensor:
        """Runs the two launches with these configs, or with None makes a user's call."""
        out, device = torch.full_like(self._x, math.nan), self._device
        if configs is None:
            return moe(*self._operands, out=out)
        few = FewTokens(self._layout, device, sms or device.sms, configs)
        scratch = out.new_full((few.scratch_bytes,), 0x7F, dtype=torch.uint8)
        gate_up, down = ((q.data.data_ptr(), q.scale.data_ptr()) for q in self._operands[1:3])
        stream = torch.cuda.current_stream(device.index).cuda_stream
        rest = (tensor.data_ptr() for tensor in (self._index, self._weights, out))
        few.start(stream, scratch.data_ptr(), self._x.data_ptr(), gate_up, down, *rest)
        return out

    def error_of(self, configs: tuple[Config, Config] | None, sms: int | None = None) -> float:
        return relative_error(self.run(configs, sms), self._expected)


def wrong_kernels(device: Device, names: Iterable[str]) -> dict[str, str]:
    failures: dict[str, str] = {}
    trials = {case: Trial(device, *case) for case in (*_FEW, *_MANY, *_OTHERS)}
    pairs = {up_spec(config).name: (config, DOWN_CONFIGS[0]) for config in UP_CONFIGS}
    pairs |= {down_spec(config).name: (UP_CONFIGS[0], config) for config in DOWN_CONFIGS}
    for name in names:
        for case in _FEW if name in pairs else (*_MANY, *_OTHERS):
            if not (error := trials[case].error_of(pairs.get(name))) <= REQUANTIZED_TOLERANCE:
                failures.setdefault(name, f"relative error {error:.1e}: {case}")
    return failures
