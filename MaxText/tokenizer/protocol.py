"""What every tokenizer offers."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Tokenizer(Protocol):
    kind: str  # Its `tokenizer_type`.
    vocab_size: int
    bos_id: int | None
    eos_id: int | None

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The int32 ids of each text, without BOS or EOS."""

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out BOS and EOS. An id outside the vocabulary shows as its number."""

    def files(self) -> dict[str, bytes]:
        """All that is needed to make this tokenizer again, by file name."""
