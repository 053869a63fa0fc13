"""Opens the data that the keys name, or a user's data set."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import xxhash

from MaxText import console
from MaxText.data import forecast, preview
from MaxText.data.batch import BatchPlan, Source, plan_batches
from MaxText.data.build import lingua, preferences, screening
from MaxText.data.build.corpora import (
    check_evaluation_is_held_out,
    eval_corpora,
    train_corpora,
)
from MaxText.data.build.spec import DATASET, DataSpec, has_loss_evaluation
from MaxText.data.build.split import AllPhases, Split
from MaxText.data.build.tokenizer import tokenizer_for
from MaxText.data.chat.rules_1 import pairs
from MaxText.data.corpus.corpus import Corpus, Position, chat_encoder_in
from MaxText.data.corpus.documents import Document
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.formats.dataset import Dataset
from MaxText.data.lingua import state as lingua_state
from MaxText.data.synthetic import SyntheticSource
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.pyconfig.sections import data as uses
from MaxText.pyconfig.usage import Condition
from MaxText.store import migrate
from MaxText.tokenizer import Tokenizer, is_named
from MaxText.tokenizer.prepared import PreparedTokenizer


class Data(NamedTuple):
    """All that a run, or one of its phases, reads."""

    train: Source
    evaluation: Source | None  # None unless `eval_interval` asks for it.
    tokenizer: PreparedTokenizer | None
    # Digests of what the keys do not show, such as the files' content, by the key to blame when one changes.
    # A user's data set is under "dataset", which is no key.
    identity: Mapping[str, str] = {}
    first_step: int = 0  # Where a run without a checkpoint starts.
    corpora: Sequence[Corpus] = ()  # Those of `train`, where it is a mixture in which each keeps its place.
    evaluation_digest: str = ""  # Of the content of `evaluation`.
    sizes: Callable[[], Sequence[forecast.Size]] | None = None  # Of the sources of `train`. It may have to read some.


def open_data(config: Config, dataset: Dataset | None = None) -> Data:
    """Returns the data of a run that has one phase, on one device."""
    config.report_keys_idle_in_training()
    return _open_each([DataSpec.of(config, dataset)], [plan_batches(config.batch, 1)], has_loss_evaluation(config))[0]


def open_phases(configs: Sequence[Config], plans: Sequence[BatchPlan]) -> list[Data]:
    """Returns each phase's loaders and the tokenizer, after building any token cache that they need."""
    reading = [(config.data, config.batch.max_target_length) for config in configs]
    distinct = [config for index, config in enumerate(configs) if reading[index] not in reading[:index]]
    data = _open_each(DataSpec.of_phases(distinct), plans, has_loss_evaluation(configs[0]))
    opened = dict(zip(dict.fromkeys(reading), data, strict=True))
    return [opened[own] for own in reading]


def open_splits(
    specs: Sequence[DataSpec], plans: Sequence[BatchPlan], evaluated: bool, screens: bool = True
) -> list[tuple[Split, Split | None]]:
    """Returns each phase's corpora of training and of evaluation, with their encoder. Nothing is tokenized yet.

    Without `screens`, the corpora keep the records that `deduplicate` and `decontaminate` would leave out.
    """
    spec = specs[0]
    training = [train_corpora(own) for own in specs]
    evaluation = [
        eval_corpora(own, own.source, corpora) if evaluated else []
        for own, corpora in zip(specs, training, strict=True)
    ]
    if spec.keys.data_rules > 1 and not spec.checkpoint:
        check_evaluation_is_held_out(spec, _each_once(training))
    all_training = AllPhases(_each_once(training), [plan.rows for plan in plans])
    all_evaluation = AllPhases(_each_once(evaluation), [plan.evaluation for plan in plans])
    everything = [*all_training.corpora, *all_evaluation.corpora]
    has_later_fim = any(corpus.fim_rate for corpus in all_training.corpora) and not any(
        corpus.fim_rate for corpus in training[0]
    )
    # A tokenizer that is trained here has to have the sentinels of a later phase.
    needs_all = chat_encoder_in(everything) or has_later_fim
    tokenizer = tokenizer_for(spec, all_training.corpora if needs_all else training[0])
    if not tokenizer and any(corpus.is_text for corpus in everything):
        tokenizer = spec.tokenizer_choice.found
    spec.report_idle_keys(_verdicts_of_corpora(spec, all_training.corpora, everything, tokenizer))
    encoder = _encoder(spec, tokenizer, everything) if tokenizer else None
    if screens:
        training = screening.screened(spec, training, tokenizer)
        all_training = AllPhases(_each_once(training), all_training.rows)
    return [
        (
            Split(own, own_training, encoder, is_training=True, all_phases=all_training),
            _evaluation_split(own, own_evaluation, encoder, all_evaluation) if evaluated else None,
        )
        for own, own_training, own_evaluation in zip(specs, training, evaluation, strict=True)
    ]


