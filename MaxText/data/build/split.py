"""Chooses how corpora become batches: by index, from token files or the cache, or streamed."""

import bisect
import dataclasses
import functools
import json
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from MaxText import console, storage
from MaxText.data import forecast
from MaxText.data.batch import MixedSource, Source
from MaxText.data.build.spec import DataSpec
from MaxText.data.corpus.cache import TokenCache
from MaxText.data.corpus.corpus import Corpus, Position
from MaxText.data.corpus.documents import joined_loss_mask
from MaxText.data.corpus.sample import sample
from MaxText.data.corpus.tokenize import Encoder, tokenize_entries
from MaxText.data.formats import table
from MaxText.data.formats.files import File
from MaxText.data.formats.records import Cursor, TokenShard, check_ids
from MaxText.data.loader import EvaluationLoader, TrainingLoader
from MaxText.data.order.corpus_streams import CorpusStreams
from MaxText.data.order.indexed import IndexedSource
from MaxText.data.order.packing import PackedSequences, Packing, Piece, Sequences
from MaxText.data.order.streaming import StreamedSource
from MaxText.data.order.whole import PairSequences, WholeSequences, as_pairs, report_too_long, too_long
from MaxText.data.order.whole_streams import WholeStreams
from MaxText.errors import Refusal
from MaxText.parallel import hosts
from MaxText.pyconfig.sections.data import CACHED, STREAMED

_SMALL_BYTES = 2**26  # token_cache=auto tokenizes this much before the first step, at most.
# So many ids, from the start of so many token files, are checked before training. The rest are as they are read.
_CHECKED_IDS = 2**22
_CHECKED_FILES = 16
_EVALUATION_BUFFER = 16  # Sequences. They are not shuffled, so a few are enough.


@dataclasses.dataclass(frozen=True)
class AllPhases:
    """What the splits of a run's phases share. They all read by index, or all by the same streams."""

    corpora: Sequence[Corpus]
    rows: Sequence[int]  # Of each phase's batch.
    packed: dict[Any, Sequences] = dataclasses.field(default_factory=dict)  # Those that are open already.


