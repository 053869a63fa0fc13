"""From the keys that name data to corpora."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from MaxText import console
from MaxText.data.build import conversations, hub_revision
from MaxText.data.build.cache_folder import cache_root
from MaxText.data.build.tokenizer import tokenizer_for
from MaxText.data.corpus import splits
from MaxText.data.corpus.corpus import Corpus, Holdout, Position
from MaxText.data.corpus.documents import ID_COLUMNS
from MaxText.data.corpus.listing import Hints, find_files
from MaxText.data.corpus.splits import WantedSplit
from MaxText.data.formats import dataset as user_dataset
from MaxText.data.formats import hf, litdata, table, tfds, token_layout
from MaxText.data.formats.csv import Dialect
from MaxText.data.formats.dataset import Dataset
from MaxText.data.formats.files import File, named
from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.pyconfig.extensions import KeyView
from MaxText.pyconfig.files import defaults

DATASET = "dataset"  # Stands where a key would, for the data set that `api.train` is given.

# Each key that names training data, and its dataset_type.
_SOURCE_TYPES = {
    "grain_train_files": "grain",
    "data_mixture": "grain",
    "load_lingua_state_path": "grain",
    "dataset_path": "tfds",
    "hf_path": "hf",
}
# The keys that have a meaning only beside one of those.
_COMPANION_KEYS = {
    "dataset_path": ("dataset_name", "train_split", "eval_dataset_name", "eval_split"),
    "hf_path": (
        "hf_name",
        "hf_revision",
        "hf_data_dir",
        "hf_train_files",
        "train_split",
        "hf_eval_split",
        "hf_eval_files",
    ),
    "grain_train_files": ("train_split",),
    "data_mixture": ("data_mixture_unit", "train_split"),
    "load_lingua_state_path": ("lingua_data_root",),
}
# The keys that have a meaning only for some formats.
_FORMAT_KEYS = {
    "token_file_dtype": ("tokens", "mds"),
    "token_file_separator": ("tokens",),
    "csv_header_line": ("csv",),
    "csv_quoting": ("csv",),
}
# The keys of evaluation that follow those of training, where their own defaults do not fit the data.
_TRAINING_TWINS = {
    "eval_data_columns": "train_data_columns",
    "tokenize_eval_data": "tokenize_train_data",
    "eval_dataset_name": "dataset_name",
}
_WITHOUT_DPO = {key: defaults()[key] for key in ("use_dpo", "dpo_beta", "dpo_label_smoothing")}


def source_key(config: Config, dataset: Dataset | None = None) -> str:
    """Returns the key that names the training data, or `DATASET`."""
    kind = config.data.dataset_type
    possible = [key for key, own_kind in _SOURCE_TYPES.items() if kind in ("auto", own_kind)]
    naming = [key for key in possible if getattr(config.data, key)]
    if dataset is not None:
        if kind not in ("auto", "grain"):
            raise Refusal(f"dataset and dataset_type={kind} both name training data. Keep one.")
        naming.append(DATASET)
    if len(naming) > 1:
        raise Refusal(f"{' and '.join(naming)} both name training data. Keep one.")
    if naming:
        return naming[0]
    if kind == "auto":
        raise Refusal("No data is named. Set grain_train_files, hf_path or dataset_path, or dataset_type=synthetic.")
    raise Refusal(f"dataset_type={kind} names no data. Set {possible[0] if possible else 'another dataset_type'}.")


def unused_keys(config: Config, source: str, except_for: Sequence[str] = ()) -> list[str]:
    """Returns the changed keys that belong to other kinds of source than this one."""
    of_any_source = set(_SOURCE_TYPES).union(*_COMPANION_KEYS.values())
    of_others = of_any_source - {source, *except_for, *_COMPANION_KEYS.get(source, ())}
    if config.data.grain_eval_files:
        of_others.discard("eval_split")
    return [key for key in config.changed() if key in of_others]


def unused_format_keys(config: Config, corpora: Sequence[Corpus]) -> list[str]:
    """Returns the changed keys that belong to formats which none of the files has."""
    formats = {file.format for corpus in corpora for file in corpus.files}
    return [key for key, own in _FORMAT_KEYS.items() if key in config.changed() and formats.isdisjoint(own)]


def train_corpora(config: Config, dataset: Dataset | None = None) -> list[Corpus]:
    """Returns the corpora to train on: one, unless they are a mixture."""
    return [_checked(corpus) for corpus in conversations.read_as_asked(config, _train_corpora(config, dataset))]


def eval_corpora(config: Config, source: str, training: Sequence[Corpus]) -> list[Corpus]:
    """Returns the corpora to evaluate on. `source` is the `source_key`."""
    keys = config.data
    if keys.eval_holdout_fraction:
        if keys.grain_eval_files or keys.hf_eval_files or keys.hf_eval_split:
            raise Refusal("eval_holdout_fraction is set, and evaluation data is named as well. Keep one.")
        return [held_out(config, corpus) for corpus in training]
    if config.chat.use_sft or config.preference.use_dpo:
        config = _like_training(config)
    return [_by_own_or_training_keys(config, lambda keys: _eval_corpus(keys, source))]


def names_eval_data(config: Config) -> bool:
    """Returns whether the keys name data for `eval/avg_loss`. A TFDS data set has its own by default."""
    keys = config.data
    naming = (keys.grain_eval_files, keys.hf_eval_files, keys.hf_eval_split, keys.eval_holdout_fraction)
    return any(naming) or bool(keys.dataset_path) or keys.dataset_type == "synthetic"


def named_eval_corpus(config: Config, key: str, patterns: str) -> Corpus:
    """Returns the corpus of one of `eval_sets`. No holdout applies to it."""
    config = config.replace(eval_holdout_fraction=0)
    if config.preference.use_dpo:  # Its columns are those of pairs.
        config = config.replace(train_data_columns=["text"], eval_data_columns=["text"], **_WITHOUT_DPO)
    return _by_own_or_training_keys(config, lambda keys: _corpus(keys, "eval", key, _find(keys, "eval", key, patterns)))


def check_evaluation_is_held_out(config: Config, training: Sequence[Corpus]) -> None:
    """Refuses a file for evaluation that training's folder or glob takes too. To name the same files is a choice."""
    patterns = {"grain_eval_files": config.data.grain_eval_files}
    patterns |= {f"eval_sets' {entry.name}": entry.files for entry in config.evaluation.eval_sets}
    if config.run.eval_interval <= 0 or config.data.train_split == splits.ALL:
        return

    def place(file: File) -> str:
        return file.path if file.remote else os.path.abspath(file.path)

    for key in filter(patterns.get, patterns):
        evaluated = set(map(place, _find(config, "eval", key, patterns[key])))
        for corpus in training:
            both = [file for file in corpus.files if place(file) in evaluated]
            if 0 < len(both) < len(corpus.files):
                raise Refusal(
                    f"{key} names {named(both)}, which {corpus.key} would train on too.\n"
                    f"Move it or narrow that glob, or set train_split={splits.ALL} if that is meant."
                )