def open_evaluation(
    spec: DataSpec, tokenizer: PreparedTokenizer | None, training: Sequence[Corpus], rows: int
) -> Source:
    """Returns the loader of the evaluation data alone. `training` is needed only for a holdout."""
    source = next((key for key in ("hf_path", "dataset_path") if getattr(spec.keys, key)), "")
    corpora = eval_corpora(spec, source, training)
    if not tokenizer and any(corpus.is_text for corpus in corpora):
        tokenizer = spec.tokenizer_choice.found
    encoder = _encoder(spec, tokenizer, corpora) if tokenizer else None
    return _evaluation_split(spec, corpora, encoder, AllPhases(corpora, [rows])).evaluation_loader()


def _open_each(specs: Sequence[DataSpec], plans: Sequence[BatchPlan], evaluated: bool) -> list[Data]:
    spec = specs[0]
    if spec.keys.data_rules == 1:
        console.say("note: data_rules=1 reads the data by the earlier rules, with the faults that CHANGELOG.md lists.")
    if spec.keys.dataset_type == "synthetic" and spec.dataset is None:
        return [_open_synthetic(own, evaluated) for own in specs]
    if spec.are_pairs and all(map(preferences.are_held_in_memory, specs)):
        return [_open_preferences(own, evaluated) for own in specs]

    spec.report_idle_keys(_verdicts_of_source(spec, spec.source))
    if spec.keys.eval_holdout_fraction and not evaluated:
        console.warn("eval_holdout_fraction keeps data from training, but nothing is evaluated. Set eval_interval.")
    if spec.source == "load_lingua_state_path":
        if len(specs) > 1:
            raise Refusal("A lingua run's data keeps lingua's mixture and length, so phases cannot change those.")
        return [_continue_lingua(spec, evaluated, plans)]

    splits = open_splits(specs, plans, evaluated)
    data = [_data_of(training, evaluation) for training, evaluation in splits]
    for corpus in splits[0][0].all_phases.corpora:
        if corpus.is_whole:
            first = next(corpus.entries(Position(), epochs=1, seed=None))
            _show_example(corpus.name, cast(list[Document], first.content), data[0].tokenizer, spec)
    return data


def _verdicts_of_source(spec: DataSpec, source: str) -> dict[Condition, object]:
    """Returns which kinds of keys are in use when this key names the training data."""
    names_files = spec.keys.grain_eval_files or spec.evaluation.eval_sets
    is_unit_asked_for = "data_mixture_unit" in spec.given and not spec.resumed  # A stored run brings its own.
    return {
        uses.FROM_FILES: source in ("grain_train_files", "data_mixture"),
        uses.FROM_TFDS: source == "dataset_path",
        uses.FROM_HF: source == "hf_path",
        uses.FROM_MIXTURE: source == "data_mixture" or not is_unit_asked_for,
        uses.FROM_LINGUA: source == "load_lingua_state_path",
        uses.TRAIN_SPLITS: source not in ("load_lingua_state_path", DATASET),
        uses.EVAL_SPLITS: source == "dataset_path" or spec.keys.grain_eval_files,
        uses.NAMED_FILES: source not in ("hf_path", "dataset_path") or names_files,
        uses.NEW_TOKENIZER: source not in ("synthetic", "load_lingua_state_path"),
    }


