"""Seeded orders. Saved positions depend on them, so they are written out here and must never change."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
import xxhash

_ROUNDS = 4
_AT_ONCE = 2**20
_LOW_64_BITS = 2**64 - 1


def hash_seed(*numbers: int) -> int:
    """Returns 64 random bits that depend on `numbers` alone."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, numbers)).encode())


def shuffled(index: int, count: int, key: int | None) -> int:
    """Returns the item at `index` of a permutation of `count` items, without a table. A `key` of None keeps the order.

    A Feistel network permutes the numbers of an even count of bits. It is applied again and again until the result is
    below `count`, which leaves a permutation of those numbers.
    """
    if key is None:
        return index
    half_bits = max(((count - 1).bit_length() + 1) // 2, 2)
    half_mask = (1 << half_bits) - 1
    while True:
        left = index >> half_bits
        right = index & half_mask
        for round_number in range(_ROUNDS):
            left, right = right, left ^ (_scrambled(((right << 2) | round_number) ^ key) & half_mask)
        index = (left << half_bits) | right
        if index < count:
            return index


def first_shuffled(stop: int, count: int, key: int) -> Iterator[np.ndarray]:
    """Yields what `shuffled` gives for each index below `stop`, many at a time."""
    half_bits = max(((count - 1).bit_length() + 1) // 2, 2)
    half_mask = (1 << half_bits) - 1
    rounds = [
        np.array([_scrambled(((right << 2) | number) ^ key) & half_mask for right in range(half_mask + 1)])
        for number in range(_ROUNDS)
    ]
    for start in range(0, stop, _AT_ONCE):
        indices = np.arange(start, min(start + _AT_ONCE, stop))
        waiting = np.arange(len(indices))
        while len(waiting):
            left = indices[waiting] >> half_bits
            right = indices[waiting] & half_mask
            for scrambled in rounds:
                left, right = right, left ^ scrambled[right]
            indices[waiting] = (left << half_bits) | right
            waiting = waiting[indices[waiting] >= count]
        yield indices


@functools.lru_cache(2**14)  # An epoch asks for few values: four times the root of its length.
def _scrambled(value: int) -> int:
    value = (value * 0x9E3779B97F4A7C15) & _LOW_64_BITS
    return ((value ^ (value >> 29)) * 0xBF58476D1CE4E5B9) >> 32


def spread(index: int, count: int) -> int:
    """Returns the item at `index` of a permutation of `count` items whose first few, however many, lie evenly apart."""
    return index * _golden_stride(count) % count


@functools.lru_cache(1024)
def _golden_stride(count: int) -> int:
    near = round(count * (math.sqrt(5) - 1) / 2)
    return next(stride for stride in itertools.count(near) if math.gcd(stride, count) == 1)
