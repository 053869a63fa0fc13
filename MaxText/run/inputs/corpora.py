"""From the keys that name data to corpora."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from MaxText import console
from MaxText.data.corpus.corpus import Corpus, Position
from MaxText.data.corpus.files import File
from MaxText.data.corpus.holdout import Holdout
from MaxText.data.corpus.listing import find_files
from MaxText.data.formats import catalogs, reading, token_files
from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal
from MaxText.pyconfig import Config

# Each key that names training data, and its dataset_type.
_SOURCES = {
    "grain_train_files": "grain",
    "data_mixture": "grain",
    "load_lingua_state_path": "grain",
    "dataset_path": "tfds",
    "hf_path": "hf",
}
_ONLY_WITH = {
    "dataset_path": ("dataset_name", "eval_dataset_name", "eval_split"),
    "hf_path": ("hf_data_dir", "hf_train_files", "hf_eval_split", "hf_eval_files"),
    "data_mixture": ("data_mixture_unit",),
    "load_lingua_state_path": ("lingua_data_root",),
}


def source_key(config: Config) -> str:
    """The key that names the training data."""
    kind = config.data.dataset_type
    possible = [key for key, own in _SOURCES.items() if kind in ("auto", own)]
    named = [key for key in possible if getattr(config.data, key)]
    if len(named) > 1:
        raise Refusal(f"{' and '.join(named)} both name training data. Keep one.")
    if not named:
        if kind == "auto":
            raise Refusal(
                "No data is named. Set grain_train_files, hf_path or dataset_path, or dataset_type=synthetic."
            )
        raise Refusal(f"dataset_type={kind} names no data. Set {possible[0] if possible else 'another dataset_type'}.")
    return named[0]


def unused_keys(config: Config, source: str) -> list[str]:
    """Changed keys that belong to another kind of source."""
    others = [key for owner in _SOURCES if owner != source for key in (owner, *_ONLY_WITH.get(owner, ()))]
    return [key for key in config.changed() if key in others]


def read_records(config: Config, split: str) -> Iterator[tuple[str, list[Any]]]:
    """For data of several columns: each record's place and its cells, in file order. `split` is train or eval."""
    for corpus in _train_corpora(config) if split == "train" else [_eval_corpus(_like_training(config))]:
        yield from reading.read_columns(corpus.files, corpus.columns.names, corpus.columns.key)


def train_corpora(config: Config) -> list[Corpus]:
    return [_checked(corpus) for corpus in _train_corpora(config)]


def eval_corpora(config: Config, training: Sequence[Corpus]) -> list[Corpus]:
    if config.data.eval_holdout_fraction:
        if config.data.grain_eval_files or config.data.hf_eval_files or config.data.hf_eval_split:
            raise Refusal("eval_holdout_fraction is set, and evaluation data is named as well. Keep one.")
        holdout = Holdout(config.data.eval_holdout_fraction, config.data.data_shuffle_seed, held=True)
        return [
            dataclasses.replace(
                corpus, key=f"the held-out part of {corpus.key}", holdout=holdout, known_digest=corpus.digest
            )
            for corpus in training
        ]
    try:
        return [_checked(_eval_corpus(config))]
    except Refusal:
        if (like_training := _like_training(config)).data == config.data:
            raise
    corpus = _checked(_eval_corpus(like_training))
    console.say(
        "eval data: its own keys are unset and their defaults do not fit, so it is read as the training data is"
    )
    return [corpus]


def _like_training(config: Config) -> Config:
    twins = {
        "eval_data_columns": "train_data_columns",
        "tokenize_eval_data": "tokenize_train_data",
        "eval_dataset_name": "dataset_name",
    }
    changed = config.changed()
    return config.replace(
        **{key: changed[twin] for key, twin in twins.items() if twin in changed and key not in changed}
    )


