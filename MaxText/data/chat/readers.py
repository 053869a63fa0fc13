"""Turns the records of SFT and of DPO into documents of ids with their loss masks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from MaxText import tokenizer as tokenizers
from MaxText.data.chat import records
from MaxText.data.chat.preference_pairs import pair_of_texts
from MaxText.data.corpus.documents import Document
from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.tokenizer.chat.conversation import Conversation
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.prepared import PreparedTokenizer

_VERSION = 1  # Of the rules by which a record becomes ids and a mask. Caches are named by it.


@dataclasses.dataclass(frozen=True)
class ConversationReader:
    """Makes one document of each record."""

    chat: ChatEncoder
    named: Sequence[str]  # The columns that the user has named.
    completion_only: bool

    def describe(self) -> dict[str, object]:
        rules = {"version": _VERSION, "columns": list(self.named), "completion_only": self.completion_only}
        return self.chat.description | rules

    def documents(self, columns: Columns, cells: Sequence[Any], is_columnar: bool) -> list[Document]:
        conversation, first = records.conversation_of(records.row_of(columns, cells, is_columnar), self.named)
        if not self.completion_only:
            return [Document(self.chat.whole(conversation))]
        return [_answers(self.chat, conversation, first)]


@dataclasses.dataclass(frozen=True)
class PairReader:
    """Makes two documents of each record: the chosen one, then the rejected one."""

    tokenizer: PreparedTokenizer
    keys: TokenizerKeys
    chat: ChatEncoder | None  # None takes plain texts as they are.
    named: Sequence[str]

    def describe(self) -> dict[str, object]:
        if self.chat:
            return self.chat.description | {"version": _VERSION, "pairs": list(self.named)}
        rules = self.keys.model_dump(mode="json", include={"add_bos", "add_eos", "lowercase", "special_markers"})
        return rules | {"version": _VERSION, "pairs": list(self.named), "tokenizer": tokenizers.digest(self.tokenizer)}

    def documents(self, columns: Columns, cells: Sequence[Any], is_columnar: bool) -> list[Document]:
        row = records.row_of(columns, cells, is_columnar)
        if self.chat:
            conversations, first = records.conversations_of_pair(row, self.named)
            return [_answers(self.chat, conversation, first) for conversation in conversations]
        pair = pair_of_texts(records.texts_of_pair(row, self.named), self.tokenizer, self.keys)
        return [Document(ids, np.arange(len(ids)) >= pair.prompt_length) for ids in (pair.chosen, pair.rejected)]


def _answers(chat: ChatEncoder, conversation: Conversation, first: int) -> Document:
    ids, mask = chat.with_mask(conversation, first)
    if not mask[1:].any():
        raise Refusal(" has no turn of the assistant's to learn from. Add one, or remove the record.")
    return Document(ids, mask)
