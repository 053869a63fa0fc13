"""Splits a corpus into what is trained on and what is kept for evaluation."""

import dataclasses

import numpy as np
import xxhash

from MaxText.data.formats.text import LongText
from MaxText.data.order.permutation import hash_seed


@dataclasses.dataclass(frozen=True)
class Holdout:
    """One side of a seeded split of a corpus."""

    fraction: float  # The share that is held out.
    seed: int
    held: bool  # True for the evaluation's side.

    def keeps(self, content: bytes) -> bool:
        """Returns whether a document is on this side. Its content decides, so all its copies land together."""
        return self._keeps_hash(xxhash.xxh3_64_intdigest(content, hash_seed(self.seed)))

    def keeps_text(self, text: str | LongText) -> bool:
        """Returns what `keeps` does for the text's UTF-8."""
        if isinstance(text, str):
            return self.keeps(text.encode())
        digest = xxhash.xxh3_64(seed=hash_seed(self.seed))
        for block in text.blocks():
            digest.update(block.encode())
        return self._keeps_hash(digest.intdigest())

    def keeps_stored(self, salt: int, starts: np.ndarray) -> np.ndarray:
        """Returns which documents of a token file are on this side, as bool [documents].

        `starts` has the place of each one's first token. That decides, so a large file need not be read.
        """
        hashed = (starts.astype(np.uint64) + np.uint64(hash_seed(self.seed, salt))) * np.uint64(0x9E3779B97F4A7C15)
        hashed = (hashed ^ (hashed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
        is_held_out = hashed < np.uint64(self.fraction * 2**64)
        return is_held_out == self.held

    def cut(self, size: int) -> slice:
        """Returns this side of a document that is too large a part of its corpus to be held out whole."""
        split = size - round(size * self.fraction)
        return slice(split, size) if self.held else slice(0, split)

    def _keeps_hash(self, hashed: int) -> bool:
        is_held_out = hashed < self.fraction * 2**64
        return is_held_out == self.held