def _eval_corpus(config: Config) -> Corpus:
    keys, source = config.data, source_key(config)
    if keys.grain_eval_files:
        return _corpus(
            config,
            "eval",
            "grain_eval_files",
            find_files(keys.grain_eval_files, "grain_eval_files", keys.grain_file_type),
        )
    if source == "dataset_path":
        return _corpus(
            config,
            "eval",
            "eval_dataset_name",
            catalogs.tfds_files(keys.dataset_path, keys.eval_dataset_name, keys.eval_split, "eval_dataset_name"),
        )
    if source == "hf_path" and (keys.hf_eval_files or keys.hf_eval_split):
        split = "train" if keys.hf_eval_files else keys.hf_eval_split
        files, digest = catalogs.hf_files(
            keys.hf_path, keys.hf_data_dir, keys.hf_eval_files, split, keys.hf_access_token
        )
        return _corpus(
            config, "eval", "hf_eval_files" if keys.hf_eval_files else "hf_eval_split", files, known_digest=digest
        )
    named = "hf_eval_split, hf_eval_files" if source == "hf_path" else "grain_eval_files"
    raise Refusal(f"eval_interval is set, but there is no evaluation data. Set {named} or eval_holdout_fraction.")


def cache_root(config: Config) -> Path:
    """Always local, since the cache is mapped into memory."""
    if "://" in (folder := config.data.token_cache_dir):
        raise Refusal(f"token_cache_dir={folder} cannot be mapped into memory. Name a local or mounted folder.")
    base = "~/.cache/maxloom" if "://" in config.run.base_output_directory else config.run.base_output_directory
    return Path(folder or f"{base}/token_cache").expanduser().resolve()


def _train_corpora(config: Config) -> list[Corpus]:
    keys, key = config.data, source_key(config)
    if key == "load_lingua_state_path":
        raise Refusal("A lingua run's data is streamed as lingua did it. Name files with grain_train_files instead.")
    if key == "data_mixture":
        return [
            _corpus(
                config,
                "train",
                place,
                find_files(entry.files, place, keys.grain_file_type),
                name=entry.name,
                weight=entry.weight,
                member=entry.tokenizer,
            )
            for entry in keys.data_mixture
            if entry.weight and (place := f"data_mixture's {entry.name}")
        ]
    if key == "hf_path":
        files, digest = catalogs.hf_files(
            keys.hf_path, keys.hf_data_dir, keys.hf_train_files, "train", keys.hf_access_token
        )
        return [_corpus(config, "train", key, files, known_digest=digest)]
    if key == "dataset_path":
        return [
            _corpus(
                config, "train", key, catalogs.tfds_files(keys.dataset_path, keys.dataset_name, "train", "dataset_name")
            )
        ]
    return [_corpus(config, "train", key, find_files(keys.grain_train_files, key, keys.grain_file_type))]


def _corpus(config: Config, split: str, key: str, files: Sequence[File], **fields: Any) -> Corpus:
    keys, stored = config.data, [file.format in token_files.FORMATS for file in files]
    if any(stored) and not all(stored):
        other = files[stored.index(False)].path
        raise Refusal(f"{key} has both token files and {other}. Narrow the glob, or list them apart in data_mixture.")
    if any(stored):
        files = [token_files.unpack_chunk(file, str(cache_root(config) / "unpacked")) for file in files]
    column_key, text_key = f"{split}_data_columns", f"tokenize_{split}_data"
    has_ids = any(stored) or not getattr(keys, text_key)
    if config.model.vocab_size < 0:
        raise Refusal(
            "vocab_size=-1 takes the size of a tokenizer, but none is named. Set vocab_size, or tokenizer_path."
        )
    columns = Columns(getattr(keys, column_key), column_key, ("cu_seqlens",) if has_ids else ())
    holdout = Holdout(keys.eval_holdout_fraction, keys.data_shuffle_seed, False) if keys.eval_holdout_fraction else None
    corpus = Corpus("", key, tuple(files), columns, config.model.vocab_size if has_ids else 0, holdout=holdout)
    return dataclasses.replace(corpus, **fields)


def _checked(corpus: Corpus) -> Corpus:
    """Reads the first record, so that a wrong column or format is refused before any work."""
    if len(corpus.columns.names) != 1:
        raise Refusal(f"{corpus.columns.key}={list(corpus.columns.names)} should name one column.")
    if not next(dataclasses.replace(corpus, holdout=None).entries(Position(), 1, None), None):
        raise dataclasses.replace(corpus, holdout=None).empty()
    return corpus
