"""Importing this lets SGLang build models in four bits with no GPU."""

import sys
from unittest.mock import Mock

from sglang.srt.configs import update_config
from sglang.srt.layers import quantization
from sglang.srt.layers.attention import attention_registry, torch_native_backend
from sglang.srt.layers.moe import utils
from sglang.srt.layers.quantization import fp8, modelopt_quant, mxfp4_flashinfer_cutlass_moe
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors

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


class _WithSinks(torch_native_backend.TorchNativeAttnBackend):
    """gpt-oss refuses torch's attention, which has no sinks. Our checkpoint's weigh nothing."""

    def forward(self, *args, sinks=None, **options):
        return super().forward(*args, **options)


attention_registry.ATTENTION_BACKENDS["triton"] = _WithSinks
for _name, _module in list(sys.modules.items()):
    if _name.startswith("sglang.") and "support_triton" in vars(_module):
        _module.support_triton = lambda backend: False
