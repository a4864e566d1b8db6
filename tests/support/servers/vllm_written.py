"""Loads checkpoints that dg_aot wrote with vLLM's own loader, and runs each layer on the CPU.

python -m support.servers.vllm_written FLOAT_CHECKPOINT CHECKPOINT...

The layers are held against those that the same loader makes of the float checkpoint.
"""

import sys

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import base_loader, get_model
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from support import FP8, error

current_platform.check_and_update_config = lambda config: None
torch.accelerator.empty_cache = lambda: None
torch.ops._C.silu_and_mul = None
# The CPU has no sparse attention. No attention runs here, so the dense one holds its place.
dense_init = MLAAttention.__init__
MLAAttention.__init__ = lambda *given, **named: dense_init(*given, **named | {"use_sparse": False})


def loaded(folder):
    options = {"compilation_config": {"custom_ops": ["none"]}, "max_model_len": 128}
    config = EngineArgs(folder, skip_tokenizer_init=True, enforce_eager=True, **options)
    with set_current_vllm_config(config := config.create_engine_config()):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{folder}.ranks", 0, "gloo")
            distributed.initialize_model_parallel(1)
            init_workspace_manager(torch.device("cpu"))
        return dict(get_model(vllm_config=config).named_modules())


def is_matrix(module):
    return isinstance(module, LinearBase) or hasattr(module, "w2_weight")


def prepare_only_fp8(model, *_):
    """The float layers' own kernels for CPUs are compiled, and would repack the weights."""
    for module in filter(is_matrix, model.modules()):
        if any(each.dtype == FP8 for each in module.parameters()):
            module.quant_method.process_weights_after_loading(module)


def error_of(layer, exact):
    if isinstance(layer, LinearBase):
        x = torch.randn(5, exact.weight.shape[1], dtype=torch.bfloat16)
        return error(layer.quant_method.apply(layer, x), x @ exact.weight.T)
    x = torch.randn(5, exact.w2_weight.shape[1], dtype=torch.bfloat16)
    gate, up = (x @ exact.w13_weight[1].T).chunk(2, -1)
    routing = torch.ones(5, 1), torch.ones(5, 1, dtype=torch.int32)
    result = layer.quant_method.apply(layer, x, *routing, None, None)
    return error(result, (torch.nn.functional.silu(gate) * up) @ exact.w2_weight[1].T)


torch.set_grad_enabled(False)
base_loader.process_weights_after_loading = prepare_only_fp8
floats = loaded(sys.argv[1])
for folder in sys.argv[2:]:
    count = 0
    for name, layer in loaded(folder).items():
        own, exact = dict(layer.named_parameters(recurse=False)), floats.get(name)
        if any(each.dtype == FP8 for each in own.values()):
            assert (found := error_of(layer, exact)) < 0.1, (folder, name, found)
            count += 1
            continue
        for key in own.keys() & dict(exact.named_parameters(recurse=False)).keys():
            assert error(own[key], getattr(exact, key)) < 0.05 or not own[key].any(), (name, key)
    print(f"{folder}: {count} FP8 layers are right")
