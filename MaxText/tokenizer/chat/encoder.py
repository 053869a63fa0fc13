"""From conversations to ids, and to the tokens that the assistant wrote."""

import dataclasses
import functools
import json
from collections.abc import Sequence

import numpy as np

from MaxText.errors import Refusal
from MaxText.tokenizer import digest, hugging_face
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation
from MaxText.tokenizer.chat.template import ChatTemplate
from MaxText.tokenizer.chat.turns import Span, Turns
from MaxText.tokenizer.prepared import PreparedTokenizer


@dataclasses.dataclass(frozen=True)
class ChatEncoder:
    """A tokenizer with its chat template. The template alone places BOS and EOS.

    Its refusals begin in the middle of a sentence: the caller puts the conversation's place in front.
    """

    tokenizer: PreparedTokenizer
    template: ChatTemplate

    @functools.cached_property
    def turns(self) -> Turns:
        added = json.loads(self.tokenizer.files()[hugging_face.FILE]).get("added_tokens") or ()
        return Turns(self.template, [token["content"] for token in added if token["special"]])

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end an assistant's turn."""
        specials = self.tokenizer.specials()
        return [specials[token] for token in self.turns.end_tokens]

    @functools.cached_property
    def description(self) -> dict[str, object]:
        """All that decides a conversation's ids."""
        template = self.template
        return {
            "tokenizer": digest(self.tokenizer),
            "rules": [self.tokenizer.lowercase, self.tokenizer.marker_ids],
            "template": [dict(template.sources), dict(template.tokens), str(template.today)],
        }

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the ids after which the assistant answers."""
        return self._ids(self.template.render(conversation, as_prompt=True)).tolist()

    def whole(self, conversation: Conversation) -> np.ndarray:
        return self._ids(self.template.render(conversation))

    def with_mask(self, conversation: Conversation, first: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids, and bool [ids]: true in the assistant's turns from message `first` on, but for weight 0."""
        text, spans = self.turns.find(conversation)
        messages = enumerate(conversation.messages)
        counts = [i >= first and turn.get("weight", 1) == 1 for i, turn in messages if turn["role"] == ASSISTANT]
        if not all(counts):
            if len(spans) != len(counts):
                raise Refusal(" has turns without a loss, but not one generation block for each. Mend the template.")
            spans = [span for span, has_loss in zip(spans, counts, strict=True) if has_loss]
        ids = self._ids(text)
        mask = np.zeros(len(ids), bool)
        for start, stop in self._token_spans(text, ids, [span for span in spans if span[0] < span[1]]):
            mask[start:stop] = True
        return ids, mask

    def _ids(self, text: str) -> np.ndarray:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Refusal(" has half of a surrogate pair. Mend or remove it.") from None
        ids = self.tokenizer.encode([text])[0]
        if not len(ids):
            raise Refusal(" is rendered as an empty text. Check the chat template.")
        return ids

    def _token_spans(self, text: str, ids: np.ndarray, spans: Sequence[Span]) -> list[tuple[int, int]]:
        """Returns the tokens that overlap each span. The `tokenizers` library gives no offsets from version 1.0 on."""
        pieces = [self._bytes[token] for token in ids.tolist()]
        if b"".join(pieces) == text.encode():
            ends = np.cumsum([len(piece) for piece in pieces])
            places = np.array([[len(text[:place].encode()) for place in span] for span in spans]).reshape(-1, 2)
            firsts = np.searchsorted(ends, places[:, 0], side="right")
            return list(zip(firsts, np.searchsorted(ends, places[:, 1]) + 1, strict=True))
        # The tokenizer changes the text, so the text up to each place is tokenized by itself.
        prefixes = self.tokenizer.encode([text[:place] for span in spans for place in span])
        shared = [_shared_length(prefix, ids) for prefix in prefixes]
        stops = [count + (count < len(prefix)) for count, prefix in zip(shared[1::2], prefixes[1::2], strict=True)]
        return list(zip(shared[::2], stops, strict=True))

    @functools.cached_property
    def _bytes(self) -> list[bytes]:
        """Each token's text."""
        texts = {**self.tokenizer.pieces(), **{token: name for name, token in self.tokenizer.specials().items()}}
        found = (texts.get(token, b"") for token in range(self.tokenizer.vocab_size))
        return [text if isinstance(text, bytes) else text.encode() for text in found]


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differing = np.flatnonzero(first[:size] != second[:size])
    return int(differing[0]) if len(differing) else size
