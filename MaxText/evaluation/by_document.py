"""Scores a trained run on each document of its evaluation data, so that runs can be compared in pairs."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from MaxText.data.batch import plan_batches
from MaxText.data.build.corpora import eval_corpora, read_set, set_corpora, train_corpora
from MaxText.data.build.spec import DataSpec
from MaxText.data.corpus.sample import Sampled
from MaxText.evaluation.evaluator import EvalData, Evaluator
from MaxText.evaluation.of_weights import batch_size
from MaxText.evaluation.progress import EvalProgress
from MaxText.evaluation.sets import DocumentSet
from MaxText.inference.weights import params_for_inference, with_exact_type_on_cpu
from MaxText.model.build import build_model
from MaxText.parallel import runtime
from MaxText.pyconfig import Config
from MaxText.store.tokenizers import tokenizer_if_any
from MaxText.tokenizer import Tokenizer

OWN_DATA = "eval"  # The name of the data of `eval/avg_loss`.
_OPENING_TOKENS = 4096
_OPENING_LETTERS = 32


class ScoredDocument(NamedTuple):
    """One document's losses, and two ways to know it again."""

    nats: np.ndarray  # Of each target that has a loss.
    nats_of_text: np.ndarray  # The same without BOS and EOS, which have no bytes.
    text_bytes: int | None  # None for token ids, and for a document that a limit has cut.
    tokens_digest: int
    opening: str  # Its first letters, which any tokenizer keeps.


class ScoredSet(NamedTuple):
    """The documents of one evaluation set."""

    content: str  # Equal for sets that are drawn from the same documents.
    documents: list[ScoredDocument]


def has_own_data(keys: Mapping[str, Any]) -> bool:
    """Returns whether `eval/avg_loss` has data of its own, and does not merely pool the named sets."""
    is_named = any(keys.get(key) for key in ("grain_eval_files", "hf_eval_files", "hf_eval_split", "dataset_path"))
    is_held_out = keys.get("eval_holdout_fraction") and not keys.get("data_mixture")
    return bool(is_named or is_held_out or keys.get("dataset_type") == "synthetic")


def score(config: Config) -> dict[str, ScoredSet]:
    """Scores the data of `eval/avg_loss` if it has any, and else each named set. It takes the keys of `eval`."""
    devices = runtime.start(config.runtime)
    config = with_exact_type_on_cpu(config, devices)
    one_pass = config.batch.model_copy(update={"global_batch_size": 0, "gradient_accumulation_steps": 1})
    rows = plan_batches(one_pass, len(devices)).evaluation
    spec = DataSpec.of(config)
    training = train_corpora(spec) if config.data.eval_holdout_fraction else []
    if has_own_data(config.flat()):
        source = next((key for key in ("hf_path", "dataset_path") if getattr(config.data, key)), "")
        corpora = {OWN_DATA: eval_corpora(spec, source, training)[0]}
    else:
        corpora = set_corpora(spec, training)
    tokenizer = tokenizer_if_any(config)
    scorer = Evaluator(config, devices, EvalData(), batch_size(config, devices, rows)).scorer
    params = params_for_inference(config, build_model(config, devices))

    scored = {}
    for name, corpus in corpora.items():
        documents = read_set(spec, corpus, tokenizer, spec.eval_target_limit(rows))
        losses = DocumentSet(name, documents, tokenizer).by_document(scorer, params, EvalProgress())
        own = [_scored(sampled, *nats, tokenizer) for sampled, nats in zip(documents, losses, strict=True)]
        scored[name] = ScoredSet(f"{corpus.digest} {corpus.holdout}", own)
    return scored


def _scored(
    sampled: Sampled, nats: np.ndarray, nats_of_text: np.ndarray, tokenizer: Tokenizer | None
) -> ScoredDocument:
    tokens = sampled.document.tokens
    text = tokenizer.decode(tokens[1:_OPENING_TOKENS].tolist()) if tokenizer else ""
    opening = re.sub("[^a-z0-9]", "", text.lower())[:_OPENING_LETTERS]
    return ScoredDocument(nats, nats_of_text, sampled.text_bytes, xxhash.xxh3_64_intdigest(tokens.tobytes()), opening)
