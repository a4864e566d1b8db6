"""dg_aot as vLLM's experts: `moe` for a batch of tokens, and `masked_gemm` for masked rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import (
    persistent_masked_m_silu_mul_quant,
)
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8DynamicTensorSym,
    kFp8DynamicTokenSym,
    kFp8StaticChannelSym,
    kFp8StaticTensorSym,
)
from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT

from dg_aot.compat.servers import vllm_options
from dg_aot.compat.servers.options import parameters
from dg_aot.compat.servers.rules import SQUARE_BLOCKS
from dg_aot.compat.servers.startup import Census, as_stack, is_fp8
from dg_aot.compat.servers.vllm_experts_base import OurExperts, block_of, gating_in, rows_of
from dg_aot.errors import UnsupportedError
from dg_aot.formats import PER_ROW, SCALE_BLOCK
from dg_aot.ops.gemm.op import masked_gemm
from dg_aot.ops.moe.op import moe
from dg_aot.sizes import ceil_div

_Shapes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
_NOT_PLAIN = "masked rows need plain SiLU in BF16, on whole blocks and with no bias"


class DgAotExperts(OurExperts):
    op, plain_backend = "moe", oracle.Fp8MoeBackend.TRITON
    blocks = (*SQUARE_BLOCKS, PER_ROW)

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self.gating: Any = gating_in(moe_config, quant_config)
        self._is_local = not moe_config.moe_parallel_config.use_all2all_kernels
        # An all-to-all sends only the tokens that chose one of this rank's experts.
        self._total_experts = moe_config.num_experts if self._is_local else None
        self._known_map: Tensor | None = None
        self._first_expert: int | None = None

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        """Static scales go unused, since `moe` scales each token by itself."""
        if weight_key in (kFp8StaticChannelSym, kFp8StaticTensorSym):
            return activation_key in (
                kFp8DynamicTokenSym,
                kFp8DynamicTensorSym,
                kFp8StaticTensorSym,
                kFp8Dynamic128Sym,  # what vLLM calls compressed-tensors' dynamic scale for a tensor
            )
        if weight_key is None or activation_key != kFp8Dynamic128Sym:  # as for blocks of any size
            return False
        return is_fp8(weight_key) and tuple(weight_key.scale.group_shape) in SQUARE_BLOCKS

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        """An all-to-all sends FP8, which is half the bytes."""
        return self._is_local

    def finalize_weight_and_reduce_impl(self) -> Any:
        return _Handover() if self._is_local else TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *unused: Any) -> _Shapes:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        apply_router_weight_on_input: bool,
        *,
        global_num_experts: int = -1,
        a2_scale: Tensor | None = None,
        workspace13: Tensor | None = None,
        workspace2: Tensor | None = None,
        expert_tokens_meta: Any = None,
    ) -> None:
        """`moe` needs none of the last five: it counts, scales and allocates by itself."""
        tokens = (hidden_states,) if a1q_scale is None else (hidden_states, a1q_scale)
        ids = topk_ids if expert_map is None else self._local_ids(topk_ids, expert_map, len(w1))
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        out = None if self._is_local else output
        if self.post_gemm2_hook is None or not len(ids):
            result = self._moe(tokens, w1, w2, ids, weights, out)
        else:
            from vllm.model_executor.layers.fused_moe.moe_output import route_major_moe_output

            # The hook takes a row for each route, so each route runs as a token of its own.
            repeated = tuple(each.repeat_interleave(ids.shape[1], 0) for each in tokens)
            rows = output.new_empty(ids.numel(), output.shape[-1])
            ones = weights.new_ones(len(rows), 1)
            self._moe(repeated, w1, w2, ids.reshape(-1, 1), ones, rows)
            routes = route_major_moe_output(rows, weights, topk_ids, expert_map)
            result = self._run_post_gemm2_hook(routes, out)
        if self._is_local:
            output.set_(result)  # type: ignore[call-overload]

    def _moe(
        self, tokens: Any, w1: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, out: Any
    ) -> Tensor:
        stacks = (w1, as_stack(self.w1_scale)), (w2, as_stack(self.w2_scale))
        return self.mix(tokens if len(tokens) == 2 else tokens[0], *stacks, ids, weights, out)

    def mix(
        self, x: Any, gate_up: Any, down: Any, ids: Tensor, weights: Tensor, out: Any
    ) -> Tensor:
        """The stacks may end with a shared expert."""
        return moe(
            *(x, gate_up, down, ids, weights),
            out=out,
            activation=self.gating.activation,
            limit=self.gating.limit,
            pow2_scales=self._pow2_scales,
            gate_up_bias=self.w1_bias,
            down_bias=self.w2_bias,
            total_experts=self._total_experts and max(self._total_experts, len(down[0])),
        )

    def _local_ids(self, ids: Tensor, expert_map: Tensor, experts: int) -> Tensor:
        """`moe` skips those out of range, so for a run of experts one subtraction does."""
        if expert_map is not self._known_map:
            self._first_expert = None
            if not (ids.is_cuda and torch.cuda.is_current_stream_capturing()):
                self._known_map, self._first_expert = expert_map, _run_start(expert_map, experts)
        if self._first_expert is not None:
            return ids - self._first_expert if self._first_expert else ids
        inside = ids.clamp(0, len(expert_map) - 1)  # padding may have any other id
        return torch.where(ids == inside, expert_map[inside], -1)


def _run_start(expert_map: Tensor, experts: int) -> int | None:
    local = expert_map.tolist()
    first = local.index(0) if 0 in local else 0
    return first if local[first : first + experts] == list(range(experts)) else None


class _Handover(TopKWeightAndReduceNoOP):  # type: ignore[misc]
    """Saves the copy from vLLM's workspace into its result, since ours is not in the workspace."""

    def apply(self, output: Any, fused_expert_output: Tensor, **unused: Any) -> Any:
        return fused_expert_output if output is None else output.set_(fused_expert_output)


