"""Few preference pairs of plain text are held in memory. All others are read as any corpus is."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from MaxText import console
from MaxText.data.chat import preference_pairs, records
from MaxText.data.chat.preference_pairs import Pair, PairSource
from MaxText.data.formats.dataset import Dataset
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.run.folder import RunFolder
from MaxText.run.inputs import conversations
from MaxText.run.inputs.corpora import unread_corpora
from MaxText.tokenizer import Tokenizer

_NOT_FOR_PAIRS = {
    "tokenize_train_data",
    "tokenize_eval_data",
    "max_eval_tokens",
    "load_lingua_state_path",
    "tokenizer_dropout",
    "z_loss_multiplier",
    "mtp_num_layers",
    "use_sft",
}
_NOT_IN_MEMORY = {
    "data_mixture",
    "data_mixture_unit",
    "data_streams",
    "token_cache",
    "token_cache_dir",
    "rebuild_token_cache",
    "shuffle_buffer_size",
    "expansion_factor_real_data",
}
_MOST_BYTES_IN_MEMORY = 2**26
# Marks in a run's identity, which its checkpoints keep.
READER = "preference_reader"  # Its pairs are read as a corpus.
_WITH_PROMPTS = "preference_prompts"  # They are held in memory, with a prompt column that no key names.


class Preferences(NamedTuple):
    """The sources of a DPO run."""

    train: PairSource
    evaluation: PairSource | None
    digest: str  # Of the training pairs.
    marks: dict[str, str]  # For the run's identity.


def check_keys(config: Config) -> None:
    if config.data.dataset_type == "synthetic":
        raise Refusal("use_dpo=true needs real pairs. Set grain_train_files instead of dataset_type=synthetic.")
    if misplaced := config.changed().keys() & _NOT_FOR_PAIRS:
        raise Refusal(f"{min(misplaced)} does not apply with use_dpo=true. Leave it out.")


def are_held_in_memory(config: Config, dataset: Dataset | None) -> bool:
    """A run that has begun goes on as it did, since the two ways give different orders."""
    identity = _newest_checkpoint(config).get("identity")
    if config.changed().keys() & _NOT_IN_MEMORY or (identity and READER in identity):
        return False
    corpora = unread_corpora(config, "train", dataset)
    is_small = sum(corpus.size for corpus in corpora) <= _MOST_BYTES_IN_MEMORY
    return bool(identity or is_small) and not conversations.needs_template(config, corpora)


def open_pairs(config: Config, tokenizer: Tokenizer, dataset: Dataset | None, evaluated: bool) -> Preferences:
    """Reads and tokenizes all the pairs."""
    keys = config.data
    train, has_prompts = _read(config, tokenizer, "train", dataset)
    held_out: list[Pair] = []
    if keys.eval_holdout_fraction:
        train, held_out = preference_pairs.hold_out(train, keys.eval_holdout_fraction, keys.data_shuffle_seed)
    elif evaluated:
        held_out, _ = _read(config, tokenizer, "eval", dataset)
    if not train or (evaluated and not held_out):
        raise Refusal(f"There are {len(train)} pairs to train on and {len(held_out)} to evaluate. Name more data.")
    for_evaluation = f", and {len(held_out):,} for evaluation" if held_out else ""
    console.say(f"data: {len(train):,} preference pairs{for_evaluation}")

    length = config.batch.max_target_length
    seed = keys.data_shuffle_seed if keys.enable_data_shuffling else None
    return Preferences(
        train=PairSource(train, length, seed, keys.num_epoch),
        evaluation=PairSource(held_out, length, seed=None, epochs=1) if evaluated else None,
        digest=preference_pairs.digest(train),
        marks={_WITH_PROMPTS: ""} if has_prompts else {},
    )


def _read(config: Config, tokenizer: Tokenizer, split: str, dataset: Dataset | None) -> tuple[list[Pair], bool]:
    """Also returns whether any pair has a prompt from a column that the keys do not name."""
    texts = list(_texts(config, split, dataset))
    length = config.batch.max_target_length
    pairs, cut = preference_pairs.tokenize_pairs(texts, tokenizer, config.tokenizer, length, config.data.use_truncation)
    if cut:
        console.warn(f"use_truncation cut the answers of {cut} of {len(pairs)} {split} pairs.")
    named = conversations.named_columns(config, split)
    return pairs, any(len(own) > len(named) for _, own in texts)


def _texts(config: Config, split: str, dataset: Dataset | None) -> Iterator[tuple[str, list[Any]]]:
    """Yields each record's place and texts, in file order."""
    columns = conversations.columns(config, split)
    assert columns is not None
    began_without_prompts = _began_without_prompts(config)
    for corpus in unread_corpora(config, split, dataset):
        for place, cells in dataclasses.replace(corpus, columns=columns).records():
            try:
                texts = records.texts_of_pair(records.row_of(columns, cells), columns.names)
            except Refusal as refusal:
                raise Refusal(f"{place}{refusal}") from None
            if began_without_prompts and len(texts) > len(columns.names):
                console.warn_once("This run began without its prompt column, and goes on so. A new run reads it.")
                texts = texts[1:]
            yield place, texts


def _began_without_prompts(config: Config) -> bool:
    """Version 0.1.0 read only the columns that were named."""
    checkpoint = _newest_checkpoint(config)
    return bool(checkpoint) and _WITH_PROMPTS not in checkpoint["identity"]


def _newest_checkpoint(config: Config) -> dict[str, Any]:
    """Returns the metadata of the checkpoint that the run would resume, if there is one."""
    if not config.run.run_name:
        return {}
    run = RunFolder.named(config.run)
    metadata = run.metadata_at(str(run.path))
    return metadata if metadata.get("keys", {}).get("use_dpo") else {}
