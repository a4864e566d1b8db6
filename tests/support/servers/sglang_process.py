"""SGLang's loader and layers in this process, with the plug-in and with no engine."""

import os

import sglang.srt.managers.scheduler as scheduler  # as in the server, layers come before plug-ins
import torch
from sglang.srt import distributed, runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.model_loader import get_model
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from support.servers import sglang_trace
from support.servers.served_model import HIDDEN, release_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    from support.servers import sglang_on_the_cpu  # noqa: F401
_ran = []


def start(folder):
    """`folder` holds any checkpoint."""
    store = f"file://{folder}/store{os.getpid()}"
    os.environ.update(SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=store, SGLANG_HOST_IP="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    load_plugins(), sglang_trace.record(_ran.append)
    torch.compiler.set_stance("force_eager")  # its small functions would take long to compile
    settings = ServerArgs(
        model_path=str(folder),
        skip_tokenizer_init=True,
        device=DEVICE,
        attention_backend="triton" if DEVICE == "cuda" else "torch_native",
        enforce_shared_experts_fusion=True,  # which it does by itself with 256 experts
    )
    if release_of("sglang") < (1, 0):
        runtime_context.publish(settings, role="scheduler")
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel()
        bootstrap.initialize_dp_attention(settings, ModelConfig(str(folder)))
        scheduler.initialize_moe_config(settings)
    else:
        ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
        runtime_context.publish(settings, role="scheduler", ranks=ranks)
        bootstrap.init_parallel_runtime(server_args=settings, device=DEVICE, dist_port=0)
        scheduler.initialize_moe_config()


def load(folder):
    """The plug-in has not judged its layers yet."""
    config, device = ModelConfig(str(folder)), DeviceConfig(DEVICE)
    return get_model(model_config=config, load_config=LoadConfig(), device_config=device)


def rows(count):
    return torch.randn(count, HIDDEN, device=DEVICE).bfloat16()


def traced(function, *args, **kwargs):
    """Its result, and the letters of our operations that it ran."""
    _ran.clear()
    return function(*args, **kwargs), "".join(_ran)
