"""`gated_gemm`, a dense MLP's first half, and `gate_gradient`, the gate's backward pass."""

from __future__ import annotations

from typing import Any, overload

import torch
from torch import Tensor

from dg_aot.cuda.driver import Device
from dg_aot.dispatch import checks
from dg_aot.dispatch.backends import Stream
from dg_aot.dispatch.call import Call, Run, addresses
from dg_aot.dispatch.operands import FLOAT_TYPES, Operand, Quantized, new_quantized, realigned
from dg_aot.dispatch.operators import GATE_SCHEMA, OPERANDS_SCHEMA, define, is_traced, operators
from dg_aot.dispatch.prepared import prepared_call
from dg_aot.dispatch.weights import (
    Weights,
    from_operator,
    operator_shape,
    operator_token_block,
    schema_of,
    takes_floats,
    tensors_of,
    to_operator,
    tokens_for,
)
from dg_aot.errors import InputValueError
from dg_aot.formats import INT4_FP8, Gate
from dg_aot.kernel.launch import shared_launch
from dg_aot.kernel.operands import Strides
from dg_aot.matmul.problem import K_MULTIPLE
from dg_aot.ops.gated.launch import (
    GateGradientLaunch,
    GateGradientLayout,
    UnfusedLaunch,
    gated_launch_for,
)
from dg_aot.ops.gated.reference import differentiate_gate, multiply_and_gate
from dg_aot.ops.gemm.checks import GemmArguments, check_gemm, spaced_out
from dg_aot.ops.gemm.launch import gemm_launch
from dg_aot.ops.gemm.widening import Widening


@overload
def gated_gemm(
    a: Tensor, gate_up: Weights, *, activation: str = ..., limit: float | None = ...
) -> Tensor: ...


@overload
def gated_gemm(
    a: Operand,
    gate_up: Weights,
    *,
    activation: str = ...,
    limit: float | None = ...,
    pow2_scales: bool = ...,
) -> Quantized: ...


def gated_gemm(
    a: Tensor | Operand,
    gate_up: Weights,
    *,
    activation: str = "silu",
    limit: float | None = None,
    pow2_scales: bool = False,
) -> Any:
    """The down projection's quantised input `[..., I]`, from `a[..., K]` and `gate_up[2 I, K]`.

    It is `gemm` and then `silu_mul_quantize`, with the activations and the limit of `moe`. The
    result is in the block that these weights take their tokens in. If they take floats, it is a
    plain tensor of `a`'s type.
    """
    gate = checks.gate(activation, limit)
    if not is_traced():
        return gated_eagerly(a, gate_up, gate, bool(pow2_scales))
    tokens, (weights, form) = tokens_for(gate_up, "a", a), to_operator("gate_up", gate_up)
    if tokens.scale is None:
        return operators.gated_float_gemm(tokens.data, *weights, *gate, *form)
    return Quantized(*operators.gated_gemm(*tokens, *weights, *gate, bool(pow2_scales), *form))


def gated_eagerly(a: Any, gate_up: Any, gate: Gate, pow2_scales: bool) -> Any:
    return prepared_call(_GatedCall, (gate, pow2_scales), a, gate_up)


class _GatedCall(Call):
    def __init__(self, gate: Gate, pow2_scales: bool, a: Any, gate_up: Any) -> None:
        checked = check_gemm(
            GemmArguments("gated", a, gate_up, None, None, None, has_gate=gate.has_gate)
        )
        problem = checked.layout.problem
        width, self._block = problem.n // gate.projections, problem.format.as_quantized.token_block
        self._layout = checked.layout._replace(out=Strides(0, width, 1))
        self._takes_floats = takes_floats(gate_up)
        if self._takes_floats:
            own = FLOAT_TYPES[a.dtype]
            self._layout = self._layout._replace(out_type=own.for_gates, result_type=own)
        self._shape = (*checked.out_shape[:-1], width)
        self._scales, self._options = checked.scales, (gate, pow2_scales)
        self._overlaps, self._widens = checked.overlaps, checked.widens
        super().__init__(checked.device, multiply_and_gate, self._layout, *self._options)

    def run(self, a: Any, gate_up: Any) -> Tensor | Quantized:
        scale: Any
        data, scale = (a, None) if self._takes_floats else a
        out = (
            data.new_empty(self._shape)
            if scale is None
            else new_quantized(data, self._shape, self._block)
        )
        if self._layout.problem.m:
            gate_up, (of_a, of_b) = tensors_of(gate_up), self._scales
            checks.placed({"a": a, "gate_up": gate_up}, self._device)
            tokens, weights = map(spaced_out, (data, gate_up[0]), self._overlaps)
            tokens, results = (realigned(tokens), (out, None)) if scale is None else (tokens, out)
            operands = tokens, of_a.applied(scale), weights, of_b.applied(gate_up[1])
            (self._compute or self._prepare())(*operands, *results)
        return out

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        widening = Widening(self._layout, gpu, stream) if self._widens else None
        layout = widening.gemm_layout if widening else self._layout
        gate, pow2_scales = self._options
        if gate.has_gate and not widening:
            launch, self.lasting = gemm_launch(gpu, layout, stream(), gated_launch_for)
        else:  # a gated kernel would multiply each row twice, or leave floats
            layout = layout._replace(problem=layout.problem._replace(op="gemm"))
            gemm, self.lasting = gemm_launch(gpu, layout, stream())
            launch = UnfusedLaunch(gemm, gpu, INT4_FP8 if widening else None)
        wide_bytes = layout.problem.m * layout.problem.n * layout.out_type.size_bytes
        is_fused = launch.config.is_gated

        def run(*tensors: Any) -> None:
            if widening:
                tensors = *widening.run(tensors[0], tensors[1], None), *tensors[2:]
            wide = None if is_fused else tensors[0].new_empty(wide_bytes, dtype=torch.uint8)
            launch.start_gated(layout, gate, pow2_scales, stream(), *addresses((*tensors, wide)))

        return run