def held_out(config: Config, corpus: Corpus) -> Corpus:
    """Returns the part of a training corpus that `eval_holdout_fraction` keeps for evaluation."""
    holdout = Holdout(config.data.eval_holdout_fraction, config.data.data_shuffle_seed, held=True)
    key = f"the held-out part of {corpus.key}"
    return dataclasses.replace(corpus, key=key, holdout=holdout, known_digest=corpus.digest)


def unread_corpora(config: Config, split: str, dataset: Dataset | None = None) -> list[Corpus]:
    """Returns the corpora of train or eval, before anything is known of their records."""
    if split == "train":
        return _train_corpora(config, dataset)
    return [_eval_corpus(_like_training(config), source_key(config, dataset))]


def _train_corpora(config: Config, dataset: Dataset | None) -> list[Corpus]:
    keys = config.data
    key = source_key(config, dataset)
    if dataset is not None:
        return [_dataset_corpus(config, dataset)]
    if key == "load_lingua_state_path":
        raise Refusal("A lingua run's data is streamed as lingua did it. Name files with grain_train_files instead.")
    if key == "data_mixture":
        return _mixture_corpora(config)
    if key == "hf_path":
        files, digest = _hf_files(config, keys.hf_train_files, keys.train_split)
        return [_corpus(config, "train", key, files, digest)]
    if key == "dataset_path":
        files = tfds.find(keys.dataset_path, keys.dataset_name, keys.train_split, "dataset_name", "train_split")
    else:
        files = _find(config, "train", key, keys.grain_train_files)
    return [_corpus(config, "train", key, files)]


