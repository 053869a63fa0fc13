"""From the keys of a DPO run to its preference pairs."""

from typing import NamedTuple

from MaxText import console
from MaxText.data.chat import preference_pairs
from MaxText.data.chat.preference_pairs import Pair, PairSource
from MaxText.data.formats.dataset import Dataset
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.run.inputs.corpora import read_records
from MaxText.tokenizer import Tokenizer

_ONLY_FOR_PLAIN_TEXT = {
    "data_mixture",
    "data_mixture_unit",
    "data_streams",
    "token_cache",
    "token_cache_dir",
    "rebuild_token_cache",
    "shuffle_buffer_size",
    "tokenize_train_data",
    "tokenize_eval_data",
    "max_eval_tokens",
    "expansion_factor_real_data",
    "load_lingua_state_path",
    "tokenizer_dropout",
    "z_loss_multiplier",
    "mtp_num_layers",
}


class Preferences(NamedTuple):
    """The sources of a DPO run."""

    train: PairSource
    evaluation: PairSource | None
    digest: str  # Of the training pairs.


def open_pairs(config: Config, tokenizer: Tokenizer, dataset: Dataset | None, evaluated: bool) -> Preferences:
    """Reads and tokenizes all the pairs."""
    keys = config.data
    if misplaced := config.changed().keys() & _ONLY_FOR_PLAIN_TEXT:
        raise Refusal(f"{min(misplaced)} does not apply with use_dpo=true. Leave it out.")

    train = _read(config, tokenizer, "train", dataset)
    held_out: list[Pair] = []
    if keys.eval_holdout_fraction:
        train, held_out = preference_pairs.hold_out(train, keys.eval_holdout_fraction, keys.data_shuffle_seed)
    elif evaluated:
        held_out = _read(config, tokenizer, "eval", dataset)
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
    )


def _read(config: Config, tokenizer: Tokenizer, split: str, dataset: Dataset | None) -> list[Pair]:
    if len(getattr(config.data, f"{split}_data_columns")) not in (2, 3):
        raise Refusal(f"use_dpo=true needs {split}_data_columns=[chosen,rejected] or [prompt,chosen,rejected].")
    records = read_records(config, split, dataset)
    pairs, truncated = preference_pairs.tokenize_pairs(
        records, tokenizer, config.tokenizer, config.batch.max_target_length, config.data.use_truncation
    )
    if truncated:
        console.warn(f"use_truncation cut the answers of {truncated} of {len(pairs)} {split} pairs.")
    return pairs
