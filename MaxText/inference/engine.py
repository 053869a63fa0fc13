"""Generates many sequences at once. One may join whenever a slot is free, and no slot affects another."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from MaxText.inference.cache import CacheFormat, empty_cache
from MaxText.inference.runner import LogProbs, Prefill, Runner
from MaxText.inference.sampling import LogitBias, Sampler

_SHORTEST_PROMPT = 16
_SHORTEST_CACHE = 128

_empty_cache = jax.jit(empty_cache, static_argnums=(0, 1, 2))
_resized = jax.jit(lambda cache, length: cache.resized(length), static_argnums=1)
_with_prompt = jax.jit(lambda cache, *prompt: cache.with_prompt(*prompt), donate_argnums=0)


@dataclasses.dataclass(eq=False)
class Generation:
    """One sequence to generate: what is asked for, and what the engine has made so far."""

    prompt: list[int]
    max_new_tokens: int
    sampler: Sampler = Sampler()
    on_token: Callable[[int], bool] = lambda token: False  # Gets each new token, and returns whether to stop.
    wants_logprobs: bool = False
    wants_prompt_logprobs: bool = False
    logit_bias: LogitBias | None = None

    tokens: list[int] = dataclasses.field(default_factory=list)
    # One for each token that they are wanted for: the prompt's but the first, and then the new ones.
    logprobs: list[LogProbs] = dataclasses.field(default_factory=list)
    finish_reason: str = ""  # stop, length, cancelled or error. Empty while the sequence runs.

    @property
    def position(self) -> int:
        """The position of the token that is fed next."""
        return len(self.prompt) + len(self.tokens) - 1

    def add(self, token: int) -> None:
        """Appends a new token, and finishes if it is the last."""
        self.tokens.append(token)
        should_stop = self.on_token(token)
        if should_stop:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_new_tokens:
            self.finish_reason = "length"


def bucket(length: int, shortest: int) -> int:
    """Returns the length rounded up to a power of two, so that a few compiled programs serve all lengths."""
    return max(shortest, 1 << (length - 1).bit_length())


class Engine:
    """Runs up to `slots` generations together, one token each for every `step`.

    The cache grows and shrinks with the longest sequence, so a token costs only what is in use.
    """

    def __init__(self, runner: Runner, format: CacheFormat, slots: int) -> None:
        self._runner = runner
        self._slots: list[Generation | None] = [None] * slots
        self._caches = [_empty_cache(block.mixer, format, slots) for block in runner.model.spec.blocks]
        self._cache_length = 0
        self._rope_switch = runner.model.spec.rope_switch
        self.prefill: Callable[[np.ndarray, int], Prefill] = runner.prefill  # `SavedPrompts` may take its place.

    @property
    def running(self) -> list[Generation]:
        return [generation for generation in self._slots if generation and not generation.finish_reason]

    @property
    def has_room(self) -> bool:
        return len(self.running) < len(self._slots)

    @property
    def cache_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self._caches))

    def run(self, generations: Iterable[Generation]) -> None:
        """Returns when all the generations have finished."""
        waiting = collections.deque(generations)
        while waiting or self.running:
            while waiting and self.has_room:
                self.admit(waiting.popleft())
            self.step()

    def admit(self, generation: Generation) -> None:
        """Reads the prompt, samples the first token, and gives the generation a free slot if it needs more."""
        length = len(generation.prompt)
        self._runner.model.check_length(length + generation.max_new_tokens - 1)  # The last token is never fed back.
        ids = self._padded(generation.prompt)
        prefill = self.prefill(ids, length)
        if generation.wants_prompt_logprobs:
            logprobs = self._runner.logprobs(prefill.hidden, targets=np.roll(ids[0], -1))
            generation.logprobs += [logprobs.of_token(index) for index in range(length - 1)]
        if not generation.max_new_tokens:
            generation.finish_reason = "length"
            return
        self._add_tokens([generation], prefill.hidden, length - 1)
        if generation.finish_reason:
            return
        slot = next(slot for slot, occupant in enumerate(self._slots) if not occupant or occupant.finish_reason)
        self._slots[slot] = generation
        self._fill(slot, prefill, length)

    def step(self) -> None:
        """Adds one token to each running generation."""
        for slot, generation in enumerate(self._slots):
            if generation and not generation.finish_reason and generation.position == self._rope_switch:
                self._read_again(slot, generation)
        self._slots = [None if generation and generation.finish_reason else generation for generation in self._slots]
        if not any(self._slots):
            return
        self._fit_caches()
        ids = np.array([[generation.tokens[-1] if generation else 0] for generation in self._slots])
        positions = np.array([[generation.position if generation else 0] for generation in self._slots])
        hidden, self._caches = self._runner.advance(ids, positions, self._caches)
        self._add_tokens(self._slots, hidden, 0)

    def warm_up(self, longest: int) -> None:
        """Compiles for every bucket up to this length."""
        length = _SHORTEST_PROMPT
        while length < 2 * longest:
            prompt = [0] * (min(length, longest) - 2)
            self.run([Generation(prompt, 2)])
            self.run([Generation(prompt, 2, wants_logprobs=True, wants_prompt_logprobs=True)])
            length *= 2

    def _fill(self, slot: int, prefill: Prefill, length: int) -> None:
        """Puts what the model has made of `length` tokens into a slot of every cache."""
        self._fit_caches()
        layers = zip(self._caches, prefill.entries, strict=True)
        self._caches = [_with_prompt(cache, slot, entries, length) for cache, entries in layers]

    def _read_again(self, slot: int, generation: Generation) -> None:
        """A sequence that outgrows LongRoPE's short factors is rotated anew from its start, which voids its cache."""
        tokens = generation.prompt + generation.tokens
        prefill = self._runner.prefill(self._padded(tokens), len(tokens))
        self._add_tokens([generation], prefill.hidden, len(tokens) - 1)
        self._fill(slot, prefill, len(tokens))

    def _padded(self, prompt: list[int]) -> np.ndarray:
        """Returns the prompt as [1, length], padded to its bucket, but not past a learned table of positions."""
        ids = np.zeros((1, bucket(len(prompt), _SHORTEST_PROMPT)), np.int32)
        ids[0, : len(prompt)] = prompt
        return ids[:, : self._runner.model.spec.learned_positions or None]

    def _fit_caches(self) -> None:
        longest = max(generation.position + 1 for generation in self._slots if generation)
        length = bucket(longest, _SHORTEST_CACHE)
        if length != self._cache_length:
            self._caches = [_resized(cache, length) for cache in self._caches]
            self._cache_length = length

    def _add_tokens(self, generations: Sequence[Generation | None], hidden: jax.Array, index: int) -> None:
        """Samples each generation's next token from its entry of `hidden[:, index]`. None is an empty slot."""
        samplers = [generation.sampler if generation else Sampler() for generation in generations]
        counts = [len(generation.tokens) if generation else 0 for generation in generations]
        with_logprobs = any(generation and generation.wants_logprobs for generation in generations)
        tokens, logprobs = self._runner.sample(
            hidden, index, samplers, counts, with_logprobs, self._logit_bias(generations)
        )
        for slot, generation in enumerate(generations):
            if generation is None or generation.finish_reason:  # Another thread may have cancelled it.
                continue
            if logprobs and generation.wants_logprobs:
                generation.logprobs.append(logprobs.of_token(slot))
            generation.add(int(tokens[slot]))

    def _logit_bias(self, generations: Sequence[Generation | None]) -> np.ndarray | None:
        if not any(generation and generation.logit_bias for generation in generations):
            return None
        vocab_size = self._runner.model.spec.vocab_size
        logit_bias = np.zeros((len(generations), vocab_size), np.float32)
        for slot, generation in enumerate(generations):
            if generation and generation.logit_bias:
                logit_bias[slot] = generation.logit_bias.after(generation.tokens, vocab_size)
        return logit_bias
