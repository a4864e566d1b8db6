"""The eager path of every GEMM: one look-up from the operands' form to a prepared call."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dg_aot import settings
from dg_aot.backends.prepared import calls
from dg_aot.backends.runner import GemmRun, runner_for
from dg_aot.backends.strides import span_bytes
from dg_aot.families.gemm import sm_limit
from dg_aot.families.gemm.problem import K_MULTIPLE
from dg_aot.ops import checks
from dg_aot.ops.gemm_checks import GemmArguments, check_gemm, spaced_out
from dg_aot.ops.wgrad_call import WgradCall, is_wgrad


def multiply(
    op: str,
    a: Any,
    b: Any,
    out: Any,
    out_dtype: Any = None,
    bias: Any = None,
    accumulate: Any = False,
    routing: Any = None,
    expected_m: Any = 0,
) -> Tensor:
    is_invariant = settings.batch_invariant()
    key: Any
    # The key holds all that the checks read but addresses, so a hit has passed them.
    try:
        a_data, a_scale = a
        b_data, b_scale = b
        extra = routing if bias is None else bias  # no operation has both
        key = (
            op, out_dtype, accumulate, expected_m, type(expected_m), is_invariant, sm_limit.limit,
            a_data.shape, a_data.stride(), a_data.dtype, a_data.device,
            a_scale.shape, a_scale.stride(), a_scale.dtype, a_scale.device,
            b_data.shape, b_data.stride(), b_data.dtype, b_data.device,
            b_scale.shape, b_scale.stride(), b_scale.dtype, b_scale.device,
            out is None or (out.shape, out.stride(), out.dtype, out.device),
            extra is None or (extra.shape, extra.stride(), extra.dtype, extra.device),
        )  # fmt: skip
        call: _GemmCall | WgradCall | None = calls.get(key)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        key, call = None, None
    if call is None:
        given = GemmArguments(op, a, b, out, out_dtype, bias, accumulate, routing, expected_m)
        call = WgradCall(given) if is_wgrad(given) else _GemmCall(given)
        (a_data, a_scale), (b_data, b_scale) = a, b
        result = call.run(a_data, a_scale, b_data, b_scale, out, bias, routing)
        if key is not None and call.lasting:
            calls.remember(key, call)
        return result
    return call.run(a_data, a_scale, b_data, b_scale, out, bias, routing)


class _GemmCall:
    """It holds no tensor, and looks for its launch once the addresses have passed too."""

    def __init__(self, given: Any) -> None:
        checked = check_gemm(given)
        self._layout, self._device, self._shape, self._dtype, self._scales, copies = checked[:-1]
        self._overlaps = checked.overlaps
        self._adapts = copies or any((*self._overlaps, *(form.is_spread for form in self._scales)))
        problem = self._layout.problem
        self._runner = runner_for(self._device)
        self._has_addresses = self._device.type in checks.ADDRESSED_DEVICES
        self._is_empty = not problem.m
        extra = given.routing if given.bias is None else given.bias
        # Only an `out` of the caller's can overlap an input.
        tensors = () if given.out is None else (*given.a, *given.b, extra, given.out)
        self._spans = [0 if tensor is None else span_bytes(tensor) for tensor in tensors]
        self._run: GemmRun | None = None
        self.lasting = True

    def run(
        self,
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        out: Tensor | None,
        bias: Tensor | None,
        routing: Tensor | None,
    ) -> Tensor:
        if self._is_empty:
            return self._run_empty(out, routing)
        extra = routing if bias is None else bias
        at_a, at_a_scale = a.data_ptr(), a_scale.data_ptr()
        at_b, at_b_scale = b.data_ptr(), b_scale.data_ptr()
        at_extra = -1 if extra is None else extra.data_ptr()
        is_placed = at_a and at_a_scale and at_b and at_b_scale and at_extra
        if ((at_a | at_b) % K_MULTIPLE or not is_placed) and self._has_addresses:
            self._refuse(a, a_scale, b, b_scale, extra, None)
        if out is None:
            # torch parses sizes 1 µs faster one by one than as a tuple.
            out = torch.empty(*self._shape, dtype=self._dtype, device=self._device)
        else:
            a_bytes, a_scale_bytes, b_bytes, b_scale_bytes, extra_bytes, out_bytes = self._spans
            start = out.data_ptr()
            stop = start + out_bytes
            if self._has_addresses and (
                start - a_bytes < at_a < stop
                or start - a_scale_bytes < at_a_scale < stop
                or start - b_bytes < at_b < stop
                or start - b_scale_bytes < at_b_scale < stop
                or start - extra_bytes < at_extra < stop
                or not start
            ):
                self._refuse(a, a_scale, b, b_scale, extra, out)
            increment_version(out)  # so that autograd notices if it had saved the old values
        if self._adapts:
            a, b = map(spaced_out, (a, b), self._overlaps)
            a_scale, b_scale = self._scales[0].applied(a_scale), self._scales[1].applied(b_scale)
            bias = None if bias is None else bias.contiguous()
            routing = None if routing is None else routing.contiguous()
        if self._run is None:
            self._run, self.lasting = self._runner.prepare_gemm(self._layout, self._device)
        self._run(a, a_scale, b, b_scale, out, bias, routing)
        return out

    def _run_empty(self, out: Tensor | None, routing: Tensor | None) -> Tensor:
        if out is None:
            out = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        if routing is not None:
            self._runner.check_routing(self._layout.problem, routing)
        return out

    def _refuse(
        self,
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        extra: Tensor | None,
        out: Tensor | None,
    ) -> NoReturn:
        extra_name = self._layout.problem.row_layout.routing or "bias"
        inputs = {"a": (a, a_scale), "b": (b, b_scale), extra_name: extra}
        checks.placed(inputs, self._device)
        assert out is not None
        checks.apart(out, inputs, self._device)
        raise checks.no_memory("out", out)
