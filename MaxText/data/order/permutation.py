"""Seeded orders. Saved positions depend on them, so they are written out here and must never change."""

import xxhash


def hash_seed(*numbers: int) -> int:
    """64 random bits that depend on `numbers` alone."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, numbers)).encode())


def shuffled(index: int, count: int, key: int | None) -> int:
    """The item at `index` of a permutation of `count` items, without a table. A `key` of None keeps the order."""
    if key is None:
        return index
    half = max((count - 1).bit_length() + 1 >> 1, 2)
    mask = (1 << half) - 1
    while True:  # A Feistel network permutes the next power of four; walk on until the value is in range.
        left, right = index >> half, index & mask
        for turn in range(4):
            value = ((right << 2 | turn) ^ key) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
            left, right = right, left ^ ((value ^ value >> 29) * 0xBF58476D1CE4E5B9 >> 32) & mask
        if (index := left << half | right) < count:
            return index
