"""Checks of the plug-in's choices against vLLM's own types, for vllm_layers.py."""

import copy
import dataclasses
import pickle
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.model_executor.model_loader import BaseModelLoader, tensorizer_loader

import dg_aot
from dg_aot.compat.servers import vllm_linear, vllm_loading, vllm_options
from dg_aot.compat.servers.vllm_experts import DgAotExperts, DgAotMaskedExperts
from dg_aot.compat.servers.vllm_linear import DgAotLinearKernel
from dg_aot.compat.servers.vllm_rows import DgAotRowKernel
from support.servers.served_model import assert_near


def changed(holder, path, value):
    holder, (name, *rest) = copy.copy(holder), path
    value = changed(getattr(holder, name), rest, value) if rest else value
    object.__setattr__(holder, name, value)
    return holder


def assert_others_are_refused(is_taken, root, parts):
    """`parts` has the handled fields of `root`, and of the configs inside it."""
    assert is_taken(root)
    for path, handled in parts.items():
        holder = root
        for name in path:
            holder = getattr(holder, name)
        for name in {field.name for field in dataclasses.fields(holder)} - handled:
            assert not is_taken(changed(root, (*path, name), True)), name


def check_fields(kernel, experts):
    parts = {(): vllm_options.LINEAR}
    for key in "weight_quant_key", "activation_quant_key":
        parts |= {(key,): vllm_options.QUANT_KEY, (key, "scale"): vllm_options.SCALE}
    assert_others_are_refused(lambda it: kernel.can_implement(it)[0], kernel.config, parts)
    for change in ("symmetric", False), ("dtype", torch.float8_e5m2):
        other = changed(kernel.config, ("weight_quant_key", change[0]), change[1])
        assert not kernel.can_implement(other)[0]

    config, quant = experts.moe_config, experts.quant_config
    parts = {(): vllm_options.MOE, ("moe_parallel_config",): vllm_options.PARALLEL}
    assert_others_are_refused(lambda it: not DgAotExperts.obstacle(it), config, parts)
    parts = {(name,): vllm_options.MOE_OPERAND for name in ("_a1", "_a2", "_w1", "_w2")}
    parts[()] = vllm_options.MOE_QUANT
    assert_others_are_refused(lambda it: not DgAotExperts.quant_obstacle(config, it), quant, parts)
    for name in "gemm1_alpha", "gemm1_beta":
        assert type(DgAotExperts(config, changed(quant, [name], 1.7))).__name__ == "TritonExperts"
    assert DgAotMaskedExperts.quant_obstacle(config, changed(quant, ["gemm1_clamp_limit"], 7))
    # A model may set these on the experts. Ours read neither of the first two, as most of vLLM's.
    known = {"consumes_expert_mask", "kept_constants", "post_gemm2_hook"}
    assert set(vars(mk.FusedMoEExperts).get("__annotations__", ())) <= known


def check_scale_formats(config, layer):
    def kernel():
        with patch.object(type(vllm_linear.current_platform), "is_cuda", lambda _: True):
            return DgAotLinearKernel(copy.copy(layer.quant_method.fp8_linear.config))

    ours = kernel()
    key, x = ours.input_quant_key(), torch.randn(5, layer.weight.shape[1]).bfloat16()
    layer.weight_scale_inv.data = layer.weight_scale_inv.data.to(torch.float8_e8m0fnu)
    ours.process_weights_after_loading(layer)
    assert key and ours.input_quant_key() == key
    weights = layer.weight, layer.weight_scale_inv
    expected = dg_aot.gemm(dg_aot.quantize(x, pow2_scales=True), weights)
    assert torch.equal(ours.apply_weights(layer, x), expected)
    text = SimpleNamespace(quantization_config={"scale_fmt": "ue8m0"})
    for change in (
        patch.object(config.model_config, "hf_text_config", text),
        patch.object(config.quant_config, "is_scale_e8m0", True, create=True),
    ):
        with change:
            ours = kernel()
        assert ours.input_quant_key() is None
        assert torch.equal(ours.apply_weights(layer, x), expected)


def check_a_scale_for_the_tensor(block_config):
    """In batch-invariant mode, `Fp8LinearMethod` widens the weight for a kernel that it doubts."""
    config = dataclasses.replace(block_config, weight_quant_key=keys.kFp8StaticTensorSym)
    data, scale = dg_aot.quantize(torch.randn(config.weight_shape), (None, None))
    x, names = torch.randn(5, data.shape[1]).bfloat16(), ["weight", "weight_scale", "none", "none"]
    config.activation_quant_key = keys.kFp8DynamicTokenSym
    method = SimpleNamespace(block_quant=False, fp8_linear=DgAotRowKernel(config, names))
    with patch.object(DgAotRowKernel, "apply_scaled_mm", wraps=method.fp8_linear.apply_scaled_mm):
        out = Fp8LinearMethod.apply(method, SimpleNamespace(weight=data.T, weight_scale=scale), x)
        DgAotRowKernel.apply_scaled_mm.assert_called_once()
    assert_near(out, x.double() @ (data.double() * scale).T)
    config.activation_quant_key = keys.kFp8DynamicTensorSym
    assert DgAotRowKernel.can_implement(config)[0] != envs.VLLM_BATCH_INVARIANT


def check_loaders(config, layer):
    """test_vllm.py looks for the line of this model of one layer."""
    model = torch.nn.Sequential(layer)

    class Later(BaseModelLoader):
        def load_model(self, vllm_config):
            return model

    assert Later.load_model(None, config) is model
    assert tensorizer_loader.TensorizerLoader.load_model.__code__ is Later.load_model.__code__
    if protocol := vllm_loading._protocol:
        make = protocol.WeightCacheKey.from_model_config
        has_more = "cache_config" in make.__wrapped__.__code__.co_varnames
        more = {"cache_config": config.cache_config} if has_more else {}
        theirs = make.__wrapped__(protocol.WeightCacheKey, config.model_config, 1, 0, **more)
        assert make(config.model_config, 1, 0, **more).mismatched_fields(theirs)
        assert pickle.loads(pickle.dumps(vllm_loading._daemon._run_daemon)).__name__ == "run_daemon"


def check_all(config, linear, experts):
    kernel = linear.quant_method.fp8_linear
    check_fields(kernel, experts.quant_method.moe_kernel.fused_experts)
    check_scale_formats(config, linear)
    check_a_scale_for_the_tensor(kernel.config)
    check_loaders(config, linear)
