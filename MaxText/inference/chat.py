"""How a model is asked for its next turn, and how that turn is read."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from MaxText.errors import Refusal
from MaxText.inference.text import StopTokens
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation, Message
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.chat.template import ChatTemplate, variables_of
from MaxText.tokenizer.prepared import PreparedTokenizer

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)

# The texts of sample conversations are digits, which no filter of a template changes.
_QUESTION_TEXT = "5140937281"
_REASONING_TEXT = "5140937282"
_ANSWER_TEXT = "5140937283"
_NEXT_TEXT = "5140937284"
_QUESTION = {"role": "user", "content": _QUESTION_TEXT}
_ANSWER = {"role": ASSISTANT, "content": _ANSWER_TEXT}
_NEXT = {"role": "user", "content": _NEXT_TEXT}
_REASONED = _ANSWER | dict.fromkeys(("thinking", "reasoning_content"), _REASONING_TEXT)


@dataclasses.dataclass(frozen=True)
class Chat:
    """A model's chat template, and what ends its answers."""

    encoder: ChatEncoder
    stop_tokens: StopTokens
    stops: Sequence[str]  # For a template that ends a turn with plain text.

    @classmethod
    def of(cls, encoder: ChatEncoder, stop_ids: Iterable[int]) -> "Chat":
        """`stop_ids` are those that end any completion of the model."""
        ends = answer_end_ids(encoder)
        stop_tokens = StopTokens.of(encoder.tokenizer, [*stop_ids, *ends])
        following = encoder.turns.before_next_question
        has_end_token = _first_special(encoder, following) in ends
        return cls(encoder, stop_tokens, [following] if following.strip() and not has_end_token else [])

    @classmethod
    def for_tokenizer(cls, tokenizer: PreparedTokenizer, stop_ids: Iterable[int]) -> "Chat":
        template = ChatTemplate.of(tokenizer)
        if template is None:
            raise Refusal(
                "The model has no chat template. Fine-tune it with configs/sft.yml, or set chat_template_path to the "
                "one that it was trained with."
            )
        return cls.of(ChatEncoder(tokenizer, template), stop_ids)

    @functools.cached_property
    def answer_header(self) -> str:
        """What the model itself writes just before its answer, as gpt-oss does after its reasoning. Most have none."""
        prompted = _between(self.encoder, [_QUESTION], _QUESTION_TEXT, as_prompt=True)
        answered = _between(self.encoder, [_QUESTION, _ANSWER], _QUESTION_TEXT, _ANSWER_TEXT)
        header = answered.removeprefix(prompted) if prompted and answered.startswith(prompted) else ""
        return header if header.endswith(tuple(self.encoder.turns.specials)) else ""

    def parts(self, text: str) -> tuple[str, str]:
        """Returns the reasoning and the answer in a turn that the model wrote."""
        if not self.answer_header or self.answer_header not in text:
            return "", text
        before, _, answer = text.rpartition(self.answer_header)
        # The reasoning has a header of the same form, and runs from there to the next special token.
        opening = max(filter(self.answer_header.endswith, self.encoder.turns.specials), key=len)
        specials = "|".join(map(re.escape, self.encoder.turns.specials))
        return "\n".join(re.split(specials, part)[0] for part in before.split(opening)[1:]), answer

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the ids that the answer follows. A refusal begins in the middle of a sentence."""
        read = variables_of(self.encoder.template.source_for(conversation))
        for name in (*conversation.options, *(["tools"] if conversation.tools else [])):
            if name not in read:
                raise Refusal(f" comes with {name:.60}, which the chat template does not read. Leave that out.")
        return self.encoder.prompt(conversation)


def answer_end_ids(encoder: ChatEncoder) -> list[int]:
    """Returns the tokens after which a model has finished its turn.

    A template may close earlier turns with another token than the last one. gpt-oss writes that token after its
    reasoning too, so it must not stop there.
    """
    last = _first_special(encoder, _between(encoder, [_QUESTION, _ANSWER], _ANSWER_TEXT))
    earlier = _first_special(encoder, _between(encoder, [_QUESTION, _ANSWER, _NEXT], _ANSWER_TEXT, _NEXT_TEXT))
    return [token for token in encoder.end_ids if last in (None, token) or token != earlier]


def ids_within_answers(tokenizer: PreparedTokenizer) -> set[int]:
    """Returns the tokens that close a part of the assistant's turn, but not the turn. Most templates have none."""
    with contextlib.suppress(Refusal):  # Whatever renders a conversation refuses a template that is not valid.
        if template := ChatTemplate.of(tokenizer):
            encoder = ChatEncoder(tokenizer, template)
            after_reasoning = _between(encoder, [_QUESTION, _REASONED], _REASONING_TEXT, _ANSWER_TEXT)
            return (set(encoder.end_ids) - set(answer_end_ids(encoder))) & {_first_special(encoder, after_reasoning)}
    return set()


def _between(
    encoder: ChatEncoder, messages: list[Message], start: str, stop: str = _NEXT_TEXT, as_prompt: bool = False
) -> str:
    """Returns a sample conversation's text after `start` and before `stop`. It is empty if the template fails."""
    for first in ([], [{"role": "system", "content": "system"}]):  # Some insist on a system turn.
        with contextlib.suppress(Refusal):
            text = encoder.template.render(Conversation([*first, *messages]), as_prompt)
            return text.partition(start)[2].partition(stop)[0]
    return ""


def _first_special(encoder: ChatEncoder, text: str) -> int | None:
    found = [(text.find(token), -len(token), token) for token in encoder.turns.specials if token in text]
    return encoder.tokenizer.specials()[min(found)[2]] if found else None


class ToolCall(NamedTuple):
    """A function that the model wants to be run."""

    name: str
    arguments: str  # JSON.


def tool_calls_in(answer: str) -> tuple[str, list[ToolCall]]:
    """Returns an answer's text, and its calls: JSON objects between `<tool_call>` tags, or one that is all of it.

    Whatever is not well formed stays text.
    """
    calls = []

    def taken(match: re.Match[str]) -> str:
        call = _call(match[1])
        if call:
            calls.append(call)
        return "" if call else match[0]

    if whole := _call(answer.removeprefix("<|python_tag|>")):
        return "", [whole]
    rest = _TAGGED_CALL.sub(taken, answer)
    return rest.strip() if calls else answer, calls


def _call(text: str) -> ToolCall | None:
    try:
        fields: Any = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or not isinstance(fields.get("name"), str):
        return None
    arguments = fields.get("arguments", fields.get("parameters"))
    return ToolCall(fields["name"], json.dumps(arguments)) if isinstance(arguments, dict) else None
