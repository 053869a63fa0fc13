"""Finds the assistant's turns in a rendered conversation.

A template with generation blocks says where they are. Any other is rendered once more with a marker at the end of
each message. A turn then reaches from the header that a prompt ends with to the token that ends a turn, both of
which small sample conversations reveal.
"""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Collection, Sequence

from MaxText import console
from MaxText.errors import Refusal
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation, Message
from MaxText.tokenizer.chat.template import ChatTemplate, has_generation_blocks, variables_of

Span = tuple[int, int]  # Of characters.

# Markers are digits, which no filter of a template changes.
_STEM = "80417395526108"
_MARKER = re.compile(rf"{_STEM}(\d{{7}})")
_BLOCK_START, _BLOCK_END = 9_999_998, 9_999_999
_UNFOUND = (
    " is rendered so that the assistant's turns cannot be found. "
    "Put {% generation %} and {% endgeneration %} around them in the chat template."
)


def _marker(number: int) -> str:
    return f"{_STEM}{number:07d}"


_QUESTION, _ANSWER, _NEXT = (
    {"role": role, "content": _marker(number)} for number, role in enumerate(("user", ASSISTANT, "user"))
)
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "name", "arguments": {"key": _marker(1)}}}
_TOOL = {"name": "name", "description": "", "parameters": {"type": "object", "properties": {}}}


