"""From the keys that name data to corpora."""

import dataclasses
import os
from collections.abc import Callable, Sequence

from MaxText import console
from MaxText.data.build import conversations
from MaxText.data.build.spec import DATASET, DataSpec, hub_revision
from MaxText.data.build.tokenizer import tokenizer_for
from MaxText.data.corpus import splits
from MaxText.data.corpus.corpus import Corpus, Holdout, Position
from MaxText.data.corpus.documents import ID_COLUMNS
from MaxText.data.corpus.listing import Hints, find_files
from MaxText.data.corpus.sample import Sampled, sample
from MaxText.data.corpus.splits import WantedSplit
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.formats import dataset as user_dataset
from MaxText.data.formats import hf, litdata, table, tfds, token_layout
from MaxText.data.formats.csv import Dialect
from MaxText.data.formats.dataset import Dataset
from MaxText.data.formats.files import File, named
from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.evaluation import RESERVED_NAMES
from MaxText.tokenizer.prepared import PreparedTokenizer

# The keys of evaluation that follow those of training, where their own defaults do not fit the data.
_TRAINING_TWINS = {
    "eval_data_columns": "train_data_columns",
    "tokenize_eval_data": "tokenize_train_data",
    "eval_dataset_name": "dataset_name",
}


def train_corpora(spec: DataSpec) -> list[Corpus]:
    """Returns the corpora to train on: one, unless they are a mixture."""
    corpora = conversations.read_as_asked(spec, _train_corpora(spec))
    return [_checked(_with_fim_rate(spec, corpus)) for corpus in corpora]


def _with_fim_rate(spec: DataSpec, corpus: Corpus) -> Corpus:
    own = next((entry.fim_rate for entry in spec.keys.data_mixture if entry.name == corpus.name), None)
    rate = spec.keys.fim_rate if own is None else own
    if not rate:
        return corpus
    if not corpus.is_text:
        raise Refusal(f"fim_rate rewrites text, but {corpus.key} has token ids or conversations. Set it to 0 for that.")
    return dataclasses.replace(corpus, fim_rate=rate)


def eval_corpora(spec: DataSpec, source: str, training: Sequence[Corpus]) -> list[Corpus]:
    """Returns the corpora to evaluate on. `source` is the key that names the training data."""
    keys = spec.keys
    if keys.eval_holdout_fraction:
        if keys.grain_eval_files or keys.hf_eval_files or keys.hf_eval_split:
            raise Refusal("eval_holdout_fraction is set, and evaluation data is named as well. Keep one.")
        return [held_out(spec, corpus) for corpus in training]
    if spec.chat.use_sft or spec.are_pairs:
        spec = _like_training(spec)
    return [_by_own_or_training_keys(spec, lambda own: _eval_corpus(own, source))]


def named_eval_corpus(spec: DataSpec, key: str, patterns: str) -> Corpus:
    """Returns the corpus of one of `eval_sets`. No holdout applies to it."""
    spec = spec.with_keys(eval_holdout_fraction=0.0)
    if spec.are_pairs:  # Its columns are those of pairs.
        spec = spec.with_keys(train_data_columns=("text",), eval_data_columns=("text",))
        spec = dataclasses.replace(spec, are_pairs=False)
    return _by_own_or_training_keys(spec, lambda own: _corpus(own, "eval", key, _find(own, "eval", key, patterns)))


def check_evaluation_is_held_out(spec: DataSpec, training: Sequence[Corpus]) -> None:
    """Refuses a file for evaluation that training's folder or glob takes too. To name the same files is a choice."""
    patterns = {"grain_eval_files": spec.keys.grain_eval_files}
    patterns |= {f"eval_sets' {entry.name}": entry.files for entry in spec.evaluation.eval_sets}
    if spec.eval_interval <= 0 or spec.keys.train_split == splits.ALL:
        return

    def place(file: File) -> str:
        return file.path if file.remote else os.path.abspath(file.path)

    for key in filter(patterns.get, patterns):
        evaluated = set(map(place, _find(spec, "eval", key, patterns[key])))
        for corpus in training:
            both = [file for file in corpus.files if place(file) in evaluated]
            if 0 < len(both) < len(corpus.files):
                raise Refusal(
                    f"{key} names {named(both)}, which {corpus.key} would train on too.\n"
                    f"Move it or narrow that glob, or set train_split={splits.ALL} if that is meant."
                )


def held_out(spec: DataSpec, corpus: Corpus) -> Corpus:
    """Returns the part of a training corpus that `eval_holdout_fraction` keeps for evaluation."""
    holdout = Holdout(spec.keys.eval_holdout_fraction, spec.keys.holdout_seed, held=True)
    key = f"the held-out part of {corpus.key}"
    return dataclasses.replace(
        corpus, key=key, holdout=holdout, known_digest=corpus.digest, left_out=None, fim_rate=0.0
    )


