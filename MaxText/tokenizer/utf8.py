"""The tokenizer that needs no file: one id for each byte of UTF-8."""

from collections.abc import Sequence

import numpy as np

from MaxText.tokenizer.protocol import Piece


class ByteTokenizer:
    """A `Tokenizer` whose ids 0 to 255 are bytes, followed by BOS and EOS."""

    kind = "bytes"
    vocab_size = 258
    bos_id: int | None = 256
    eos_id: int | None = 257

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        pieces = (bytes([i]) if i < 256 else b"<%d>" % i for i in ids if i not in (self.bos_id, self.eos_id))
        return b"".join(pieces).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        return {}

    def pieces(self) -> dict[int, Piece]:
        return {i: bytes([i]) for i in range(256)}

    def specials(self) -> dict[str, int]:
        return {"<s>": 256, "</s>": 257}
