"""Turns the records of SFT and of DPO into documents of ids with their loss masks."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from MaxText import console
from MaxText import tokenizer as tokenizers
from MaxText.data.chat.rules_1 import records
from MaxText.data.chat.rules_1.pairs import Pair
from MaxText.data.corpus.documents import Document, as_text
from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation, Message
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.chat.forms import ANSWER, NEXT_QUESTION, QUESTION
from MaxText.tokenizer.chat.markers import BLOCK_END, BLOCK_START, marker, unmarked
from MaxText.tokenizer.chat.template import has_generation_blocks, variables_of
from MaxText.tokenizer.chat.turns import UNFOUND, Span, Turns
from MaxText.tokenizer.prepared import PreparedTokenizer

_VERSION = 1  # Of the rules by which a record becomes ids and a mask. Caches are named by it.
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


@dataclasses.dataclass(frozen=True)
class ConversationReader:
    """Makes one document of each record."""

    chat: ChatEncoder
    named: Sequence[str]  # The columns that the user has named.
    completion_only: bool

    @functools.cached_property
    def _finder(self) -> TurnFinder:
        return TurnFinder(self.chat.turns)

    def describe(self) -> dict[str, object]:
        rules = {"version": _VERSION, "columns": list(self.named), "completion_only": self.completion_only}
        return self.chat.description | rules

    def documents(self, columns: Columns, cells: Sequence[Any], is_columnar: bool) -> list[Document]:
        conversation, first = records.conversation_of(records.row_of(columns, cells, is_columnar), self.named)
        if not self.completion_only:
            return [Document(self.chat.ids(self.chat.template.render(conversation)))]
        return [_answers(self.chat, self._finder, conversation, first)]


@dataclasses.dataclass(frozen=True)
class PairReader:
    """Makes two documents of each record: the chosen one, then the rejected one."""

    tokenizer: PreparedTokenizer
    keys: TokenizerKeys
    chat: ChatEncoder | None  # None takes plain texts as they are.
    named: Sequence[str]
    reads_prompts: bool = True  # A run of version 0.1.0 read only the columns that were named.

    @functools.cached_property
    def _finder(self) -> TurnFinder:
        assert self.chat is not None
        return TurnFinder(self.chat.turns)

    def describe(self) -> dict[str, object]:
        if self.chat:
            return self.chat.description | {"version": _VERSION, "pairs": list(self.named)}
        rules = self.keys.model_dump(mode="json", include={"add_bos", "add_eos", "lowercase", "special_markers"})
        return rules | {"version": _VERSION, "pairs": list(self.named), "tokenizer": tokenizers.digest(self.tokenizer)}

    def documents(self, columns: Columns, cells: Sequence[Any], is_columnar: bool) -> list[Document]:
        row = records.row_of(columns, cells, is_columnar)
        if self.chat:
            conversations, first = records.conversations_of_pair(row, self.named)
            return [_answers(self.chat, self._finder, conversation, first) for conversation in conversations]
        texts = records.texts_of_pair(row, self.named)
        if not self.reads_prompts and len(texts) > len(self.named):
            console.warn_once("This run began without its prompt column, and goes on so. A new run reads it.")
            texts = texts[1:]
        pair = _pair_of_texts(texts, self.tokenizer, self.keys)
        return [Document(ids, np.arange(len(ids)) >= pair.prompt_length) for ids in (pair.chosen, pair.rejected)]


def _pair_of_texts(texts: Sequence[Any], tokenizer: PreparedTokenizer, keys: TokenizerKeys) -> Pair:
    """Takes [prompt, chosen, rejected], or [chosen, rejected], where the prompt is whatever both begin with.

    A refusal begins in the middle of a sentence.
    """
    if not all(isinstance(text, str) for text in texts):
        raise Refusal(": the columns of a pair should each hold text, or else messages in every record.")
    bos = [tokenizer.bos_id] if keys.add_bos and tokenizer.bos_id is not None else []
    eos = [tokenizer.eos_id] if keys.add_eos and tokenizer.eos_id is not None else []
    encoded = [ids.tolist() for ids in tokenizer.encode([as_text(text) for text in texts])]
    has_prompt = len(encoded) == 3
    prompt = bos + encoded[0] if has_prompt else bos
    chosen = prompt + encoded[-2] + eos
    rejected = prompt + encoded[-1] + eos
    prompt_length = len(prompt if has_prompt else os.path.commonprefix([chosen, rejected]))
    if max(len(chosen), len(rejected)) <= max(prompt_length, 1):
        raise Refusal(" has no answer that differs from the other. Remove it.")
    return Pair(np.array(chosen, np.int32), np.array(rejected, np.int32), prompt_length)


def _answers(chat: ChatEncoder, finder: TurnFinder, conversation: Conversation, first: int) -> Document:
    text, spans = finder.find(conversation)
    messages = enumerate(conversation.messages)
    counts = [i >= first and turn.get("weight", 1) == 1 for i, turn in messages if turn["role"] == ASSISTANT]
    if not all(counts):
        if len(spans) != len(counts):
            raise Refusal(" has turns without a loss, but not one generation block for each. Mend the template.")
        spans = [span for span, has_loss in zip(spans, counts, strict=True) if has_loss]
    ids, mask = chat.masked(text, spans)
    if not mask[1:].any():
        raise Refusal(" has no turn of the assistant's to learn from. Add one, or remove the record.")
    return Document(ids, mask)
