"""vLLM's loader in this process, with no engine. It needs no GPU."""

from importlib.util import find_spec
from unittest.mock import Mock

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

device = current_platform.device_type
# The engine's own needs, such as compiled operators for CPUs, are not those of its layers.
current_platform.check_and_update_config = lambda config: None
if device == "cpu":
    torch.accelerator.empty_cache = lambda: None
    torch.ops._C.silu_and_mul = None  # up to 0.30 it is looked up even where it is not called
torch.set_grad_enabled(False)


def config_for(folder, case, **options):
    """The cases `tp` and `ep` have two ranks, and `compiled` has vLLM's compiler."""
    compilation = {"custom_ops": ["all" if device == "cuda" else "none"]}
    if case == "compiled":
        compilation = {
            "mode": 3,
            "backend": "inductor",
            "cudagraph_mode": "NONE",
            "compile_sizes": [],
        }
        if device == "cpu":  # which lacks these passes
            compilation["pass_config"] = {"fuse_norm_quant": False, "fuse_act_quant": False}
    ranks = 2 if case in ("tp", "ep") else 1
    return EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=case != "compiled",
        tensor_parallel_size=ranks,
        enable_expert_parallel=case == "ep",
        distributed_executor_backend="mp" if ranks > 1 else None,
        compilation_config=compilation,
        **options,
    ).create_engine_config()


def load(config, rank, store):
    """The ranks meet at the file `store`."""
    ranks = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(ranks, rank, f"file://{store}", 0, "gloo")
            distributed.initialize_model_parallel(ranks)
            init_workspace_manager(torch.device(device))
        return get_model(vllm_config=config)


def summed(part):
    part = part.float().cpu()
    torch.distributed.all_reduce(part)
    return part


def reload(config, model, other):
    """As the engine does it, with no current config."""
    addresses = [weight.data_ptr() for weight in model.parameters()]
    if find_spec("vllm.v1.worker.gpu_model_runner"):  # up to 0.33
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        runner = Mock(get_model=lambda: model, vllm_config=config, **vars(config))
        GPUModelRunner.reload_weights(runner, weights_path=str(other))
    else:
        from vllm.model_executor.model_loader.reload.inplace import reload_weights

        reload_weights(config, model, None, str(other), True)
    assert addresses == [weight.data_ptr() for weight in model.parameters()]
