"""Splits a corpus into what is trained on and what is kept for evaluation."""

import dataclasses

import numpy as np
import xxhash

from MaxText.data.order.permutation import hash_seed


@dataclasses.dataclass(frozen=True)
class Holdout:
    fraction: float
    seed: int
    held: bool  # Which side this is.

    def keeps(self, content: bytes) -> bool:
        """By content, so that the copies of a document all land on one side."""
        return (xxhash.xxh3_64_intdigest(content, hash_seed(self.seed)) < self.fraction * 2**64) == self.held

    def keeps_stored(self, salt: int, starts: np.ndarray) -> np.ndarray:
        """By the place of a document's first token, so that a large store need not be read."""
        value = (starts.astype(np.uint64) + np.uint64(hash_seed(self.seed, salt))) * np.uint64(0x9E3779B97F4A7C15)
        value = (value ^ value >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
        return (value < np.uint64(self.fraction * 2**64)) == self.held

    def cut(self, text: str) -> str:
        """This side of a text that is too large a part of its corpus to be held out whole."""
        split = len(text) - round(len(text) * self.fraction)
        return text[split:] if self.held else text[:split]
