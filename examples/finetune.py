"""Fine-tunes a model on a text in BF16 and in FP8, and plots both losses.

python examples/finetune.py TEXT [--model NAME] [--steps N] [--plot FILE]
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import dg_aot

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(model: Any, batches: torch.Tensor) -> list[float]:
    """The master weights are FP32, and autocast runs the rest in BF16."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
    for tokens in batches:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file, such as a book")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--plot", type=Path, default=Path("losses.svg"))
    options = parser.parse_args()
    text = options.text.read_text("utf-8-sig")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.length:
        parser.error(f"the text has {len(tokens)} tokens, but a sequence needs {options.length}")
    sequences = tokens.unfold(0, options.length, options.length)
    picks = torch.randperm(
        max(len(sequences), options.steps * options.batch), generator=torch.manual_seed(0)
    )
    picks = picks[: options.steps * options.batch].view(options.steps, -1) % len(sequences)

    figure, ends = Figure(layout="constrained"), []
    axes = figure.subplots()
    for label in "BF16", "FP8":
        model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        if label == "FP8":
            print(dg_aot.nn.convert(model, trainable=True))
        losses = train(model.to(DEVICE).train(), sequences[picks].to(DEVICE))
        axes.plot(losses, label=label, linewidth=0.8)
        ends.append(float(torch.tensor(losses[-20:]).mean()))
        print(f"{label}: loss {losses[0]:.4f} at first, and {ends[-1]:.4f} over the last 20 steps")
    axes.set(xlabel="step", ylabel="loss", title=options.model)
    axes.legend()
    figure.savefig(options.plot)
    print(f"loss ratio: {ends[1] / ends[0]:.4f}")


if __name__ == "__main__":
    main()
