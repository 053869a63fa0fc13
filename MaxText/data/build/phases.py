"""Opens the data that the keys name, or a user's data set."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import xxhash

from MaxText import console
from MaxText.data import forecast, preview
from MaxText.data.batch import BatchPlan, Source, plan_batches
from MaxText.data.build import begun, lingua, preferences
from MaxText.data.build.corpora import (
    check_evaluation_is_held_out,
    eval_corpora,
    names_eval_data,
    source_key,
    train_corpora,
    unused_format_keys,
    unused_keys,
)
from MaxText.data.build.split import AllPhases, Split
from MaxText.data.build.tokenizer import tokenizer_for
from MaxText.data.corpus.corpus import Corpus, Position, chat_encoder_in
from MaxText.data.corpus.documents import Document
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.formats.dataset import Dataset
from MaxText.data.lingua import state as lingua_state
from MaxText.data.synthetic import SyntheticSource
from MaxText.errors import Refusal
from MaxText.pyconfig import Config, phases
from MaxText.store.run_store import RunStore
from MaxText.store.tokenizers import find_tokenizer
from MaxText.tokenizer import Tokenizer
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


def implied_by_data(config: Config) -> dict[str, Any]:
    """Returns the keys that the data settles, unless the user sets them."""
    if config.data.load_lingua_state_path:
        rank = lingua_state.load(config.data.load_lingua_state_path)[0]
        has_rate = rank.peak_learning_rate is not None and config.data.data_rules > 1
        return lingua.implied_keys(rank) | ({"learning_rate": rank.peak_learning_rate} if has_rate else {})
    sources = [source for phase in phases.listed(config) for source in phase.config.data.data_mixture]
    members = list(dict.fromkeys(source.tokenizer for source in sources if source.tokenizer))
    loads_weights = config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path
    if members and not loads_weights:
        return {"tokenizer_type": "super", "superset_tokenizers": members}
    if (path := config.checkpoint.load_full_state_path) and (run := RunStore.holding(path)):
        saved = run.keys_at(path)
        if saved["data_mixture"] or not sources:  # The weights of a branch mean what they did in its run.
            return {"data_mixture_unit": saved["data_mixture_unit"]}
    return {}


def open_data(config: Config, dataset: Dataset | None = None) -> Data:
    """Returns the data of a run that has one phase, on one device."""
    return open_phases([config], [plan_batches(config.batch, 1)], dataset)[0]


def open_phases(configs: Sequence[Config], plans: Sequence[BatchPlan], dataset: Dataset | None = None) -> list[Data]:
    """Returns each phase's loaders and the tokenizer, after building any token cache that they need.

    `dataset` takes the place of training files. It is a Grain `MapDataset`, or any other sequence, of texts, of token
    ids, or of mappings with the columns that a file would have. It is shuffled, packed and resumed as a file is.
    """
    reading = [(config.data, config.batch.max_target_length) for config in configs]
    distinct = [config for index, config in enumerate(configs) if reading[index] not in reading[:index]]
    opened = dict(zip(dict.fromkeys(reading), _open_each(distinct, plans, dataset), strict=True))
    return [opened[own] for own in reading]


def open_splits(
    configs: Sequence[Config], plans: Sequence[BatchPlan], evaluated: bool, dataset: Dataset | None = None
) -> list[tuple[Split, Split | None]]:
    """Returns each phase's corpora of training and of evaluation, with their encoder. Nothing is tokenized yet."""
    config = configs[0]
    training = [train_corpora(own, dataset) for own in configs]
    evaluation = [
        eval_corpora(own, source_key(own, dataset), corpora) if evaluated else []
        for own, corpora in zip(configs, training, strict=True)
    ]
    if config.data.data_rules > 1 and not begun.newest_checkpoint(config):
        check_evaluation_is_held_out(config, _each_once(training))
    all_training = AllPhases(_each_once(training), [plan.rows for plan in plans])
    all_evaluation = AllPhases(_each_once(evaluation), [plan.evaluation for plan in plans])
    everything = [*all_training.corpora, *all_evaluation.corpora]
    if unused := unused_format_keys(config, everything):
        console.warn_once(
            f"{', '.join(unused)} has no effect, since no file of the data has the format that it is for."
        )
    tokenizer = tokenizer_for(config, all_training.corpora if chat_encoder_in(everything) else training[0])
    if not tokenizer and any(corpus.is_text for corpus in everything):
        tokenizer = find_tokenizer(config)
    text_keys = sorted(config.changed().keys() & {"lowercase", "special_markers", "tokenizer_dropout"})
    if text_keys and not any(corpus.is_text or corpus.reader for corpus in all_training.corpora):
        console.say(f"note: {', '.join(text_keys)} has no effect on training data that is token ids already.")
    encoder = _encoder(config, tokenizer, everything) if tokenizer else None
    return [
        (
            Split(own, own_training, encoder, is_training=True, all_phases=all_training),
            _evaluation_split(own, own_evaluation, encoder, all_evaluation) if evaluated else None,
        )
        for own, own_training, own_evaluation in zip(configs, training, evaluation, strict=True)
    ]


