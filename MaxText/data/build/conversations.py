"""Gives the corpora of SFT and of DPO their readers."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from MaxText.data.chat.reader import TuningReader
from MaxText.data.chat.records import Layout
from MaxText.data.chat.rules_1 import readers as readers_1
from MaxText.data.chat.rules_1 import records as records_1
from MaxText.data.corpus.corpus import Corpus, Reader
from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.store import trees
from MaxText.store.records import Record
from MaxText.store.run_store import RunStore
from MaxText.store.tokenizers import find_tokenizer
from MaxText.tokenizer.chat import choice
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.chat.template import ChatTemplate
from MaxText.tokenizer.prepared import PreparedTokenizer

Answer = TypeVar("Answer")

_PAIR = ("chosen", "rejected")


def columns(config: Config, split: str) -> Columns | None:
    """Returns the columns of conversations or of pairs, if the run is to read those."""
    are_pairs = config.preference.use_dpo
    if not are_pairs and not (config.chat.use_sft and getattr(config.data, f"tokenize_{split}_data")):
        return None
    layout = _layout(config, split)
    if config.data.data_rules == 1:
        return (records_1.pair_columns if are_pairs else records_1.conversation_columns)(layout.named, layout.key)
    return layout.columns


def read_as_asked(config: Config, corpora: Sequence[Corpus], split: str = "train") -> list[Corpus]:
    """Returns the corpora as they are, unless the run is one of SFT or DPO."""
    if config.preference.use_dpo:
        reader = _reader(config, split, has_template=needs_template(config, corpora, split))
        return [_read_by(reader, corpus, config, split) for corpus in corpora]
    if not config.chat.use_sft:
        return list(corpora)
    found = _conversations(config, corpora, split)
    if split == "train" and not any(corpus.is_whole for corpus in found) and not config.data.data_mixture:
        raise Refusal(
            f"use_sft=true, but {found[0].files[0].path} holds no conversations. Give its records the column messages, "
            "or prompt and completion; plain text can join them in data_mixture."
        )
    return found


def needs_template(config: Config, corpora: Sequence[Corpus], split: str = "train") -> bool:
    """Returns whether a DPO run's pairs are written out by a chat template."""
    layout = _layout(config, split)

    def is_conversation(own: Columns, cells: list[Any]) -> bool:
        if config.data.data_rules == 1:
            return records_1.has_turns(records_1.row_of(own, cells), own.names)
        return layout.needs_template(layout.fields(cells[0]))

    return config.chat.wants_template or any(_of_first(config, split, corpus, is_conversation) for corpus in corpora)


def _conversations(config: Config, corpora: Sequence[Corpus], split: str) -> list[Corpus]:
    layout = _layout(config, split)
    reader = functools.cache(lambda: _reader(config, split, has_template=True))

    def text_column(own: Columns, cells: list[Any]) -> str:
        if config.data.data_rules > 1:
            return layout.text_column(layout.fields(cells[0]))
        row = records_1.row_of(own, cells)
        if not records_1.is_plain_text(row, layout.named):
            return ""
        return layout.named[0] if len(layout.named) == 1 and layout.named[0] in row else "text"

    def as_read(corpus: Corpus) -> Corpus:
        # Ids with a loss mask are conversations that are tokenized already.
        if columns(config, split) is None or not corpus.is_text:
            return dataclasses.replace(corpus, is_whole=corpus.has_mask_columns)
        if name := "text" if corpus.files[0].format == "text" else _of_first(config, split, corpus, text_column):
            return dataclasses.replace(corpus, columns=corpus.columns._replace(names=(name,)))
        return _read_by(reader(), corpus, config, split)

    return [as_read(corpus) for corpus in corpora]


def _layout(config: Config, split: str) -> Layout:
    """The columns are those that the user has named for train or eval, or else the usual ones."""
    key = f"{split}_data_columns"
    changed = config.changed()
    are_pairs = config.preference.use_dpo
    named = changed.get(key) or changed.get("train_data_columns") or (_PAIR if are_pairs else ())
    return Layout(tuple(named), key, are_pairs, config.chat.ignored_data_columns)


def _reader(config: Config, split: str, has_template: bool) -> Reader:
    layout = _layout(config, split)
    tokenizer = find_tokenizer(config)
    chat = _encoder_for_training(config, tokenizer) if has_template else None
    if config.data.data_rules > 1:
        return TuningReader(layout, config.chat, tokenizer, config.tokenizer, chat)
    if layout.are_pairs:
        return readers_1.PairReader(tokenizer, config.tokenizer, chat, layout.named)
    assert chat is not None
    return readers_1.ConversationReader(chat, layout.named, config.chat.sft_train_on_completion_only)


def _read_by(reader: Reader, corpus: Corpus, config: Config, split: str) -> Corpus:
    own = columns(config, split)
    assert own is not None
    return dataclasses.replace(corpus, columns=own, vocab_size=config.model.vocab_size, reader=reader, is_whole=True)


def _of_first(config: Config, split: str, corpus: Corpus, ask: Callable[[Columns, list[Any]], Answer]) -> Answer:
    """Returns what `ask` says of the cells of a corpus's first record."""
    own = columns(config, split)
    assert own is not None
    for place, cells in dataclasses.replace(corpus, columns=own).records():
        try:
            return ask(own, cells)
        except Refusal as refusal:
            raise Refusal(f"{place}{refusal}") from None
    raise corpus.empty()


class _FirstDay(Record):
    """The date that a run's chat template sees."""

    FILE = "template_date.json"
    IF_REMOVED = "the chat template sees today's date, which changes the run's tokens"

    date: datetime.date


def _encoder_for_training(config: Config, tokenizer: PreparedTokenizer) -> ChatEncoder:
    """Returns the encoder of a run's conversations. Its template sees the day on which the run began."""
    if not config.chat.wants_template:  # Pairs of messages have shown only now that they need one.
        tokenizer = PreparedTokenizer(
            choice.for_training(config, tokenizer.inner, tokenizer.vocab_size), config.tokenizer
        )
    template = ChatTemplate.of(tokenizer)
    assert template is not None
    if template.reads_the_date:
        template = dataclasses.replace(template, today=_first_day(config))
    return ChatEncoder(tokenizer, template)


def keep_date(folder: RunStore, chat: ChatEncoder | None) -> None:
    """With another date, a resumed run would read other tokens."""
    if chat and chat.template.today:
        _FirstDay(date=chat.template.today).write(folder.path)


def _first_day(config: Config) -> datetime.date:
    folder = RunStore.named(config.run) if config.run.run_name else None
    if folder and trees.has_steps(folder.checkpoints) and (first_day := _FirstDay.read(folder.path)):
        return first_day.date
    return datetime.date.today()
