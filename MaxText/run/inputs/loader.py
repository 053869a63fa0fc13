"""Opens the data that the keys name, or a user's data set."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from MaxText import console
from MaxText.data.batch import Source
from MaxText.data.corpus.corpus import Corpus
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.formats.dataset import Dataset
from MaxText.data.formats.records import Item
from MaxText.data.formats.table import register_format
from MaxText.data.lingua import state as lingua_state
from MaxText.data.synthetic import SyntheticSource
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.run.inputs import lingua
from MaxText.run.inputs.corpora import eval_corpora, source_key, train_corpora, unused_format_keys, unused_keys
from MaxText.run.inputs.preferences import open_pairs
from MaxText.run.inputs.split import Split
from MaxText.run.inputs.tokenizer import find_tokenizer, tokenizer_for
from MaxText.tokenizer import Tokenizer
from MaxText.tokenizer.prepared import PreparedTokenizer

__all__ = [
    "Data",
    "Dataset",
    "Item",
    "find_tokenizer",
    "implied_by_data",
    "open_data",
    "open_splits",
    "register_format",
]


class Data(NamedTuple):
    """All that a run reads."""

    train: Source
    evaluation: Source | None  # None unless `eval_interval` asks for it.
    tokenizer: Tokenizer | None
    # Digests of what the keys do not show, such as the files' content, by the key to blame when one changes.
    # A user's data set is under "dataset", which is no key.
    identity: Mapping[str, str] = {}
    first_step: int = 0  # Where a run without a checkpoint starts.


def implied_by_data(config: Config) -> dict[str, Any]:
    """Returns the keys that the data settles, unless the user sets them."""
    if config.data.load_lingua_state_path:
        return lingua.implied_keys(lingua_state.load(config.data.load_lingua_state_path)[0])
    members = list(dict.fromkeys(entry.tokenizer for entry in config.data.data_mixture if entry.tokenizer))
    loads_weights = config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path
    if members and not loads_weights:
        return {"tokenizer_type": "super", "superset_tokenizers": members}
    return {}


def open_data(config: Config, dataset: Dataset | None = None) -> Data:
    """Returns a run's loaders and tokenizer, after building any token cache that they need.

    `dataset` takes the place of training files. It is a Grain `MapDataset`, or any other sequence, of texts, of token
    ids, or of mappings with the columns that a file would have. It is shuffled, packed and resumed as a file is.
    """
    keys = config.data
    evaluated = config.run.eval_interval > 0
    if config.preference.use_dpo:
        return _open_preferences(config, dataset)
    if keys.dataset_type == "synthetic" and dataset is None:
        return _open_synthetic(config, evaluated)

    key = source_key(config, dataset)
    if unused := unused_keys(config, key):
        console.warn(f"{', '.join(unused)} has no effect, since the data is named by {key}.")
    if keys.eval_holdout_fraction and not evaluated:
        console.warn("eval_holdout_fraction keeps data from training, but nothing is evaluated. Set eval_interval.")
    if key == "load_lingua_state_path":
        return _continue_lingua(config, evaluated)

    training, evaluation = open_splits(config, evaluated, dataset)
    return Data(
        identity=_identity(key, training),
        train=training.training_loader(),
        evaluation=evaluation.evaluation_loader() if evaluation else None,
        tokenizer=training.encoder.tokenizer if training.encoder else None,
    )


def open_splits(config: Config, evaluated: bool, dataset: Dataset | None = None) -> tuple[Split, Split | None]:
    """Returns the corpora of training and of evaluation, each with their encoder. Nothing is tokenized yet."""
    training = train_corpora(config, dataset)
    evaluation = eval_corpora(config, source_key(config, dataset), training) if evaluated else []
    if unused := unused_format_keys(config, [*training, *evaluation]):
        console.warn(f"{', '.join(unused)} has no effect, since no file of the data has the format that it is for.")
    tokenizer = tokenizer_for(config, training)
    if not tokenizer and any(corpus.is_text for corpus in evaluation):
        tokenizer = find_tokenizer(config)
    text_keys = sorted(config.changed().keys() & {"lowercase", "special_markers", "tokenizer_dropout"})
    if text_keys and not any(corpus.is_text for corpus in training):
        console.say(f"note: {', '.join(text_keys)} has no effect on training data that is token ids already.")
    encoder = _encoder(config, tokenizer, [*training, *evaluation]) if tokenizer else None
    training_split = Split(config, training, encoder, is_training=True)
    return training_split, _evaluation_split(config, evaluation, encoder) if evaluation else None


def _open_synthetic(config: Config, evaluated: bool) -> Data:
    used = {"dataset_type", "data_shuffle_seed"}
    if unused := sorted(config.changed().keys() & (config.flat("data").keys() - used)):
        console.say(f"note: {', '.join(unused)} has no effect on synthetic data.")
    train = SyntheticSource(config.model.vocab_size, config.batch.max_target_length, config.data.data_shuffle_seed)
    evaluation = dataclasses.replace(train, once=True) if evaluated else None
    return Data(train, evaluation, tokenizer=None)


def _open_preferences(config: Config, dataset: Dataset | None) -> Data:
    if config.data.dataset_type == "synthetic":
        raise Refusal("use_dpo=true needs real pairs. Set grain_train_files instead of dataset_type=synthetic.")
    encoder = Encoder(find_tokenizer(config), config.tokenizer, config.data.data_shuffle_seed)
    pairs = open_pairs(config, encoder.tokenizer, dataset)
    identity = {source_key(config, dataset): pairs.digest} | _tokenizer_identity(encoder)
    return Data(pairs.train, pairs.evaluation, encoder.tokenizer, identity)


def _continue_lingua(config: Config, evaluated: bool) -> Data:
    key = "load_lingua_state_path"
    ranks = lingua_state.load(config.data.load_lingua_state_path)
    lingua.check_keys(config, ranks[0])
    files = lingua_state.data_files(ranks, config.data.lingua_data_root)
    encoder = Encoder(find_tokenizer(config), config.tokenizer, config.data.data_shuffle_seed)
    train = lingua.open_loader(config, ranks, files, encoder)
    evaluation = None
    if evaluated:
        evaluation = _evaluation_split(config, eval_corpora(config, key, ()), encoder).evaluation_loader()
    identity = {key: lingua.digest(ranks, files)} | _tokenizer_identity(encoder)
    return Data(train, evaluation, encoder.tokenizer, identity, first_step=ranks[0].step)


def _encoder(config: Config, tokenizer: PreparedTokenizer, corpora: Sequence[Corpus]) -> Encoder:
    keys = config.tokenizer
    if not any(corpus.is_text for corpus in corpora):  # Ids are taken as they are.
        keys = keys.model_copy(update={"add_bos": False, "add_eos": False})
    encoder = Encoder(tokenizer, keys, config.data.data_shuffle_seed)
    members = encoder.superset.names if encoder.superset else []
    for corpus in corpora:
        if corpus.member and corpus.member not in members:
            raise Refusal(
                f"{corpus.key} has tokenizer={corpus.member}, which is not among superset_tokenizers={members}. Add it."
            )
    if keys.suitable_tokenizer_probability < 1 and not any(corpus.member for corpus in corpora):
        console.warn("suitable_tokenizer_probability has no effect, since no source in data_mixture names a tokenizer.")
    if keys.tokenizer_dropout and tokenizer.kind == "bytes":
        raise Refusal("tokenizer_dropout is set, but tokenizer_type=bytes has no merges to drop. Leave it at 0.")
    return encoder


def _evaluation_split(config: Config, corpora: Sequence[Corpus], encoder: Encoder | None) -> Split:
    if encoder and encoder.keys.tokenizer_dropout:
        encoder = dataclasses.replace(encoder, keys=encoder.keys.model_copy(update={"tokenizer_dropout": 0.0}))
    return Split(config, corpora, encoder, is_training=False)


def _identity(key: str, training: Split) -> dict[str, str]:
    """A key whose digest is unchanged may change freely, so the digest has all of the key but its paths."""
    encoder = training.encoder
    members = encoder.superset.names if encoder and encoder.superset else []
    sources = [
        (corpus.name, corpus.weight, members.index(corpus.member) if corpus.member else "", corpus.digest)
        for corpus in training.corpora
    ]
    digest = xxhash.xxh3_128_hexdigest(repr(sources).encode())
    keys = [key, "hf_train_files"] if key == "hf_path" else [key]
    return dict.fromkeys(keys, digest) | _tokenizer_identity(encoder)


def _tokenizer_identity(encoder: Encoder | None) -> dict[str, str]:
    if not encoder:
        return {}
    keys = ["tokenizer_path", "superset_tokenizers"] if encoder.superset else ["tokenizer_path"]
    return dict.fromkeys(keys, encoder.digest)
