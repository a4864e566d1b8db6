"""dg_aot under the signatures of SGLang's FP8 functions.

A function's parameters are the arguments that it handles. Each raises `UnsupportedError`, before
any launch, for a call that it leaves to SGLang.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dg_aot import contiguous_gemm, gemm, masked_gemm, moe
from dg_aot.activity import warn_once
from dg_aot.compat.servers.norms import pair_of
from dg_aot.compat.servers.options import Call, unhandled_field
from dg_aot.compat.servers.rules import INTERLEAVED, NOT_FP8, Gating, gating_of, weight_obstacle
from dg_aot.compat.servers.startup import as_rows, as_stack, is_fp8, is_served
from dg_aot.errors import InputTypeError, InputValueError, RoutingError, UnsupportedError
from dg_aot.formats import PER_ROW, WEIGHT_BLOCK
from dg_aot.matmul.row_layouts import CONTIGUOUS_ROWS
from dg_aot.ops.linear.op import linear

SPECIAL_KERNEL = "SGLang has a special kernel for them"
RUNNER_CONFIG = frozenset({
    "activation", "is_gated", "inplace", "routed_scaling_factor", "swiglu_limit",
    "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gate_up_interleaved",
    # What the operands tell too, or what the router and the layer act on.
    "num_experts", "num_local_experts", "hidden_size", "intermediate_size_per_partition",
    "top_k", "num_fused_shared_experts", "params_dtype", "routing_method_type", "runner_backend",
    "layer", "layer_id",
})  # fmt: skip
"""The fields of `MoeRunnerConfig` that `experts` handles."""


def hook_for(
    function: Callable[..., Any],
    ours: Callable[..., Any],
    weight_name: str,
    settings_obstacle: Callable[[], str | None],
) -> Callable[..., Any]:
    """A hook around SGLang's `function`, whose argument `weight_name` holds a layer's weight.

    That weight bears what the log says of its layer, so each model in a process decides for its
    own. For any other tensor, the settings of the moment decide.
    """
    call, name = Call(function, ours), function.__name__
    if call.always_unhandled:
        raise UnsupportedError(f"{name} has a new {call.always_unhandled}; upgrade dg_aot")

    def hook(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = call.by_name(args, kwargs)
        weight = given.get(weight_name)
        weight = weight[0] if isinstance(weight, (tuple, list)) else weight
        is_ours = is_served(weight)
        if is_ours or (is_ours is None and is_fp8(weight) and not settings_obstacle()):
            try:
                if option := call.unhandled(given):
                    raise UnsupportedError(f"it has {option}")
                return ours(**call.handled(given))
            except RoutingError:  # on a GPU it tells of an earlier call, whose result was wrong
                raise
            except (UnsupportedError, InputTypeError, InputValueError) as error:
                warn_once(name, f"dg_aot leaves a call of {name} to SGLang: {error}")
        return theirs(*args, **kwargs)

    return hook


def _refuse(obstacle: str | None) -> None:
    if obstacle:
        raise UnsupportedError(obstacle)


def blocks(
    input: Tensor,
    weight: Tensor,
    block_size: list[int],
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    act_scale_ue8m0: bool = False,
    weight_bf16: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor:
    """`weight_bf16` is a widened copy of the weight."""
    _refuse(weight_obstacle(block_size, weight.shape[-1]))
    if input_scale is None and (pair := pair_of(input, (1, block_size[1]), act_scale_ue8m0)):
        result = gemm(pair, (weight, weight_scale), out_dtype=input.dtype, bias=bias)
    elif input_scale is None:
        result = linear(input, weight, weight_scale, bias, act_scale_ue8m0)
    else:
        tokens = input.flatten(0, -2), input_scale.flatten(0, -2)
        result = gemm(tokens, (weight, weight_scale), bias=bias).unflatten(0, input.shape[:-1])
    return result if output is None else output.copy_(result)


def blocks_of_128(block_size: list[int], **arguments: Any) -> Tensor:
    """DeepGEMM keeps its 32×32 blocks, on which we have not been timed beside it."""
    _refuse(None if tuple(block_size) == WEIGHT_BLOCK else SPECIAL_KERNEL)
    return blocks(block_size=block_size, **arguments)


blocks_of_128.__wrapped__ = blocks  # type: ignore[attr-defined]  # which gives its parameters


def rows(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    pre_quant_output_dtype: torch.dtype | None = None,
    input_scale_ub: Tensor | None = None,
    cutlass_fp8_supported: bool = False,
    use_per_token_if_dynamic: bool = False,
    pad_output: bool | None = None,
    compressed_tensor_quant: bool = False,
) -> Tensor:
    """`weight` is `[K, N]`. SGLang ignores the bound too, and the last four pick its kernels."""
    _refuse(weight_obstacle(PER_ROW, len(weight)))
    weights = weight.T, as_rows(weight_scale)
    if input_scale is None and (pair := pair_of(input, PER_ROW, False)):
        return gemm(pair, weights, out_dtype=input.dtype, bias=bias)
    if input_scale is None or not is_fp8(input):
        return linear(input, *weights, bias, False, input_scale)
    tokens, dtype = (input.flatten(0, -2), as_rows(input_scale)), pre_quant_output_dtype
    out = gemm(tokens, weights, out_dtype=dtype, bias=bias)
    return out.view(*input.shape[:-1], weight.shape[1])


def experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_output: Any,
    moe_runner_config: Any,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    use_fp8_w8a8: bool = False,
    w1_scale: Any = None,
    w2_scale: Any = None,
    block_shape: list[int] | None = None,
    w2_block_shape: list[int] | None = None,
    a1_q: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    per_channel_quant: bool = False,
) -> Tensor:
    """With `a1_q`, the tokens are its first rows, and `hidden_states` may hold anything.

    Static scales for the activations go unused, since `moe` scales each token by itself.
    """
    config = moe_runner_config
    _refuse(experts_obstacle(config, w2, block_shape, w2_block_shape) if use_fp8_w8a8 else NOT_FP8)
    tokens: Any = hidden_states
    out = hidden_states if config.inplace else None
    if a1_q is not None:
        if a1_scale is None or not block_shape:
            raise UnsupportedError("a1_q without scales for its blocks")
        tokens = a1_q[: len(hidden_states)], a1_scale[: len(hidden_states)]
        out = torch.empty_like(hidden_states) if out is None else out
    gating: Any = gating_in(config)
    return moe(
        *(tokens, (w1, as_stack(w1_scale)), (w2, as_stack(w2_scale))),
        *scaled_routes(topk_output, config),
        out=out,
        activation=gating.activation,
        limit=gating.limit,
        gate_up_bias=b1,
        down_bias=b2,
        total_experts=config.num_experts,
    )


def scaled_routes(topk_output: Any, config: Any) -> tuple[Tensor, Tensor]:
    """The index and the weights of `moe`."""
    (weights, ids), factor = topk_output[:2], config.routed_scaling_factor
    return ids, weights if factor in (None, 1) else weights * factor


def gating_in(config: Any) -> Gating | None:
    """As the Triton runner reads these numbers, which is in another way for each activation."""
    name, alpha, bound = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    beta = getattr(config, "gemm1_beta", None)
    if config.is_gated == (name == "relu2"):
        return None
    if name == "silu" and alpha is not None:
        return gating_of("swiglu_oai", bound, alpha, 1.0 if beta is None else beta)
    if name == "situ":
        return gating_of(name, config.swiglu_limit, None, beta, (alpha or 4.0, bound))
    if name not in ("silu", "gelu_tanh", "relu2") or alpha or bound:
        return None
    return gating_of(name, config.swiglu_limit if name == "silu" else None, None, beta)


def has_alternating_rows(config: Any) -> bool:
    is_oai = config.activation == "silu" and config.gemm1_alpha is not None
    return is_oai and bool(config.gate_up_interleaved)


def config_obstacle(config: Any) -> str | None:
    if not gating_in(config):
        return f"the activation {config.activation}"
    name = unhandled_field(config, RUNNER_CONFIG)
    return name and f"experts with {name}"


def experts_obstacle(
    config: Any, down: Tensor, block: list[int] | None, down_block: list[int] | None
) -> str | None:
    if not is_fp8(down):
        return NOT_FP8
    if obstacle := config_obstacle(config):
        return obstacle
    if has_alternating_rows(config):
        return INTERLEAVED
    if down_block and tuple(down_block) != tuple(block or ()):
        return "experts whose two weights have different blocks"
    return weight_obstacle(block or PER_ROW, *down.shape[1:], experts=len(down))


def contiguous(lhs: Any, rhs: Any, out: Tensor, m_indices: Tensor) -> None:
    _refuse(_alignment_obstacle())
    contiguous_gemm(lhs, rhs, m_indices, out=out)


def _alignment_obstacle() -> str | None:
    """SGLang lays the rows out for an alignment, which it sets in DeepGEMM around the call."""
    ask = getattr(sys.modules.get("deep_gemm"), "get_mk_alignment_for_contiguous_layout", None)
    answer = ask() if ask else CONTIGUOUS_ROWS
    alignment = answer[0] if isinstance(answer, (tuple, list)) else answer
    return f"experts' rows aligned to {alignment}" if alignment % CONTIGUOUS_ROWS else None


def masked(
    lhs: Any, rhs: Any, out: Tensor, masked_m: Tensor, expected_m: int, max_block_n: int = 256
) -> None:
    """SGLang unpacks any result but None. It reads `max_block_n` only in overlap mode."""
    masked_gemm(lhs, rhs, masked_m, expected_m, out=out)
