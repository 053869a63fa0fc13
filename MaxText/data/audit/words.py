"""Texts as hashes of their words and n-grams, many texts at a time. Letter case, spacing and punctuation are ignored.

Which documents a run leaves out follows from these hashes, so they must never change.
"""

import functools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_BLOCK = 2**18  # Characters that are hashed at once.
_BASE = 0x9E3779B97F4A7C15  # It is odd, so it has an inverse modulo 2**64.
_SEPARATOR, _LETTER, _WORD = range(3)
# Fixed ranges of code points, since Python's own classes change with its version of Unicode.
_SEPARATORS = [
    (0, 0x2F),
    (0x3A, 0x40),
    (0x5B, 0x60),
    (0x7B, 0xBF),
    (0x2000, 0x206F),
    (0x3000, 0x303F),
    (0xFEFF, 0xFEFF),
]
_WITHOUT_SPACES = [(0x0E00, 0x0EFF), (0x3040, 0x9FFF)]  # In Thai, Lao, Japanese and Chinese, a character is a word.


class Hashes(NamedTuple):
    """The hashes of several texts, end to end."""

    values: np.ndarray  # uint64
    bounds: np.ndarray  # [texts + 1]

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.bounds)

    @property
    def owners(self) -> np.ndarray:
        """The index of each value's text."""
        return np.repeat(np.arange(len(self.counts)), self.counts)


def words_of(texts: Sequence[str]) -> Hashes:
    """Returns a hash of each word."""
    folded = [unicodedata.normalize("NFKC", text).lower() + "\n" for text in texts]
    text_bounds = np.cumsum([0, *map(len, folded)])
    starts = [np.empty(0, np.int64)]
    hashes = [np.empty(0, np.uint64)]
    for own_starts, own_hashes in _words_by_block("".join(folded)):
        starts.append(own_starts)
        hashes.append(own_hashes)
    return Hashes(np.concatenate(hashes), np.searchsorted(np.concatenate(starts), text_bounds))


def ngrams(words: Hashes, size: int) -> Hashes:
    """Returns a hash of each run of `size` words. A text with fewer words has one hash, of all of them."""
    counts = words.counts
    # With zeros after each text, the one run of a short text takes in nothing of the next.
    padded = np.insert(words.values, np.repeat(words.bounds[1:], size - 1), 0)
    places = len(padded) - size + 1
    hashes = padded[:places].copy()
    for shift in range(1, size):
        hashes *= np.uint64(_BASE)
        hashes += padded[shift : places + shift]

    kept = np.maximum(counts - size + 1, np.sign(counts))
    bounds = np.concatenate([[0], kept.cumsum()])
    first_places = words.bounds[:-1] + (size - 1) * np.arange(len(counts))
    return Hashes(_mixed(hashes[np.arange(bounds[-1]) + np.repeat(first_places - bounds[:-1], kept)]), bounds)


def _words_by_block(text: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the place and the hash of each word. A polynomial's running sum gives those of all words at once."""
    powers, inverse_powers = _powers()
    done = 0
    while done < len(text):
        block = text[done : done + _BLOCK]
        if block.isascii():
            codes = np.frombuffer(block.encode(), np.uint8)
        else:
            codes = np.frombuffer(block.encode("utf-32-le"), "<u4")
        kinds = _kinds().take(codes)
        goes_on = (kinds[1:] == _LETTER) & (kinds[:-1] == _LETTER)
        is_word = kinds != _SEPARATOR
        starts = np.flatnonzero(is_word & ~np.concatenate([[False], goes_on]))
        lasts = np.flatnonzero(is_word & ~np.concatenate([goes_on, [False]]))
        size = len(block)
        if kinds[-1] == _LETTER and starts[-1]:  # That word may go on, so the next block takes it.
            size = int(starts[-1])
            starts = starts[:-1]
            lasts = lasts[:-1]
        sums = np.cumsum(codes * powers[: len(codes)])
        hashes = (sums[lasts] - sums[starts]) * inverse_powers[starts] + codes[starts]
        yield starts + done, _mixed(hashes)
        done += size


def _mixed(hashes: np.ndarray) -> np.ndarray:
    """Spreads each bit over all, as the end of SplitMix64 does."""
    hashes = (hashes ^ (hashes >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ (hashes >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return hashes ^ (hashes >> np.uint64(31))


@functools.cache
def _kinds() -> np.ndarray:
    kinds = np.full(0x110000, _LETTER, np.uint8)
    for kind, ranges in ((_SEPARATOR, _SEPARATORS), (_WORD, _WITHOUT_SPACES)):
        for first, last in ranges:
            kinds[first : last + 1] = kind
    return kinds


@functools.cache
def _powers() -> tuple[np.ndarray, np.ndarray]:
    def powers_of(base: int) -> np.ndarray:
        factors = np.full(_BLOCK, base, np.uint64)
        factors[0] = 1
        return np.cumprod(factors)

    return powers_of(_BASE), powers_of(pow(_BASE, -1, 2**64))
