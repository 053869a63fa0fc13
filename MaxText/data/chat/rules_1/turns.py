"""Finds the assistant's turns in a rendered conversation."""

import dataclasses
import functools
from collections.abc import Sequence

from MaxText import console
from MaxText.errors import Refusal
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation, Message
from MaxText.tokenizer.chat.forms import ANSWER, NEXT_QUESTION, QUESTION
from MaxText.tokenizer.chat.markers import BLOCK_END, BLOCK_START, marker, unmarked
from MaxText.tokenizer.chat.template import has_generation_blocks, variables_of
from MaxText.tokenizer.chat.turns import UNFOUND, Span, Turns

_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "name", "arguments": {"key": marker(1)}}}
_TOOL = {"name": "name", "description": "", "parameters": {"type": "object", "properties": {}}}


@dataclasses.dataclass(frozen=True)
class TurnFinder:
    """Goes by generation blocks, or else by a marker at the end of each message."""

    _samples: Turns

    @functools.cached_property
    def end_tokens(self) -> list[str]:
        """The special tokens that end a turn: the last of a conversation, an earlier one, and one that calls a tool."""
        calling = {"role": ASSISTANT, "content": "", "tool_calls": [_CALL]}
        tails = [
            self._samples.after(1, Conversation([QUESTION, ANSWER])),
            self._samples.after(1, Conversation([QUESTION, ANSWER, NEXT_QUESTION])),
            self._samples.after(1, Conversation([QUESTION, calling], [{"type": "function", "function": _TOOL}])),
        ]
        found = [token for tail in tails if (token := self._samples.first_special(tail))]
        return list(dict.fromkeys(found))

    def find(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Returns the text, and a span for each of the assistant's messages or else for each generation block."""
        source = self._samples.template.source_for(conversation)
        text = self._samples.template.render(conversation)
        _warn_of_unread_tools(conversation, source)
        if has_generation_blocks(source):
            marked = self._samples.template.render(conversation, marks=(marker(BLOCK_START), marker(BLOCK_END)))
            plain, places = unmarked(marked)
            if plain != text:
                raise Refusal(UNFOUND)
            starts, stops = ([place for own, place in places if own == kind] for kind in (BLOCK_START, BLOCK_END))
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
            plain, places = unmarked(self._samples.template.render(dataclasses.replace(conversation, messages=marked)))
            if plain == text:
                ends = dict(places)
                for role in sorted({messages[i]["role"] for i in chosen - ends.keys()}):
                    console.warn_once(f"The chat template leaves out the text of some {role} turns.")
                return ends
        raise Refusal(UNFOUND)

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
        header, lead = self._samples.opening
        if header and (found := text.find(header, after, end if content_start is None else content_start)) >= 0:
            return found + len(header)
        if content_start is not None:
            return content_start
        if header or end is not None:
            raise Refusal(UNFOUND)
        return after + len(lead) if text.startswith(lead, after) else after

    def _stop(self, text: str, after: int, limit: int) -> int:
        """Returns the place after the token that ends a turn, which lies before `limit`."""
        found = [(place, token) for token in self.end_tokens if (place := text.find(token, after, limit)) >= 0]
        if found:
            place, token = min(found)
            return place + len(token)
        closing = self._samples.after(1, Conversation([QUESTION, ANSWER]))
        place = text.find(closing or self._samples.before_next_question, after, limit)
        if place >= 0:
            return place + len(closing)
        return limit if limit == len(text) else after

    def _with_end_token(self, text: str, stop: int) -> int:
        """Some templates close a generation block just before the token that ends the turn."""
        if text[:stop].rstrip().endswith(tuple(self.end_tokens)):
            return stop
        return stop + next((len(token) for token in self.end_tokens if text.startswith(token, stop)), 0)


def _marked(message: Message, number: int) -> Message:
    """The marker goes before any space at the end, which a template may trim."""
    content = message["content"]
    end = len(content.rstrip())
    return message | {"content": content[:end] + marker(number) + content[end:]}


def _warn_of_unread_tools(conversation: Conversation, source: str) -> None:
    if conversation.tools and "tools" not in variables_of(source):
        console.warn_once("Some conversations have tools, which the chat template leaves out.")
    if "tool_calls" not in source and any(message.get("tool_calls") for message in conversation.messages):
        console.warn_once("Some conversations have tool_calls, which the chat template leaves out.")