def _hf_files(config: Config, patterns: str, split: str) -> tuple[list[File], str]:
    keys = config.data
    revision = hub_revision.to_read(config)
    return hf.find(keys.hf_path, keys.hf_data_dir, patterns, split, keys.hf_access_token, keys.hf_name, revision)


def _mixture_corpora(config: Config) -> list[Corpus]:
    corpora = []
    for entry in config.data.data_mixture:
        if entry.weight:
            key = f"data_mixture's {entry.name}"
            corpus = _corpus(config, "train", key, _find(config, "train", key, entry.files))
            corpora.append(dataclasses.replace(corpus, name=entry.name, weight=entry.weight, member=entry.tokenizer))
    return corpora


def _dataset_corpus(config: Config, dataset: Dataset) -> Corpus:
    of_chat = conversations.columns(config, "train")
    columns = of_chat or Columns(config.data.train_data_columns, "train_data_columns", ID_COLUMNS)
    described = user_dataset.describe(dataset, columns, for_cache=config.data.token_cache is True)
    return _corpus(config, "train", DATASET, [described.file], described.digest, described.has_ids and not of_chat)


def _eval_corpus(config: Config, source: str) -> Corpus:
    keys = config.data
    if keys.grain_eval_files:
        files = _find(config, "eval", "grain_eval_files", keys.grain_eval_files)
        return _corpus(config, "eval", "grain_eval_files", files)
    if source == "dataset_path":
        files = tfds.find(keys.dataset_path, keys.eval_dataset_name, keys.eval_split, "eval_dataset_name", "eval_split")
        return _corpus(config, "eval", "eval_dataset_name", files)
    if source == "hf_path" and (keys.hf_eval_files or keys.hf_eval_split):
        split = "train" if keys.hf_eval_files else keys.hf_eval_split  # The library puts named files in that split.
        files, digest = _hf_files(config, keys.hf_eval_files, split)
        return _corpus(config, "eval", "hf_eval_files" if keys.hf_eval_files else "hf_eval_split", files, digest)
    fix = "hf_eval_split, hf_eval_files" if source == "hf_path" else "grain_eval_files"
    raise Refusal(f"eval_interval is set, but there is no evaluation data. Set {fix} or eval_holdout_fraction.")


def _by_own_or_training_keys(config: Config, make: Callable[[Config], Corpus]) -> Corpus:
    like_training = _like_training(config)

    def checked(keys: Config) -> Corpus:
        return _checked(conversations.read_as_asked(keys, [make(keys)], "eval")[0])

    try:
        return checked(config)
    except Refusal:
        if like_training.data == config.data:
            raise
    corpus = checked(like_training)
    console.say(
        "eval data: its own keys are unset and their defaults do not fit, so it is read as the training data is"
    )
    return corpus


def _like_training(config: Config) -> Config:
    """Returns the config with each key of evaluation that is unset taken from its twin of training."""
    changed = config.changed()
    twins = {key: changed[twin] for key, twin in _TRAINING_TWINS.items() if twin in changed and key not in changed}
    return config.replace(**twins) if twins else config


def _find(config: Config, split: str, key: str, patterns: str) -> list[File]:
    """Returns the files that some globs or folders name. `split` is train or eval."""
    keys = config.data
    column = getattr(keys, f"{split}_data_columns")[:1] or ("text",)
    hints = Hints(keys.grain_file_type, keys.text_encoding, column[0], keys.data_rules)
    split_key = f"{split}_split"
    is_set = split_key in config.changed() or (split_key in config.given and keys.data_rules > 1)
    wanted = WantedSplit(getattr(keys, split_key), split_key, not is_set, keys.data_rules)
    return find_files(patterns, key, hints, wanted)


