"""Turns the records of SFT and of DPO into documents of ids with their loss masks.

The refusals here begin in the middle of a sentence: the caller puts the record's place in front.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from MaxText import tokenizer as tokenizers
from MaxText.data.chat.messages import TurnReader
from MaxText.data.chat.records import Exchange, Layout, NoAnswer
from MaxText.data.corpus.documents import Document
from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.pyconfig.sections.fine_tuning import ChatKeys
from MaxText.tokenizer.chat.conversation import ASSISTANT, REASONING_FIELDS, Conversation
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.prepared import PreparedTokenizer

_VERSION = 2  # Of the rules by which a record becomes ids and a mask. Caches are named by it.


@dataclasses.dataclass(frozen=True)
class TuningReader:
    """Makes a document of each conversation, and two of each pair: the chosen one, then the rejected one."""

    layout: Layout
    keys: ChatKeys
    tokenizer: PreparedTokenizer
    text_keys: TokenizerKeys
    chat: ChatEncoder | None  # None takes the texts of pairs as they are.

    def describe(self) -> dict[str, object]:
        rules = {
            "version": _VERSION,
            "pairs" if self.layout.are_pairs else "columns": list(self.layout.named),
            "ignored": sorted(self.layout.ignored),
            "completion_only": self.keys.sft_train_on_completion_only,
            "skips": "no_answer" in self.keys.skip_records,
        }
        if self.chat:
            return rules | self.chat.description
        text = self.text_keys.model_dump(mode="json", include={"add_bos", "add_eos", "lowercase", "special_markers"})
        return rules | text | {"tokenizer": tokenizers.digest(self.tokenizer)}

    def documents(self, columns: Columns, cells: Sequence[Any], is_columnar: bool) -> list[Document]:
        fields = self.layout.fields(cells[0], is_columnar)
        try:
            if not self.chat:
                return self._of_texts(*self.layout.texts(fields))
            turns = TurnReader(self.chat.forms, self.layout.ignored, self.keys.sft_train_on_completion_only)
            return self._of_exchange(self.chat, self.layout.exchange(fields, turns))
        except NoAnswer:
            if "no_answer" in self.keys.skip_records:
                return []
            raise

    def _of_exchange(self, chat: ChatEncoder, exchange: Exchange) -> list[Document]:
        if not self.keys.sft_train_on_completion_only:
            return [Document(ids) for ids in chat.without_masks(exchange.conversations[0])]
        documents = []
        for side, conversation in enumerate(exchange.conversations):
            answers = _answers(conversation, exchange.first, may_be_empty=side > 0)  # Silence may well be rejected.
            examples = chat.with_masks(conversation, answers)
            if self.layout.are_pairs and len(examples) > 1:
                raise Refusal(
                    " has answers of several turns, and the chat template writes only the last one in full. "
                    "Let the pair differ in its last turn alone, or set another chat_template."
                )
            documents += [Document(ids, mask) for ids, mask in examples]
        return documents

    def _of_texts(self, prompt: str, chosen: str, rejected: str) -> list[Document]:
        """The prompt and an answer are tokenized as one text, so that nothing comes between them."""
        if chosen.startswith(prompt) and rejected.startswith(prompt):
            prompt = ""
        encoded = self.tokenizer.encode([prompt + chosen, prompt + rejected, prompt])
        *sides, start = (self._with_bos(ids.tolist()) for ids in encoded)
        eos = self.tokenizer.eos_id
        if self.text_keys.add_eos and eos is not None:
            sides = [ids if ids[-1:] == [eos] else [*ids, eos] for ids in sides]
        shared = len(os.path.commonprefix([*sides, start] if prompt else sides))
        if not shared:  # A first token is only an input, so another must stand before one that is to be scored.
            lead = self.tokenizer.bos_id if self.tokenizer.bos_id is not None else eos
            if lead is None:
                raise Refusal(" has no prompt, and the tokenizer has no BOS or EOS to put before it. Add a prompt.")
            sides = [[lead, *ids] for ids in sides]
            shared = 1
        if max(map(len, sides)) <= shared:
            raise NoAnswer("has no answer that differs from the other")
        return [Document(np.array(ids, np.int32), np.arange(len(ids)) >= shared) for ids in sides]

    def _with_bos(self, ids: list[int]) -> list[int]:
        bos = self.tokenizer.bos_id
        return [bos, *ids] if self.text_keys.add_bos and bos is not None and ids[:1] != [bos] else ids


def _answers(conversation: Conversation, first: int, may_be_empty: bool) -> list[int]:
    """Returns the numbers of the messages that have a loss."""
    answers = []
    for number, message in enumerate(conversation.messages):
        if number >= first and message["role"] == ASSISTANT and message.get("weight", 1):
            has_more = message.get("tool_calls") or message.get(REASONING_FIELDS[0])
            if not (message["content"].strip() or has_more or may_be_empty):
                raise NoAnswer(f"has an empty answer in turn {number + 1}")
            answers.append(number)
    if not answers:
        raise NoAnswer("has no turn of the assistant's to learn from")
    return answers
