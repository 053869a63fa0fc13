"""Preference pairs for DPO: their tokens, and their batches."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from MaxText.data import grain_ops, usage
from MaxText.data.batch import Batch, Batches, BatchWithState, HostShard, Source, State
from MaxText.data.corpus.documents import as_text
from MaxText.data.order.permutation import hash_seed, shuffled
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.tokenizer import Tokenizer

_FORMAT = 1


class Pair(NamedTuple):
    """The ids of a preferred and of a rejected answer. Both begin with the same prompt."""

    chosen: np.ndarray
    rejected: np.ndarray
    prompt_length: int


def pair_of_texts(texts: Sequence[Any], tokenizer: Tokenizer, keys: TokenizerKeys) -> Pair:
    """Takes [prompt, chosen, rejected], or [chosen, rejected], where the prompt is whatever both begin with.

    A refusal begins in the middle of a sentence.
    """
    if not all(isinstance(text, str) for text in texts):
        raise Refusal(": the columns of a pair should each hold text, or else messages in every record.")
    bos = [tokenizer.bos_id] if keys.add_bos and tokenizer.bos_id is not None else []
    eos = [tokenizer.eos_id] if keys.add_eos and tokenizer.eos_id is not None else []
    encoded = [ids.tolist() for ids in tokenizer.encode([as_text(text) for text in texts])]
    has_prompt = len(encoded) == 3
    prompt = bos + encoded[0] if has_prompt else bos
    chosen = prompt + encoded[-2] + eos
    rejected = prompt + encoded[-1] + eos
    prompt_length = len(prompt if has_prompt else os.path.commonprefix([chosen, rejected]))
    if max(len(chosen), len(rejected)) <= max(prompt_length, 1):
        raise Refusal(" has no answer that differs from the other. Remove it.")
    return Pair(np.array(chosen, np.int32), np.array(rejected, np.int32), prompt_length)


def tokenize_pairs(
    records: Iterable[tuple[str, list[Any]]], tokenizer: Tokenizer, keys: TokenizerKeys, length: int, truncate: bool
) -> tuple[list[Pair], int]:
    """Returns a pair for each record, and how many were cut to `length`. A record is its place and its texts."""
    max_tokens = length + 1  # The first is only an input, and the last only a target.
    pairs = []
    truncated = 0
    for place, texts in records:
        try:
            chosen, rejected, prompt_length = pair_of_texts(texts, tokenizer, keys)
        except Refusal as refusal:
            raise Refusal(f"{place}{refusal}") from None
        longest = max(len(chosen), len(rejected))
        if longest > max_tokens:
            if not truncate or prompt_length >= max_tokens:
                raise Refusal(
                    f"{place} has {longest} tokens, {prompt_length} of them the prompt's, "
                    f"but max_target_length={length}.\nRaise it, or set use_truncation=true to cut long answers."
                )
            truncated += 1
        pairs.append(Pair(chosen[:max_tokens], rejected[:max_tokens], prompt_length))
    return pairs, truncated


def hold_out(pairs: Sequence[Pair], fraction: float, seed: int) -> tuple[list[Pair], list[Pair]]:
    """Returns the pairs to train on and those to evaluate. A pair's number decides its side."""
    training = []
    evaluation = []
    for number, pair in enumerate(pairs):
        if hash_seed(seed, number) < fraction * 2**64:
            evaluation.append(pair)
        else:
            training.append(pair)
    return training, evaluation


def digest(pairs: Sequence[Pair]) -> str:
    """Returns a hash of the pairs' tokens."""
    hasher = xxhash.xxh3_128()
    for pair in pairs:
        hasher.update(np.concatenate([[pair.prompt_length, len(pair.chosen)], pair.chosen, pair.rejected]).tobytes())
    return hasher.hexdigest()


@dataclasses.dataclass
class PairSource(Source):
    """Batches of pairs that are held in memory, [rows, 2 * length]: the chosen sequence, then the rejected one.

    Its state has `pairs`, the number of pairs read.
    """

    pairs: Sequence[Pair]
    length: int  # Of one sequence.
    seed: int | None  # None keeps the order.
    epochs: int  # 0 repeats for ever.

    packed = False

    def batches(self, shard: HostShard, states: Sequence[State] = ()) -> Batches:
        start = states[0]["pairs"] if states else 0
        total = max(self.epochs * len(self.pairs), start) if self.epochs else 2**63

        def load(end: int, numbers: Sequence[int]) -> BatchWithState:
            batch = Batch.padding(len(numbers), 2 * self.length)
            for row, number in enumerate(numbers):
                if number < total:
                    pair = self._shuffled(number)
                    _write(pair.chosen, pair.prompt_length, batch, row, start=0)
                    _write(pair.rejected, pair.prompt_length, batch, row, start=self.length)
            done = min(end, total)
            ended = end - shard.total >= total
            return BatchWithState(
                batch, {"format": _FORMAT, "pairs": done}, {usage.EPOCHS: done / len(self.pairs)}, ended
            )

        yield from grain_ops.host_batches(shard, start, load)

    def _shuffled(self, number: int) -> Pair:
        epoch, index = divmod(number, len(self.pairs))
        key = None if self.seed is None else hash_seed(self.seed, epoch)
        return self.pairs[shuffled(index, len(self.pairs), key)]


def _write(ids: np.ndarray, prompt_length: int, batch: Batch, row: int, start: int) -> None:
    """Writes one sequence into a row, from column `start` on. Only the answer's tokens have a loss."""
    positions = np.arange(len(ids) - 1)
    columns = slice(start, start + len(positions))
    batch.inputs[row, columns] = ids[:-1]
    batch.targets[row, columns] = ids[1:]
    batch.positions[row, columns] = positions
    batch.segment_ids[row, columns] = 1
    batch.loss_weights[row, columns] = positions + 1 >= prompt_length