@dataclasses.dataclass(frozen=True)
class Split:
    """The corpora of training or those of evaluation, and the loader that the keys make of them."""

    spec: DataSpec
    corpora: Sequence[Corpus]
    encoder: Encoder | None
    is_training: bool
    all_phases: AllPhases

    def training_loader(self) -> TrainingLoader:
        indexed = functools.cache(self.indexed)
        streamed = functools.cache(self._streamed)
        return TrainingLoader(
            fresh=indexed() if self._is_indexed() else streamed(),
            resumed={"rows": indexed, "streams": streamed},
            epochs=self._epochs,
            hosts_per_reader=self.spec.keys.expansion_factor_real_data,
            has_mask_columns=any(corpus.has_mask_columns for corpus in self.corpora),
            order=self._order_digest(),
            digests={corpus.name: self._digest(corpus) for corpus in self.corpora},
        )

    def sizes(self, source: MixedSource) -> list[forecast.Size]:
        """Returns the size of each corpus of a source that this split has made."""
        if isinstance(source, IndexedSource):
            corpora = zip(source.corpora.items(), source.weights, strict=True)
            return [
                forecast.Size(name, weight, own.targets, len(own), own.packing.length if own.is_full else 0)
                for (name, own), weight in corpora
            ]
        by_token = self.spec.keys.data_mixture_unit == "token"
        return [
            forecast.estimated_size(corpus, self.encoder, self._packing, by_token, self._are_pairs)
            for corpus in self.corpora
        ]

    def size_of(self, corpus: Corpus, sizes: np.ndarray) -> forecast.Size:
        """Returns the size of a corpus from the tokens of each document. Conversations count as packed without gaps."""
        packing = self._packing
        targets = max(int(packing.targets(sizes).sum()), 1)
        sequences = max(math.ceil(packing.units(sizes).sum() / packing.units_per_sequence), 1)
        if self._are_pairs:
            sequences = len(sizes) // 2
        amount = targets if self.spec.keys.data_mixture_unit == "token" else len(sizes)
        return forecast.Size(corpus.name, corpus.weight * sequences / amount, targets, sequences)

    def evaluation_loader(self) -> Source:
        """Under a limit, the sequences come evenly from all the files, and not from the first ones."""
        limit = self.spec.eval_target_limit(max(self.all_phases.rows))
        source: Source
        if self._is_indexed():
            source = dataclasses.replace(self.indexed(), is_spread=limit > 0)
        elif limit and not self._are_pairs:
            sampled = {corpus.name: self._sampled(corpus, limit) for corpus in self.corpora}
            source = dataclasses.replace(self._mixture_of(sampled), is_spread=True)
        else:
            source = self._streamed()
        keys = self.spec.keys
        is_streamed = isinstance(source, StreamedSource)
        return EvaluationLoader(source, keys.max_eval_tokens, keys.expansion_factor_real_data, is_streamed)

    def indexed(self) -> IndexedSource:
        """Returns the source that reads by index, after building the caches that are missing."""
        opened = self.all_phases.packed
        names = {corpus.name: (corpus.name, self._digest(corpus), self._packing) for corpus in self.corpora}
        for corpus in self.corpora:
            if names[corpus.name] not in opened:
                opened[names[corpus.name]] = self._packed(corpus)
        source = self._mixture_of({name: opened[full_name] for name, full_name in names.items()})
        finders = functools.cache(self._record_finder)
        return dataclasses.replace(source, find_record=lambda name, piece: finders(name)(piece))

    def _record_finder(self, name: str) -> Callable[[Piece], tuple[File, Cursor]]:
        """A piece is found by its first token, since the rest of an epoch at another length numbers documents anew."""
        corpus = next(corpus for corpus in self.corpora if corpus.name == name)
        if not corpus.has_token_files:
            find = self._cache(corpus).records()
            return lambda piece: find(piece.start)
        open_bounds = functools.cache(lambda index: table.open_tokens(corpus.files[index]).bounds)

        def find_in_token_file(piece: Piece) -> tuple[File, Cursor]:
            bounds = open_bounds(piece.shard)
            number = bisect.bisect_right(
                range(len(bounds)), piece.start, key=lambda index: bounds[index : index + 1][0]
            )
            return corpus.files[piece.shard], Cursor(0, number)

        return find_in_token_file

    def longest_whole(self) -> int:
        """Returns the most targets of any record that is kept whole. It reads them all, and so finds a bad one too."""
        return max((self._longest(corpus) for corpus in self.corpora if corpus.is_whole), default=0)

    def _longest(self, corpus: Corpus) -> int:
        if self.spec.keys.token_cache is not False:
            return int(np.diff(self._cache(corpus).open(self.workers).bounds).max()) - 1
        entries = tokenize_entries(corpus, corpus.entries(Position(), epochs=1, seed=None), None, workers=0)
        return max((len(document.tokens) - 1 for entry in entries for document in entry.documents), default=0)

    def _check_before_streaming(self) -> None:
        """A record that is bad or too long would end the run when a stream reaches it, and every restart too."""
        keys = self.spec.keys
        has_rule = self._may_skip or keys.use_truncation
        if keys.data_rules == 1 or (has_rule and keys.token_cache is False) or self.spec.checkpoint:
            return
        length = self._packing.length
        if (longest := self.longest_whole()) > length and not has_rule:
            cause = f"The longest {self._name} record has {longest:,} tokens, but max_target_length={length}"
            raise too_long(cause, longest)

    def _mixture_of(self, packed: dict[str, Sequences]) -> IndexedSource:
        keys = self.spec.keys
        # It is sequences that alternate, so a weight in documents or tokens becomes one in sequences.
        weights = []
        for corpus in self.corpora:
            sequences = packed[corpus.name]
            amount = sequences.targets if keys.data_mixture_unit == "token" else sequences.documents
            weights.append(corpus.weight * len(sequences) / amount)
        if self.is_training:
            self.spec.report_idle_keys({STREAMED: False})
        return IndexedSource(
            packed, weights, self._seed, self._epochs, keys.grain_worker_count, finishes_epochs=keys.data_rules > 1
        )

    def _streamed(self) -> StreamedSource:
        keys = self.spec.keys
        files = sum(len(corpus.files) for corpus in self.corpora)
        console.say(f"{self._name} data: streamed from {files:,} file(s)")
        if self.is_training:
            self.spec.report_idle_keys({CACHED: False})
        make_streams: Callable[..., CorpusStreams] = CorpusStreams
        if any(corpus.is_whole for corpus in self.corpora):
            self._check_before_streaming()
            make_streams = functools.partial(WholeStreams, are_pairs=self._are_pairs, may_skip=self._may_skip)
        streams = make_streams(
            corpora=self.corpora,
            encoder=self.encoder,
            packing=self._packing,
            seed=self._seed,
            epochs=self._epochs,
            by_token=keys.data_mixture_unit == "token",
            buffer_sequences=keys.shuffle_buffer_size if self.is_training else _EVALUATION_BUFFER,
            # One stream makes the sequences of an evaluation the same for any batch size.
            wanted_streams=keys.data_streams if self.is_training else 1,
            later_rows=self.all_phases.rows[1:] if self.is_training else (),
            later_corpora=self.all_phases.corpora,
            orders_epochs=keys.data_rules > 1,
        )
        rows = as_pairs(self._packing) if self._are_pairs else self._packing
        return StreamedSource(streams, rows.length, keys.grain_worker_count)

    def _is_indexed(self) -> bool:
        keys = self.spec.keys
        need_cache = [corpus for corpus in self.all_phases.corpora if not corpus.has_token_files]
        if not need_cache:
            return True
        if keys.token_cache != "auto":
            return keys.token_cache is True
        if any(map(self._varies, need_cache)):
            return False
        missing = [corpus for corpus in need_cache if keys.rebuild_token_cache or not self._cache(corpus).is_complete()]
        if keys.data_rules > 1:  # Tuning records of any size are all checked before the first step.
            missing = [corpus for corpus in missing if not corpus.is_whole]
        files = [file for corpus in missing for file in corpus.files]
        # A stream would have to tokenize a text file whole before its first step, too.
        largest_text = max((file.size for file in files if file.format == "text"), default=0)
        is_small = sum(file.size for file in files) - largest_text <= _SMALL_BYTES
        is_local = not any(file.remote for file in files)
        return all(hosts.gather(is_small and is_local))  # Only some hosts may have a cache, and all must read alike.

    def _packed(self, corpus: Corpus) -> Sequences:
        keys = self.spec.keys
        if self._varies(corpus):
            raise Refusal(
                f"{corpus.key} gets other tokens in each epoch, from tokenizer_dropout or a superset's random choice "
                "of member, and a cache cannot hold that. Stream it, with token_cache=auto."
            )
        sequences: Sequences
        if corpus.has_token_files:
            # The loader's own thread cannot talk to other hosts. Hosts whose copies differ are refused later.
            is_main = threading.current_thread() is threading.main_thread()
            scan = _shared_out if is_main and len(set(hosts.gather(corpus.digest))) == 1 else storage.each
            sequences = PackedSequences(_token_shards(corpus), self._packing, 0, corpus.vocab_size, scan)
        else:
            shard = self._cache(corpus).open(self.workers, keys.rebuild_token_cache)
            sequences = self._sequences_of(corpus, shard)
        if not len(sequences):
            raise corpus.empty()
        self._describe(corpus, sequences)
        return sequences

    def _sampled(self, corpus: Corpus, limit: int) -> Sequences:
        documents = [sampled.document for sampled in sample(corpus, self.encoder, limit, self._packing.length)]
        if not any(len(document.tokens) > 1 for document in documents):
            raise corpus.empty()
        tokens = np.concatenate([document.tokens for document in documents])
        bounds = np.cumsum([0, *(len(document.tokens) for document in documents)])
        is_masked = any(document.loss_mask is not None for document in documents)
        shard = TokenShard(tokens, bounds, joined_loss_mask(documents) if is_masked else None)
        sequences = self._sequences_of(corpus, shard)
        self._describe(corpus, sequences)
        return sequences

    def _sequences_of(self, corpus: Corpus, shard: TokenShard) -> Sequences:
        if not corpus.is_whole:
            return PackedSequences([shard], self._packing)
        sequences = (PairSequences if self._are_pairs else WholeSequences)(shard, self._packing)
        if sequences.too_long:
            records = (len(shard.bounds) - 1) // (2 if self._are_pairs else 1)
            count = f"In {corpus.key}, {sequences.too_long:,} of {records:,}"
            console.warn(report_too_long(count, sequences, self._may_skip and len(sequences) > 0))
        return sequences

    def _digest(self, corpus: Corpus) -> str:
        """Returns a digest of all that gives a position in the corpus its meaning, except the length."""
        keys = self.spec.keys
        inputs = [corpus.digest, corpus.columns.names, corpus.is_text, keys.text_encoding, keys.eval_holdout_fraction]
        inputs += [keys.data_shuffle_seed, self._seed, keys.packing, keys.mask_across_documents, keys.use_truncation]
        if self.encoder and corpus.is_text:
            inputs += [self.encoder.describe(corpus), self.encoder.keys.tokenizer_dropout]
        if corpus.is_whole:
            inputs.append(corpus.reader.describe() if corpus.reader else "whole")
        if corpus.left_out:
            inputs.append(corpus.left_out.digest)
        return _digest_of(inputs)

    def _order_digest(self) -> str:
        keys = self.spec.keys
        sources = [(corpus.name, corpus.weight, self._digest(corpus)) for corpus in self.corpora]
        return _digest_of([sources, self._packing.length, keys.data_mixture_unit, keys.shuffle_buffer_size])

    def _describe(self, corpus: Corpus, sequences: Sequences) -> None:
        title = f"{self._name} data {corpus.name}".strip()
        if isinstance(sequences, WholeSequences):
            console.say(f"{title}: {_describe_whole(sequences)}")
            return
        line = f"{title}: {sequences.documents:,} documents, {sequences.tokens:,} tokens, {len(sequences):,} sequences"
        first_tokens = 1 if self._packing.joined else sequences.documents  # They are no targets in any case.
        if truncated := sequences.tokens - first_tokens - sequences.targets:
            line += f"; use_truncation leaves out {truncated:,} tokens"
        console.say(line)

    def _varies(self, corpus: Corpus) -> bool:
        return self.is_training and self.encoder is not None and self.encoder.varies(corpus)

    def _cache(self, corpus: Corpus) -> TokenCache:
        cache = TokenCache(self.spec.cache_root, corpus, self.encoder)
        if self.spec.keys.data_rules > 1 and cache.has_doubled_marks():  # It stays, for the runs that began with it.
            return TokenCache(self.spec.cache_root, corpus, self.encoder, suffix="-2")
        return cache

    @property
    def _are_pairs(self) -> bool:
        return self.spec.are_pairs

    @property
    def _may_skip(self) -> bool:
        return "too_long" in self.spec.chat.skip_records or self.spec.keys.data_rules == 1

    @property
    def workers(self) -> int:
        """The threads that build a cache."""
        return self.spec.keys.grain_worker_count if "grain_worker_count" in self.spec.given else _cores()

    @property
    def _name(self) -> str:
        return "train" if self.is_training else "eval"

    @property
    def _packing(self) -> Packing:
        keys = self.spec.keys
        return Packing(
            self.spec.length,
            packing=keys.packing,
            separate=keys.mask_across_documents,
            truncated=keys.use_truncation,
        )

    @property
    def _seed(self) -> int | None:
        is_shuffled = self.is_training and self.spec.keys.enable_data_shuffling
        return self.spec.keys.data_shuffle_seed if is_shuffled else None

    @property
    def _epochs(self) -> int:
        return self.spec.keys.num_epoch if self.is_training else 1