def _verdicts_of_corpora(
    spec: DataSpec, training: Sequence[Corpus], everything: Sequence[Corpus], tokenizer: Tokenizer | None
) -> dict[Condition, object]:
    """Returns which keys for formats and for text are in use."""
    formats = {file.format for corpus in everything for file in corpus.files}
    training_formats = {file.format for corpus in training for file in corpus.files}
    return {
        uses.CSV_FILES: "csv" in formats,
        uses.FLAT_TOKEN_FILES: "tokens" in formats,
        uses.UNTYPED_IDS: formats & {"tokens", "mds"},
        uses.COLUMNS: training_formats - {"text", "tokens", "megatron", "litdata"},
        uses.TEXT: any(corpus.is_text or corpus.reader for corpus in training),
        uses.NEW_TOKENIZER: tokenizer and not is_named(spec.text),
    }


def _data_of(training: Split, evaluation: Split | None) -> Data:
    identity = _identity(training.spec.source, training)
    loader = training.training_loader()
    return Data(
        identity=identity,
        train=loader,
        evaluation=evaluation.evaluation_loader() if evaluation else None,
        tokenizer=training.encoder.tokenizer if training.encoder else None,
        corpora=training.corpora,
        evaluation_digest=" ".join(corpus.digest for corpus in evaluation.corpora) if evaluation else "",
        sizes=functools.partial(training.sizes, loader.fresh),
    )


def _show_example(source: str, documents: Sequence[Document], tokenizer: Tokenizer | None, spec: DataSpec) -> None:
    """Prints what the model reads and learns of a source's first record."""
    titles = ("chosen", "rejected") if spec.are_pairs else ("example",)
    for title, (ids, mask) in zip(titles, documents[-len(titles) :], strict=True):
        has_loss = [False, *([True] * (len(ids) - 1) if mask is None else mask[1:])]
        lines = preview.masked_lines(ids.tolist(), has_loss, preview.Readable(tokenizer, by_own_names=True))
        console.say("\n  ".join([f"{title}, from the first record{f' of {source}' if source else ''}:", *lines]))


def _each_once(by_phase: Sequence[Sequence[Corpus]]) -> list[Corpus]:
    return list(
        {(corpus.name, corpus.digest, corpus.fim_rate): corpus for corpora in by_phase for corpus in corpora}.values()
    )


def _open_synthetic(spec: DataSpec, evaluated: bool) -> Data:
    if spec.are_pairs:
        raise Refusal("use_dpo=true needs real pairs. Set grain_train_files instead of dataset_type=synthetic.")
    spec.report_idle_keys({uses.REAL_DATA: False} | _verdicts_of_source(spec, "synthetic"))
    train = SyntheticSource(spec.vocab_size, spec.length, spec.keys.data_shuffle_seed)
    evaluation = dataclasses.replace(train, once=True) if evaluated else None
    return Data(train, evaluation, tokenizer=None)


def _open_preferences(spec: DataSpec, evaluated: bool) -> Data:
    encoder = Encoder(spec.tokenizer_choice.found, spec.text, spec.keys.data_shuffle_seed)
    train, evaluation = preferences.open_pairs(spec, evaluated)
    marks = {mark: "" for mark in spec.checkpoint["identity"] if mark == migrate.PAIRS_WITH_PROMPTS}
    identity = {spec.source: pairs.digest(train.pairs)} | marks | _tokenizer_identity(encoder)
    return Data(train, evaluation, encoder.tokenizer, identity)


