"""Runs a pretrained model in BF16 and in FP8, and prints their text, perplexity and speed.

python examples/generate.py [MODEL] [--tokens N]
"""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dg_aot

PROMPT = "Why is the sky blue?"
# Model-written, for this measurement.
TEXT = """\
A river begins as rain on high ground. Some of the water soaks into the soil, and the rest runs \
downhill in small streams that join one another. Near its source a river is narrow and fast, and \
it cuts a steep valley into the rock. Lower down the land is flatter, so the water slows and drops \
the sand and mud that it has carried. Over thousands of years these deposits build wide plains, \
which are among the best farmland in the world.

People have always settled beside rivers. The first cities grew where floods brought fresh soil \
every year, and where boats could carry grain, timber and stone more cheaply than any cart. Later, \
water wheels ground flour and drove the machines of the early factories. Today dams store water \
for dry summers and turn turbines that supply electricity to millions of homes.

These works have a cost. A dam stops fish from swimming upstream to lay their eggs, and it traps \
the mud that once renewed the fields below. Walls that protect one town from a flood can make the \
water rise higher in the next. For this reason many engineers now try to give rivers more room. \
They move the walls back, restore the marshes, and let the water spread out slowly after a storm.\
"""


@torch.inference_mode()
def report(label: str, model: Any, tokenizer: Any, new_tokens: int) -> float:
    text = tokenizer(TEXT, return_tensors="pt").input_ids.to(model.device)
    perplexity: float = model(text, labels=text).loss.exp().item()
    prompt = PROMPT
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": PROMPT}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    model.generate(**inputs, max_new_tokens=2, do_sample=False)  # tunes shapes outside the table
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
    answer = output[0, inputs.input_ids.shape[1] :].tolist()
    speed = len(answer) / (time.perf_counter() - start)
    print(f"{label}: perplexity {perplexity:.3f}, {speed:.1f} tokens/s on {model.device}")
    print(f"  {tokenizer.decode(answer, skip_special_tokens=True)!r}")
    return perplexity


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    before = report("BF16", model, tokenizer, options.tokens)
    print(dg_aot.nn.convert(model))
    after = report("FP8", model, tokenizer, options.tokens)
    print(f"perplexity ratio: {after / before:.4f}")


if __name__ == "__main__":
    main()
