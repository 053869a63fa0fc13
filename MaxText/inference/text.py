"""Turns tokens into text as they come."""

from collections.abc import Callable, Sequence

from MaxText.tokenizer import Tokenizer

_CONTEXT = 8  # A piece's text can depend on those before it, as its leading space does.
_LONGEST_CHARACTER = 4  # In tokens.


class TextStream:
    """Holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        on_text: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._tokenizer, self._stops, self._on_text = tokenizer, [stop for stop in stops if stop], on_text
        self._context, self._sent = list(prompt[-_CONTEXT:]), 0
        self._pending: list[int] = []
        self.text = ""
        self.pieces: list[str] = []  # What each token added.

    def add(self, token: int) -> bool:
        """True at EOS or a stop string, neither of which is part of the text."""
        if token == self._tokenizer.eos_id:
            self.pieces.append("")
            return True
        self._pending.append(token)
        self.pieces.append(self._settle(final=False))
        if found := [index for stop in self._stops if (index := self.text.find(stop, self._sent)) >= 0]:
            self.text, self._pending = self.text[: min(found)], []
            return True
        tails = (size for stop in self._stops for size in range(1, len(stop)) if self.text.endswith(stop[:size]))
        self._send(len(self.text) - max(tails, default=0))
        return False

    def close(self) -> str:
        self._settle(final=True)
        self._send(len(self.text))
        return self.text

    def _settle(self, final: bool) -> str:
        # Some decoders spoil a whole run of bytes that starts inside a character.
        while (before := self._tokenizer.decode(self._context)).startswith("\ufffd"):
            del self._context[0]
        after = self._tokenizer.decode(self._context + self._pending)
        if not final and after.endswith("\ufffd") and len(self._pending) < 2 * _LONGEST_CHARACTER:
            return ""
        self._context, self._pending = (self._context + self._pending)[-_CONTEXT:], []
        self.text += after[len(before) :]
        return after[len(before) :]

    def _send(self, end: int) -> None:
        if end > self._sent:
            self._on_text(self.text[self._sent : end])
            self._sent = end