def open_evaluation(
    config: Config, tokenizer: PreparedTokenizer | None, training: Sequence[Corpus], rows: int
) -> Source:
    """Returns the loader of the evaluation data alone. `training` is needed only for a holdout."""
    source = next((key for key in ("hf_path", "dataset_path") if getattr(config.data, key)), "")
    corpora = eval_corpora(config, source, training)
    if not tokenizer and any(corpus.is_text for corpus in corpora):
        tokenizer = find_tokenizer(config)
    encoder = _encoder(config, tokenizer, corpora) if tokenizer else None
    return _evaluation_split(config, corpora, encoder, AllPhases(corpora, [rows])).evaluation_loader()


def has_loss_evaluation(config: Config) -> bool:
    """Returns whether training evaluates `eval/avg_loss` on data of its own, or else should, as it has nothing else."""
    keys = config.evaluation
    has_other = keys.eval_sets or keys.eval_tasks or keys.eval_prompts
    return config.run.eval_interval > 0 and (names_eval_data(config) or not has_other)


def _open_each(configs: Sequence[Config], plans: Sequence[BatchPlan], dataset: Dataset | None) -> list[Data]:
    config = configs[0]
    evaluated = has_loss_evaluation(config)
    check_tuning_keys(config)
    if config.data.data_rules == 1:
        console.say("note: data_rules=1 reads the data as version 0.1 did, with the faults that CHANGELOG.md lists.")
    if config.preference.use_dpo and all(preferences.are_held_in_memory(own, dataset) for own in configs):
        return [_open_preferences(own, dataset, evaluated) for own in configs]
    if config.data.dataset_type == "synthetic" and dataset is None:
        return [_open_synthetic(own, evaluated) for own in configs]

    key = source_key(config, dataset)
    # A stored run names the unit that was the default in its time.
    if unused := unused_keys(config, key, except_for=["data_mixture_unit"] if _continues_a_run(config) else []):
        console.warn(f"{', '.join(unused)} has no effect, since the data is named by {key}.")
    if config.data.eval_holdout_fraction and not evaluated:
        console.warn("eval_holdout_fraction keeps data from training, but nothing is evaluated. Set eval_interval.")
    if key == "load_lingua_state_path":
        if len(configs) > 1:
            raise Refusal("A lingua run's data keeps lingua's mixture and length, so phases cannot change those.")
        return [_continue_lingua(config, evaluated, plans)]

    splits = open_splits(configs, plans, evaluated, dataset)
    data = [_data_of(training, evaluation, dataset) for training, evaluation in splits]
    for corpus in splits[0][0].all_phases.corpora:
        if corpus.is_whole:
            first = next(corpus.entries(Position(), epochs=1, seed=None))
            _show_example(corpus.name, cast(list[Document], first.content), data[0].tokenizer, config)
    return data


def _data_of(training: Split, evaluation: Split | None, dataset: Dataset | None) -> Data:
    identity = _identity(source_key(training.config, dataset), training)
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


def _show_example(source: str, documents: Sequence[Document], tokenizer: Tokenizer | None, config: Config) -> None:
    """Prints what the model reads and learns of a source's first record."""
    titles = ("chosen", "rejected") if config.preference.use_dpo else ("example",)
    for title, (ids, mask) in zip(titles, documents[-len(titles) :], strict=True):
        has_loss = [False, *([True] * (len(ids) - 1) if mask is None else mask[1:])]
        lines = preview.masked_lines(ids.tolist(), has_loss, preview.Readable(tokenizer, by_own_names=True))
        console.say("\n  ".join([f"{title}, from the first record{f' of {source}' if source else ''}:", *lines]))


def _continues_a_run(config: Config) -> bool:
    return bool(config.checkpoint.load_full_state_path or begun.newest_checkpoint(config))


