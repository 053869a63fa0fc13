"""Opens the data that the keys name."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from MaxText import console
from MaxText.data.batch import Source
from MaxText.data.corpus.corpus import Corpus
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.lingua import state as lingua_state
from MaxText.data.synthetic import SyntheticSource
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.run.inputs import lingua
from MaxText.run.inputs.corpora import eval_corpora, source_key, train_corpora, unused_keys
from MaxText.run.inputs.preferences import open_pairs
from MaxText.run.inputs.sources import Sources
from MaxText.run.inputs.tokenizer import find_tokenizer, tokenizer_for
from MaxText.tokenizer import Tokenizer
from MaxText.tokenizer.prepared import PreparedTokenizer

__all__ = ["Data", "find_tokenizer", "implied_by_data", "open_data", "open_sources"]


class Data(NamedTuple):
    train: Source
    evaluation: Source | None  # None unless `eval_interval` asks for it.
    tokenizer: Tokenizer | None
    # Digests of what the keys do not show, such as the files' content, by the key to blame when one changes.
    identity: Mapping[str, str] = {}
    first_step: int = 0  # Where a run without a checkpoint starts.


def implied_by_data(config: Config) -> dict[str, Any]:
    """Keys that the data settles, unless the user sets them."""
    if config.data.load_lingua_state_path:
        return lingua.implied_keys(lingua_state.load(config.data.load_lingua_state_path)[0])
    members = list(dict.fromkeys(entry.tokenizer for entry in config.data.data_mixture if entry.tokenizer))
    weights = config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path
    return {"tokenizer_type": "super", "superset_tokenizers": members} if members and not weights else {}


def open_data(config: Config) -> Data:
    keys, evaluated = config.data, config.run.eval_interval > 0
    if config.preference.use_dpo:
        return _open_preferences(config)
    if keys.dataset_type == "synthetic":
        length, used = config.batch.max_target_length, {"dataset_type", "data_shuffle_seed"}
        if unused := sorted(config.changed().keys() & config.flat("data").keys() - used):
            console.say(f"note: {', '.join(unused)} has no effect on synthetic data.")
        train, held = (
            SyntheticSource(config.model.vocab_size, length, keys.data_shuffle_seed, once) for once in (False, True)
        )
        return Data(train, held if evaluated else None, None)
    key = source_key(config)
    if unused := unused_keys(config, key):
        console.warn(f"{', '.join(unused)} has no effect, since the data is named by {key}.")
    if keys.eval_holdout_fraction and not evaluated:
        console.warn("eval_holdout_fraction keeps data from training, but nothing is evaluated. Set eval_interval.")
    if key == "load_lingua_state_path":
        return _continue_lingua(config, evaluated)
    training, evaluation = open_sources(config, evaluated)
    identity = _identity(key, training)
    encoder = training.encoder.tokenizer if training.encoder else None
    return Data(training.for_training(), evaluation.for_evaluation() if evaluation else None, encoder, identity)


def open_sources(config: Config, evaluated: bool) -> tuple[Sources, Sources | None]:
    """Of training and of evaluation. Nothing is tokenized yet."""
    corpora = train_corpora(config)
    held = eval_corpora(config, corpora) if evaluated else []
    found = tokenizer_for(config, corpora)
    if not found and any(corpus.is_text for corpus in held):
        found = find_tokenizer(config)
    unused = sorted(config.changed().keys() & {"lowercase", "special_markers", "tokenizer_dropout"})
    if unused and not any(corpus.is_text for corpus in corpora):
        console.say(f"note: {', '.join(unused)} has no effect on training data that is token ids already.")
    encoder = _encoder(config, found, [*corpora, *held]) if found else None
    return Sources(config, corpora, encoder, True), _for_evaluation(config, held, encoder) if held else None


def _identity(key: str, training: Sources) -> dict[str, str]:
    """A key whose digest is unchanged may change freely, so the digest has all of the key but its paths."""
    encoder = training.encoder
    members = encoder.superset.names if encoder and encoder.superset else []
    sources = [(one.name, one.weight, one.member and members.index(one.member), one.digest) for one in training.corpora]
    digest = xxhash.xxh3_128_hexdigest(repr(sources).encode())
    return dict.fromkeys([key, "hf_train_files"] if key == "hf_path" else [key], digest) | _tokenizer_identity(encoder)


def _tokenizer_identity(encoder: Encoder | None) -> dict[str, str]:
    keys = ["tokenizer_path", "superset_tokenizers"] if encoder and encoder.superset else ["tokenizer_path"]
    return dict.fromkeys(keys, encoder.digest) if encoder else {}


def _open_preferences(config: Config) -> Data:
    if config.data.dataset_type == "synthetic":
        raise Refusal("use_dpo=true needs real pairs. Set grain_train_files instead of dataset_type=synthetic.")
    encoder = Encoder(find_tokenizer(config), config.tokenizer, config.data.data_shuffle_seed)
    train, held, digest = open_pairs(config, encoder.tokenizer)
    return Data(train, held, encoder.tokenizer, {source_key(config): digest} | _tokenizer_identity(encoder))


def _continue_lingua(config: Config, evaluated: bool) -> Data:
    ranks = lingua_state.load(config.data.load_lingua_state_path)
    lingua.check_keys(config, ranks[0])
    files = lingua_state.data_files(ranks, config.data.lingua_data_root)
    encoder = Encoder(find_tokenizer(config), config.tokenizer, config.data.data_shuffle_seed)
    source, digest, step = lingua.continue_run(config, ranks, files, encoder)
    evaluation = _for_evaluation(config, eval_corpora(config, ()), encoder).for_evaluation() if evaluated else None
    identity = {"load_lingua_state_path": digest} | _tokenizer_identity(encoder)
    return Data(source, evaluation, encoder.tokenizer, identity, step)


def _encoder(config: Config, found: PreparedTokenizer, corpora: Sequence[Corpus]) -> Encoder:
    keys = config.tokenizer
    if not any(corpus.is_text for corpus in corpora):  # Ids are taken as they are.
        keys = keys.model_copy(update={"add_bos": False, "add_eos": False})
    encoder = Encoder(found, keys, config.data.data_shuffle_seed)
    members = encoder.superset.names if encoder.superset else []
    for corpus in corpora:
        if corpus.member and corpus.member not in members:
            raise Refusal(
                f"{corpus.key} has tokenizer={corpus.member}, which is not among superset_tokenizers={members}. Add it."
            )
    if keys.suitable_tokenizer_probability < 1 and not any(corpus.member for corpus in corpora):
        console.warn("suitable_tokenizer_probability has no effect, since no source in data_mixture names a tokenizer.")
    if keys.tokenizer_dropout and found.kind == "bytes":
        raise Refusal("tokenizer_dropout is set, but tokenizer_type=bytes has no merges to drop. Leave it at 0.")
    return encoder


def _for_evaluation(config: Config, corpora: Sequence[Corpus], encoder: Encoder | None) -> Sources:
    if encoder and encoder.keys.tokenizer_dropout:
        encoder = dataclasses.replace(encoder, keys=encoder.keys.model_copy(update={"tokenizer_dropout": 0.0}))
    return Sources(config, corpora, encoder, False)
