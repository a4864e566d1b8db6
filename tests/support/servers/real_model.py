"""SmolLM2-135M with its real weights. As a program, it writes the model's loss in vLLM.

python -m support.servers.real_model CHECKPOINT ANSWER CASE
"""

import json
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.servers.packed_model import compressed

NAME, GROUP, LENGTH, PROMPTS = "HuggingFaceTB/SmolLM2-135M", 32, 512, 64


def downloaded():
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(path := try_to_load_from_cache(NAME, "model.safetensors"), str):
        pytest.skip(f"needs `hf download {NAME}`")
    return Path(path).parent


def write_int4(source, folder):
    """Each weight is rounded to the nearest."""
    state = load_file(source / "model.safetensors")
    for name in [name for name in state if name.endswith("_proj.weight")]:
        weight = state.pop(name)
        groups = weight.float().unflatten(1, (-1, GROUP))
        scale = (groups.abs().amax(2, keepdim=True) / 7.5).to(weight.dtype)
        codes = ((groups / scale).nan_to_num().round().clamp(-8, 7) + 8).flatten(1).byte()
        state[f"{name}_packed"] = (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.int32)
        state[f"{name}_scale"], state[f"{name}_shape"] = scale[..., 0], torch.tensor(weight.shape)
    folder.mkdir()
    save_file(state, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = compressed({"Linear": "int4"})
    (folder / "config.json").write_text(json.dumps(config))


def main(folder, path, case):
    from tokenizers import Tokenizer

    from support.servers.served_model import NEW_TOKENS
    from support.servers.vllm_answers import answer, start

    text = "\n".join(topics.values())  # Python's own manual
    ids = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
    prompts = torch.tensor(ids[: PROMPTS * LENGTH]).view(PROMPTS, LENGTH).tolist()
    llm = start(Path(folder), max_model_len=1024, max_num_batched_tokens=1024, enforce_eager=True)
    answers = answer(llm, prompts)
    loss = -statistics.fmean(p for _, chances in answers for p in chances[:-NEW_TOKENS])
    Path(path).write_text(json.dumps(loss))


if __name__ == "__main__":
    main(*sys.argv[1:])
