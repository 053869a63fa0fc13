"""Chooses the tokenizer and the sources of batches."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from MaxText import console, tokenizer
from MaxText.data.batch import Source
from MaxText.data.readers import find_files, read_documents
from MaxText.data.synthetic import SyntheticSource
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.run.folder import RunFolder
from MaxText.tokenizer import Tokenizer


class Data(NamedTuple):
    train: Source
    evaluation: Source | None  # None unless `eval_interval` asks for it.
    tokenizer: Tokenizer | None
    # Digests of what the keys do not show, such as the files' content, by the key to blame when one changes.
    identity: Mapping[str, str] = {}
    first_step: int = 0  # Where a run without a checkpoint starts.


def implied_by_data(config: Config) -> dict[str, Any]:
    """Keys that the data settles, unless the user sets them."""
    return {}


def open_data(config: Config) -> Data:
    keys, length, evaluated = config.data, config.batch.max_target_length, config.run.eval_interval > 0
    if keys.dataset_type == "synthetic":
        train, held = (
            SyntheticSource(config.model.vocab_size, length, keys.data_shuffle_seed, once) for once in (False, True)
        )
        return Data(train, held if evaluated else None, None)
    if keys.dataset_type not in ("auto", "grain") or not keys.grain_train_files:
        raise Refusal("No data is named. Set grain_train_files to text or JSONL files, or dataset_type=synthetic.")
    if evaluated and not keys.grain_eval_files:
        raise Refusal("eval_interval is set, but there is no evaluation data. Set grain_eval_files.")
    from MaxText.data.indexed import IndexedSource, TokenRows  # Grain is slow to import.

    encoder = find_tokenizer(config)

    def rows(split: str) -> TokenRows:
        made = TokenRows(_documents(config, encoder, split), length, keys.mask_across_documents)
        console.say(f"{split} data: {len(made.tokens):,} tokens, {len(made):,} rows")
        return made

    seed = keys.data_shuffle_seed if keys.enable_data_shuffling else None
    shuffled = IndexedSource(rows("train"), seed, keys.num_epoch, keys.grain_worker_count)
    return Data(shuffled, IndexedSource(rows("eval"), None, 1) if evaluated else None, encoder)


def find_tokenizer(config: Config) -> Tokenizer:
    """The one that the keys name, else the one kept with the loaded weights."""
    weights = config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path
    run = RunFolder.holding(weights) if weights and not tokenizer.is_named(config.tokenizer) else None
    found = (run and tokenizer.load_saved(run.tokenizer)) or tokenizer.load(config.tokenizer)
    if found.vocab_size > config.model.vocab_size:
        raise Refusal(
            f"The tokenizer has {found.vocab_size} tokens, but vocab_size={config.model.vocab_size}. "
            f"Set vocab_size={found.vocab_size} or more."
        )
    return found


def read_texts(config: Config, split: str) -> Iterator[str]:
    key, columns = f"grain_{split}_files", getattr(config.data, f"{split}_data_columns")
    if len(columns) != 1:
        raise Refusal(f"{split}_data_columns={list(columns)} should name one column.")
    return read_documents(find_files(getattr(config.data, key), key), config.data.grain_file_type, columns[0])


def _documents(config: Config, encoder: Tokenizer, split: str) -> Iterator[np.ndarray]:
    keys = config.tokenizer
    ends = {"add_bos": encoder.bos_id, "add_eos": encoder.eos_id}
    for key, token in ends.items():
        if getattr(keys, key) and token is None:
            raise Refusal(f"{key}=true, but the tokenizer has no such token. Set {key}=false.")
    before, after = (np.array([token] * getattr(keys, key), np.int32) for key, token in ends.items())
    return (np.concatenate([before, *encoder.encode([text]), after]) for text in read_texts(config, split) if text)
