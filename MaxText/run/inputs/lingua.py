"""Continues the data of a lingua run: the keys that its state settles, and its source of batches."""

import math
from typing import Any, NamedTuple

import xxhash

from MaxText import console, tokenizer
from MaxText.data.batch import Source
from MaxText.data.corpus.files import File, content_digest
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.lingua import state as lingua_state
from MaxText.data.lingua.state import RankState
from MaxText.data.lingua.streams import LinguaStreams
from MaxText.data.loader import TrainingLoader
from MaxText.data.order.streaming import StreamedSource
from MaxText.errors import Refusal
from MaxText.pyconfig import Config

_TOKENIZER_TYPES = {
    "bytes": "bytes",
    "sp": "sentencepiece",
    "tiktoken": "tiktoken",
    "huggingface": "huggingface",
    "supertokenizer": "super",
}
# Changing one of these would not continue lingua's order.
_FIXED = (
    "packing use_truncation num_epoch eval_holdout_fraction enable_data_shuffling data_shuffle_seed "
    "shuffle_buffer_size data_streams rebuild_token_cache train_data_columns tokenize_train_data"
)


class Continued(NamedTuple):
    source: Source
    digest: str
    step: int


def implied_keys(rank: RankState) -> dict[str, Any]:
    own = rank.tokenizer
    if not (kind := _TOKENIZER_TYPES.get(own["name"])):
        raise Refusal(f"{rank.path} uses the tokenizer {own['name']}. Only {', '.join(_TOKENIZER_TYPES)} are known.")
    keys = {
        "max_target_length": rank.length,
        "mask_across_documents": False,
        "add_bos": own["add_bos"],
        "add_eos": own["add_eos"],
        "tokenizer_type": kind,
        "tokenizer_path": "" if kind == "bytes" else own["path"] or "",
        "tokenizer_dropout": own.get("dropout") or 0.0,
    }
    if kind != "super":
        return keys
    members = own["tokenizers"]
    return keys | {
        "tokenizer_path": f"flexitok/supertokenizer-{own.get('superset_code_name')}",
        "superset_tokenizers": [
            ("" if one.get("load_supermapping") else tokenizer.UNMAPPED) + one["path"] for one in members
        ],
        "suitable_tokenizer_probability": (own.get("routing") or {}).get("suitable_tokenizer_probability", 1.0),
        "tokenizer_dropout": max(one.get("dropout") or 0.0 for one in members),
        **({"vocab_size": own["n_words"]} if own.get("n_words") else {}),
    }


def check_keys(config: Config, rank: RankState) -> None:
    implied, keys = implied_keys(rank), config.flat()
    for key in ("max_target_length", "mask_across_documents", "add_bos", "add_eos", "tokenizer_type"):
        if keys[key] != implied[key]:
            raise Refusal(f"{key}={keys[key]}, but the lingua run had {implied[key]}. Leave it unset.")
    for key in config.changed().keys() & set(_FIXED.split()) or ["token_cache"] * (config.data.token_cache is True):
        raise Refusal(f"{key} cannot be changed: with load_lingua_state_path, the order is lingua's. Leave it unset.")
    if len(config.tokenizer.superset_tokenizers) != (count := len(implied.get("superset_tokenizers", ()))):
        raise Refusal(f"superset_tokenizers should name the lingua run's {count} members, in its order.")
    if config.tokenizer.tokenizer_dropout:
        console.warn("lingua does not save the draws of its BPE dropout, so the tokens will differ from its own.")
    if rank.peak_rate is not None and not math.isclose(rank.peak_rate, config.optimizer.learning_rate, rel_tol=1e-6):
        console.warn(
            f"the lingua run's schedule peaks at {rank.peak_rate:g}, "
            f"but learning_rate={config.optimizer.learning_rate:g}. "
            f"The schedule goes on at step {rank.step} with learning_rate as its peak."
        )


def continue_run(config: Config, ranks: list[RankState], files: list[File], encoder: Encoder) -> Continued:
    keys, first = config.data, ranks[0]
    stated = first.tokenizer.get("n_words")
    if encoder.superset and stated and stated != encoder.superset.vocab_size:
        raise Refusal(
            f"The lingua run's superset had {stated} tokens, but this one has {encoder.superset.vocab_size}. "
            "Check tokenizer_path."
        )
    paths = [one["path"] for one in first.tokenizer.get("tokenizers") or ()]
    routes = (first.tokenizer.get("routing") or {}).get("source_to_tokenizer") or {}
    members = [paths.index(routes[name]) if routes.get(name) in paths else None for name in first.weights]
    streams = LinguaStreams(ranks, keys.lingua_data_root, {file.path: file.size for file in files}, encoder, members)
    source = StreamedSource(streams, first.length, False, keys.grain_worker_count)
    console.say(
        f"train data: continuing lingua's {len(ranks)} ranks and {len(first.weights)} sources at step {first.step}"
    )
    described = [content_digest(files), [(rank.origin, rank.weights, rank.served_batches) for rank in ranks]]
    supply = TrainingLoader(source, {"streams": lambda: source}, hosts_per_reader=keys.expansion_factor_real_data)
    return Continued(supply, xxhash.xxh3_128_hexdigest(repr(described).encode()), first.step)


def fit_batch(config: Config, devices: int) -> Config:
    """Takes the micro batch from the lingua run, unless the user has set one."""
    if not config.data.load_lingua_state_path or "per_device_batch_size" in config.given:
        return config
    ranks = lingua_state.load(config.data.load_lingua_state_path)
    return config.replace(per_device_batch_size=len(ranks) * ranks[0].batch / devices)