class DgAotMaskedExperts(OurExperts):
    """For the rows that DeepEP's low-latency mode and NIXL hand over."""

    op, plain_backend = "masked", oracle.Fp8MoeBackend.BATCHED_TRITON

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        """The activation is a kernel of vLLM's, which skips the masked rows."""
        is_plain = config.activation.value == "silu" and not config.swiglu_limit
        is_whole = not config.intermediate_size_per_partition % SCALE_BLOCK
        if not (is_plain and is_whole and config.in_dtype == torch.bfloat16) or config.has_bias:
            return _NOT_PLAIN
        return super().obstacle(config)

    @classmethod
    def quant_obstacle(cls, config: Any, quant: Any) -> str | None:
        if quant.gemm1_clamp_limit or quant.w1_bias is not None or quant.w2_bias is not None:
            return _NOT_PLAIN
        return super().quant_obstacle(config, quant)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, experts: int, local_experts: int, *unused: Any
    ) -> _Shapes:
        rows = local_experts, self.max_num_tokens * self.num_dispatchers
        return (*rows, N), (0,), (*rows, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        if self.post_gemm2_hook is not None:
            raise UnsupportedError(
                "this model sums its experts' rows by itself, which masked rows do not allow; "
                "use another all-to-all, such as deepep_high_throughput"
            )
        counts, shape = expert_tokens_meta.expert_num_tokens, hidden_states.shape[:2]
        # The ranks' batches are about equal.
        expected = max(1, ceil_div(topk_ids.numel() * self.num_dispatchers, global_num_experts))
        wide = workspace13.flatten()[: shape.numel() * w1.shape[1]].view(*shape, -1)
        masked_gemm((hidden_states, a1q_scale), (w1, self.w1_scale), counts, expected, out=wide)
        formats = DeepGemmQuantScaleFMT
        scales = formats.FLOAT32_CEIL_UE8M0 if self._pow2_scales else formats.FLOAT32
        gated = persistent_masked_m_silu_mul_quant(wide, counts, quant_scale_fmt=scales)
        # A small batch may come in fewer rows than the result has room for.
        masked_gemm(gated, (w2, self.w2_scale), counts, expected, out=output[:, : shape[1]])


def experts_for(config: Any) -> type[OurExperts]:
    is_masked = rows_of(config) == DgAotMaskedExperts.activation_format()
    return DgAotMaskedExperts if is_masked else DgAotExperts


def require_known_calls() -> None:
    """No layer can be handed back at its first call, so what a call may hold is checked ahead."""
    theirs = *parameters(mk.FusedMoEExpertsModular.apply), *mk.ExpertTokensMetadata.__annotations__
    if new := set(theirs) - set(parameters(DgAotExperts.apply)) - vllm_options.TOKENS_META:
        raise UnsupportedError(f"vLLM gives experts a new {min(new)}; upgrade dg_aot")


def count_experts(census: Census, name: str, layer: Any) -> None:
    if census.count_unless_fp8(name, layer, getattr(layer, "w13_weight", None)):
        return
    kernel = getattr(layer.quant_method, "moe_kernel", None)
    experts, config = kernel and kernel.fused_experts, layer.moe_config
    if isinstance(experts, OurExperts):
        census.take_experts(layer.w13_weight, layer.w2_weight, block_of(experts), experts.op)
    elif not experts:
        census.leave(name, f"{type(layer.quant_method).__name__} has no kernel to replace")
    elif config.moe_backend != "auto":
        census.leave(name, f"the settings ask for {config.moe_backend}")
    else:
        ours = experts_for(config)
        obstacle = ours.obstacle(config) or ours.quant_obstacle(config, experts.quant_config)
        census.leave(name, obstacle or f"vLLM picks {type(experts).__name__}")