def unread_corpora(spec: DataSpec, split: str) -> list[Corpus]:
    """Returns the corpora of train or eval, before anything is known of their records."""
    if split == "train":
        return _train_corpora(spec)
    return [_eval_corpus(_like_training(spec), spec.source)]


def _train_corpora(spec: DataSpec) -> list[Corpus]:
    keys = spec.keys
    key = spec.source
    if spec.dataset is not None:
        return [_dataset_corpus(spec, spec.dataset)]
    if key == "load_lingua_state_path":
        raise Refusal("A lingua run's data is streamed as lingua did it. Name files with grain_train_files instead.")
    if key == "data_mixture":
        return _mixture_corpora(spec)
    if key == "hf_path":
        files, digest = _hf_files(spec, keys.hf_train_files, keys.train_split)
        return [_corpus(spec, "train", key, files, digest)]
    if key == "dataset_path":
        files = tfds.find(keys.dataset_path, keys.dataset_name, keys.train_split, "dataset_name", "train_split")
    else:
        files = _find(spec, "train", key, keys.grain_train_files)
    return [_corpus(spec, "train", key, files)]


def _hf_files(spec: DataSpec, patterns: str, split: str) -> tuple[list[File], str]:
    keys = spec.keys
    revision = hub_revision(spec)
    return hf.find(keys.hf_path, keys.hf_data_dir, patterns, split, keys.hf_access_token, keys.hf_name, revision)


def _mixture_corpora(spec: DataSpec) -> list[Corpus]:
    corpora = []
    for entry in spec.keys.data_mixture:
        if entry.weight:
            key = f"data_mixture's {entry.name}"
            corpus = _corpus(spec, "train", key, _find(spec, "train", key, entry.files))
            corpora.append(dataclasses.replace(corpus, name=entry.name, weight=entry.weight, member=entry.tokenizer))
    return corpora


def _dataset_corpus(spec: DataSpec, dataset: Dataset) -> Corpus:
    of_chat = conversations.columns(spec, "train")
    columns = of_chat or Columns(spec.keys.train_data_columns, "train_data_columns", ID_COLUMNS)
    described = user_dataset.describe(dataset, columns, for_cache=spec.keys.token_cache is True)
    return _corpus(spec, "train", DATASET, [described.file], described.digest, described.has_ids and not of_chat)


def _eval_corpus(spec: DataSpec, source: str) -> Corpus:
    keys = spec.keys
    if keys.grain_eval_files:
        files = _find(spec, "eval", "grain_eval_files", keys.grain_eval_files)
        return _corpus(spec, "eval", "grain_eval_files", files)
    if source == "dataset_path":
        files = tfds.find(keys.dataset_path, keys.eval_dataset_name, keys.eval_split, "eval_dataset_name", "eval_split")
        return _corpus(spec, "eval", "eval_dataset_name", files)
    if source == "hf_path" and (keys.hf_eval_files or keys.hf_eval_split):
        split = "train" if keys.hf_eval_files else keys.hf_eval_split  # The library puts named files in that split.
        files, digest = _hf_files(spec, keys.hf_eval_files, split)
        return _corpus(spec, "eval", "hf_eval_files" if keys.hf_eval_files else "hf_eval_split", files, digest)
    fix = "hf_eval_split, hf_eval_files" if source == "hf_path" else "grain_eval_files"
    raise Refusal(f"eval_interval is set, but there is no evaluation data. Set {fix} or eval_holdout_fraction.")


def _by_own_or_training_keys(spec: DataSpec, make: Callable[[DataSpec], Corpus]) -> Corpus:
    like_training = _like_training(spec)

    def checked(own: DataSpec) -> Corpus:
        return _checked(conversations.read_as_asked(own, [make(own)], "eval")[0])

    try:
        return checked(spec)
    except Refusal:
        if like_training.keys == spec.keys:
            raise
    corpus = checked(like_training)
    console.say(
        "eval data: its own keys are unset and their defaults do not fit, so it is read as the training data is"
    )
    return corpus


def _like_training(spec: DataSpec) -> DataSpec:
    """Returns the spec with each key of evaluation that is unset taken from its twin of training."""
    changed = spec.keys.changed()
    unset = [key for key, twin in _TRAINING_TWINS.items() if twin in changed and key not in changed]
    return spec.with_keys(**{key: getattr(spec.keys, _TRAINING_TWINS[key]) for key in unset})


def _find(spec: DataSpec, split: str, key: str, patterns: str) -> list[File]:
    """Returns the files that some globs or folders name. `split` is train or eval."""
    keys = spec.keys
    column = getattr(keys, f"{split}_data_columns")[:1] or ("text",)
    hints = Hints(keys.grain_file_type, keys.text_encoding, column[0], keys.data_rules)
    split_key = f"{split}_split"
    is_set = split_key in spec.keys.changed() or (split_key in spec.given and keys.data_rules > 1)
    wanted = WantedSplit(getattr(keys, split_key), split_key, not is_set, keys.data_rules)
    return find_files(patterns, key, hints, wanted)


