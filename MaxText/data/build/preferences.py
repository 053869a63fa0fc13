"""Continues a stored DPO run whose data position counts pairs in memory. New runs read pairs as any corpus."""

import dataclasses
from collections.abc import Sequence

from MaxText import console
from MaxText.data.build import conversations
from MaxText.data.build.corpora import unread_corpora
from MaxText.data.build.spec import DataSpec
from MaxText.data.chat.rules_1 import pairs as preference_pairs
from MaxText.data.chat.rules_1.pairs import Pair, PairSource
from MaxText.data.chat.rules_1.readers import PairReader
from MaxText.data.corpus.corpus import Corpus
from MaxText.data.order.whole import too_long
from MaxText.errors import Refusal
from MaxText.store import migrate

_NOT_IN_MEMORY = {
    "data_mixture",
    "data_streams",
    "token_cache",
    "token_cache_dir",
    "rebuild_token_cache",
    "shuffle_buffer_size",
    "expansion_factor_real_data",
}


def are_held_in_memory(spec: DataSpec) -> bool:
    """Returns whether the run has begun that way, and its keys still allow it."""
    if not migrate.holds_pairs_in_memory(spec.checkpoint) or spec.keys.data_rules > 1:
        return False
    if _NOT_IN_MEMORY.intersection(spec.keys.changed()):
        return False
    return not conversations.needs_template(spec, unread_corpora(spec, "train"))


def open_pairs(spec: DataSpec, evaluated: bool) -> tuple[PairSource, PairSource | None]:
    """Reads and tokenizes all the pairs, and returns the sources of training and of evaluation."""
    keys = spec.keys
    train = _read(spec, _corpora(spec, "train"))
    held_out: list[Pair] = []
    if keys.eval_holdout_fraction:
        train, held_out = preference_pairs.hold_out(train, keys.eval_holdout_fraction, keys.holdout_seed)
    elif evaluated:
        held_out = _read(spec, _corpora(spec, "eval"))
    if not train or (evaluated and not held_out):
        raise Refusal(f"There are {len(train)} pairs to train on and {len(held_out)} to evaluate. Name more data.")
    for_evaluation = f", and {len(held_out):,} for evaluation" if held_out else ""
    console.say(f"data: {len(train):,} preference pairs{for_evaluation}")

    seed = keys.data_shuffle_seed if keys.enable_data_shuffling else None
    evaluation = PairSource(held_out, spec.length, seed=None, epochs=1) if evaluated else None
    return PairSource(train, spec.length, seed, keys.num_epoch), evaluation


def _corpora(spec: DataSpec, split: str) -> list[Corpus]:
    unread = unread_corpora(spec, split)
    if conversations.needs_template(spec, unread, split):
        raise Refusal("The pairs of evaluation are conversations, but those of training are plain text. Match them.")
    corpora = conversations.read_as_asked(spec, unread, split)
    reader = corpora[0].reader
    if isinstance(reader, PairReader) and migrate.PAIRS_WITH_PROMPTS not in spec.checkpoint["identity"]:
        return [dataclasses.replace(each, reader=dataclasses.replace(reader, reads_prompts=False)) for each in corpora]
    return corpora


def _read(spec: DataSpec, corpora: Sequence[Corpus]) -> list[Pair]:
    """Returns the pairs in file order."""
    most = spec.length + 1  # The first token is only an input, and the last only a target.
    pairs = []
    cut = 0
    for corpus in corpora:
        for place, pair in preference_pairs.pairs_of(corpus):
            longest = max(len(pair.chosen), len(pair.rejected))
            if longest > most and not (spec.keys.use_truncation and pair.prompt_length < most):
                sizes = f"{longest} tokens, {pair.prompt_length} of them the prompt's"
                raise too_long(f"{place} has {sizes}, but max_target_length={spec.length}", longest - 1)
            cut += longest > most
            pairs.append(Pair(pair.chosen[:most], pair.rejected[:most], pair.prompt_length))
    if cut:
        console.warn(f"In {corpora[0].key}, use_truncation cuts {cut:,} pairs to max_target_length={spec.length}.")
    return pairs
