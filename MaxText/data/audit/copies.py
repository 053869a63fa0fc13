"""Exact and near copies among documents. The MinHash signatures wait on disk, so that memory stays small."""

import numpy as np
import rensa

from MaxText.data.audit.words import Hashes
from MaxText.data.scratch import ScratchFile

NO_COPY = -1
SIMILARITY = 0.5  # The least Jaccard similarity of a near copy's runs of words.
_SLOTS = 128
_SEED = 0
# Of each slot, 16 bits are kept, so a band of four slots is one number. Of pairs at 0.6, 99% share a band.
_BANDS = 32
_PAIRS_AT_ONCE = 2**16


def first_with_same(keys: np.ndarray) -> np.ndarray:
    """Returns the index of the first equal key for each, or `NO_COPY` where that is its own."""
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    first = firsts[groups]
    first[firsts] = NO_COPY
    return first


class Signatures:
    """The MinHash signatures of documents, in their order."""

    def __init__(self) -> None:
        self._by_document = ScratchFile()
        self._by_band = ScratchFile()  # Chunk after chunk, each as [bands, documents].
        self._chunks: list[int] = []  # The documents in each.

    def add(self, shingles: Hashes) -> None:
        """Takes the hashes of each document's runs of words."""
        bounds = shingles.bounds.astype(np.uint64)
        matrix = rensa.RMinHash.digest_matrix_from_flat_token_hashes(shingles.values, bounds, _SLOTS, _SEED)
        slots = np.array(matrix.to_rows(), np.uint32).astype("<u2")
        self._by_document.append(slots.tobytes())
        self._by_band.append(slots.view("<u8").T.tobytes())
        self._chunks.append(len(slots))

    def near_copies(self, candidates: np.ndarray) -> np.ndarray:
        """Returns an earlier document that each is a near copy of, or `NO_COPY`. `candidates` says which take part."""
        originals = np.full(len(candidates), NO_COPY)
        taking_part = np.flatnonzero(candidates)
        if not len(taking_part):
            return originals
        slots = self._by_document.mapped("<u2").reshape(-1, _SLOTS)
        for band in range(_BANDS):
            # Each document is compared with the first of its bucket alone, which keeps a large bucket linear.
            first = first_with_same(self._band(band)[taking_part])
            is_open = (first != NO_COPY) & (originals[taking_part] == NO_COPY)
            all_later = taking_part[is_open]
            all_earlier = taking_part[first[is_open]]
            for start in range(0, len(all_later), _PAIRS_AT_ONCE):
                later = all_later[start : start + _PAIRS_AT_ONCE]
                earlier = all_earlier[start : start + _PAIRS_AT_ONCE]
                is_near = (slots[later] == slots[earlier]).mean(axis=1) >= SIMILARITY
                originals[later[is_near]] = earlier[is_near]
        return originals

    def _band(self, band: int) -> np.ndarray:
        parts = []
        start = 0
        for documents in self._chunks:
            size = 8 * documents
            parts.append(self._by_band.read(start + band * size, start + (band + 1) * size))
            start += _BANDS * size
        return np.frombuffer(b"".join(parts), "<u8")
