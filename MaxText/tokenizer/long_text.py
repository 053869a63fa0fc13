"""Tokenizes a long text in parts, since the libraries need about a hundred bytes of memory for each character."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from MaxText.tokenizer.prepared import Encode

_PART, _CONTEXT, _TRIES = 2**16, 256, 8
_GAP = re.compile(r"(?<=\S)\s(?=\S)")


def encode_in_parts(encode: Encode, texts: Sequence[str]) -> list[np.ndarray]:
    """The same ids as `encode` gives."""
    if max(map(len, texts), default=0) <= 2 * _PART:
        return encode(texts)
    return [np.concatenate([encode([part])[0] for part in _parts(encode, text)]) for text in texts]


def _parts(encode: Encode, text: str) -> Iterator[str]:
    start = 0
    for near in range(_PART, len(text) - _PART, _PART):
        gaps = (gap.start() for gap in itertools.islice(_GAP.finditer(text, near, near + _PART // 2), _TRIES))
        # A tokenizer that puts a space before every text wants the gap's own space left out.
        for stop, resume in (cut for gap in gaps for cut in ((gap, gap), (gap, gap + 1))):
            before, after = text[stop - _CONTEXT : stop], text[resume : stop + _CONTEXT]
            *halves, whole = encode([before, after, text[stop - _CONTEXT : stop + _CONTEXT]])
            if np.array_equal(np.concatenate(halves), whole):
                yield text[start:stop]
                start = resume
                break
    yield text[start:]
