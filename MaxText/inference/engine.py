"""Generates many sequences at once. One may join whenever a slot is free, and no slot affects another."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from MaxText.inference.cache import CacheFormat, KVCache
from MaxText.inference.runner import Prompted, Runner, Scores
from MaxText.inference.sampling import Sampler

_SHORTEST_PROMPT, _SHORTEST_CACHE = 16, 128


@dataclasses.dataclass(eq=False)
class Generation:
    prompt: list[int]
    limit: int  # New tokens.
    sampler: Sampler = Sampler()
    on_token: Callable[[int], bool] = lambda token: False  # True ends the generation.
    scored: bool = False
    prompt_scored: bool = False
    tokens: list[int] = dataclasses.field(default_factory=list)
    scores: list[Scores] = dataclasses.field(default_factory=list)  # The prompt's after its first token, then the new.
    finish: str = ""  # stop, length or cancelled; empty while it runs.

    @property
    def position(self) -> int:
        """Of the token that is fed next."""
        return len(self.prompt) + len(self.tokens) - 1


def bucket(length: int, shortest: int) -> int:
    """Lengths are rounded up to powers of two, so that few programs serve them all."""
    return max(shortest, 1 << (length - 1).bit_length())


class Engine:
    """The cache grows and shrinks with the longest sequence, so a token costs only what is in use."""

    def __init__(self, runner: Runner, format: CacheFormat, slots: int) -> None:
        self._runner, self._length = runner, 0
        self._slots: list[Generation | None] = [None] * slots
        empty = jax.jit(KVCache.empty, static_argnums=(0, 1, 2))
        self._caches = [empty(block.attention, format, slots) for block in runner.model.spec.blocks]
        self.prefill: Callable[[np.ndarray], Prompted] = runner.prefill

    @property
    def running(self) -> list[Generation]:
        return [generation for generation in self._slots if generation and not generation.finish]

    @property
    def has_room(self) -> bool:
        return len(self.running) < len(self._slots)

    @property
    def cache_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self._caches))

    def run(self, generations: Iterable[Generation]) -> None:
        waiting = collections.deque(generations)
        while waiting or self.running:
            while waiting and self.has_room:
                self.admit(waiting.popleft())
            self.step()

    def admit(self, generation: Generation) -> None:
        """Reads the prompt and chooses the first token."""
        length, model = len(generation.prompt), self._runner.model
        model.check_length(length + generation.limit - 1)  # The last token is never fed back.
        ids = np.zeros((1, bucket(length, _SHORTEST_PROMPT)), np.int32)
        ids[0, :length] = generation.prompt
        prompted = self.prefill(ids[:, : model.spec.learned_positions or None])
        if generation.prompt_scored:
            scores = self._runner.score(prompted.hidden, np.roll(ids[0, : prompted.hidden.shape[1]], -1))
            generation.scores += [Scores(*row) for row in zip(*scores, strict=True)][: length - 1]
        if not generation.limit:
            generation.finish = "length"
            return
        self._extend([generation], prompted.hidden, length - 1)
        if not generation.finish:
            slot = next(slot for slot, held in enumerate(self._slots) if not held or held.finish)
            self._slots[slot] = generation
            self._fit_caches()
            pairs = zip(self._caches, prompted.entries, strict=True)
            self._caches = [_with_prompt(cache, slot, entries, length) for cache, entries in pairs]

    def step(self) -> None:
        """One more token for each running sequence."""
        self._slots = [None if held and held.finish else held for held in self._slots]
        if not any(self._slots):
            return
        self._fit_caches()
        fed = np.array([(held.tokens[-1], held.position) if held else (0, 0) for held in self._slots])
        hidden, self._caches = self._runner.advance(fed[:, :1], fed[:, 1:], self._caches)
        self._extend(self._slots, hidden, 0)

    def warm_up(self, longest: int) -> None:
        """Compiles for every bucket up to this length."""
        length = _SHORTEST_PROMPT
        while length < 2 * longest:
            prompt = [0] * (min(length, longest) - 2)
            self.run([Generation(prompt, 2)])
            self.run([Generation(prompt, 2, scored=True, prompt_scored=True)])
            length *= 2

    def _fit_caches(self) -> None:
        needed = bucket(max(held.position + 1 for held in self._slots if held), _SHORTEST_CACHE)
        if needed != self._length:
            self._length, self._caches = needed, [_resized(cache, needed) for cache in self._caches]

    def _extend(self, rows: Sequence[Generation | None], hidden: jax.Array, index: int) -> None:
        samplers = [row.sampler if row else Sampler() for row in rows]
        counts, scored = [len(row.tokens) if row else 0 for row in rows], any(row and row.scored for row in rows)
        tokens, scores = self._runner.choose(hidden, index, samplers, counts, scored)
        for number, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
            if row and not row.finish:
                row.tokens.append(token)
                if scores and row.scored:
                    row.scores.append(Scores(*(part[number] for part in scores)))
                if row.on_token(token):
                    row.finish = "stop"
                elif len(row.tokens) == row.limit:
                    row.finish = "length"


_resized = jax.jit(KVCache.resized, static_argnums=1)
_with_prompt = jax.jit(KVCache.with_prompt, donate_argnums=0)
