"""Continues the data of a lingua run: the keys that its state settles, and its loader."""

import math
from collections.abc import Sequence
from typing import Any

import xxhash

from MaxText import console, tokenizer
from MaxText.data.batch import Source
from MaxText.data.build.spec import DataSpec
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.formats.files import File, content_digest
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
_FIXED_KEYS = {
    "packing",
    "use_truncation",
    "num_epoch",
    "eval_holdout_fraction",
    "enable_data_shuffling",
    "data_shuffle_seed",
    "shuffle_buffer_size",
    "data_streams",
    "rebuild_token_cache",
    "train_data_columns",
    "tokenize_train_data",
    "text_encoding",
}


def implied_keys(rank: RankState) -> dict[str, Any]:
    """Returns the keys that a rank's state settles."""
    saved = rank.tokenizer
    kind = _TOKENIZER_TYPES.get(saved["name"])
    if not kind:
        raise Refusal(f"{rank.path} uses the tokenizer {saved['name']}. Only {', '.join(_TOKENIZER_TYPES)} are known.")
    keys = {
        "max_target_length": rank.length,
        "mask_across_documents": False,
        "add_bos": saved["add_bos"],
        "add_eos": saved["add_eos"],
        "tokenizer_type": kind,
        "tokenizer_path": "" if kind == "bytes" else saved["path"] or "",
        "tokenizer_dropout": saved.get("dropout") or 0.0,
    }
    return keys | _superset_keys(saved) if kind == "super" else keys


def _superset_keys(saved: dict[str, Any]) -> dict[str, Any]:
    members = saved["tokenizers"]
    keys = {
        "tokenizer_path": f"flexitok/supertokenizer-{saved.get('superset_code_name')}",
        "superset_tokenizers": [
            member["path"] if member.get("load_supermapping") else tokenizer.UNMAPPED + member["path"]
            for member in members
        ],
        "suitable_tokenizer_probability": (saved.get("routing") or {}).get("suitable_tokenizer_probability", 1.0),
        "tokenizer_dropout": max(member.get("dropout") or 0.0 for member in members),
    }
    if saved.get("n_words"):
        keys["vocab_size"] = saved["n_words"]
    return keys


def check_keys(spec: DataSpec, rank: RankState) -> None:
    """Refuses the keys that would not continue the run exactly, and warns of those that change its training."""
    implied = implied_keys(rank)
    keys = dict(spec.keys) | dict(spec.text) | {"max_target_length": spec.length}
    for key in ("max_target_length", "mask_across_documents", "add_bos", "add_eos", "tokenizer_type"):
        if keys[key] != implied[key]:
            raise Refusal(f"{key}={keys[key]}, but the lingua run had {implied[key]}. Leave it unset.")
    changed = _FIXED_KEYS.intersection(spec.keys.changed())
    if spec.keys.token_cache is True:
        changed.add("token_cache")
    if changed:
        raise Refusal(
            f"{min(changed)} cannot be changed: with load_lingua_state_path, the order is lingua's. Leave it unset."
        )
    members = len(implied.get("superset_tokenizers", ()))
    if len(spec.text.superset_tokenizers) != members:
        raise Refusal(f"superset_tokenizers should name the lingua run's {members} members, in its order.")
    if spec.text.tokenizer_dropout:
        console.warn("lingua does not save the draws of its BPE dropout, so the tokens will differ from its own.")


def open_loader(spec: DataSpec, ranks: Sequence[RankState], files: Sequence[File], encoder: Encoder) -> Source:
    """Returns the loader that gives the batches which lingua would have made next."""
    keys = spec.keys
    first = ranks[0]
    saved_size = first.tokenizer.get("n_words")
    if encoder.superset and saved_size and saved_size != encoder.superset.vocab_size:
        raise Refusal(
            f"The lingua run's superset had {saved_size} tokens, but this one has {encoder.superset.vocab_size}. "
            "Check tokenizer_path."
        )
    paths = [member["path"] for member in first.tokenizer.get("tokenizers") or ()]
    routes = (first.tokenizer.get("routing") or {}).get("source_to_tokenizer") or {}
    members = [paths.index(routes[name]) if routes.get(name) in paths else None for name in first.weights]
    streams = LinguaStreams(ranks, keys.lingua_data_root, {file.path: file.size for file in files}, encoder, members)
    source = StreamedSource(streams, first.length, workers=keys.grain_worker_count)
    console.say(
        f"train data: continuing lingua's {len(ranks)} ranks and {len(first.weights)} sources at step {first.step}"
    )
    return TrainingLoader(source, {"streams": lambda: source}, hosts_per_reader=keys.expansion_factor_real_data)


def digest(ranks: Sequence[RankState], files: Sequence[File]) -> str:
    """Returns a hash of the data, and of where each rank stood in it."""
    described = [content_digest(files), [(rank.origin, rank.weights, rank.served_batches) for rank in ranks]]
    return xxhash.xxh3_128_hexdigest(repr(described).encode())


def fit_batch(config: Config, devices: int) -> Config:
    """Returns the config with the lingua run's micro batch, unless the user has set one. Warns of another rate."""
    if not config.data.load_lingua_state_path:
        return config
    ranks = lingua_state.load(config.data.load_lingua_state_path)
    rank = ranks[0]
    peak = rank.peak_learning_rate
    if peak is not None and not math.isclose(peak, config.optimizer.learning_rate, rel_tol=1e-6):
        console.warn(
            f"the lingua run's schedule peaks at {peak:g}, but learning_rate={config.optimizer.learning_rate:g}. "
            f"The schedule goes on at step {rank.step} with learning_rate as its peak."
        )
    if "per_device_batch_size" in config.given:
        return config
    return config.replace(per_device_batch_size=len(ranks) * rank.batch / devices)
