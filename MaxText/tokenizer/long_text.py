"""Tokenizes a long text in parts, since the libraries need about a hundred bytes of memory for each character."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from MaxText.tokenizer.prepared import Encode

_PART = 2**16  # Characters.
_CONTEXT = 256  # Characters on each side of a cut, by which it is judged.
_TRIES = 8  # Gaps that are tried for each cut.
_GAP = re.compile(r"(?<=\S)\s(?=\S)")


def encode_in_parts(encode: Encode, texts: Sequence[str]) -> list[np.ndarray]:
    """Returns the same ids as `encode` does."""
    if max(map(len, texts), default=0) <= 2 * _PART:
        return encode(texts)
    return [np.concatenate([encode([part])[0] for part in _parts(encode, text)]) for text in texts]


def encode_blocks(encode: Encode, blocks: Iterable[str]) -> Iterator[np.ndarray]:
    """Yields the ids that `encode` gives the joined blocks, in parts. Only a few blocks are in memory at a time."""
    text = ""
    near = _PART
    for block in blocks:
        text += block
        start = 0
        while near < len(text) - _PART:
            if cut := _harmless_cut(encode, text, near):
                stop, next_start = cut
                yield encode([text[start:stop]])[0]
                start = next_start
            near += _PART
        text = text[start:]
        near -= start
    yield encode([text])[0]


def _parts(encode: Encode, text: str) -> Iterator[str]:
    start = 0
    for near in range(_PART, len(text) - _PART, _PART):
        if cut := _harmless_cut(encode, text, near):
            stop, next_start = cut
            yield text[start:stop]
            start = next_start
    yield text[start:]


def _harmless_cut(encode: Encode, text: str, near: int) -> tuple[int, int] | None:
    """Returns where a part may end and the next begin, soon after `near`, without any change to the ids."""
    for gap in itertools.islice(_GAP.finditer(text, near, near + _PART // 2), _TRIES):
        stop = gap.start()
        # A tokenizer that puts a space before every text wants the gap's own space left out.
        for next_start in (stop, stop + 1):
            before = text[stop - _CONTEXT : stop]
            after = text[next_start : stop + _CONTEXT]
            *halves, uncut = encode([before, after, text[stop - _CONTEXT : stop + _CONTEXT]])
            if np.array_equal(np.concatenate(halves), uncut):
                return stop, next_start
    return None
