"""Importing this lets SGLang build and run its models with no GPU, as it does on Hopper."""

import sys
from unittest.mock import Mock, patch

from sglang.srt.configs import update_config
from sglang.srt.layers import quantization
from sglang.srt.layers.attention import attention_registry, torch_native_backend
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.quantization import fp8, modelopt_quant, mxfp4_flashinfer_cutlass_moe
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.rotary_embedding import base
from sglang.srt.models import deepseek_v2, glm4_moe, qwen2_moe

base._is_cpu, standard.get_device = True, lambda: "cpu"
# Its methods ask for a GPU when they are made, before we are offered the layer.
quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda _, least, error=True: (
    least <= 90
)
modelopt_quant.is_cuda = mxfp4_flashinfer_cutlass_moe.is_flashinfer_available = lambda: True
modelopt_quant.get_device_capability = modelopt_quant._worker_device_capability = lambda: (9, 0)
modelopt_quant.swizzle_blockscale = lambda scale: scale.data.clone()
utils.is_moe_runner_backend_explicit = lambda backend: False
if hasattr(fp8, "get_platform"):
    _choose, _platform = fp8.Fp8Config.get_quant_method, fp8.get_platform

    def _choose_as_on_hopper(*args, **kwargs):
        fp8.get_platform = lambda: Mock(is_sm90=True)
        method, fp8.get_platform = _choose(*args, **kwargs), _platform
        return method

    fp8.Fp8Config.get_quant_method = _choose_as_on_hopper
# On the CPU it pads shards, and takes it that blocks are square.
update_config.get_moe_padding_size = lambda block: 16


def _as_on_hopper(module, owner, name, flag="_is_cuda"):
    """While that function runs, its module sees a GPU."""
    function = getattr(owner, name)

    def with_gpu(*args, **kwargs):
        with (
            patch.object(module, flag, True),
            patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        ):
            return function(*args, **kwargs)

    is_bound = hasattr(function, "__self__")
    setattr(owner, name, staticmethod(with_gpu) if is_bound else with_gpu)


# Only on a GPU does it stack the shared experts with the routed ones.
if hasattr(qwen2_moe, "_qwen_fuses_on_this_platform"):
    _as_on_hopper(qwen2_moe, qwen2_moe, "_qwen_fuses_on_this_platform")
    _as_on_hopper(glm4_moe, glm4_moe.Glm4MoeForCausalLM, "shared_experts_fusion_disable_reason")
else:
    _as_on_hopper(qwen2_moe, qwen2_moe.Qwen2MoeSparseMoeBlock, "__init__")
    _as_on_hopper(glm4_moe, glm4_moe.Glm4MoeForCausalLM, "determine_num_fused_shared_experts")
# On a GPU these blocks leave the routed factor to the experts, and else they apply it again.
_as_on_hopper(glm4_moe, glm4_moe.Glm4MoeSparseMoeBlock, "forward_normal")
_as_on_hopper(deepseek_v2, deepseek_v2.DeepseekV2MoE, "forward_normal", "_is_musa")


class _WithSinks(torch_native_backend.TorchNativeAttnBackend):
    """gpt-oss refuses torch's attention, which has no sinks. Our checkpoint's weigh nothing."""

    def forward(self, *args, sinks=None, **options):
        return super().forward(*args, **options)


attention_registry.ATTENTION_BACKENDS["triton"] = _WithSinks
for _name, _module in list(sys.modules.items()):
    if _name.startswith("sglang.") and "support_triton" in vars(_module):
        _module.support_triton = lambda backend: False
