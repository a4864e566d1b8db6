"""Starts SGLang's engine on a checkpoint, and writes its answers.

python -m support.servers.sglang_served CHECKPOINT ANSWERS CASE [OTHER_CHECKPOINT | LORA_TARGETS]
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

from support.servers import sglang_trace
from support.servers.served_model import NEW_TOKENS, PROMPTS, release_of

LORA = {"enable_lora": True, "max_lora_rank": 8, "lora_backend": "torch_native"}
GRAPHS = {
    "compiled": {"enable_torch_compile": True, "disable_prefill_cuda_graph": True},
    "piecewise": {"cuda_graph_backend_prefill": "tc_piecewise", "cuda_graph_max_bs_prefill": 64},
    "breakable": {"cuda_graph_backend_prefill": "breakable", "cuda_graph_max_bs_prefill": 64},
}
on_gpu = torch.cuda.is_available()
if not on_gpu:  # SGLang's own CPU mode needs compiled kernels, but its plain torch code does not
    from support.servers import sglang_on_the_cpu  # noqa: F401
if trace := os.environ.get("TRACE_FOLDER"):  # this also runs in each spawned process
    _file = os.open(f"{trace}/{os.getpid()}.trace", os.O_WRONLY | os.O_CREAT)
    sglang_trace.record(lambda letter: os.write(_file, letter.encode()))


def runner_for(folder):
    """On the CPU, it names the runners that SGLang picks by itself on Hopper."""
    name = Path(folder).name
    if release_of("sglang") < (1, 0):
        return "deep_gemm" if name == "gpt-oss" else "auto"  # as the docs say
    picks = {} if on_gpu else {"gpt-oss": "marlin", "fp4-experts": "flashinfer_mxfp4"}
    return picks.get(name, "auto")


def main(folder, path, case, other=None):
    # The default, a TCP store, looks host names up.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{path}.store"
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(HF_HUB_OFFLINE="1", TVM_FFI_DISABLE_TORCH_C_DLPACK="1")
    from sglang import Engine

    engine = Engine(
        model_path=folder,
        skip_tokenizer_init=True,
        log_level="info",
        device="cuda" if on_gpu else "cpu",
        attention_backend="triton" if on_gpu or "gpt-oss" in folder else "torch_native",
        moe_runner_backend=runner_for(folder),
        sampling_backend="pytorch",
        grammar_backend="none",
        tp_size=2 if case in ("tp", "ep") else 1,
        ep_size=2 if case == "ep" else 1,
        max_total_tokens=8192,
        max_running_requests=4,
        disable_radix_cache=True,
        disable_overlap_schedule=case == "sleep",  # it refuses to sleep while a batch is in flight
        **GRAPHS.get(case, {"disable_prefill_cuda_graph": True}),
        enforce_shared_experts_fusion=folder.endswith("deepseek_v3"),  # as with 256 experts
        enable_deterministic_inference=case == "invariant",
        enable_memory_saver=on_gpu and case == "sleep",
        enable_weights_cpu_backup=case == "sleep",
        **LORA | {"lora_target_modules": other.split(",")} if case == "lora" else {},
    )
    if case == "lora":  # its kernels for adapters need a GPU
        Path(path).write_text("{}")
        return engine.shutdown()

    def answer(prompts):
        """The tokens, and the log-probabilities of all but the first."""
        sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        answers = []
        for result in engine.generate(
            None, sampling, prompts, return_logprob=True, logprob_start_len=0
        ):
            about = result["meta_info"]
            chances, tokens, _ = zip(
                *about["input_token_logprobs"], *about["output_token_logprobs"], strict=True
            )
            answers.append((tokens, chances[1:]))
        return answers

    def alone():
        return [answer([prompt])[0] for prompt in PROMPTS]

    def wait_until_idle():
        """A request is answered before it leaves the batch. An update just then stops SGLang."""
        deadline = time.monotonic() + 60
        while not engine.flush_cache().success:
            assert time.monotonic() < deadline

    results = {"together": answer(PROMPTS), "alone": alone()}
    Path(path).write_text(json.dumps(results))
    if case == "sleep":
        if on_gpu:
            wait_until_idle()
            engine.release_memory_occupation(), engine.resume_memory_occupation()
        results["woken"] = alone()
        for name, checkpoint in ("reloaded", other), ("restored", folder):
            wait_until_idle()
            assert engine.update_weights_from_disk(checkpoint)[0]
            results[name] = alone()
        Path(path).write_text(json.dumps(results))
    engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
