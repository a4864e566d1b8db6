"""A real vLLM engine in this process, on a machine with no network."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it compiles with nvcc
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
}


def start(folder: Path, **options: Any) -> Any:
    """With an empty cache of compiled graphs."""
    scratch = tempfile.mkdtemp(dir=folder)
    os.environ.update(OFFLINE, VLLM_CACHE_ROOT=scratch)
    from vllm import LLM
    from vllm.v1.executor import uniproc_executor

    # The default, a TCP store, looks host names up.
    uniproc_executor.get_distributed_init_method = lambda *_: f"file://{scratch}/store"
    # The second option lets engines share a GPU.
    options = {"kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.05} | options
    return LLM(str(folder), skip_tokenizer_init=True, enable_prefix_caching=False, **options)


def generate(llm: Any, prompts: list[list[int]], tokens: int, **options: Any) -> Any:
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
    )
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
