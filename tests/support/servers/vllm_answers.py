"""What the scripts that start vLLM's engine share."""

import sys

from support import PROJECT
from support.servers import vllm_older_torch  # noqa: F401
from support.servers.served_model import NEW_TOKENS

sys.path.append(str(PROJECT / "benchmarks"))
from vllm_engine import generate, start  # noqa: F401


def answer(llm, prompts):
    """The tokens, and the log-probabilities of all but the first."""
    answers = []
    for result in generate(llm, prompts, NEW_TOKENS, logprobs=0, prompt_logprobs=0):
        (new,) = result.outputs
        tokens, chances = (
            [*result.prompt_token_ids, *new.token_ids],
            result.prompt_logprobs[1:] + list(new.logprobs),
        )
        answers.append((tokens, [c[t].logprob for t, c in zip(tokens[1:], chances, strict=True)]))
    return answers
