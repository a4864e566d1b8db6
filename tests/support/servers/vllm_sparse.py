"""Starts vLLM's engine on a model with an indexer, and writes its answers.

python -m support.servers.vllm_sparse CHECKPOINT ANSWERS CASE
The case "on" hides the real DeepGEMM.
"""

import json
import sys
from pathlib import Path

from dg_aot.compat import real_deep_gemm
from support.servers.sparse_model import PROMPTS
from support.servers.vllm_answers import answer, start

folder, path, case = sys.argv[1:]
if case == "on":
    sys.modules["deep_gemm"] = sys.modules["vllm.third_party.deep_gemm"] = None
llm = start(Path(folder), max_num_seqs=8, max_num_batched_tokens=4096)
answers = answer(llm, PROMPTS)
# What was decoded from the pages, once more as a prompt.
again = answer(llm, [tokens for tokens, _ in answers])
assert case != "on" or not real_deep_gemm.modules
Path(path).write_text(json.dumps({"first": answers, "again": again}))
