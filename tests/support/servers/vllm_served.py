"""Starts vLLM's engine on a checkpoint, and writes its answers.

python -m support.servers.vllm_served CHECKPOINT ANSWERS CASE [OTHER_CHECKPOINT]
"""

import json
import sys
from pathlib import Path

import dg_aot
from support.servers.served_model import PROMPTS
from support.servers.vllm_answers import answer, start

folder, path, case, *other = sys.argv[1:]
options = {"max_model_len": 1024}
if "kv_lora_rank" not in (config := json.loads(Path(folder, "config.json").read_text())):
    is_v4 = config["model_type"] == "deepseek_v4"
    options |= {"kv_cache_dtype": "fp8"} if is_v4 else {"attention_backend": "FLASH_ATTN"}
if case in ("tp", "ep"):  # each rank is a process of the caller's, and they may share a GPU
    options |= {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
    options |= {"enable_expert_parallel": case == "ep", "disable_custom_all_reduce": True}
llm = start(
    Path(folder),
    enforce_eager=case in ("eager", "eager-off", "tp", "ep"),
    enable_sleep_mode=case == "sleep",
    max_num_seqs=32,
    max_num_batched_tokens=1024,
    **options,
)


def alone():
    return [answer(llm, [prompt])[0] for prompt in PROMPTS]


results = {"stats at start": dg_aot.stats(), "together": answer(llm, PROMPTS)}
if case != "eager-off":  # where DeepGEMM would compile for each prompt's length
    results["alone"] = alone()
results["stats"] = dg_aot.stats()
files = Path(sys.modules["vllm.envs"].VLLM_CACHE_ROOT).rglob("*")
graphs = b"".join(file.read_bytes() for file in files if file.is_file())
fused = b"gated_gemm", b"linear.default", b"rms_norm_quantize"
results["fused"] = all(b"dg_aot." + name in graphs for name in fused)
Path(path).write_text(json.dumps(results))
if case == "sleep":
    llm.sleep(1), llm.wake_up()
    results["woken"] = alone()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": other[0]})
    results["reloaded"] = alone()
    llm.sleep(2), llm.wake_up()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    results["restored"] = alone()
    Path(path).write_text(json.dumps(results))
