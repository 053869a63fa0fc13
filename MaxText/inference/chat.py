"""How a model is asked for its next turn, and how that turn is read."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from MaxText.errors import Refusal
from MaxText.inference.text import StopTokens
from MaxText.tokenizer.chat.answers import answer_end_ids, answer_header, first_special
from MaxText.tokenizer.chat.conversation import Conversation
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.chat.template import ChatTemplate, variables_of
from MaxText.tokenizer.prepared import PreparedTokenizer

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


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
        has_end_token = first_special(encoder, following) in ends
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
        return answer_header(self.encoder)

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
