"""Drives vLLM's own plug-in loader, block-FP8 linear layer and DeepGEMM wrappers, on the CPU."""

import tempfile
from types import SimpleNamespace

import torch
from support import assert_close, operand, product, weight
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils import deep_gemm

import dg_aot

load_general_plugins()
assert envs.compile_factors()["DG_AOT_PLUGIN"]

# The engine's own needs, such as Triton for CPUs, are not those of one layer.
current_platform.check_and_update_config = lambda config: None
config = VllmConfig()
with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
    init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
    initialize_model_parallel()
    config.model_config = SimpleNamespace(dtype=torch.bfloat16)
    torch.set_default_dtype(torch.bfloat16)
    layer = ReplicatedLinear(256, 576, quant_config=Fp8Config(True, weight_block_size=[128, 128]))
    b, x = weight(576, 256), torch.randn(3, 5, 256)
    layer.weight.data.copy_(b.data)
    layer.weight_scale_inv.data.copy_(b.scale)
    layer.bias.data.normal_()
    layer.quant_method.process_weights_after_loading(layer)
    assert type(layer.quant_method.fp8_linear).__name__ == "DgAotLinearKernel"
    assert_close(layer(x)[0], product(dg_aot.quantize(x), b) + layer.bias)

current_platform.support_deep_gemm = lambda: True
deep_gemm.is_deep_gemm_supported.cache_clear()
assert deep_gemm.is_deep_gemm_supported()
a, b, out = operand(2, 128, 256), weight(2, 64, 256), torch.zeros(2, 128, 64)
alignment = deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(9, 2)
with deep_gemm.mk_alignment_scope(alignment):
    rows, ends = tuple(t.flatten(0, 1) for t in a), torch.tensor([100, 256])
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
        rows, b, out.view(256, 64), ends, use_psum_layout=True
    )
assert_close(out[:, :100], product(a, b)[:, :100])
deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, out.zero_(), torch.tensor([128, 128]), 64)
assert_close(out, product(a, b))
print("served")
