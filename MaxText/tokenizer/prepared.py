"""What happens to text before a tokenizer sees it: special markers, then lower case."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.tokenizer.protocol import Piece, Tokenizer

Encode = Callable[[Sequence[str]], list[np.ndarray]]


class TextRules:
    """The rules of `special_markers` and `lowercase`."""

    def __init__(self, keys: TokenizerKeys) -> None:
        self.markers = dict(entry.rsplit("=", 1) for entry in keys.special_markers)  # From text to a token's name.
        self._lowercase = keys.lowercase
        longest_first = sorted(self.markers, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def split(self, text: str) -> list[str]:
        """Returns a text in parts: plain text at the even indices, and the markers between."""
        parts = self._pattern.split(text) if self.markers else [text]
        if self._lowercase:
            parts[::2] = [part.lower() for part in parts[::2]]
        return parts


class PreparedTokenizer:
    """A tokenizer with the text rules in front. Training data and prompts both pass through it."""

    def __init__(self, inner: Tokenizer, keys: TokenizerKeys) -> None:
        self.inner = inner
        self.kind = inner.kind
        self.vocab_size = inner.vocab_size
        self.bos_id = inner.bos_id
        self.eos_id = inner.eos_id
        self._rules = TextRules(keys)
        self.lowercase = keys.lowercase
        self.marker_ids = _marker_ids(inner, self._rules.markers)  # From a marker's text to its token.

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self.encode_with(self.inner.encode, texts)

    def encode_with(self, encode: Encode, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of each text, where `encode` is what tokenizes the plain text between the markers."""
        split = [self._rules.split(text) for text in texts]
        encoded = encode([part for parts in split for part in parts[::2]])
        if len(encoded) == len(texts):  # No text has a marker.
            return encoded
        plain = iter(encoded)
        markers = {marker: np.array([token_id], np.int32) for marker, token_id in self.marker_ids.items()}
        return [
            np.concatenate([markers[part] if index % 2 else next(plain) for index, part in enumerate(parts)])
            for parts in split
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(ids)

    def files(self) -> dict[str, bytes]:
        return self.inner.files()

    def pieces(self) -> dict[int, Piece]:
        return self.inner.pieces()

    def specials(self) -> dict[str, int]:
        return self.inner.specials()


def _marker_ids(tokenizer: Tokenizer, markers: dict[str, str]) -> dict[str, int]:
    """Returns the id of each marker's token."""
    if not markers:
        return {}
    known = {piece: i for i, piece in tokenizer.pieces().items()} | tokenizer.specials()
    for name in markers.values():
        if name not in known:
            specials = ", ".join(list(tokenizer.specials())[:12]) or "none"
            raise Refusal(f"special_markers: the tokenizer has no token {name}. Its special tokens: {specials}.")
    return {marker: known[name] for marker, name in markers.items()}
