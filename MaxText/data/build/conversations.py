"""Gives the corpora of SFT and of DPO their readers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from MaxText.data.build.spec import DataSpec, template_date
from MaxText.data.chat.reader import TuningReader
from MaxText.data.chat.records import Layout
from MaxText.data.chat.rules_1 import readers as readers_1
from MaxText.data.chat.rules_1 import records as records_1
from MaxText.data.corpus.corpus import Corpus, Reader
from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.chat.template import ChatTemplate

Answer = TypeVar("Answer")

_PAIR = ("chosen", "rejected")


def columns(spec: DataSpec, split: str) -> Columns | None:
    """Returns the columns of conversations or of pairs, if the run is to read those."""
    are_pairs = spec.are_pairs
    if not are_pairs and not (spec.chat.use_sft and getattr(spec.keys, f"tokenize_{split}_data")):
        return None
    layout = _layout(spec, split)
    if spec.keys.data_rules == 1:
        return (records_1.pair_columns if are_pairs else records_1.conversation_columns)(layout.named, layout.key)
    return layout.columns


def read_as_asked(spec: DataSpec, corpora: Sequence[Corpus], split: str = "train") -> list[Corpus]:
    """Returns the corpora as they are, unless the run is one of SFT or DPO."""
    if spec.are_pairs:
        reader = _reader(spec, split, has_template=needs_template(spec, corpora, split))
        return [_read_by(reader, corpus, spec, split) for corpus in corpora]
    if not spec.chat.use_sft:
        return list(corpora)
    found = _conversations(spec, corpora, split)
    if split == "train" and not any(corpus.is_whole for corpus in found) and not spec.keys.data_mixture:
        raise Refusal(
            f"use_sft=true, but {found[0].files[0].path} holds no conversations. Give its records the column messages, "
            "or prompt and completion; plain text can join them in data_mixture."
        )
    return found


def needs_template(spec: DataSpec, corpora: Sequence[Corpus], split: str = "train") -> bool:
    """Returns whether a DPO run's pairs are written out by a chat template."""
    layout = _layout(spec, split)

    def is_conversation(own: Columns, cells: list[Any]) -> bool:
        if spec.keys.data_rules == 1:
            return records_1.has_turns(records_1.row_of(own, cells), own.names)
        return layout.needs_template(layout.fields(cells[0]))

    return spec.chat.wants_template or any(_of_first(spec, split, corpus, is_conversation) for corpus in corpora)


def _conversations(spec: DataSpec, corpora: Sequence[Corpus], split: str) -> list[Corpus]:
    layout = _layout(spec, split)
    reader = functools.cache(lambda: _reader(spec, split, has_template=True))

    def text_column(own: Columns, cells: list[Any]) -> str:
        if spec.keys.data_rules > 1:
            return layout.text_column(layout.fields(cells[0]))
        row = records_1.row_of(own, cells)
        if not records_1.is_plain_text(row, layout.named):
            return ""
        return layout.named[0] if len(layout.named) == 1 and layout.named[0] in row else "text"

    def as_read(corpus: Corpus) -> Corpus:
        # Ids with a loss mask are conversations that are tokenized already.
        if columns(spec, split) is None or not corpus.is_text:
            return dataclasses.replace(corpus, is_whole=corpus.has_mask_columns)
        if name := "text" if corpus.files[0].format == "text" else _of_first(spec, split, corpus, text_column):
            return dataclasses.replace(corpus, columns=corpus.columns._replace(names=(name,)))
        return _read_by(reader(), corpus, spec, split)

    return [as_read(corpus) for corpus in corpora]


def _layout(spec: DataSpec, split: str) -> Layout:
    """The columns are those that the user has named for train or eval, or else the usual ones."""
    key = f"{split}_data_columns"
    changed = {name: getattr(spec.keys, name) for name in spec.keys.changed()}
    are_pairs = spec.are_pairs
    named = changed.get(key) or changed.get("train_data_columns") or (_PAIR if are_pairs else ())
    return Layout(tuple(named), key, are_pairs, spec.chat.ignored_data_columns)


def _reader(spec: DataSpec, split: str, has_template: bool) -> Reader:
    layout = _layout(spec, split)
    tokenizer = spec.tokenizer_choice.found
    chat = _chat_encoder(spec) if has_template else None
    if spec.keys.data_rules > 1:
        return TuningReader(layout, spec.chat, tokenizer, spec.text, chat)
    if layout.are_pairs:
        return readers_1.PairReader(tokenizer, spec.text, chat, layout.named)
    assert chat is not None
    return readers_1.ConversationReader(chat, layout.named, spec.chat.sft_train_on_completion_only)


def _chat_encoder(spec: DataSpec) -> ChatEncoder:
    """Returns the encoder of a run's conversations. Its template sees the day on which the run began."""
    tokenizer = spec.tokenizer_choice.with_template
    template = ChatTemplate.of(tokenizer)
    assert template is not None
    if template.reads_the_date:
        template = dataclasses.replace(template, today=template_date(spec))
    return ChatEncoder(tokenizer, template)


def _read_by(reader: Reader, corpus: Corpus, spec: DataSpec, split: str) -> Corpus:
    own = columns(spec, split)
    assert own is not None
    return dataclasses.replace(corpus, columns=own, vocab_size=spec.vocab_size, reader=reader, is_whole=True)


def _of_first(spec: DataSpec, split: str, corpus: Corpus, ask: Callable[[Columns, list[Any]], Answer]) -> Answer:
    """Returns what `ask` says of the cells of a corpus's first record."""
    own = columns(spec, split)
    assert own is not None
    for place, cells in dataclasses.replace(corpus, columns=own).records():
        try:
            return ask(own, cells)
        except Refusal as refusal:
            raise Refusal(f"{place}{refusal}") from None
    raise corpus.empty()