def gate_gradient(
    wide: Tensor, of_gated: Tensor, shares: Tensor, count: Tensor, gate: Gate
) -> tuple[Tensor, ...]:
    if not is_traced():
        return gate_gradient_eagerly(wide, of_gated, shares, count, gate)
    return tuple(operators.gate_gradient(wide, of_gated, shares, count, *gate))


def empty_gate_gradient(wide: Tensor, of_gated: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(like.shape) for like in (wide, of_gated, shares))


def gate_gradient_eagerly(
    wide: Tensor, of_gated: Tensor, shares: Tensor, count: Tensor, gate: Gate
) -> tuple[Tensor, ...]:
    """The backward pass of `shares * gate(wide)`, whose own gradient is `of_gated`.

    Returns the gradient of `wide`, the forward value, and the gradient of `shares`. Rows from
    `count` on give zeros.
    """
    return prepared_call(_GateGradientCall, (gate,), wide, of_gated, shares, count)  # type: ignore[no-any-return]


class _GateGradientCall(Call):
    def __init__(self, gate: Gate, wide: Any, of_gated: Any, shares: Any, count: Any) -> None:
        rows, cols = checks.shaped("of_gated", of_gated, "MI").shape
        inputs = {"wide": wide, "of_gated": of_gated, "shares": shares, "count": count}
        shapes = (rows, 2 * cols), (rows, cols), (rows,), ()
        dtypes = torch.bfloat16, torch.bfloat16, torch.float32, torch.int64
        for (name, value), shape, dtype in zip(inputs.items(), shapes, dtypes, strict=True):
            checks.shaped(name, checks.tensor(name, value, (dtype,)), shape)
        device = checks.same_device(inputs)
        if cols % K_MULTIPLE or not (wide.is_contiguous() and of_gated.is_contiguous()):
            raise InputValueError(
                f"the rows must be contiguous, and a multiple of {K_MULTIPLE} wide"
            )
        self._layout = GateGradientLayout(rows, cols, gate)
        super().__init__(device, differentiate_gate, gate)

    def run(
        self, wide: Tensor, of_gated: Tensor, shares: Tensor, count: Tensor
    ) -> tuple[Tensor, ...]:
        results = empty_gate_gradient(wide, of_gated, shares)
        if len(wide):
            aligned = {"wide": wide.view(checks.FP8), "of_gated": of_gated.view(checks.FP8)}
            checks.placed(aligned, self._device)
            (self._compute or self._prepare())(wide, of_gated, shares.contiguous(), count, *results)
        return results

    def _on_gpu(self, gpu: Device, stream: Stream) -> Run:
        launch, layout = shared_launch(GateGradientLaunch, gpu), self._layout
        return lambda *tensors: launch.start(layout, stream(), *addresses(tensors))


def _gated_gemm(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *rest: Any) -> Any:
    activation, limit, pow2_scales, *form = rest
    weights = from_operator(b, b_scale, *form)
    return tuple(gated_eagerly((a, a_scale), weights, checks.gate(activation, limit), pow2_scales))


def _gated_float_gemm(a: Tensor, b: Tensor, b_scale: Tensor, *rest: Any) -> Any:
    return gated_eagerly(a, from_operator(b, b_scale, *rest[2:]), checks.gate(*rest[:2]), False)


def _gated_shape(a: Tensor, activation: str, *weights: Any) -> tuple[int, ...]:
    return *a.shape[:-1], operator_shape(*weights)[0] // checks.gate(activation, None).projections


def _empty_gated(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *rest: Any) -> Any:
    activation, _, _, *form = rest
    block = operator_token_block((a, a_scale), (b, b_scale), *form[:1])
    return tuple(new_quantized(a, _gated_shape(a, activation, b, b_scale, *form), block))


define(
    f"gated_gemm({OPERANDS_SCHEMA}, {GATE_SCHEMA}, {schema_of('b')}) -> (Tensor, Tensor)",
    _gated_gemm,
    _empty_gated,
)
define(
    "gated_float_gemm(Tensor a, Tensor b, Tensor b_scale, str activation, float limit, "
    f"{schema_of('b')}) -> Tensor",
    _gated_float_gemm,
    lambda a, b, b_scale, activation, _, *form: a.new_empty(
        _gated_shape(a, activation, b, b_scale, *form)
    ),
)
define(
    "gate_gradient(Tensor wide, Tensor of_gated, Tensor shares, Tensor count, str activation, "
    "float limit) -> (Tensor, Tensor, Tensor)",
    lambda wide, of_gated, shares, count, *gate: gate_gradient_eagerly(
        wide, of_gated, shares, count, checks.gate_with_gradient(*gate)
    ),
    lambda *given: empty_gate_gradient(*given[:3]),
)