@dataclasses.dataclass(frozen=True)
class Turns:
    """How one template lays out the assistant's turns. `specials` are the texts of the tokenizer's special tokens."""

    template: ChatTemplate
    specials: Collection[str]

    @functools.cached_property
    def end_tokens(self) -> list[str]:
        """The special tokens that end a turn: the last of a conversation, an earlier one, and one that calls a tool."""
        calling = {"role": ASSISTANT, "content": "", "tool_calls": [_CALL]}
        tails = [
            self._after(1, Conversation([_QUESTION, _ANSWER])),
            self._after(1, Conversation([_QUESTION, _ANSWER, _NEXT])),
            self._after(1, Conversation([_QUESTION, calling], [{"type": "function", "function": _TOOL}])),
        ]
        found = [token for tail in tails if (token := self._first_special(tail))]
        return list(dict.fromkeys(found))

    @functools.cached_property
    def before_next_question(self) -> str:
        """The text between an answer and the next question. Without an end token, an answer ends there."""
        return self._after(1, Conversation([_QUESTION, _ANSWER, _NEXT])).rstrip(" ")

    def find(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Returns the text, and a span for each of the assistant's messages or else for each generation block."""
        source = self.template.source_for(conversation)
        text = self.template.render(conversation)
        _warn_of_unread_tools(conversation, source)
        if has_generation_blocks(source):
            marked = self.template.render(conversation, marks=(_marker(_BLOCK_START), _marker(_BLOCK_END)))
            plain, places = _unmarked(marked)
            if plain != text:
                raise Refusal(_UNFOUND)
            starts, stops = ([place for own, place in places if own == kind] for kind in (_BLOCK_START, _BLOCK_END))
            return text, [(start, self._with_end_token(text, stop)) for start, stop in zip(starts, stops, strict=True)]
        return text, self._spans(conversation.messages, text, self._content_ends(conversation, text))

    def _content_ends(self, conversation: Conversation, text: str) -> dict[int, int]:
        """Returns where each message's text ends, by its number. A template may test how a user's text ends."""
        messages = conversation.messages
        with_text = [
            i for i, turn in enumerate(messages) if isinstance(turn["content"], str) and turn["content"].strip()
        ]
        for chosen in (set(with_text), {i for i in with_text if messages[i]["role"] == ASSISTANT}):
            marked = [_marked(turn, i) if i in chosen else turn for i, turn in enumerate(messages)]
            plain, places = _unmarked(self.template.render(dataclasses.replace(conversation, messages=marked)))
            if plain == text:
                ends = dict(places)
                for role in sorted({messages[i]["role"] for i in chosen - ends.keys()}):
                    console.warn_once(f"The chat template leaves out the text of some {role} turns.")
                return ends
        raise Refusal(_UNFOUND)

    def _spans(self, messages: Sequence[Message], text: str, ends: dict[int, int]) -> list[Span]:
        spans = []
        place = 0  # All before it belongs to earlier turns.
        for number, message in enumerate(messages):
            end = ends.get(number)
            if message["role"] == ASSISTANT:
                start = self._start(text, place, message["content"], end)
                following = min((own for later, own in ends.items() if later > number), default=len(text))
                place = self._stop(text, start if end is None else end, following)
                spans.append((start, place))
            elif end is not None and message["role"] != "system":  # Some move a system turn to the last question.
                place = max(place, end)
        return spans

    def _start(self, text: str, after: int, content: str, end: int | None) -> int:
        """Returns where a turn's own text begins. Its content ends at `end`, if it has any."""
        content = content.strip()
        content_start = end - len(content) if end is not None and text.endswith(content, 0, end) else None
        header, lead = self._opening
        if header and (found := text.find(header, after, end if content_start is None else content_start)) >= 0:
            return found + len(header)
        if content_start is not None:
            return content_start
        if header or end is not None:
            raise Refusal(_UNFOUND)
        return after + len(lead) if text.startswith(lead, after) else after

    def _stop(self, text: str, after: int, limit: int) -> int:
        """Returns the place after the token that ends a turn, which lies before `limit`."""
        found = [(place, token) for token in self.end_tokens if (place := text.find(token, after, limit)) >= 0]
        if found:
            place, token = min(found)
            return place + len(token)
        closing = self._after(1, Conversation([_QUESTION, _ANSWER]))
        place = text.find(closing or self.before_next_question, after, limit)
        if place >= 0:
            return place + len(closing)
        return limit if limit == len(text) else after

    def _with_end_token(self, text: str, stop: int) -> int:
        """Some templates close a generation block just before the token that ends the turn."""
        if text[:stop].rstrip().endswith(tuple(self.end_tokens)):
            return stop
        return stop + next((len(token) for token in self.end_tokens if text.startswith(token, stop)), 0)

    @functools.cached_property
    def _opening(self) -> tuple[str, str]:
        """What a prompt adds before an answer, and all that lies between a question and that answer."""
        between = self._after(0, Conversation([_QUESTION, _ANSWER]))
        lead = os.path.commonprefix([between, self._after(0, Conversation([_QUESTION]), as_prompt=True)])
        closing = os.path.commonprefix([lead, self._after(0, Conversation([_QUESTION]))])
        return lead[len(closing) :], lead

    def _after(self, number: int, sample: Conversation, as_prompt: bool = False) -> str:
        """Returns a sample's text from one marker to the next. It is empty if the template cannot render that."""
        system = {"role": "system", "content": "system"}
        for messages in (sample.messages, [system, *sample.messages]):  # Some insist on a system turn.
            with contextlib.suppress(Refusal):
                text = self.template.render(dataclasses.replace(sample, messages=messages), as_prompt)
                return text.partition(_marker(number))[2].partition(_STEM)[0]
        return ""

    def _first_special(self, text: str) -> str:
        found = [(text.find(token), -len(token), token) for token in self.specials if token in text]
        return min(found)[2] if found else ""


def _marked(message: Message, number: int) -> Message:
    """The marker goes before any space at the end, which a template may trim."""
    content = message["content"]
    end = len(content.rstrip())
    return message | {"content": content[:end] + _marker(number) + content[end:]}


def _unmarked(marked: str) -> tuple[str, list[tuple[int, int]]]:
    """Returns a text without its markers, and each marker's number and place in that."""
    parts = _MARKER.split(marked)
    places = []
    place = 0
    for before, number in zip(parts[::2], parts[1::2], strict=False):
        place += len(before)
        places.append((int(number), place))
    return "".join(parts[::2]), places


def _warn_of_unread_tools(conversation: Conversation, source: str) -> None:
    if conversation.tools and "tools" not in variables_of(source):
        console.warn_once("Some conversations have tools, which the chat template leaves out.")
    if "tool_calls" not in source and any(message.get("tool_calls") for message in conversation.messages):
        console.warn_once("Some conversations have tool_calls, which the chat template leaves out.")