def _describe_whole(sequences: WholeSequences) -> str:
    if isinstance(sequences, PairSequences):
        return f"{len(sequences):,} preference pairs"
    filled = sequences.targets / (len(sequences) * sequences.packing.length)
    tokens = sequences.targets + sequences.documents
    return f"{sequences.documents:,} conversations, {tokens:,} tokens, {len(sequences):,} sequences, {filled:.0%} full"


def _digest_of(inputs: Any) -> str:
    """Checkpoints keep these digests, so what goes into them must never change."""
    return xxhash.xxh3_64_hexdigest(json.dumps(inputs, sort_keys=True).encode())


def _token_shards(corpus: Corpus) -> list[TokenShard]:
    checked_ids = _CHECKED_IDS // min(len(corpus.files), _CHECKED_FILES)
    shards = storage.each(corpus.token_shard, corpus.files)
    first = shards[:_CHECKED_FILES]
    storage.each(lambda shard: check_ids(shard.tokens[:checked_ids], corpus.vocab_size, shard.name), first)
    return shards


def _shared_out(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Returns `work(item)` for each item. Each host does a share, with many requests at a time, and all get all."""
    index, count = hosts.place()
    shares = hosts.gather(storage.each(work, items[index::count])) if count > 1 else [storage.each(work, items)]
    return [shares[number % count][number // count] for number in range(len(items))]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
