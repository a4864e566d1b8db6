"""What both plug-ins do while a model loads: judge its layers, pick their kernels, and say so."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from dg_aot import settings
from dg_aot.cuda.driver import current_device
from dg_aot.errors import Error
from dg_aot.formats import BLOCKWISE, FORMAT_OF_BLOCK, NARROW_BLOCK, PER_ROW, WEIGHT_BLOCK
from dg_aot.kernel.loading import require_support
from dg_aot.kernel.sm_limit import usable_sms
from dg_aot.matmul.problem import K_MULTIPLE, MAX_GROUPS
from dg_aot.ops.gated.launch import gated_launch_for
from dg_aot.tables.models.layers import starred
from dg_aot.tables.shapes import Shape
from dg_aot.tuning import lookup

NOT_FP8 = "not in FP8"
OTHER_BLOCKS = "scales not for rows, tensors, or 128×128 or 32×32 blocks"
SQUARE_BLOCKS = WEIGHT_BLOCK, (NARROW_BLOCK, NARROW_BLOCK)
"""With 1×32 blocks our GEMM is slower than a BF16 one at large batches, so those are left."""
_MOST_NAMES = 3


@cache
def device_obstacle(kind: str) -> str | None:
    """Like every obstacle, why dg_aot cannot serve, or None if it can."""
    if kind == "cpu":
        return None
    if kind != "cuda" or torch.version.hip:
        return "not on an NVIDIA GPU"
    try:
        require_support(current_device())
    except Error as error:
        return str(error)
    return None


def weight_obstacle(
    block: Sequence[int | None] | None, *widths: int, experts: int = 1
) -> str | None:
    """`widths` are the K of each of the layer's GEMMs. `PER_ROW` stands for tensors too."""
    if tuple(block or ()) not in (*SQUARE_BLOCKS, PER_ROW):
        return OTHER_BLOCKS
    if any(width % K_MULTIPLE or not width for width in widths):
        return f"K is no multiple of {K_MULTIPLE}"
    return None if 1 <= experts <= MAX_GROUPS else f"not 1 to {MAX_GROUPS} experts"


def as_rows(scale: torch.Tensor) -> torch.Tensor:
    """The servers keep the scales of rows, or that of a tensor, in any shape and float type."""
    return scale.reshape(-1, 1).float()


def as_stack(scale: torch.Tensor) -> torch.Tensor:
    """The same for experts, whose scales may also be for blocks."""
    return scale if scale.dim() == 3 else scale.reshape(len(scale), -1, 1)


def is_fp8(weight: Any) -> bool:
    return getattr(weight, "dtype", None) == torch.float8_e4m3fn


def mark(is_ours: bool, *weights: Any) -> None:
    """Records the log's verdict on a layer, for hooks that see its weights alone."""
    for weight in weights:
        weight._dg_aot_serves = is_ours


def is_served(weight: Any) -> bool | None:
    """None for a tensor that is no counted layer's weight."""
    return getattr(weight, "_dg_aot_serves", None)


def switch_batch_invariance_on() -> None:
    os.environ["DG_AOT_BATCH_INVARIANT"] = "1"


class Census:
    """A loaded model's layers, as they are shared out between dg_aot and the server."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._taken: Counter[str] = Counter()
        self._left: defaultdict[str, list[str]] = defaultdict(list)
        self._shapes: set[Shape] = set()
        self._on_gpu = False

    def leave(self, name: str, obstacle: str) -> None:
        self._left[obstacle].append(starred(name))

    def take_linear(
        self, weight: torch.Tensor, block: Any = WEIGHT_BLOCK, is_gated: bool = False
    ) -> None:
        found = FORMAT_OF_BLOCK[tuple(block)]
        ops = [
            "batched" if len(weight.shape) == 3 else "gemm",
            *["gated"] * (is_gated and found == BLOCKWISE),
        ]
        self._take("linear", weight, *(Shape(op, *_sizes(weight), recipe=found.name) for op in ops))

    def take_experts(
        self, gate_up: torch.Tensor, down: torch.Tensor, block: Any, *ops: str
    ) -> None:
        found = FORMAT_OF_BLOCK[tuple(block)]
        shapes = [Shape(op, *_sizes(gate_up), recipe=found.name) for op in ops]
        shapes += [Shape(op, *_sizes(down), recipe=found.name) for op in ops if op != "moe"]
        self._take("expert", gate_up, *shapes)

    def _take(self, kind: str, weight: torch.Tensor, *shapes: Shape) -> None:
        self._taken[kind] += 1
        self._shapes.update(shapes)
        self._on_gpu |= weight.is_cuda

    def finish(self) -> str:
        """Picks and loads the kernels of every M, and returns the line for the log."""
        taken = self._taken
        line = f"dg_aot serves {taken['linear']} linear layers and {taken['expert']} expert layers"
        if taken and not self._on_gpu:
            line += " whose weights are on the CPU, where it runs a slow reference"
        if self._left:
            line += f". Left to {self._server}: {'; '.join(map(self._described, self._left))}"
        if untuned := sum(map(_settle, sorted(self._shapes))) if self._on_gpu else 0:
            line += (
                f". {untuned} shapes are in no table, and run on untuned embedded kernels; "
                "DG_AOT_ON_MISS=tune tunes them at start-up"
            )
        return line + "."

    def _described(self, obstacle: str) -> str:
        names = list(dict.fromkeys(self._left[obstacle]))
        shown = names[:_MOST_NAMES] + ["..."] * (len(names) > _MOST_NAMES)
        return f"{len(self._left[obstacle])} ({obstacle}: {', '.join(shown)})"


def _sizes(weight: torch.Tensor) -> tuple[int, int]:
    return weight.shape[-2], weight.shape[-1]


def _settle(shape: Shape) -> bool:
    """Returns whether some M is left untuned."""
    device, stream = current_device(), torch.cuda.current_stream().cuda_stream
    sms, may_tune = usable_sms(device.sms), settings.asks_for_tuning()
    choices = [
        lookup.settle(device, each, sms, stream, may_tune, gated_launch_for)
        for each in shape.signatures()
    ]
    return any(choice.origin == "generic" for choice in choices)
