"""Turns a prompt into tokens, and generated tokens into text as they come."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from MaxText.errors import Refusal
from MaxText.tokenizer import Tokenizer

_CONTEXT_TOKENS = 8  # A token's text can depend on those before it, as its leading space does.
_MOST_PENDING_TOKENS = 8  # A character takes at most 4. After this many, the bytes are taken to be no text.
_REPLACEMENT = "\ufffd"  # What a decoder gives for part of a character.


def encode_prompt(tokenizer: Tokenizer, prompt: str, add_bos: bool) -> list[int]:
    """Returns a prompt's ids. With `add_bos` they start with BOS, if the tokenizer has one. EOS is never added."""
    ids = tokenizer.encode([prompt])[0].tolist()
    if add_bos and tokenizer.bos_id is not None:
        ids.insert(0, tokenizer.bos_id)
    if not ids:
        raise Refusal("The prompt is empty, and there is no BOS to start from. Give it some text.")
    return ids


class StopTokens(NamedTuple):
    """The ids that end a completion. A special token is left out of the text; an ordinary one is its last word."""

    special: frozenset[int] = frozenset()
    ordinary: frozenset[int] = frozenset()

    @classmethod
    def of(cls, tokenizer: Tokenizer, ids: Iterable[int]) -> "StopTokens":
        stop_ids = frozenset(ids)
        known = {tokenizer.eos_id, *tokenizer.specials().values()}
        special = frozenset(i for i in stop_ids if i in known or i >= tokenizer.vocab_size)
        return cls(special, stop_ids - special)


class TextStream:
    """The text of one completion, which grows token by token.

    `on_text` gets each new stretch of it. Half a character is held back, and so is anything that may turn out to begin
    a stop string.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        on_text: Callable[[str], None] = lambda text: None,
        stop_tokens: StopTokens | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens or StopTokens()
        self._stops = [stop for stop in stops if stop]
        self._on_text = on_text
        self._context = list(prompt[-_CONTEXT_TOKENS:])  # The last tokens that have been decoded.
        self._pending: list[int] = []  # The tokens after those.
        self._sent_length = 0  # How much of the text `on_text` has had.
        self.text = ""
        self.pieces: list[str] = []  # What each token added to the text.

    def add(self, token: int) -> bool:
        """Takes the next token, and returns whether to stop: at a stop token, or before a stop string."""
        if token in self._stop_tokens.special:
            self.pieces.append("")
            return True
        self._pending.append(token)
        self.pieces.append(self._decode_pending(final=False))
        stop_starts = [self.text.find(stop, self._sent_length) for stop in self._stops]
        found = [start for start in stop_starts if start >= 0]
        if found:
            self.text = self.text[: min(found)]
            self._pending = []
            return True
        self._send_up_to(len(self.text) - self._possible_stop_length())
        return token in self._stop_tokens.ordinary

    def close(self) -> str:
        """Sends what has been held back, and returns the whole text."""
        self._decode_pending(final=True)
        self._send_up_to(len(self.text))
        return self.text

    def _decode_pending(self, final: bool) -> str:
        """Adds the pending tokens to the text and returns their part, unless they end in the middle of a character."""
        before = self._tokenizer.decode(self._context)
        while before.startswith(_REPLACEMENT):  # Some decoders spoil a whole run of bytes that starts in a character.
            del self._context[0]
            before = self._tokenizer.decode(self._context)
        after = self._tokenizer.decode(self._context + self._pending)
        is_incomplete = after.endswith(_REPLACEMENT) and len(self._pending) < _MOST_PENDING_TOKENS
        if is_incomplete and not final:
            return ""
        self._context = (self._context + self._pending)[-_CONTEXT_TOKENS:]
        self._pending = []
        piece = after[len(before) :]
        self.text += piece
        return piece

    def _possible_stop_length(self) -> int:
        """Returns the length of the longest end of the text that begins a stop string."""
        beginnings = (stop[:length] for stop in self._stops for length in range(1, len(stop)))
        return max((len(beginning) for beginning in beginnings if self.text.endswith(beginning)), default=0)

    def _send_up_to(self, end: int) -> None:
        if end > self._sent_length:
            self._on_text(self.text[self._sent_length : end])
            self._sent_length = end
