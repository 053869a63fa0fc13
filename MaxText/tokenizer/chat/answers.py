"""Finds out from a chat template which tokens end an answer, and what the model writes before one."""

import contextlib

from MaxText.errors import Refusal
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation, Message
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.chat.template import ChatTemplate
from MaxText.tokenizer.prepared import PreparedTokenizer

# The texts of sample conversations are digits, which no filter of a template changes.
_QUESTION_TEXT = "5140937281"
_REASONING_TEXT = "5140937282"
_ANSWER_TEXT = "5140937283"
_NEXT_TEXT = "5140937284"
_QUESTION = {"role": "user", "content": _QUESTION_TEXT}
_ANSWER = {"role": ASSISTANT, "content": _ANSWER_TEXT}
_NEXT = {"role": "user", "content": _NEXT_TEXT}
_REASONED = _ANSWER | dict.fromkeys(("thinking", "reasoning_content"), _REASONING_TEXT)


def answer_end_ids(encoder: ChatEncoder) -> list[int]:
    """Returns the tokens after which a model has finished its turn.

    A template may close earlier turns with another token than the last one. gpt-oss writes that token after its
    reasoning too, so it must not stop there.
    """
    last = first_special(encoder, _between(encoder, [_QUESTION, _ANSWER], _ANSWER_TEXT))
    earlier = first_special(encoder, _between(encoder, [_QUESTION, _ANSWER, _NEXT], _ANSWER_TEXT, _NEXT_TEXT))
    return [token for token in encoder.end_ids if last in (None, token) or token != earlier]


def ids_within_answers(tokenizer: PreparedTokenizer) -> set[int]:
    """Returns the tokens that close a part of the assistant's turn, but not the turn. Most templates have none."""
    with contextlib.suppress(Refusal):  # Whatever renders a conversation refuses a template that is not valid.
        if template := ChatTemplate.of(tokenizer):
            encoder = ChatEncoder(tokenizer, template)
            after_reasoning = _between(encoder, [_QUESTION, _REASONED], _REASONING_TEXT, _ANSWER_TEXT)
            return (set(encoder.end_ids) - set(answer_end_ids(encoder))) & {first_special(encoder, after_reasoning)}
    return set()


def answer_header(encoder: ChatEncoder) -> str:
    """Returns what the model writes just before its answer, as gpt-oss does after its reasoning. Most have none."""
    prompted = _between(encoder, [_QUESTION], _QUESTION_TEXT, as_prompt=True)
    answered = _between(encoder, [_QUESTION, _ANSWER], _QUESTION_TEXT, _ANSWER_TEXT)
    header = answered.removeprefix(prompted) if prompted and answered.startswith(prompted) else ""
    return header if header.endswith(tuple(encoder.turns.specials)) else ""


def _between(
    encoder: ChatEncoder, messages: list[Message], start: str, stop: str = _NEXT_TEXT, as_prompt: bool = False
) -> str:
    """Returns a sample conversation's text after `start` and before `stop`. It is empty if the template fails."""
    for first in ([], [{"role": "system", "content": "system"}]):  # Some insist on a system turn.
        with contextlib.suppress(Refusal):
            text = encoder.template.render(Conversation([*first, *messages]), as_prompt)
            return text.partition(start)[2].partition(stop)[0]
    return ""


def first_special(encoder: ChatEncoder, text: str) -> int | None:
    found = [(text.find(token), -len(token), token) for token in encoder.turns.specials if token in text]
    return encoder.tokenizer.specials()[min(found)[2]] if found else None
