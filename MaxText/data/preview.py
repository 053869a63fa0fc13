"""Token ids as text for a person to check, with what has a loss and what has none."""

import itertools
from collections.abc import Iterator, Sequence

from MaxText.tokenizer import Tokenizer

_SHOWN_RUNS = 12  # Of tokens with and without a loss, in one document.
_SHOWN_CHARS = 300  # Of each end of a run.


class Readable:
    """Writes ids as text, with BOS and EOS shown. Without a tokenizer, it writes their numbers."""

    def __init__(self, tokenizer: Tokenizer | None, by_own_names: bool = False) -> None:
        """With `by_own_names`, BOS and EOS are shown as a chat template writes them."""
        self._tokenizer = tokenizer
        self._names = {tokenizer.bos_id: "<bos>", tokenizer.eos_id: "<eos>"} if tokenizer else {}
        if tokenizer and by_own_names:
            self._names |= {token: name for name, token in tokenizer.specials().items() if token in self._names}

    def excerpt(self, ids: Sequence[int]) -> str:
        """Returns the quoted text. Of a long one it keeps both ends, where the marks of a turn are."""
        text = self.text(ids)
        if len(text) <= 2 * _SHOWN_CHARS:
            return repr(text)
        return f"{text[:_SHOWN_CHARS]!r} ... {text[-_SHOWN_CHARS:]!r}"

    def text(self, ids: Sequence[int]) -> str:
        """Returns the whole text, unquoted."""
        if not self._tokenizer:
            return " ".join(map(str, ids))
        text = ""
        start = 0
        for index, token in enumerate(ids):
            if token in self._names:
                text += self._tokenizer.decode(ids[start:index]) + self._names[token]
                start = index + 1
        return text + self._tokenizer.decode(ids[start:])


def masked_lines(ids: Sequence[int], has_loss: Sequence[bool], readable: Readable) -> Iterator[str]:
    """Yields a line for each run of tokens that have a loss, or that have none."""
    runs = itertools.groupby(zip(ids, map(bool, has_loss), strict=True), key=lambda pair: pair[1])
    for number, (counts, run) in enumerate(runs):
        if number == _SHOWN_RUNS:
            yield "..."
            return
        yield f"{'loss   ' if counts else 'no loss'} {readable.excerpt([token for token, _ in run])}"