def check_tuning_keys(config: Config) -> None:
    """Refuses the keys of SFT and DPO where they would do nothing, and other keys that do not apply to those."""
    changed = config.changed()
    if config.data.data_rules == 1:
        for key in sorted(changed.keys() & {"ignored_data_columns", "skip_records"}):
            raise Refusal(f"{key} has no effect under data_rules=1, which this run began with. Leave it out.")
    if config.preference.use_dpo:
        preferences.check_keys(config)
        return
    if not config.chat.use_sft:
        for key in sorted(changed.keys() & config.flat("chat").keys()):
            raise Refusal(f"{key} has no effect on training without use_sft=true or use_dpo=true. Set one.")
        return
    for key in sorted(changed.keys() & {"mask_across_documents", "tokenizer_dropout", "load_lingua_state_path"}):
        raise Refusal(f"{key} does not apply with use_sft=true, where each conversation stands alone. Leave it out.")


def _each_once(by_phase: Sequence[Sequence[Corpus]]) -> list[Corpus]:
    return list({(corpus.name, corpus.digest): corpus for corpora in by_phase for corpus in corpora}.values())


def _open_synthetic(config: Config, evaluated: bool) -> Data:
    used = {"dataset_type", "data_shuffle_seed", "data_rules"}
    if _continues_a_run(config):
        used.add("data_mixture_unit")
    if unused := sorted(config.changed().keys() & (config.flat("data", "chat").keys() - used)):
        console.say(f"note: {', '.join(unused)} has no effect on synthetic data.")
    train = SyntheticSource(config.model.vocab_size, config.batch.max_target_length, config.data.data_shuffle_seed)
    evaluation = dataclasses.replace(train, once=True) if evaluated else None
    return Data(train, evaluation, tokenizer=None)


def _open_preferences(config: Config, dataset: Dataset | None, evaluated: bool) -> Data:
    encoder = Encoder(find_tokenizer(config), config.tokenizer, config.data.data_shuffle_seed)
    pairs = preferences.open_pairs(config, dataset, evaluated)
    *sides, prompt_length = pairs.train.pairs[0]
    first = [Document(ids, np.arange(len(ids)) >= prompt_length) for ids in sides]
    _show_example("", first, encoder.tokenizer, config)
    identity = {source_key(config, dataset): pairs.digest} | pairs.marks | _tokenizer_identity(encoder)
    targets = sum(len(pair.chosen) + len(pair.rejected) - 2 for pair in pairs.train.pairs)
    size = forecast.Size("", 1, targets, len(pairs.train.pairs))
    return Data(pairs.train, pairs.evaluation, encoder.tokenizer, identity, sizes=lambda: [size])


def _continue_lingua(config: Config, evaluated: bool, plans: Sequence[BatchPlan]) -> Data:
    key = "load_lingua_state_path"
    ranks = lingua_state.load(config.data.load_lingua_state_path)
    lingua.check_keys(config, ranks[0])
    files = lingua_state.data_files(ranks, config.data.lingua_data_root)
    encoder = Encoder(find_tokenizer(config), config.tokenizer, config.data.data_shuffle_seed)
    train = lingua.open_loader(config, ranks, files, encoder)
    evaluation = None
    if evaluated:
        evaluation = open_evaluation(config, encoder.tokenizer, (), max(plan.evaluation for plan in plans))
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


def _evaluation_split(
    config: Config, corpora: Sequence[Corpus], encoder: Encoder | None, all_phases: AllPhases
) -> Split:
    if encoder and encoder.keys.tokenizer_dropout:
        encoder = dataclasses.replace(encoder, keys=encoder.keys.model_copy(update={"tokenizer_dropout": 0.0}))
    return Split(config, corpora, encoder, is_training=False, all_phases=all_phases)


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
    identity = dict.fromkeys(keys, digest) | _tokenizer_identity(encoder)
    if chat := chat_encoder_in(training.corpora):
        template = xxhash.xxh3_128_hexdigest(repr(chat.description["template"]).encode())
        identity |= dict.fromkeys(("chat_template", "chat_template_path"), template)
    return identity | ({preferences.READER: ""} if training.config.preference.use_dpo else {})


def _tokenizer_identity(encoder: Encoder | None) -> dict[str, str]:
    if not encoder:
        return {}
    keys = ["tokenizer_path", "superset_tokenizers"] if encoder.superset else ["tokenizer_path"]
    return dict.fromkeys(keys, encoder.digest)