def _token_files(spec: DataSpec, key: str, files: Sequence[File]) -> list[File]:
    """Returns token files that are ready to be read by their offsets."""
    if other := next((file for file in files if not table.is_token_file(file)), None):
        first = next(filter(table.is_token_file, files))
        raise Refusal(
            f"{key} has both token files, such as {first.name}, and {other.path}. "
            "Narrow the glob, or list them apart in data_mixture."
        )
    root = spec.cache_root
    settled = {}
    if flat := [file for file in files if file.format == "tokens"]:
        own = tokenizer_for(spec, ()) if spec.keys.data_rules > 1 else None
        marks = [token for token in (own.eos_id, own.bos_id) if token is not None] if own else []
        flat = token_layout.settle(flat, spec.keys, spec.vocab_size, key, str(root / "bounds"), marks)
        settled = {file.path: file for file in flat}
    return [settled.get(file.path) or litdata.decompressed(file, str(root / "unpacked")) for file in files]


def _with_options(spec: DataSpec, file: File) -> File:
    """Returns the file with what the keys say about its format."""
    keys = spec.keys
    dialect = Dialect(keys.csv_header_line, keys.csv_quoting)
    if file.format == "csv" and dialect != Dialect():
        return dataclasses.replace(file, detail=dialect, reading=repr(tuple(dialect)))
    if file.format == "mds" and keys.token_file_dtype != "auto":
        detail = file.detail._replace(id_dtype=keys.token_file_dtype)
        return dataclasses.replace(file, detail=detail, reading=keys.token_file_dtype)
    return file


def _corpus(
    spec: DataSpec, split: str, key: str, files: Sequence[File], digest: str = "", has_ids: bool = False
) -> Corpus:
    """Returns the corpus of some files. `digest` and `has_ids` are what their source has already told about them."""
    keys = spec.keys
    if spec.vocab_size < 0:
        raise Refusal(
            "vocab_size=-1 takes the size of a tokenizer, but none is named. Set vocab_size, or tokenizer_path."
        )
    if any(map(table.is_token_file, files)):
        files = _token_files(spec, key, files)
        has_ids = True
    has_ids = has_ids or not getattr(keys, f"tokenize_{split}_data")

    files = [_with_options(spec, file) for file in files]
    if keys.text_encoding:
        if any(map(table.is_text_file, files)):
            files = [dataclasses.replace(file, encoding=keys.text_encoding) for file in files]
        else:
            console.warn_once(f"text_encoding has no effect on {key}, which has no text, JSON or CSV file.")
    columns_key = f"{split}_data_columns"
    holdout = Holdout(keys.eval_holdout_fraction, keys.holdout_seed, held=False)
    return Corpus(
        name="",
        key=key,
        files=tuple(files),
        columns=Columns(getattr(keys, columns_key), columns_key, ID_COLUMNS if has_ids else ()),
        vocab_size=spec.vocab_size if has_ids else 0,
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


def set_corpora(spec: DataSpec, training: Sequence[Corpus]) -> dict[str, Corpus]:
    """Returns the corpus of each set, by name. `training` has the corpora of all phases."""
    corpora = {}
    if spec.keys.eval_holdout_fraction:
        corpora = {corpus.name: held_out(spec, corpus) for corpus in training if corpus.name}
    for name in sorted(corpora.keys() & RESERVED_NAMES):
        console.warn(f"The holdout of {name} gets no loss of its own, since other metrics lie under eval/{name}/.")
        del corpora[name]
    for entry in spec.evaluation.eval_sets:
        if entry.name in corpora:
            raise Refusal(f"eval_sets has the name {entry.name}, which a source's holdout has too. Choose another.")
        corpora[entry.name] = named_eval_corpus(spec, f"eval_sets' {entry.name}", entry.files)
    return corpora


def read_set(spec: DataSpec, corpus: Corpus, tokenizer: PreparedTokenizer | None, limit: int) -> list[Sampled]:
    """Returns a set's documents. A text starts with BOS wherever there is one, so that its first token is scored."""
    encoder = None
    if tokenizer and corpus.is_text:
        keys = spec.text.model_copy(update={"tokenizer_dropout": 0.0, "add_bos": tokenizer.bos_id is not None})
        encoder = Encoder(tokenizer, keys, spec.keys.data_shuffle_seed)
    documents = sample(corpus, encoder, limit, spec.length)
    if encoder and encoder.tokenizer.bos_id is None and encoder.tokenizer.eos_id is not None:
        documents = [sampled.after(encoder.tokenizer.eos_id) for sampled in documents]
    documents = [sampled for sampled in documents if sampled.targets]
    if not any(mask is None or mask[1:].any() for (_, mask), _ in documents):
        raise corpus.empty()
    return documents
