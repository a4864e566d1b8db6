"""Each of vLLM's gates, with biases, in FP8 and in MXFP4, for vllm_packed.py."""

import dataclasses
from unittest.mock import patch

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import layer as factories
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config

from dg_aot.compat.servers.held import obstacle_of
from dg_aot.compat.servers.vllm_experts import DgAotExperts
from support.servers import gate_cases
from support.servers.packed_model import compressed
from support.servers.served_model import EXPERTS, HIDDEN, TOP_K
from support.servers.vllm_process import device

_OAI = {"activation": "swigluoai_uninterleave", "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
GATES = [
    ("silu", 2.0, {"swiglu_limit": 2.0}),
    ("gelu_tanh", None, {"activation": "gelu_tanh"}),
    ("swiglu_oai", 5.0, _OAI | {"swiglu_limit": 5.0}),
]
if "activation_situ_beta" in {field.name for field in dataclasses.fields(FusedMoEConfig)}:
    caps = {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    GATES.append(("situ", None, {"activation": "situ", **caps}))
if hasattr(FusedMoEConfig, "w13_num_shards"):  # before that, these methods always make a gate
    GATES.append(
        ("relu2", None, {"activation": "relu2_no_mul", "ckpt_names": ("up", "down", None)})
    )
FORMATS = {"fp8": Fp8Config(True, "dynamic", weight_block_size=[128, 128]), "mxfp4": Mxfp4Config()}
_settings = compressed({"Linear": "int4"})
_settings["config_groups"]["group_0"]["weights"]["symmetric"] = False
FORMATS["int4 with zero points"] = CompressedTensorsConfig.from_config(_settings)


def experts(config, format, **options):
    build = getattr(factories, "FusedMoEFactory", None) or factories.FusedMoE
    name = f"model.layers.{len(config.compilation_config.static_forward_context)}.more"
    with set_current_vllm_config(config), torch.device(device):
        return build(
            *(EXPERTS, TOP_K, HIDDEN, gate_cases.INNER),
            params_dtype=torch.bfloat16,
            quant_config=FORMATS[format],
            prefix=name,
            has_bias=True,
            **options,
        ).routed_experts


def check(config, format, activation, limit, options):
    layer = experts(config, format, **options)
    exact, method = gate_cases.fill(layer, format, activation), layer.quant_method
    with set_current_vllm_config(config):
        method.process_weights_after_loading(layer)
    assert isinstance(method.moe_kernel.fused_experts, DgAotExperts), (format, activation)

    def run(x, ids, weights):
        return method.apply(layer, x, weights, ids, None, None)

    gate_cases.assert_right(run, exact, activation, limit, device, format)


def check_all(config):
    for format in "fp8", "mxfp4":
        for gate in GATES:
            check(config, format, *gate)
    other = experts(config, "mxfp4", **_OAI | {"swiglu_limit": 5.0, "swiglu_alpha": 1.5})
    assert obstacle_of(other) == "the activation swigluoai_uninterleave"
    assert obstacle_of(experts(config, "int4 with zero points")) == "INT4 with zero points"
    with patch.object(config.load_config, "load_format", "sharded_state"):
        assert obstacle_of(experts(config, "mxfp4")) == "the load format sharded_state"
    with patch.object(config.offload_config.uva, "cpu_offload_gb", 1):
        assert obstacle_of(experts(config, "mxfp4")) == "weights that are offloaded"
    config.kernel_config.moe_backend = "marlin"
    assert obstacle_of(experts(config, "mxfp4")) == "the settings ask for marlin"
    print("The gates are right.")
