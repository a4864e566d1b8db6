"""The prepared call of the dense, batched and expert GEMMs."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dg_aot import settings
from dg_aot.cuda.driver import Device
from dg_aot.dispatch import checks
from dg_aot.dispatch.backends import NativeBackend, Stream
from dg_aot.dispatch.call import Call, Run
from dg_aot.dispatch.operands import (
    Quantized,
    Tokens,
    is_constant,
    realigned,
    span_bytes,
    unwrapped,
)
from dg_aot.dispatch.prepared import calls, first_run
from dg_aot.dispatch.routing import check_routing, gemm_run
from dg_aot.dispatch.weights import check_weights, tensors_of, tokens_for
from dg_aot.kernel import sm_limit
from dg_aot.matmul.problem import K_MULTIPLE
from dg_aot.ops.gemm.checks import GemmArguments, check_gemm, spaced_out
from dg_aot.ops.gemm.launch import gemm_launch
from dg_aot.ops.gemm.reference import multiply_groups
from dg_aot.ops.gemm.widening import Widening
from dg_aot.ops.wgrad.op import WgradCall, is_wgrad
from dg_aot.weights.prepared import PreparedWeights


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
    a_scale: Any
    # This is `prepared_call` with its key spelled out, to keep the host's time down.
    try:
        if type(b) is PreparedWeights:
            a_data, a_scale = (a, None) if b.activations == "float" else a
            b_data, b_scale, b_form = b.data, b.scale, (b.codec, b.k)
        else:
            (a_data, a_scale), (b_data, b_scale) = a, b
            b_form = None
        extra = routing if bias is None else bias  # no operation has both
        key = (
            op, out_dtype, accumulate, expected_m, type(expected_m), is_invariant, sm_limit.limit,
            a_data.shape, a_data.stride(), a_data.dtype, a_data.device,
            a_scale is None or (a_scale.shape, a_scale.stride(), a_scale.dtype, a_scale.device),
            b_data.shape, b_data.stride(), b_data.dtype, b_data.device, is_constant(b_data),
            b_scale.shape, b_scale.stride(), b_scale.dtype, b_scale.device, b_form,
            out is None or (out.shape, out.stride(), out.dtype, out.device),
            extra is None or (extra.shape, extra.stride(), extra.dtype, extra.device),
        )  # fmt: skip
        call: _GemmCall | WgradCall | None = calls.get(key)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        key, call = None, None
    if call is None:
        if (own := unwrapped(b)) is not b:
            return multiply(op, a, own, out, out_dtype, bias, accumulate, routing, expected_m)
        tokens, checked = tokens_for(b, "a", a), check_weights("b", b)
        a, pair = tokens.as_passed(), Quantized(checked.data, checked.scale)
        if op == "gemm" and not checked.prepared and is_wgrad(Quantized(*a), pair):
            call = WgradCall(Quantized(*a), pair, out, out_dtype, bias, accumulate)
        else:
            given = GemmArguments(op, a, b, out, out_dtype, bias, accumulate, routing, expected_m)
            call = _GemmCall(given)
        return first_run(key, call, *tokens, *pair, out, bias, routing)  # type: ignore[no-any-return]
    return call.run(a_data, a_scale, b_data, b_scale, out, bias, routing)


class _GemmCall(Call):
    def __init__(self, given: Any) -> None:
        checked = check_gemm(given)
        self._layout, device, self._shape, self._dtype, self._scales, copies = checked[:-1]
        super().__init__(device, multiply_groups, self._layout)
        self._overlaps, self._widens = checked.overlaps, checked.widens
        self._adapts = copies or any((*self._overlaps, *(each.is_spread for each in self._scales)))
        problem = self._layout.problem
        self._has_addresses = self._device.type in checks.ADDRESSED_DEVICES
        self._is_empty = not problem.m
        # With no routing and nothing to adapt, `run` hands on the addresses that it has read.
        self._dense: tuple[Run, Stream] | None = None
        extra = given.routing if given.bias is None else given.bias
        # Only an `out` of the caller's can overlap an input.
        tensors = *tokens_for(given.b, "a", given.a), *tensors_of(given.b), extra, given.out
        tensors = () if given.out is None else tensors
        self._spans = [0 if tensor is None else span_bytes(tensor) for tensor in tensors]

    def run(
        self,
        a: Tensor,
        a_scale: Any,
        b: Tensor,
        b_scale: Tensor,
        out: Tensor | None,
        bias: Tensor | None,
        routing: Tensor | None,
    ) -> Tensor:
        if self._is_empty:
            return self._run_empty(out, routing)
        extra = routing if bias is None else bias
        at_a, at_a_scale = a.data_ptr(), 0 if a_scale is None else a_scale.data_ptr()
        at_b, at_b_scale = b.data_ptr(), b_scale.data_ptr()
        at_extra = -1 if extra is None else extra.data_ptr()
        is_placed = at_a and (at_a_scale or a_scale is None) and at_b and at_b_scale and at_extra
        if ((at_a | at_b) % K_MULTIPLE or not is_placed) and self._has_addresses:
            if a_scale is None and at_a % K_MULTIPLE:
                return self.run(realigned(a), None, b, b_scale, out, bias, routing)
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
        if self._dense:
            start_launch, stream = self._dense
            at_bias = 0 if bias is None else at_extra
            addresses = at_a, at_a_scale, at_b, at_b_scale, out.data_ptr(), at_bias
            start_launch(self._layout, stream(), *addresses)
            return out
        if self._adapts:
            a, b = map(spaced_out, (a, b), self._overlaps)
            a_scale, b_scale = self._scales[0].applied(a_scale), self._scales[1].applied(b_scale)
            bias = None if bias is None else bias.contiguous()
            routing = None if routing is None else routing.contiguous()
        (self._compute or self._prepare())(a, a_scale, b, b_scale, out, bias, routing)
        return out

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        widening = Widening(self._layout, gpu, stream) if self._widens else None
        layout = widening.gemm_layout if widening else self._layout
        launch, self.lasting = gemm_launch(gpu, layout, stream())
        run = gemm_run(launch, layout, layout.problem, gpu, stream)
        if widening:
            return lambda a, a_scale, *rest: run(*widening.run(a, a_scale, rest[-1]), *rest)
        if not self._adapts and not layout.problem.row_layout.routing:
            self._dense = launch.start, stream
        return run

    def _run_empty(self, out: Tensor | None, routing: Tensor | None) -> Tensor:
        if out is None:
            out = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        problem = self._layout.problem
        if routing is not None and isinstance(self._backend, NativeBackend):
            check_routing(problem, routing, *self._backend.open(self._device))
        elif routing is not None:
            problem.row_layout.read(problem, routing.tolist())
        return out

    def _refuse(
        self,
        a: Tensor,
        a_scale: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        extra: Tensor | None,
        out: Tensor | None,
    ) -> NoReturn:
        extra_name = self._layout.problem.row_layout.routing or "bias"
        inputs = {"a": Tokens(a, a_scale).as_passed(), "b": (b, b_scale), extra_name: extra}
        checks.placed(inputs, self._device)
        assert out is not None
        checks.apart(out, inputs, self._device)
        raise checks.no_memory("out", out)
