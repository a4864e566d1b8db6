"""The eager path of `moe`, prepared as a GEMM's is."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dg_aot.backends.runner import MoeRun, runner_for
from dg_aot.dispatch import checks
from dg_aot.dispatch.prepared import form_of, prepared_call
from dg_aot.families.gate import Gate
from dg_aot.ops.moe.checks import check_moe


def moe_eagerly(
    x: Any, gate_up: Any, down: Any, index: Any, weights: Any, out: Any, gate: Gate, pow2: Any
) -> Tensor:
    operands = x, gate_up, down, index, weights, out
    return prepared_call(_MoeCall, (gate, bool(pow2)), *operands)  # type: ignore[no-any-return]


class _MoeCall:
    def __init__(self, gate: Gate, pow2_scales: bool, *operands: Any) -> None:
        checked = check_moe(gate, pow2_scales, *operands)
        self._layout, self._device, self._dtype, self._copied, self._scales = checked
        self._runner = runner_for(self._device)
        self._run: MoeRun | None = None
        self.lasting = True

    def run(
        self, x: Any, gate_up: Any, down: Any, index: Tensor, weights: Tensor, out: Tensor | None
    ) -> Tensor:
        scale: Any
        data, scale = (x, None) if isinstance(x, Tensor) else x
        inputs = {"gate_up": gate_up, "down": down, "top_k_index": index, "top_k_weights": weights}
        if self._layout.routing.pairs:
            checks.placed({"x": x, **inputs, "out": out}, self._device)
            if out is not None:
                # Each token is read before its result is written.
                in_place = form_of(x) == form_of(out) and data.data_ptr() == out.data_ptr()
                checks.apart(out, inputs if in_place else {"x": x, **inputs}, self._device)
        if out is None:
            out = torch.empty(*data.shape, dtype=self._dtype, device=self._device)
        else:
            increment_version(out)  # so that autograd notices if it had saved the old values
        if not self._layout.routing.pairs:
            out.detach().zero_()
            return out
        stepped: list[Any] = [data, index, weights]
        for place in self._copied:
            stepped[place] = stepped[place].contiguous()
        if self._run is None:
            self._run, self.lasting = self._runner.prepare_moe(self._layout, self._device)
        of_x, first, second = self._scales
        stacks = (gate_up[0], first.applied(gate_up[1])), (down[0], second.applied(down[1]))
        self._run(stepped[0], of_x and of_x.applied(scale), *stacks, stepped[1], stepped[2], out)
        return out
