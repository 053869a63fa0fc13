"""Generates text from weights that change between evaluations, with programs that are compiled once."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax

from MaxText.evaluation.progress import EvalProgress
from MaxText.inference.cache import CacheFormat
from MaxText.inference.engine import Engine, Generation
from MaxText.inference.runner import Runner
from MaxText.inference.sampling import Sampler
from MaxText.inference.text import StopTokens, TextStream
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.tokenizer import Tokenizer

_ROUNDS = 4  # Prompts for each slot between two chances to stop. With more, fewer slots stand empty.


class Prompt(NamedTuple):
    """A text to continue, and how."""

    tokens: list[int]
    max_new_tokens: int
    sampler: Sampler = Sampler()
    stops: Sequence[str] = ()


@dataclasses.dataclass
class Writer:
    """Completes prompts on the model's mesh. Every host must ask the same."""

    model: Transformer
    tokenizer: Tokenizer
    stop_tokens: StopTokens
    cache_format: CacheFormat
    slots: int

    def __post_init__(self) -> None:
        self._runner = Runner(self.model)

    def __call__(self, params: Tree, prompts: Sequence[Prompt], progress: EvalProgress, title: str) -> list[str]:
        streams = [
            TextStream(self.tokenizer, prompt.tokens, prompt.stops, stop_tokens=self.stop_tokens) for prompt in prompts
        ]
        generations = [
            Generation(prompt.tokens, prompt.max_new_tokens, prompt.sampler, on_token=stream.add)
            for prompt, stream in zip(prompts, streams, strict=True)
        ]
        generations.sort(key=lambda generation: len(generation.prompt))  # The longest sets the cost of each token.
        self._runner.load(jax.tree.map(lambda leaf: leaf, params))  # It empties the tree that it gets.
        try:
            engine = Engine(self._runner, self.cache_format, min(self.slots, len(prompts)))
            starts = range(0, len(generations), _ROUNDS * self.slots)
            for start in progress(starts, title, len(starts)):
                engine.run(generations[start : start + _ROUNDS * self.slots])
        finally:
            self._runner.unload()  # Training needs the memory back.
        return [stream.close() for stream in streams]
