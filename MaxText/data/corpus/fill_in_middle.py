"""Fill in the middle (Bavarian et al., 2022): a text is cut at two characters, and its middle part is moved last."""

import random
from collections.abc import Callable, Sequence

import numpy as np

from MaxText.errors import Refusal
from MaxText.tokenizer import Tokenizer

# The tokens before the prefix, the suffix and the middle. A tokenizer that is trained on the corpus gets the first.
SENTINELS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, OLMo, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
)
_LEAD = "\u263a"  # Nothing merges with it.


class FillInMiddle:
    """Writes texts in the order prefix, suffix, middle, with one tokenizer's sentinels."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = {index: _as_text(piece) for index, piece in tokenizer.pieces().items()}
        known = {piece: index for index, piece in pieces.items()}
        known |= {_as_text(name): index for name, index in tokenizer.specials().items()}
        own = [names for names in SENTINELS if all(_as_text(name) in known for name in names)]
        if not own:
            raise Refusal(
                f"fim_rate needs a tokenizer with tokens such as {', '.join(SENTINELS[0])}, and this one has none.\n"
                "Name a code model's tokenizer, or train one with fim_rate set."
            )
        self._sentinels = [np.array([known[_as_text(name)]], np.int32) for name in own[0]]
        # Some tokenizers put a space before a text. The suffix and the middle go on from other text, and get none.
        self._lead = _LEAD if pieces.get(int(tokenizer.encode(["a"])[0][0]), "").startswith(" ") else ""
        self._lead_tokens = len(tokenizer.encode([self._lead])[0])

    def encode(self, text: str, draws: random.Random, encode: Callable[[str], np.ndarray]) -> np.ndarray:
        start, stop = sorted(int(draws.random() * (len(text) + 1)) for _ in range(2))
        suffix, middle = (encode(self._lead + part)[self._lead_tokens :] for part in (text[stop:], text[start:stop]))
        parts: Sequence[np.ndarray] = (encode(text[:start]), suffix, middle)
        return np.concatenate([ids for pair in zip(self._sentinels, parts, strict=True) for ids in pair])


def _as_text(piece: str | bytes) -> str:
    text = piece.decode(errors="replace") if isinstance(piece, bytes) else piece
    return text.replace("\u2581", " ")
