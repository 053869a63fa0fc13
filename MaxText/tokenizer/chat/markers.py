"""Markers in a conversation's texts, which show whether and where a chat template writes each of them."""

import dataclasses
import enum
import re
from typing import Any, NamedTuple

from MaxText.tokenizer.chat.conversation import REASONING_FIELDS, Conversation, Message

# Markers are digits, which no filter of a template changes.
STEM = "80417395526108"
_MARKER = re.compile(rf"{STEM}(\d{{7}})")
BLOCK_START = 9_999_998
BLOCK_END = 9_999_999
_CLOSING_TAG = re.compile(r"</\w{1,30}>\Z")
_LONGEST_TAG = 33
_THINK = "<think>"
_END_OF_THINK = "</think>"
TOOLS = -1  # Stands for the list of tools, where a message's number would.


class Kind(enum.Enum):
    """The kinds of text in a conversation. The values are their names in a record."""

    CONTENT = "content"
    REASONING = "reasoning"
    CALL = "tool_calls"
    TOOL = "tools"


class Part(NamedTuple):
    """One text of a conversation."""

    message: int
    kind: Kind
    text: str  # What stands before its marker. For a tool or a call, that is the name.


def marker(number: int) -> str:
    return f"{STEM}{number:07d}"


def unmarked(marked: str) -> tuple[str, list[tuple[int, int]]]:
    """Returns a text without its markers, and each marker's number and place in that."""
    pieces = _MARKER.split(marked)
    places = []
    place = 0
    for before, number in zip(pieces[::2], pieces[1::2], strict=False):
        place += len(before)
        places.append((int(number), place))
    return "".join(pieces[::2]), places


class Marking:
    """A conversation with a marker in each text. A marker's number is the index of its part."""

    def __init__(self, conversation: Conversation) -> None:
        self.parts: list[Part] = []
        messages = [self._message(number, message) for number, message in enumerate(conversation.messages)]
        tools = conversation.tools and [self._named(TOOLS, Kind.TOOL, tool) for tool in conversation.tools]
        self.conversation = dataclasses.replace(conversation, messages=messages, tools=tools)

    def _message(self, number: int, message: Message) -> Message:
        marked = message | {"content": self._content(number, message["content"])}
        for field in REASONING_FIELDS:
            if isinstance(message.get(field), str):
                marked[field] = self._text(number, Kind.REASONING, message[field])
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._named(number, Kind.CALL, call) for call in message["tool_calls"]]
        return marked

    def _content(self, number: int, content: Any) -> Any:
        if isinstance(content, dict) and content:  # A tool's result.
            *_, last = content
            key = self._text(number, Kind.CONTENT, str(last))
            return {key if name == last else name: value for name, value in content.items()}
        if not isinstance(content, str):
            return content
        reasoning, end, answer = content.partition(_END_OF_THINK)
        if end and reasoning.replace(_THINK, "").strip():  # Some templates keep one of the two, and drop the other.
            return self._text(number, Kind.REASONING, reasoning) + end + self._text(number, Kind.CONTENT, answer)
        return self._text(number, Kind.CONTENT, content)

    def _named(self, number: int, kind: Kind, item: dict[str, Any]) -> dict[str, Any]:
        function = item["function"]
        return item | {"function": function | {"name": self._text(number, kind, function["name"])}}

    def _text(self, number: int, kind: Kind, text: str) -> str:
        """The marker goes before any space or closing tag at the end, which a template may trim or look for."""
        before = text.rstrip()
        if tag := _CLOSING_TAG.search(before, max(len(before) - _LONGEST_TAG, 0)):
            before = before[: tag.start()].rstrip() or before
        if not before:
            return text
        self.parts.append(Part(number, kind, before.lstrip()))
        return before + marker(len(self.parts) - 1) + text[len(before) :]
