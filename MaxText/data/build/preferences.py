"""Few preference pairs of plain text are held in memory. All others are read as any corpus is."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from MaxText import console
from MaxText.data.build import begun, conversations
from MaxText.data.build.corpora import unread_corpora
from MaxText.data.chat import preference_pairs
from MaxText.data.chat.preference_pairs import Pair, PairSource
from MaxText.data.chat.rules_1.readers import PairReader
from MaxText.data.corpus.corpus import Corpus
from MaxText.data.formats.dataset import Dataset
from MaxText.data.order.whole import too_long
from MaxText.errors import Refusal
from MaxText.pyconfig import Config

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
_WITH_PROMPTS = "preference_prompts"  # Under data_rules=1: they have a prompt column that no key names.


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
    if not config.chat.sft_train_on_completion_only and config.data.data_rules > 1:
        raise Refusal("sft_train_on_completion_only does not apply with use_dpo=true. Leave it out.")


def are_held_in_memory(config: Config, dataset: Dataset | None) -> bool:
    """A run that has begun goes on as it did, since the two ways give different orders."""
    identity = _identity_of_run(config)
    if config.changed().keys() & _NOT_IN_MEMORY or (identity and READER in identity):
        return False
    corpora = unread_corpora(config, "train", dataset)
    is_small = sum(corpus.size for corpus in corpora) <= _MOST_BYTES_IN_MEMORY
    return bool(identity or is_small) and not conversations.needs_template(config, corpora)


def open_pairs(config: Config, dataset: Dataset | None, evaluated: bool) -> Preferences:
    """Reads and tokenizes all the pairs."""
    keys = config.data
    corpora = _corpora(config, "train", dataset)
    train = _read(config, corpora)
    held_out: list[Pair] = []
    if keys.eval_holdout_fraction:
        train, held_out = preference_pairs.hold_out(train, keys.eval_holdout_fraction, keys.data_shuffle_seed)
    elif evaluated:
        held_out = _read(config, _corpora(config, "eval", dataset))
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
        marks={_WITH_PROMPTS: ""} if any(map(_has_unnamed_prompts, corpora)) else {},
    )


def _corpora(config: Config, split: str, dataset: Dataset | None) -> list[Corpus]:
    unread = unread_corpora(config, split, dataset)
    if conversations.needs_template(config, unread, split):
        raise Refusal("The pairs of evaluation are conversations, but those of training are plain text. Match them.")
    corpora = conversations.read_as_asked(config, unread, split)
    identity = _identity_of_run(config)
    reader = corpora[0].reader
    if isinstance(reader, PairReader) and identity and _WITH_PROMPTS not in identity:
        return [dataclasses.replace(each, reader=dataclasses.replace(reader, reads_prompts=False)) for each in corpora]
    return corpora


def _read(config: Config, corpora: Sequence[Corpus]) -> list[Pair]:
    """Returns the pairs in file order."""
    length = config.batch.max_target_length
    most = length + 1  # The first token is only an input, and the last only a target.
    is_skipping = "too_long" in config.chat.skip_records
    pairs = []
    unfit = 0
    for corpus in corpora:
        for place, pair in preference_pairs.pairs_of(corpus):
            longest = max(len(pair.chosen), len(pair.rejected))
            unfit += longest > most
            if longest <= most or (config.data.use_truncation and pair.prompt_length < most):
                pairs.append(Pair(pair.chosen[:most], pair.rejected[:most], pair.prompt_length))
            elif not is_skipping:
                sizes = f"{longest} tokens, {pair.prompt_length} of them the prompt's"
                raise too_long(f"{place} has {sizes}, but max_target_length={length}", longest - 1)
    if unfit:
        fate = "use_truncation cuts their answers" if config.data.use_truncation else "skip_records leaves them out"
        console.warn(f"In {corpora[0].key}, {unfit:,} pairs do not fit max_target_length={length}, and {fate}.")
    return pairs


def _has_unnamed_prompts(corpus: Corpus) -> bool:
    reader = corpus.reader
    if not isinstance(reader, PairReader):
        return False
    return any(reader.has_unnamed_prompt(corpus.columns, cells) for _, cells in corpus.records())


def _identity_of_run(config: Config) -> dict[str, str]:
    """Returns the identity in the checkpoint that a DPO run would resume. It is empty for a new run."""
    metadata = begun.newest_checkpoint(config)
    return metadata["identity"] if metadata.get("keys", {}).get("use_dpo") else {}
