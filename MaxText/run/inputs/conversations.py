"""Gives the corpora of SFT and of DPO their readers."""

import dataclasses
import functools
from collections.abc import Sequence

from MaxText.data.chat import records
from MaxText.data.chat.readers import ConversationReader, PairReader
from MaxText.data.corpus.corpus import Corpus
from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.run.inputs import chat_template
from MaxText.run.inputs.tokenizer import find_tokenizer

_PAIR = ("chosen", "rejected")


def named_columns(config: Config, split: str) -> Sequence[str]:
    """Returns the columns that the user has named for train or eval, or else the usual ones of pairs."""
    changed = config.changed()
    named = changed.get(f"{split}_data_columns") or changed.get("train_data_columns") or ()
    return tuple(named or (_PAIR if config.preference.use_dpo else ()))


def columns(config: Config, split: str) -> Columns | None:
    """Returns the columns of conversations or of pairs, if the run is to read those."""
    key = f"{split}_data_columns"
    if config.preference.use_dpo:
        return records.pair_columns(named_columns(config, split), key)
    if config.chat.use_sft and getattr(config.data, f"tokenize_{split}_data"):
        return records.conversation_columns(named_columns(config, split), key)
    return None


def read_as_asked(config: Config, corpora: Sequence[Corpus], split: str = "train") -> list[Corpus]:
    """Returns the corpora as they are, unless the run is one of SFT or DPO."""
    if config.preference.use_dpo:
        return _pairs(config, corpora, split)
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
    own = columns(config, split)
    assert own is not None
    rows = (_first_row(corpus, own) for corpus in corpora)
    return config.chat.wants_template or any(records.has_turns(row, own.names) for row in rows)


def _conversations(config: Config, corpora: Sequence[Corpus], split: str) -> list[Corpus]:
    own = columns(config, split)
    named = named_columns(config, split)

    @functools.cache
    def reader() -> ConversationReader:
        chat = chat_template.encoder_for_training(config, find_tokenizer(config))
        return ConversationReader(chat, named, config.chat.sft_train_on_completion_only)

    def as_read(corpus: Corpus) -> Corpus:
        if own is None or not corpus.is_text:  # Ids with a loss mask are conversations that are tokenized already.
            return dataclasses.replace(corpus, is_whole=corpus.has_mask_columns)
        is_text = corpus.files[0].format == "text"
        row = {} if is_text else _first_row(corpus, own)
        if is_text or records.is_plain_text(row, named):
            name = named[0] if len(named) == 1 and named[0] in row else "text"
            return dataclasses.replace(corpus, columns=corpus.columns._replace(names=(name,)))
        size = config.model.vocab_size
        return dataclasses.replace(corpus, columns=own, vocab_size=size, reader=reader(), is_whole=True)

    return [as_read(corpus) for corpus in corpora]


def _pairs(config: Config, corpora: Sequence[Corpus], split: str) -> list[Corpus]:
    own = columns(config, split)
    assert own is not None
    tokenizer = find_tokenizer(config)
    chat = chat_template.encoder_for_training(config, tokenizer) if needs_template(config, corpora, split) else None
    reader = PairReader(tokenizer, config.tokenizer, chat, own.names)
    size = config.model.vocab_size
    return [dataclasses.replace(each, columns=own, vocab_size=size, reader=reader, is_whole=True) for each in corpora]


def _first_row(corpus: Corpus, own: Columns) -> records.Row:
    for place, cells in dataclasses.replace(corpus, columns=own).records():
        try:
            return records.row_of(own, cells)
        except Refusal as refusal:
            raise Refusal(f"{place}{refusal}") from None
    raise corpus.empty()
