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
    kFp8Static128BlockSym,
    kFp8StaticChannelSym,
    kFp8StaticTensorSym,
)
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT

from dg_aot.compat.servers.startup import (
    NOT_FP8,
    OTHER_BLOCKS,
    SQUARE_BLOCKS,
    Census,
    as_stack,
    device_obstacle,
    is_fp8,
    weight_obstacle,
)
from dg_aot.compat.servers.vllm_linear import wants_pow2_scales
from dg_aot.formats import ACTIVATIONS, PER_ROW, SCALE_BLOCK, WEIGHT_BLOCK, Block
from dg_aot.ops.gemm.op import masked_gemm
from dg_aot.ops.moe.op import moe
from dg_aot.sizes import ceil_div

_Shapes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


def _yes(*unused: Any) -> bool:
    return True


def _block_of(holder: Any) -> tuple[int | None, ...]:
    return tuple(holder.block_shape or PER_ROW)


class _Experts(mk.FusedMoEExpertsModular):  # type: ignore[misc]
    op: str
    plain_backend: Any
    """The backend of vLLM's own that takes the same rows, and the weights as they are stored."""
    blocks: tuple[Block, ...] = (WEIGHT_BLOCK,)

    # `obstacle` answers for all of these.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_yes)
    _supports_activation = _supports_parallel_config = staticmethod(_yes)
    _supports_batch_invariance = staticmethod(_yes)

    def __new__(cls, moe_config: Any = None, quant_config: Any = None, **sizes: Any) -> Any:
        """vLLM 0.26 chooses as if all blocks were 128×128."""
        if quant_config and _block_of(quant_config) not in cls.blocks:
            theirs = oracle.backend_to_kernel_cls(cls.plain_backend)[0]
            return theirs(moe_config, quant_config, **sizes)
        return super().__new__(cls)

    def __init__(self, moe_config: Any, quant_config: Any, **sizes: Any) -> None:
        super().__init__(moe_config, quant_config, **sizes)
        self._pow2_scales = wants_pow2_scales(moe_config)

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (weight_key, activation_key) == (kFp8Static128BlockSym, kFp8Dynamic128Sym)

    @staticmethod
    def is_supported_config(cls: Any, moe_config: Any, *keys_and_format: Any) -> tuple[bool, Any]:
        if obstacle := cls.obstacle(moe_config):
            return False, obstacle
        supports = mk.FusedMoEExpertsModular.is_supported_config
        return supports(cls, moe_config, *keys_and_format)  # type: ignore[no-any-return]

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        activation, parallel = config.activation.value, config.moe_parallel_config
        is_shifted = config.swiglu_alpha not in (None, 1) or config.swiglu_beta
        if activation not in ACTIVATIONS or is_shifted:
            return f"the activation {activation}"
        if config.has_bias or config.is_lora_enabled:
            return "experts with a bias or LoRA"
        if parallel.use_fi_nvl_one_sided_kernels or parallel.use_fi_nvl_two_sided_kernels:
            return "FlashInfer's all-to-all"
        if rows_of(config) != cls.activation_format():
            return f"rows in the format {rows_of(config).name}"
        widths = config.hidden_dim, config.intermediate_size_per_partition
        obstacle = weight_obstacle(WEIGHT_BLOCK, *widths, experts=config.num_local_experts)
        return obstacle or device_obstacle(current_platform.device_type)


class DgAotExperts(_Experts):
    op, plain_backend = "moe", oracle.Fp8MoeBackend.TRITON
    blocks = (*SQUARE_BLOCKS, PER_ROW)

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        limit = quant_config.gemm1_clamp_limit or moe_config.swiglu_limit
        self._limit = float(limit) if limit and moe_config.activation.value == "silu" else None
        self._is_local = not moe_config.moe_parallel_config.use_all2all_kernels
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
        **unused: Any,
    ) -> None:
        result = moe(
            hidden_states if a1q_scale is None else (hidden_states, a1q_scale),
            (w1, as_stack(self.w1_scale)),
            (w2, as_stack(self.w2_scale)),
            topk_ids if expert_map is None else self._local_ids(topk_ids, expert_map, len(w1)),
            torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
            out=None if self._is_local else output,
            activation=activation.value,
            limit=self._limit,
            pow2_scales=self._pow2_scales,
        )
        if self._is_local:
            output.set_(result)  # type: ignore[call-overload]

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


class DgAotMaskedExperts(_Experts):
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
        if not (is_plain and is_whole and config.in_dtype == torch.bfloat16):
            return "masked rows need plain SiLU in BF16, on whole blocks"
        return super().obstacle(config)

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
        topk_ids: Tensor,
        global_num_experts: int,
        a1q_scale: Tensor,
        workspace13: Tensor,
        expert_tokens_meta: Any,
        **unused: Any,
    ) -> None:
        counts, shape = expert_tokens_meta.expert_num_tokens, hidden_states.shape[:2]
        # The ranks' batches are about equal.
        expected = max(1, ceil_div(topk_ids.numel() * self.num_dispatchers, global_num_experts))
        wide = workspace13.flatten()[: shape.numel() * w1.shape[1]].view(*shape, -1)
        masked_gemm((hidden_states, a1q_scale), (w1, self.w1_scale), counts, expected, out=wide)
        formats = DeepGemmQuantScaleFMT
        scales = formats.FLOAT32_CEIL_UE8M0 if self._pow2_scales else formats.FLOAT32
        gated = persistent_masked_m_silu_mul_quant(wide, counts, quant_scale_fmt=scales)
        masked_gemm(gated, (w2, self.w2_scale), counts, expected, out=output)


def rows_of(config: Any) -> Any:
    """The format in which the layer's all-to-all hands its rows over."""
    if hasattr(config, "activation_format"):  # from 0.34, which has more than our two
        return config.activation_format
    is_masked = config.moe_parallel_config.use_batched_activation_format
    return (DgAotMaskedExperts if is_masked else DgAotExperts).activation_format()


def experts_for(config: Any) -> type[_Experts]:
    is_masked = rows_of(config) == DgAotMaskedExperts.activation_format()
    return DgAotMaskedExperts if is_masked else DgAotExperts


def count_experts(census: Census, name: str, layer: Any) -> None:
    kernel = getattr(layer.quant_method, "moe_kernel", None)
    experts, config = kernel and kernel.fused_experts, layer.moe_config
    if isinstance(experts, _Experts):
        census.take_experts(layer.w13_weight, layer.w2_weight, _block_of(experts), experts.op)
    elif not is_fp8(getattr(layer, "w13_weight", None)):
        census.leave(name, NOT_FP8)
    elif not experts or _block_of(experts) not in experts_for(config).blocks:
        census.leave(name, OTHER_BLOCKS)
    else:
        obstacle = experts_for(config).obstacle(config)
        census.leave(name, obstacle or f"the settings ask for {type(experts).__name__}")
