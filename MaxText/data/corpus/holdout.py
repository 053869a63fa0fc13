"""Splits a corpus into what is trained on and what is kept for evaluation."""

import dataclasses

import numpy as np
import xxhash

from MaxText.data.order.permutation import hash_seed


@dataclasses.dataclass(frozen=True)
class Holdout:
    """One side of a seeded split of a corpus."""

    fraction: float  # The share that is held out.
    seed: int
    held: bool  # True for the evaluation's side.

    def keeps(self, content: bytes) -> bool:
        """Returns whether a document is on this side. Its content decides, so all its copies land together."""
        is_held_out = xxhash.xxh3_64_intdigest(content, hash_seed(self.seed)) < self.fraction * 2**64
        return is_held_out == self.held

    def keeps_stored(self, salt: int, starts: np.ndarray) -> np.ndarray:
        """Returns which documents of a token file are on this side, as bool [documents].

        `starts` has the place of each one's first token. That decides, so a large file need not be read.
        """
        hashed = (starts.astype(np.uint64) + np.uint64(hash_seed(self.seed, salt))) * np.uint64(0x9E3779B97F4A7C15)
        hashed = (hashed ^ (hashed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
        is_held_out = hashed < np.uint64(self.fraction * 2**64)
        return is_held_out == self.held

    def cut(self, text: str) -> str:
        """Returns this side of a text that is too large a part of its corpus to be held out whole."""
        split = len(text) - round(len(text) * self.fraction)
        return text[split:] if self.held else text[:split]
