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
from MaxText.data.chat.rules_1.turns import TurnFinder
from MaxText.data.corpus.documents import Document, as_text
from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.prepared import PreparedTokenizer

_VERSION = 1  # Of the rules by which a record becomes ids and a mask. Caches are named by it.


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

    def has_unnamed_prompt(self, columns: Columns, cells: Sequence[Any]) -> bool:
        texts = records.texts_of_pair(records.row_of(columns, cells), self.named)
        return self.reads_prompts and len(texts) > len(self.named)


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
