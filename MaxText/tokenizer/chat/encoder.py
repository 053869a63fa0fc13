"""From conversations to ids, and to the tokens that the assistant wrote."""

import dataclasses
import functools
import json
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from MaxText.errors import Refusal
from MaxText.tokenizer import digest, hugging_face
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation
from MaxText.tokenizer.chat.forms import Forms
from MaxText.tokenizer.chat.markers import Kind, Part
from MaxText.tokenizer.chat.template import ChatTemplate
from MaxText.tokenizer.chat.turns import Rendering, Span, Turns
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
        eos = next((name for name, token in self.tokenizer.specials().items() if token == self.tokenizer.eos_id), "")
        return Turns(self.template, [token["content"] for token in added if token["special"]], eos)

    @functools.cached_property
    def forms(self) -> Forms:
        return Forms(self.template)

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
        return self.ids(self.template.render(self.forms.adapted(conversation), as_prompt=True)).tolist()

    def with_masks(self, conversation: Conversation, answers: Collection[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns ids, each with bool [ids] that is true in some of the `answers`, which are numbers of messages.

        Each answer has its loss once, with all its texts and its end token. A template may write those only for the
        last turn, as Qwen3's does with reasoning. The conversation up to such an answer is then a further example.
        """
        examples = []
        waiting = set(answers)
        for rendering in self._renderings(conversation, answers):
            spans = [span for number in waiting for span in rendering.spans.get(number, ())]
            waiting -= rendering.spans.keys()
            if spans:
                examples.append(self.masked(rendering.text, spans))
        return examples[::-1]

    def without_masks(self, conversation: Conversation) -> list[np.ndarray]:
        """Returns the ids of the conversation, after those of any beginnings that have texts which it leaves out."""
        return [self.ids(rendering.text) for rendering in self._renderings(conversation, ())][::-1]

    def _renderings(self, conversation: Conversation, answers: Collection[int]) -> Iterator[Rendering]:
        """Yields the conversation, then ever shorter beginnings, until each text and answer has been in one."""
        conversation = self.forms.adapted(conversation)
        messages = conversation.messages
        unwritten = set(range(len(messages)))
        unended = set(answers)
        while waiting := unwritten | unended:
            last = max(waiting)
            rendering = self.turns.find(dataclasses.replace(conversation, messages=messages[: last + 1]))
            for part in rendering.left_out:
                if part.kind is Kind.TOOL or part.message == last or messages[part.message]["role"] != ASSISTANT:
                    raise _left_out(part, conversation)
            unwritten &= {part.message for part in rendering.left_out}
            unended -= rendering.spans.keys()
            yield rendering

    def masked(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        """Returns a text's ids, and bool [ids], which is true for those that overlap a span."""
        ids = self.ids(text)
        mask = np.zeros(len(ids), bool)
        for start, stop in self._token_spans(text, ids, [span for span in spans if span[0] < span[1]]):
            mask[start:stop] = True
        return ids, mask

    def ids(self, text: str) -> np.ndarray:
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


def _left_out(part: Part, conversation: Conversation) -> Refusal:
    fix = "Set chat_template_path to a template that writes it, or chat_template=chatml"
    if part.kind is Kind.TOOL:
        return Refusal(f" has tools, which the chat template leaves out.\n{fix}, or add tools to ignored_data_columns.")
    message = conversation.messages[part.message]
    if part.kind is Kind.REASONING and part.text not in (message["content"] or ""):
        fix += ", or add the reasoning's field to ignored_data_columns"
    return Refusal(
        f" has a turn of the role {message['role']} whose {part.kind.value} the chat template leaves out: "
        f"{part.text[:40]!r}.\n{fix}."
    )


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differing = np.flatnonzero(first[:size] != second[:size])
    return int(differing[0]) if len(differing) else size
