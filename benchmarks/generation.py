"""One side of the `generate` suite: times greedy generation at batch 1 and 8, prefill included.

python generation.py maxloom|transformers DTYPE ROUNDS [MAX_TARGET_LENGTH]
"""

import functools
import re
import sys
import time
import timeit
from collections.abc import Callable

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M", 64
PROMPT = "The history of weaving begins with"
BATCHES = (1, 8)
_SECONDS_TO_BE_SUSPENDED = 0.2  # Else the others' turns would fall into the next call's time.


def maxloom(dtype: str, length: str = "256") -> Callable[[int], object]:
    from MaxText import api

    model = api.load(f"hf://{MODEL}", dtype=dtype, max_target_length=int(length), jax_cache_dir="")
    shorter, whole = (model.generate(PROMPT, count) for count in (NEW_TOKENS - 1, NEW_TOKENS))
    if shorter == whole:
        sys.exit("The completion ends early, so the tokens would be miscounted.")
    return lambda batch: model.generate([PROMPT] * batch, NEW_TOKENS)


def transformers(dtype: str) -> Callable[[int], object]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    tokenizer, counts = (
        AutoTokenizer.from_pretrained(MODEL),
        {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS},
    )
    return lambda batch: model.generate(**tokenizer([PROMPT] * batch, return_tensors="pt"), do_sample=False, **counts)


def seconds(output: str, batch: int) -> list[float]:
    """Reads the time of each call at this batch from a side's output. The first, which may compile, does not count."""
    return [float(value) for value in re.findall(rf"batch {batch} in ([\d.]+) s", output)[1:]]


def main(name: str, dtype: str, rounds: str, *length: str) -> None:
    generate = {"maxloom": maxloom, "transformers": transformers}[name](dtype, *length)
    for turn, batch in enumerate(BATCHES * (1 + int(rounds))):
        time.sleep(_SECONDS_TO_BE_SUSPENDED)
        taken = timeit.timeit(functools.partial(generate, batch), number=1)
        print(f"completed step: {turn}, batch {batch} in {taken:.4f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