def _continue_lingua(spec: DataSpec, evaluated: bool, plans: Sequence[BatchPlan]) -> Data:
    key = "load_lingua_state_path"
    ranks = lingua_state.load(spec.keys.load_lingua_state_path)
    lingua.check_keys(spec, ranks[0])
    files = lingua_state.data_files(ranks, spec.keys.lingua_data_root)
    encoder = Encoder(spec.tokenizer_choice.found, spec.text, spec.keys.data_shuffle_seed)
    train = lingua.open_loader(spec, ranks, files, encoder)
    evaluation = None
    if evaluated:
        evaluation = open_evaluation(spec, encoder.tokenizer, (), max(plan.evaluation for plan in plans))
    identity = {key: lingua.digest(ranks, files)} | _tokenizer_identity(encoder)
    return Data(train, evaluation, encoder.tokenizer, identity, first_step=ranks[0].step)


def _encoder(spec: DataSpec, tokenizer: PreparedTokenizer, corpora: Sequence[Corpus]) -> Encoder:
    keys = spec.text
    if not any(corpus.is_text for corpus in corpora):  # Ids are taken as they are.
        keys = keys.model_copy(update={"add_bos": False, "add_eos": False})
    encoder = Encoder(tokenizer, keys, spec.keys.data_shuffle_seed)
    members = encoder.superset.names if encoder.superset else []
    for corpus in corpora:
        if corpus.fim_rate:
            _ = encoder.fill_in_middle  # It refuses a tokenizer without sentinels, before anything is tokenized.
        if corpus.member and corpus.member not in members:
            raise Refusal(
                f"{corpus.key} has tokenizer={corpus.member}, which is not among superset_tokenizers={members}. Add it."
            )
    spec.report_idle_keys({uses.SOURCE_TOKENIZERS: any(corpus.member for corpus in corpora)})
    if keys.tokenizer_dropout and tokenizer.kind == "bytes":
        raise Refusal("tokenizer_dropout is set, but tokenizer_type=bytes has no merges to drop. Leave it at 0.")
    return encoder


def _evaluation_split(
    spec: DataSpec, corpora: Sequence[Corpus], encoder: Encoder | None, all_phases: AllPhases
) -> Split:
    if encoder and encoder.keys.tokenizer_dropout:
        encoder = dataclasses.replace(encoder, keys=encoder.keys.model_copy(update={"tokenizer_dropout": 0.0}))
    return Split(spec, corpora, encoder, is_training=False, all_phases=all_phases)


def _identity(key: str, training: Split) -> dict[str, str]:
    """A key whose digest is unchanged may change freely, so the digest has all of the key but its paths."""
    encoder = training.encoder
    members = encoder.superset.names if encoder and encoder.superset else []
    sources = [
        (corpus.name, corpus.weight, members.index(corpus.member) if corpus.member else "", corpus.digest)
        for corpus in training.corpora
    ]
    rates = [corpus.fim_rate for corpus in training.corpora]
    digest = xxhash.xxh3_128_hexdigest(repr([sources, rates] if any(rates) else sources).encode())
    keys = [key, "hf_train_files"] if key == "hf_path" else [key]
    identity = dict.fromkeys(keys, digest) | _tokenizer_identity(encoder)
    screens = training.spec.keys
    if screens.deduplicate != "none" or screens.decontaminate:
        left_out = [corpus.left_out.digest if corpus.left_out else "" for corpus in training.corpora]
        identity |= dict.fromkeys(("deduplicate", "decontaminate"), xxhash.xxh3_128_hexdigest(repr(left_out).encode()))
    if chat := chat_encoder_in(training.corpora):
        template = xxhash.xxh3_128_hexdigest(repr(chat.description["template"]).encode())
        identity |= dict.fromkeys(("chat_template", "chat_template_path"), template)
    return identity | ({migrate.PAIRS_AS_CORPUS: ""} if training.spec.are_pairs else {})


def _tokenizer_identity(encoder: Encoder | None) -> dict[str, str]:
    if not encoder:
        return {}
    keys = ["tokenizer_path", "superset_tokenizers"] if encoder.superset else ["tokenizer_path"]
    return dict.fromkeys(keys, encoder.digest)
