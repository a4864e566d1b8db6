"""What both plug-ins do while a model loads: judge its layers, pick their kernels, and say so."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from functools import cache
from typing import Any

import torch

from dg_aot import settings
from dg_aot.compat.servers.held import HeldExperts, held_by, obstacle_of
from dg_aot.compat.servers.rules import NOT_FP8, OTHER_FORMAT, READ_BY_MODEL
from dg_aot.cuda.driver import current_device
from dg_aot.dispatch.operands import CONSTANT
from dg_aot.errors import Error
from dg_aot.formats import BLOCKWISE, FORMAT_OF_BLOCK, WEIGHT_BLOCK
from dg_aot.kernel.loading import require_support
from dg_aot.kernel.sm_limit import usable_sms
from dg_aot.ops.gated.launch import gated_launch_for
from dg_aot.tables.embedded import is_tuned
from dg_aot.tables.models.layers import starred
from dg_aot.tables.models.recipes import declared_formats
from dg_aot.tables.reader import Section
from dg_aot.tables.shapes import Shape
from dg_aot.tuning import lookup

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


def declared_by(hf_config: Any) -> list[str]:
    """The formats that a model's quantisation settings name."""
    return declared_formats(Section("config.json", hf_config.to_dict() if hf_config else {}))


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
        self._fused: Counter[str] = Counter()
        self._left: defaultdict[str, list[str]] = defaultdict(list)
        self._shapes: set[Shape] = set()
        self._on_gpu = False

    def leave(self, name: str, obstacle: str) -> None:
        self._left[obstacle].append(starred(name))

    def fuse(self, kind: str) -> None:
        """Counts one of the "norms", "routers" or "shared experts"."""
        self._fused[kind] += 1

    def count_unless_fp8(self, name: str, layer: Any, weight: Any) -> bool:
        """Counts a layer in a prepared format, or in none of ours. Returns whether it did."""
        held, obstacle = held_by(layer), obstacle_of(layer)
        if held and held.is_prepared:
            last = held.matrices[-1].weights
            if isinstance(held, HeldExperts):
                self._take("expert", last.data, _moe_shape(last, held.recipe))
            else:
                self._take("linear", last.data, Shape("gemm", *_sizes(last), recipe=held.recipe))
        elif held or obstacle:
            self.leave(name, obstacle or READ_BY_MODEL)
        elif not is_fp8(weight):
            is_float = isinstance(weight, torch.Tensor) and weight.is_floating_point()
            self.leave(name, NOT_FP8 if is_float else OTHER_FORMAT)
        else:
            return False
        return True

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
        shapes = [_moe_shape(down, found.name)] * ("moe" in ops)
        for op in set(ops) - {"moe"}:
            shapes += [Shape(op, *_sizes(each), recipe=found.name) for each in (gate_up, down)]
        self._take("expert", gate_up, *shapes)

    def _take(self, kind: str, weight: torch.Tensor, *shapes: Shape) -> None:
        # A server reloads its weights only between its steps.
        setattr(weight.untyped_storage(), CONSTANT, True)
        self._taken[kind] += 1
        self._shapes.update(shapes)
        self._on_gpu |= weight.is_cuda

    def finish(self) -> str:
        """Picks and loads the kernels of every M, and returns the line for the log."""
        taken = self._taken
        line = f"dg_aot serves {taken['linear']} linear layers and {taken['expert']} expert layers"
        if self._fused:
            counts = (f"{count} {kind}" for kind, count in sorted(self._fused.items()))
            line += f" (fused with them: {', '.join(counts)})"
        if taken and not self._on_gpu:
            line += " whose weights are on the CPU, where it runs a slow reference"
        if self._left:
            line += f". Left to {self._server}: {'; '.join(map(self._described, self._left))}"
        if untuned := sum(map(_settle, sorted(self._shapes))) if self._on_gpu else 0:
            line += (
                f". {untuned} shapes are not tuned, and run on the cost model's picks; "
                "DG_AOT_ON_MISS=tune tunes them at start-up"
            )
        return line + "."

    def _described(self, obstacle: str) -> str:
        names = list(dict.fromkeys(self._left[obstacle]))
        shown = names[:_MOST_NAMES] + ["..."] * (len(names) > _MOST_NAMES)
        return f"{len(self._left[obstacle])} ({obstacle}: {', '.join(shown)})"


def _sizes(weight: Any) -> tuple[int, int]:
    return weight.shape[-2], weight.shape[-1]


def _moe_shape(down: Any, recipe: str) -> Shape:
    """Experts with no gate run on the kernels of those that have one."""
    hidden, inner = _sizes(down)
    return Shape("moe", 2 * inner, hidden, recipe=recipe)


def _settle(shape: Shape) -> bool:
    """Returns whether some M is left untuned."""
    device, stream = current_device(), torch.cuda.current_stream().cuda_stream
    sms, may_tune = usable_sms(device.sms), settings.asks_for_tuning()
    choices = {
        each: lookup.settle(device, each, sms, stream, may_tune, gated_launch_for)
        for each in shape.signatures()
    }
    return not all(choice.timed or is_tuned(each, device.gpu) for each, choice in choices.items())
