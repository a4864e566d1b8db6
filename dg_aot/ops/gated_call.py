"""The eager path of `gated_gemm`, prepared as a GEMM's is."""

from __future__ import annotations

from typing import Any

from dg_aot.backends.protocol import Quantized
from dg_aot.backends.runner import GatedRun, runner_for
from dg_aot.families.gate import Gate
from dg_aot.families.operands import Strides
from dg_aot.ops import checks
from dg_aot.ops.forms import prepared_call
from dg_aot.ops.gemm_checks import GemmArguments, check_gemm, spaced_out
from dg_aot.ops.new_quantized import new_quantized


def gated_eagerly(a: Any, gate_up: Any, gate: Gate, pow2_scales: bool) -> Quantized:
    return prepared_call(_GatedCall, (gate, pow2_scales), a, gate_up)  # type: ignore[no-any-return]


class _GatedCall:
    def __init__(self, gate: Gate, pow2_scales: bool, a: Any, gate_up: Any) -> None:
        checked = check_gemm(GemmArguments("gated", a, gate_up, None, None, None))
        width = checked.layout.problem.n // 2
        self._layout = checked.layout._replace(out=Strides(0, width, 1))
        self._shape = (*checked.out_shape[:-1], width)
        self._device, self._scales, self._overlaps = (
            checked.device,
            checked.scales,
            checked.overlaps,
        )
        self._runner, self._options = runner_for(self._device), (gate, pow2_scales)
        self._run: GatedRun | None = None
        self.lasting = True

    def run(self, a: Any, gate_up: Any) -> Quantized:
        out = new_quantized(a[0], self._shape)
        if self._layout.problem.m:
            checks.placed({"a": a, "gate_up": gate_up}, self._device)
            if self._run is None:
                prepared = self._runner.prepare_gated(self._layout, *self._options, self._device)
                self._run, self.lasting = prepared
            of_a, of_b = self._scales
            tokens, weights = map(spaced_out, (a[0], gate_up[0]), self._overlaps)
            self._run(tokens, of_a.applied(a[1]), weights, of_b.applied(gate_up[1]), out)
        return out
