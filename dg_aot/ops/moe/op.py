"""`moe`, a whole mixture of experts: the public function, its prepared call and its operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dg_aot import settings
from dg_aot.cuda.driver import Device
from dg_aot.dispatch import checks
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.call import Call, Run
from dg_aot.dispatch.operands import FLOAT_TYPES, Operand, realigned
from dg_aot.dispatch.operators import GATE_SCHEMA, define, is_traced, operators
from dg_aot.dispatch.prepared import form_of, prepared_call
from dg_aot.dispatch.weights import Weights, from_operator, schema_of, tensors_of, to_operator
from dg_aot.formats import Gate
from dg_aot.kernel.operands import FloatType
from dg_aot.kernel.sm_limit import usable_sms
from dg_aot.ops.moe.checks import BIASES, check_moe, checked_total, tokens_of
from dg_aot.ops.moe.few_tokens import FewTokens, has_few_tokens, pick_configs
from dg_aot.ops.moe.layout import MoeLayout, Stack, tokens_at_once
from dg_aot.ops.moe.passes import Pass
from dg_aot.ops.moe.reference import mix_experts
from dg_aot.ops.quantize.launch import QuantizeLaunch, QuantizeLayout, quantize_launch
from dg_aot.sizes import round_up


def moe(
    x: Tensor | Operand,
    gate_up: Weights,
    down: Weights,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    out: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    pow2_scales: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    total_experts: int | None = None,
) -> Tensor:
    """For each token of `x[..., H]`, the weighted sum of its experts' `down(act(gate(x)) * up(x))`.

    `gate_up[E, 2 I, H]` has the gate first, and `down` is `[E, H, I]`. `top_k_index` and
    `top_k_weights` are `[..., top_k]`, and an index outside `range(E)` adds nothing. `activation`
    is `"silu"`, `"gelu_tanh"`, `"swiglu_oai"`, `"situ"` or `"relu2"`, which has no gate. `limit`
    first caps the gate, and clamps `up` on both sides; for `"swiglu_oai"` it is 7 unless given.
    The biases are `[E, 2 I]` and `[E, H]`, and the routing weight multiplies the second too.
    Under expert parallelism, `total_experts` counts those of all ranks, so that the kernels are
    picked for this rank's share of the choices.

    The result has the type of `out`, or else of `x`, or is BF16 if `x` is quantised. With
    weights prepared for float tokens, `x` is BF16 or FP16, and nothing is quantised. The same
    holds for INT4 prepared for FP8 tokens, which also takes a quantised `x`.
    """
    gate, total = checks.gate(activation, limit), checked_total(total_experts)
    biases = () if gate_up_bias is None and down_bias is None else (gate_up_bias, down_bias)
    if not is_traced():
        operands = x, gate_up, down, top_k_index, top_k_weights, out, *biases
        return prepared_call(_MoeCall, (gate, bool(pow2_scales), total), *operands)  # type: ignore[no-any-return]
    tokens = tokens_of(x)
    first, first_form = to_operator("gate_up", gate_up)
    second, second_form = to_operator("down", down)
    arguments = (
        *tokens,
        *first,
        *second,
        checks.tensor("top_k_index", top_k_index, checks.INDEX_TYPES),
        checks.tensor("top_k_weights", top_k_weights, FLOAT_TYPES),
        *gate,
        bool(pow2_scales),
        *(
            None if bias is None else checks.tensor(name, bias, FLOAT_TYPES)
            for name, bias in zip(BIASES, (gate_up_bias, down_bias), strict=True)
        ),
        *(first_form or (None, 0)),
        *(second_form or (None, 0)),
        total,
    )
    if out is None:
        return operators.moe(*arguments)  # type: ignore[no-any-return]
    operators.moe_out(checks.tensor("out", out, FLOAT_TYPES), *arguments)
    return out


class _MoeCall(Call):
    def __init__(self, gate: Gate, pow2_scales: bool, total: int, *operands: Any) -> None:
        checked = check_moe(gate, pow2_scales, *operands, total_experts=total)
        self._is_prepared = any(tensors_of(stack) is not stack for stack in operands[1:3])
        self._layout, device, self._dtype, self._copied, self._scales = checked
        self._takes_floats = self._layout.formats[0].has_float_tokens
        super().__init__(device, mix_experts, self._layout)

    def run(
        self,
        x: Any,
        gate_up: Any,
        down: Any,
        index: Tensor,
        weights: Tensor,
        out: Tensor | None,
        *biases: Tensor | None,
    ) -> Tensor:
        scale: Any
        if self._is_prepared:
            gate_up, down = tensors_of(gate_up), tensors_of(down)
        data, scale = (x, None) if isinstance(x, Tensor) else x
        inputs = {"gate_up": gate_up, "down": down, "top_k_index": index, "top_k_weights": weights}
        if biases:
            inputs.update(zip(BIASES, biases, strict=True))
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
        if self._takes_floats:
            stepped[0] = realigned(stepped[0])
        of_x, first, second = self._scales
        stacks = (gate_up[0], first.applied(gate_up[1])), (down[0], second.applied(down[1]))
        tokens = stepped[0], of_x and of_x.applied(scale)
        dense = [b if b is None else b.contiguous() for b in biases] if biases else (None, None)
        (self._compute or self._prepare())(*tokens, *stacks, stepped[1], stepped[2], out, *dense)
        return out

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        run = _GpuRun(self._layout, gpu, stream)
        self.lasting = run.lasting
        return run.run


class _GpuRun:
    """Takes two launches at a few tokens, and else as many passes as the scratch memory needs."""

    def __init__(self, layout: MoeLayout, gpu: Device, stream: Stream) -> None:
        self._stream = stream
        routing, self._at_once = layout.routing, tokens_at_once(layout)
        self._tokens, last = routing.tokens, (routing.tokens - 1) % self._at_once + 1
        own, counts = layout.as_multiplied, (self._at_once, last)
        self._passes = {count: Pass(own.with_tokens(count), gpu, stream()) for count in counts}
        self._widenings = {count: _widening(layout, count, gpu) for count in counts}
        self.lasting = all(each.lasting for each in self._passes.values())
        # The bytes from one token to the next, in x, its scale, the index, the weights and out.
        self._row_bytes = (
            layout.x.row * (layout.x_type.size_bytes if layout.x_type is not None else 1),
            layout.x_scale.row * 4,
            routing.index_strides.row * routing.index_bytes,
            routing.weight_strides.row * routing.weight_type.size_bytes,
            layout.out.row * layout.out_type.size_bytes,
        )
        self._few, self._wide_bytes = None, 0
        # The two launches add the experts up in another order than the passes do.
        if has_few_tokens(own) and not settings.batch_invariant():
            sms = usable_sms(gpu.sms)
            self._few = FewTokens(own, gpu, sms, pick_configs(own, sms))
            # Widened tokens lie ahead of the two launches' scratch memory.
            self._wide_bytes = round_up(2 * routing.tokens * layout.hidden, 128) * layout.widens_x

    def run(
        self,
        x: Tensor,
        x_scale: Tensor | None,
        gate_up: tuple[Tensor, Tensor],
        down: tuple[Tensor, Tensor],
        index: Tensor,
        weights: Tensor,
        out: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
    ) -> None:
        stream, at_x = self._stream(), x.data_ptr()
        at_gate_up, at_down = (
            stack_addresses(gate_up, gate_up_bias),
            stack_addresses(down, down_bias),
        )
        rest = index.data_ptr(), weights.data_ptr(), out.data_ptr()
        few = None if at_x % 16 else self._few
        if few:
            size_bytes = self._wide_bytes + few.scratch_bytes
        else:
            size_bytes = self._passes[self._at_once].scratch.total_bytes
        # Freeing it early is safe: torch reuses it only for later work on this stream.
        scratch = torch.empty(size_bytes, dtype=torch.uint8, device=out.device)
        at_scratch, at_scale = scratch.data_ptr(), 0 if x_scale is None else x_scale.data_ptr()
        if few:
            if self._wide_bytes:
                at_x, _ = self._multiplied(self._tokens, stream, at_scratch, at_x, at_scale)
            few.start(stream, at_scratch + self._wide_bytes, at_x, at_gate_up, at_down, *rest)
            return
        starts = at_x, at_scale, *rest
        for first in range(0, self._tokens, self._at_once):
            rows = [at + first * step for at, step in zip(starts, self._row_bytes, strict=True)]
            count = min(self._at_once, self._tokens - first)
            tokens = self._multiplied(count, stream, at_scratch, *rows[:2])
            self._passes[count].start(stream, at_scratch, at_gate_up, at_down, *tokens, *rows[2:])

    def _multiplied(
        self, count: int, stream: int, scratch: int, x: int, x_scale: int
    ) -> tuple[int, int]:
        """The addresses of so many tokens and of their scales, after any widening into scratch."""
        if not (widening := self._widenings[count]):
            return x, x_scale
        launch, layout = widening
        launch.start(layout, stream, scratch, x, x_scale)
        return scratch, 0


def _widening(
    layout: MoeLayout, tokens: int, gpu: Device
) -> tuple[QuantizeLaunch, QuantizeLayout] | None:
    if not layout.widens_x:
        return None
    shape = 1, tokens, layout.hidden
    own = QuantizeLayout.of_widening(shape, layout.x, layout.x_scale, FloatType.BF16)
    return quantize_launch(gpu, own), own


def stack_addresses(stack: tuple[Tensor, Tensor], bias: Tensor | None) -> Stack:
    return stack[0].data_ptr(), stack[1].data_ptr(), 0 if bias is None else bias.data_ptr()


def _moe(out: Tensor | None, x: Tensor, x_scale: Tensor | None, *rest: Any) -> Tensor:
    # The dispatcher leaves out the last arguments where they have their defaults.
    (index, weights, activation, limit, pow2_scales), last = rest[4:9], rest[9:]
    gate_up, down = from_operator(*rest[:2], *last[2:4]), from_operator(*rest[2:4], *last[4:6])
    operands = x if x_scale is None else (x, x_scale), gate_up, down, index, weights, out
    biases = (*last, None)[:2] if last else ()
    options = checks.gate(activation, limit), pow2_scales, last[6] if len(last) > 6 else 0
    return prepared_call(_MoeCall, options, *operands, *biases)  # type: ignore[no-any-return]


def _moe_out(*arguments: Any) -> None:
    _moe(*arguments)


_SCHEMA = (
    "Tensor x, Tensor? x_scale, Tensor gate_up, Tensor gate_up_scale, Tensor down, "
    f"Tensor down_scale, Tensor top_k_index, Tensor top_k_weights, {GATE_SCHEMA}, "
    "Tensor? gate_up_bias=None, Tensor? down_bias=None, "
    f"{schema_of('gate_up')}, {schema_of('down')}, int total_experts=0"
)
define(
    f"moe({_SCHEMA}) -> Tensor",
    lambda *arguments: _moe(None, *arguments),
    lambda x, *rest: x.new_empty(x.shape, dtype=checks.result_dtype(x)),
)
define(f"moe_out(Tensor(a!) out, {_SCHEMA}) -> ()", _moe_out)
