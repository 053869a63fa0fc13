"""What every tokenizer offers."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

Piece = str | bytes  # Bytes where a token may be part of a character.


class Tokenizer(Protocol):
    """A way from text to token ids and back."""

    kind: str  # Its `tokenizer_type`.
    vocab_size: int
    bos_id: int | None
    eos_id: int | None

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of each text as int32 [size], without BOS or EOS."""

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text, without BOS and EOS. An id outside the vocabulary shows as its number."""

    def files(self) -> dict[str, bytes]:
        """Returns all that is needed to make this tokenizer again, by file name."""

    def pieces(self) -> dict[int, Piece]:
        """Returns the text of each ordinary token, with real spaces."""

    def specials(self) -> dict[str, int]:
        """Returns the ids of the other tokens, by name."""


def decode_known(tokenizer: Tokenizer, ids: Sequence[int], decode: Callable[[list[int]], str]) -> str:
    """Carries out `Tokenizer.decode` with a function that takes only ids of the vocabulary."""
    shown = (int(i) for i in ids if i not in (tokenizer.bos_id, tokenizer.eos_id))
    return "".join(
        decode(list(run)) if known else "".join(f"<{i}>" for i in run)
        for known, run in itertools.groupby(shown, lambda i: 0 <= i < tokenizer.vocab_size)
    )