def _token_files(config: Config, key: str, files: Sequence[File]) -> list[File]:
    """Returns token files that are ready to be read by their offsets."""
    if other := next((file for file in files if not table.is_token_file(file)), None):
        first = next(filter(table.is_token_file, files))
        raise Refusal(
            f"{key} has both token files, such as {first.name}, and {other.path}. "
            "Narrow the glob, or list them apart in data_mixture."
        )
    root = cache_root(config)
    settled = {}
    if flat := [file for file in files if file.format == "tokens"]:
        own = tokenizer_for(config, ()) if config.data.data_rules > 1 else None
        marks = [token for token in (own.eos_id, own.bos_id) if token is not None] if own else []
        flat = token_layout.settle(flat, config.data, config.model.vocab_size, key, str(root / "bounds"), marks)
        settled = {file.path: file for file in flat}
    return [settled.get(file.path) or litdata.decompressed(file, str(root / "unpacked")) for file in files]


def _with_options(config: Config, file: File) -> File:
    """Returns the file with what the keys say about its format."""
    keys = config.data
    dialect = Dialect(keys.csv_header_line, keys.csv_quoting)
    if file.format == "csv" and dialect != Dialect():
        return dataclasses.replace(file, detail=dialect, reading=repr(tuple(dialect)))
    if file.format == "mds" and keys.token_file_dtype != "auto":
        detail = file.detail._replace(id_dtype=keys.token_file_dtype)
        return dataclasses.replace(file, detail=detail, reading=keys.token_file_dtype)
    return file


def _corpus(
    config: Config, split: str, key: str, files: Sequence[File], digest: str = "", has_ids: bool = False
) -> Corpus:
    """Returns the corpus of some files. `digest` and `has_ids` are what their source has already told about them."""
    keys = config.data
    if config.model.vocab_size < 0:
        raise Refusal(
            "vocab_size=-1 takes the size of a tokenizer, but none is named. Set vocab_size, or tokenizer_path."
        )
    if any(map(table.is_token_file, files)):
        files = _token_files(config, key, files)
        has_ids = True
    has_ids = has_ids or not getattr(keys, f"tokenize_{split}_data")

    files = [_with_options(config, file) for file in files]
    if keys.text_encoding:
        if any(map(table.is_text_file, files)):
            files = [dataclasses.replace(file, encoding=keys.text_encoding) for file in files]
        else:
            console.warn_once(f"text_encoding has no effect on {key}, which has no text, JSON or CSV file.")
    columns_key = f"{split}_data_columns"
    holdout = Holdout(keys.eval_holdout_fraction, keys.data_shuffle_seed, held=False)
    return Corpus(
        name="",
        key=key,
        files=tuple(files),
        columns=Columns(getattr(keys, columns_key), columns_key, ID_COLUMNS if has_ids else ()),
        vocab_size=config.model.vocab_size if has_ids else 0,
        holdout=holdout if keys.eval_holdout_fraction else None,
        known_digest=digest,
    )


def _checked(corpus: Corpus) -> Corpus:
    """Reads the first record, so that a wrong column or format is refused before any work."""
    if len(corpus.columns.names) != 1 and not corpus.reader:
        raise Refusal(f"{corpus.columns.key}={list(corpus.columns.names)} should name one column.")
    if corpus.files[0].format == "tokens":  # Its layout has been checked, and its first document may be all of it.
        if not any(file.detail.count for file in corpus.files if file.format == "tokens"):
            raise dataclasses.replace(corpus, holdout=None).empty()
        return corpus
    whole = dataclasses.replace(corpus, holdout=None)
    if not next(whole.entries(Position(), epochs=1, seed=None), None):
        raise whole.empty()
    return corpus


def users_dataset(config: Config) -> Any:
    """Returns the user's data set, or None."""
    replacement = config.extensions.replacements.get("dataset")
    if replacement is None:
        return None
    made = replacement.make(KeyView(config.flat()))
    if made is None:
        raise Refusal(f"The dataset of {replacement.origin} is None. Return a Grain MapDataset, or a sequence.")
    return made
