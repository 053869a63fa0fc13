"""One side of the `generate` suite: prints tokens/s of greedy generation at batch 1 and 8, prefill included.

python generation.py maxloom|transformers DTYPE [MAX_TARGET_LENGTH]
"""

import statistics
import sys
import timeit
from collections.abc import Callable

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M", 64
PROMPT = "The history of weaving begins with"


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


def rate(generate: Callable[[int], object], batch: int) -> float:
    """The first call, which may compile, does not count."""
    return batch * NEW_TOKENS / statistics.median(timeit.repeat(lambda: generate(batch), number=1, repeat=3)[1:])


if __name__ == "__main__":
    side = {"maxloom": maxloom, "transformers": transformers}[sys.argv[1]](*sys.argv[2:])
    print("rates", rate(side, 1), rate(side, 8))
