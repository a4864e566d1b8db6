"""What our two kinds of experts for vLLM share: which layers they take."""

from __future__ import annotations

from typing import Any

from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)
from vllm.platforms import current_platform

from dg_aot.compat.servers import vllm_options
from dg_aot.compat.servers.rules import (
    INTERLEAVED,
    OTHER_BLOCKS,
    Gating,
    gating_of,
    weight_obstacle,
)
from dg_aot.compat.servers.startup import device_obstacle
from dg_aot.compat.servers.vllm_linear import wants_pow2_scales
from dg_aot.formats import PER_ROW, WEIGHT_BLOCK, Block

_ACTIVATIONS = {
    "silu": "silu", "gelu_tanh": "gelu_tanh", "swigluoai_uninterleave": "swiglu_oai",
    "situ": "situ", "relu2_no_mul": "relu2",
}  # fmt: skip


def _yes(*unused: Any) -> bool:
    return True


def block_of(holder: Any) -> tuple[int | None, ...]:
    return tuple(holder.block_shape or PER_ROW)


def gating_in(config: Any, quant: Any = None) -> Gating | None:
    """A quantisation method's numbers go ahead of the layer's."""
    name = config.activation.value
    if name == "swigluoai":  # whose kernel takes no numbers
        return gating_of("swiglu_oai", 7.0, 1.702, 1.0)
    own = config.swiglu_limit, config.swiglu_alpha, config.swiglu_beta
    first = (quant.gemm1_clamp_limit, quant.gemm1_alpha, quant.gemm1_beta) if quant else own
    limit, alpha, beta = (b if a is None else a for a, b in zip(first, own, strict=True))
    gate_cap, up_cap = (getattr(config, f"activation_situ_{x}beta", None) for x in ("", "linear_"))
    return gating_of(_ACTIVATIONS.get(name, ""), limit, alpha, beta, (gate_cap, up_cap))


class OurExperts(mk.FusedMoEExpertsModular):  # type: ignore[misc]
    op: str
    plain_backend: Any
    """The backend of vLLM's own that takes the same rows, and the weights as they are stored."""
    blocks: tuple[Block, ...] = (WEIGHT_BLOCK,)
    takes_alternating_rows = False
    post_gemm2_hook: Any = None
    """A model sets this after loading, to weight and sum its experts' rows by itself."""

    # `obstacle` answers for all of these.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_yes)
    _supports_activation = _supports_parallel_config = staticmethod(_yes)
    _supports_batch_invariance = _supports_expert_bias = staticmethod(_yes)

    def __new__(cls, moe_config: Any = None, quant_config: Any = None, **sizes: Any) -> Any:
        """vLLM chooses before it has a `quant_config`, and 0.26 as if blocks were 128×128."""
        if quant_config and cls.quant_obstacle(moe_config, quant_config):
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
        keys = filter(None, keys_and_format[:2])
        if obstacle := cls.obstacle(moe_config) or vllm_options.keys_obstacle(*keys):
            return False, obstacle
        supports = mk.FusedMoEExpertsModular.is_supported_config
        return supports(cls, moe_config, *keys_and_format)  # type: ignore[no-any-return]

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        if not gating_in(config):
            return f"the activation {config.activation.value}"
        if config.activation.value == "swigluoai" and not cls.takes_alternating_rows:
            return INTERLEAVED
        if obstacle := vllm_options.moe_obstacle(config):
            return obstacle
        if rows_of(config) != cls.activation_format():
            return f"rows in the format {rows_of(config).name}"
        widths = config.hidden_dim, config.intermediate_size_per_partition
        obstacle = weight_obstacle(WEIGHT_BLOCK, *widths, experts=config.num_local_experts)
        return obstacle or device_obstacle(current_platform.device_type)

    @classmethod
    def quant_obstacle(cls, config: Any, quant: Any) -> str | None:
        if block_of(quant) not in cls.blocks:
            return OTHER_BLOCKS
        if not gating_in(config, quant):
            return f"the activation {config.activation.value}"
        return vllm_options.moe_quant_obstacle(quant)


def rows_of(config: Any) -> Any:
    """The format in which the layer's all-to-all hands its rows over."""
    if hasattr(config, "activation_format"):  # from 0.34, which has more than our two
        return config.activation_format
    is_masked = config.moe_parallel_config.use_batched_activation_format
    formats = mk.FusedMoEActivationFormat
    return formats.BatchedExperts if is_masked else formats.Standard
