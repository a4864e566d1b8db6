"""The public operations with a gated activation: a whole mixture of experts, and its dense twin."""

from __future__ import annotations

from torch import Tensor

from dg_aot.backends.protocol import Quantized
from dg_aot.dispatch import checks
from dg_aot.dispatch.operands import FLOAT_TYPES
from dg_aot.dispatch.operators import is_traced
from dg_aot.ops.gated_call import gated_eagerly
from dg_aot.ops.gemm.op import Operand
from dg_aot.ops.moe.checks import tokens_of
from dg_aot.ops.moe.op import moe_eagerly
from dg_aot.ops.operators import operators


def moe(
    x: Tensor | Operand,
    gate_up: Operand,
    down: Operand,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    out: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    pow2_scales: bool = False,
) -> Tensor:
    """For each token of `x[..., H]`, the weighted sum of its experts' `down(act(gate(x)) * up(x))`.

    `gate_up[E, 2 I, H]` has the gate first, and `down` is `[E, H, I]`. `top_k_index` and
    `top_k_weights` are `[..., top_k]`, and an index outside `range(E)` adds nothing. `activation`
    is `"silu"` or `"gelu_tanh"`. `limit` first caps the gate, and clamps `up` on both sides.

    The result has the type of `out`, or else of `x`, or is BF16 if `x` is quantised.
    """
    gate = checks.gate(activation, limit)
    if not is_traced():
        return moe_eagerly(x, gate_up, down, top_k_index, top_k_weights, out, gate, pow2_scales)
    arguments = (
        *tokens_of(x),
        *checks.pair("gate_up", gate_up),
        *checks.pair("down", down),
        checks.tensor("top_k_index", top_k_index, checks.INDEX_TYPES),
        checks.tensor("top_k_weights", top_k_weights, FLOAT_TYPES),
        *gate,
        bool(pow2_scales),
    )
    if out is None:
        return operators.moe(*arguments)  # type: ignore[no-any-return]
    operators.moe_out(checks.tensor("out", out, FLOAT_TYPES), *arguments)
    return out


def gated_gemm(
    a: Operand,
    gate_up: Operand,
    *,
    activation: str = "silu",
    limit: float | None = None,
    pow2_scales: bool = False,
) -> Quantized:
    """The down projection's quantised input `[..., I]`, from `a[..., K]` and `gate_up[2 I, K]`.

    It is `gemm` and then `silu_mul_quantize`, with the activations and the limit of `moe`.
    """
    gate = checks.gate(activation, limit)
    if not is_traced():
        return gated_eagerly(a, gate_up, gate, bool(pow2_scales))
    operands = *checks.pair("a", a), *checks.pair("gate_up", gate_up)
    return Quantized(*operators.gated_gemm(*operands, *gate, bool(pow2_scales)))
