"""BPE dropout that follows a seed. The libraries' own cannot be seeded, so a resumed run would see other tokens."""

import functools
import random

import numpy as np

from MaxText.tokenizer.protocol import Tokenizer


class MergeDropout:
    """BPE dropout. It builds each token again from its characters, and skips each merge with the chance `rate`."""

    def __init__(self, tokenizer: Tokenizer, rate: float) -> None:
        self._pieces = tokenizer.pieces()
        self._rate = rate
        self._ids = {piece: i for i, piece in self._pieces.items()}
        self._halves = functools.cache(self._last_merge)

    def __call__(self, ids: np.ndarray, seed: int) -> np.ndarray:
        """Returns ids of the same text, as int32 [size], where some tokens have come apart."""
        draw = random.Random(seed).random

        def rebuild(token: int) -> list[int]:
            halves = self._halves(token)
            if not halves:
                return [token]
            parts = rebuild(halves[0]) + rebuild(halves[1])
            both_were_merged = parts == list(halves)
            return [token] if both_were_merged and draw() >= self._rate else parts

        return np.array([part for token in ids.tolist() for part in rebuild(token)], np.int32)

    def _last_merge(self, token: int) -> tuple[int, int] | None:
        """Returns the two tokens that were merged into this one, or None for a token that is no merge.

        Ids follow the order of the merges, so the halves are the pair that was complete first.
        """
        piece = self._pieces.get(token, "")
        cuts = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece))]
        known = [pair for pair in cuts if pair[0] in self._ids and pair[1] in self._ids]
        if not known:
            return None
        left, right = min(known, key=lambda pair: max(self._ids[half] if len(half) > 1 else -1 for half in pair))
        return self._ids[left], self._ids[right]
