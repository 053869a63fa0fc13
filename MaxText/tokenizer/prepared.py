"""What happens to text before a tokenizer sees it: special markers, then lower case."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.tokenizer.protocol import Tokenizer

Encode = Callable[[Sequence[str]], list[np.ndarray]]


class TextRules:
    def __init__(self, keys: TokenizerKeys) -> None:
        self.markers = dict(entry.rsplit("=", 1) for entry in keys.special_markers)
        self._lowercase = keys.lowercase
        self._pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self.markers, key=len, reverse=True)))})")

    def split(self, text: str) -> list[str]:
        """Plain text at the even places, and the markers between."""
        parts = self._pattern.split(text) if self.markers else [text]
        if self._lowercase:
            parts[::2] = [part.lower() for part in parts[::2]]
        return parts


class PreparedTokenizer:
    """A tokenizer with the text rules in front. Training data and prompts both pass through it."""

    def __init__(self, inner: Tokenizer, keys: TokenizerKeys) -> None:
        self.inner, self._rules = inner, TextRules(keys)
        self.kind, self.vocab_size, self.bos_id, self.eos_id = inner.kind, inner.vocab_size, inner.bos_id, inner.eos_id
        self.decode, self.files, self.pieces, self.specials = inner.decode, inner.files, inner.pieces, inner.specials
        known = {piece: i for i, piece in inner.pieces().items()} | inner.specials() if keys.special_markers else {}
        for name in self._rules.markers.values():
            if name not in known:
                names = ", ".join(list(inner.specials())[:12]) or "none"
                raise Refusal(f"special_markers: the tokenizer has no token {name}. Its special tokens: {names}.")
        self._marker_ids = {marker: np.array([known[name]], np.int32) for marker, name in self._rules.markers.items()}

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self.encode_with(self.inner.encode, texts)

    def encode_with(self, encode: Encode, texts: Sequence[str]) -> list[np.ndarray]:
        split = [self._rules.split(text) for text in texts]
        encoded = encode([part for parts in split for part in parts[::2]])
        if len(encoded) == len(texts):
            return encoded
        plain = iter(encoded)
        return [
            np.concatenate([self._marker_ids[part] if place % 2 else next(plain) for place, part in enumerate(parts)])
            for parts in split
        ]
