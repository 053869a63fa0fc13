"""Reads the pairs that DPO trains on."""

import os

import numpy as np
import xxhash

from MaxText import console
from MaxText.data.chat.preference_pairs import Pair, PairSource
from MaxText.data.order.permutation import hash_seed
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.run.inputs.corpora import read_records
from MaxText.tokenizer import Tokenizer

_FOR_PLAIN_TEXT = """
    data_mixture data_mixture_unit data_streams token_cache token_cache_dir rebuild_token_cache shuffle_buffer_size
    tokenize_train_data tokenize_eval_data max_eval_tokens expansion_factor_real_data load_lingua_state_path
    tokenizer_dropout z_loss_multiplier mtp_num_layers
"""


def open_pairs(config: Config, tokenizer: Tokenizer) -> tuple[PairSource, PairSource | None, str]:
    """Of training and of evaluation, and a digest of the first."""
    keys, length, changed = config.data, config.batch.max_target_length, config.changed()
    for key in sorted(changed.keys() & set(_FOR_PLAIN_TEXT.split())):
        raise Refusal(f"{key} does not apply with use_dpo=true. Leave it out.")
    train, held = _read(config, tokenizer, "train"), []
    if keys.eval_holdout_fraction:
        is_held = [hash_seed(keys.data_shuffle_seed, n) < keys.eval_holdout_fraction * 2**64 for n in range(len(train))]
        train, held = ([pair for pair, own in zip(train, is_held, strict=True) if own == side] for side in (0, 1))
    elif config.run.eval_interval > 0:
        held = _read(config, tokenizer, "eval")
    if not train or (config.run.eval_interval > 0 and not held):
        raise Refusal(f"There are {len(train)} pairs to train on and {len(held)} to evaluate. Name more data.")
    console.say(f"data: {len(train):,} preference pairs" + f", and {len(held):,} for evaluation" * bool(held))
    digest = xxhash.xxh3_128()
    for pair in train:
        digest.update(np.concatenate([[pair.prompt_length, len(pair.chosen)], pair.chosen, pair.rejected]).tobytes())
    source = PairSource(train, length, keys.data_shuffle_seed if keys.enable_data_shuffling else None, keys.num_epoch)
    return source, PairSource(held, length, None, 1) if config.run.eval_interval > 0 else None, digest.hexdigest()


def _read(config: Config, tokenizer: Tokenizer, split: str) -> list[Pair]:
    columns, longest = getattr(config.data, f"{split}_data_columns"), config.batch.max_target_length + 1
    if len(columns) not in (2, 3):
        raise Refusal(f"use_dpo=true needs {split}_data_columns=[chosen,rejected] or [prompt,chosen,rejected].")
    ends = (config.tokenizer.add_bos, tokenizer.bos_id), (config.tokenizer.add_eos, tokenizer.eos_id)
    start, end = ([token] if wanted and token is not None else [] for wanted, token in ends)
    pairs, cut = [], 0
    for place, cells in read_records(config, split):
        if not all(isinstance(cell, str) for cell in cells):
            raise Refusal(f"{place}: the columns {', '.join(columns)} should each hold text.")
        *prompt, chosen, rejected = (ids.tolist() for ids in tokenizer.encode(cells))
        before = [*start, *(prompt[0] if prompt else [])]
        both = [before + answer + end for answer in (chosen, rejected)]
        shared = len(before if prompt else os.path.commonprefix(both))
        if (size := max(map(len, both))) > longest and not (config.data.use_truncation and shared < longest):
            raise Refusal(
                f"{place} has {size} tokens, {shared} of them the prompt's, but max_target_length={longest - 1}.\n"
                "Raise it, or set use_truncation=true to cut long answers."
            )
        if size <= max(shared, 1):
            raise Refusal(f"{place} has no answer that differs from the other. Remove it.")
        cut += size > longest
        pairs.append(Pair(np.array(both[0][:longest], np.int32), np.array(both[1][:longest], np.int32), shared))
    if cut:
        console.warn(f"use_truncation cut the answers of {cut} of {len(pairs)} {split} pairs.")
    return pairs
