"""Chooses how corpora become batches: from token files or the cache, or streamed."""

import dataclasses
import functools
import os
from collections.abc import Sequence

from MaxText import console
from MaxText.data.batch import Source
from MaxText.data.corpus.cache import TokenCache
from MaxText.data.corpus.corpus import Corpus
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.formats import token_files
from MaxText.data.loader import EvaluationLoader, TrainingLoader
from MaxText.data.order.corpus_streams import CorpusStreams
from MaxText.data.order.indexed import IndexedSource
from MaxText.data.order.packing import Packing, Shard, TokenRows, check_ids
from MaxText.data.order.streaming import StreamedSource
from MaxText.errors import Refusal
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.run.inputs.corpora import cache_root

_SMALL_BYTES = 2**26  # Of all that would have to be tokenized before the first step.
_CHECKED_IDS = 2**22  # Of token files, before training. The others are checked as they are read.


@dataclasses.dataclass(frozen=True)
class Sources:
    config: Config
    corpora: Sequence[Corpus]
    encoder: Encoder | None
    training: bool

    def for_training(self) -> Source:
        keys, indexed, streamed = self.config.data, functools.cache(self.indexed), functools.cache(self._streamed)
        fresh = indexed() if self._is_indexed() else streamed()
        return TrainingLoader(
            fresh, {"rows": indexed, "streams": streamed}, keys.num_epoch, keys.expansion_factor_real_data
        )

    def for_evaluation(self) -> Source:
        keys, source = self.config.data, self.indexed() if self._is_indexed() else self._streamed()
        return EvaluationLoader(source, keys.max_eval_tokens, keys.expansion_factor_real_data)

    def indexed(self) -> IndexedSource:
        """Builds the caches that are missing."""
        keys, rows = self.config.data, {corpus.name: self._rows(corpus) for corpus in self.corpora}
        # Rows take turns, so a weight in documents or tokens becomes one in rows.
        by_token = keys.data_mixture_unit == "token"
        weights = [
            corpus.weight * len(own) / (own.targets if by_token else own.documents)
            for corpus, own in zip(self.corpora, rows.values(), strict=True)
        ]
        if unused := [
            key for key in ("shuffle_buffer_size", "data_streams") if key in self.config.changed() and self.training
        ]:
            console.say(f"note: {', '.join(unused)} has no effect: tokens with an index are shuffled as a whole.")
        return IndexedSource(rows, weights, self._seed, self._passes, keys.grain_worker_count)

    @property
    def _packing(self) -> Packing:
        keys = self.config.data
        return Packing(
            self.config.batch.max_target_length, keys.packing, keys.mask_across_documents, keys.use_truncation
        )

    @property
    def _seed(self) -> int | None:
        return self.config.data.data_shuffle_seed if self.training and self.config.data.enable_data_shuffling else None

    @property
    def _passes(self) -> int:
        return self.config.data.num_epoch if self.training else 1

    def _is_indexed(self) -> bool:
        keys, raw = self.config.data, [corpus for corpus in self.corpora if not corpus.is_stored]
        if not raw or keys.token_cache != "auto":
            return not raw or keys.token_cache is True
        if any(map(self._varies, raw)):
            return False
        missing = [corpus for corpus in raw if keys.rebuild_token_cache or not self._cache(corpus).is_complete()]
        local = not any(file.remote for corpus in missing for file in corpus.files)
        # A stream would have to tokenize a text file whole before its first step, too.
        texts = [file.size for corpus in missing for file in corpus.files if file.format == "text"]
        small = local and sum(corpus.size for corpus in missing) - max(texts, default=0) <= _SMALL_BYTES
        return all(hosts.gather(small))  # Only some hosts may have a cache, and all must read in one way.

    def _varies(self, corpus: Corpus) -> bool:
        return bool(self.training and self.encoder and self.encoder.varies(corpus))

    def _cache(self, corpus: Corpus) -> TokenCache:
        return TokenCache(cache_root(self.config), corpus, self.encoder)

    def _rows(self, corpus: Corpus) -> TokenRows:
        keys = self.config.data
        if self._varies(corpus):
            raise Refusal(
                f"{corpus.key} gets other tokens in each pass, from tokenizer_dropout or a superset's random choice "
                "of member, and a cache cannot hold that. Stream it, with token_cache=auto."
            )
        if corpus.is_stored:
            rows = TokenRows(_stored_shards(corpus), self._packing, vocab_size=corpus.vocab_size)
        else:
            workers = keys.grain_worker_count if "grain_worker_count" in self.config.given else _cores()
            rows = TokenRows([self._cache(corpus).open(workers, keys.rebuild_token_cache)], self._packing)
        if not len(rows):
            raise corpus.empty()
        cut = rows.tokens - rows.targets - (1 if self._packing.joined else rows.documents)
        console.say(
            f"{'train' if self.training else 'eval'} data{corpus.name and ' ' + corpus.name}: "
            f"{rows.documents:,} documents, "
            f"{rows.tokens:,} tokens, {len(rows):,} rows"
            + (f"; use_truncation leaves out {cut:,} tokens" if cut else "")
        )
        return rows

    def _streamed(self) -> Source:
        keys, packing, files = self.config.data, self._packing, sum(len(corpus.files) for corpus in self.corpora)
        console.say(f"{'train' if self.training else 'eval'} data: streamed from {files:,} file(s)")
        if keys.rebuild_token_cache and self.training:
            console.say("note: rebuild_token_cache has no effect on streamed data. Set token_cache=true to build one.")
        streams = CorpusStreams(
            corpora=self.corpora,
            encoder=self.encoder,
            packing=packing,
            seed=self._seed,
            passes=self._passes,
            by_token=keys.data_mixture_unit == "token",
            # One stream makes the rows of an evaluation the same for any batch size.
            buffer_rows=keys.shuffle_buffer_size if self.training else 16,
            wanted=keys.data_streams if self.training else 1,
            workers=keys.grain_worker_count,
        )
        return StreamedSource(streams, packing.length, packing.packing and packing.masked, keys.grain_worker_count)


def _stored_shards(corpus: Corpus) -> list[Shard]:
    shards: list[Shard] = []
    for file in corpus.files:
        shard = token_files.open_shard(file)
        if len(shards) < 16:
            check_ids(shard.tokens[: _CHECKED_IDS // min(len(corpus.files), 16)], corpus.vocab_size, file.path)
        keeps = functools.partial(corpus.holdout.keeps_stored, file.size) if corpus.holdout else None
        shards.append(shard._replace(keeps=keeps))
    return shards


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
