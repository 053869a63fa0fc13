"""From a corpus's entries to documents of ids."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
import xxhash

from MaxText import tokenizer
from MaxText.data.ahead import map_ahead
from MaxText.data.corpus.corpus import Corpus, Entry, Position
from MaxText.data.order.permutation import hash_seed
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.tokenizer import Tokenizer
from MaxText.tokenizer.dropout import MergeDropout
from MaxText.tokenizer.long_text import encode_in_parts
from MaxText.tokenizer.prepared import PreparedTokenizer
from MaxText.tokenizer.superset import SupersetTokenizer

_CHUNK_CHARS, _CHUNK_ENTRIES = 2**15, 256


class Encoded(NamedTuple):
    documents: list[np.ndarray]
    after: Position
    progress: float


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A tokenizer as training uses it: with BOS and EOS, a superset's routing, and dropout."""

    tokenizer: PreparedTokenizer
    keys: TokenizerKeys
    seed: int

    def __post_init__(self) -> None:
        for key, token in {"add_bos": self.tokenizer.bos_id, "add_eos": self.tokenizer.eos_id}.items():
            if getattr(self.keys, key) and token is None:
                raise Refusal(f"{key}=true, but the tokenizer has no such token. Set {key}=false.")

    @functools.cached_property
    def superset(self) -> SupersetTokenizer | None:
        return self.tokenizer.inner if isinstance(self.tokenizer.inner, SupersetTokenizer) else None

    def varies(self, corpus: Corpus) -> bool:
        """Whether a document gets other tokens in each pass, which no cache can hold."""
        routed = not self.superset or (corpus.member and self.keys.suitable_tokenizer_probability == 1)
        return corpus.is_text and bool(self.keys.tokenizer_dropout or not routed)

    def describe(self, corpus: Corpus) -> dict[str, object]:
        """All that decides the ids of the corpus's texts."""
        described = self.keys.model_dump(mode="json", include={"add_bos", "add_eos", "lowercase", "special_markers"})
        if self.superset:
            described["routing"] = [self._own_member(corpus), self.keys.suitable_tokenizer_probability, self.seed]
        return described | {"tokenizer": self.digest}

    @functools.cached_property
    def digest(self) -> str:
        return tokenizer.digest(self.tokenizer)

    def encode(self, corpus: Corpus, entries: Sequence[Entry]) -> list[np.ndarray]:
        texts = [str(entry.content) for entry in entries]
        if not self.superset and not self.keys.tokenizer_dropout:
            return list(map(self._framed, self.tokenizer.encode_with(self._plain[0], texts)))
        documents, own = [], self._own_member(corpus)
        for text, entry in zip(texts, entries, strict=True):
            draws = random.Random(xxhash.xxh3_64_intdigest(text.encode(), hash_seed(self.seed, *entry.after)))
            suitable = own is not None and draws.random() < self.keys.suitable_tokenizer_probability
            member = own if suitable else int(draws.random() * len(self._plain))
            documents.append(self.encode_one(text, member or 0, draws.getrandbits(64)))
        return documents

    def encode_one(self, text: str, member: int, seed: int) -> np.ndarray:
        def encode(texts: Sequence[str]) -> list[np.ndarray]:
            encoded = self._plain[member](texts)
            if self.keys.tokenizer_dropout:
                encoded = [self._dropouts[member](ids, seed + place) for place, ids in enumerate(encoded)]
            return [self.superset.mapped(member, ids) for ids in encoded] if self.superset else encoded

        return self._framed(self.tokenizer.encode_with(encode, [text])[0])

    def _framed(self, ids: np.ndarray) -> np.ndarray:
        return np.concatenate((self._ends[0], ids, self._ends[1]))

    def _own_member(self, corpus: Corpus) -> int | None:
        return self.superset.names.index(corpus.member) if self.superset and corpus.member else None

    @functools.cached_property
    def _ends(self) -> list[np.ndarray]:
        ends = (self.tokenizer.bos_id, self.keys.add_bos), (self.tokenizer.eos_id, self.keys.add_eos)
        return [np.array([token] * added, np.int32) for token, added in ends]

    @functools.cached_property
    def _members(self) -> list[Tokenizer]:
        return self.superset.members if self.superset else [self.tokenizer.inner]

    @functools.cached_property
    def _plain(self) -> list[Callable[[Sequence[str]], list[np.ndarray]]]:
        return [functools.partial(encode_in_parts, member.encode) for member in self._members]

    @functools.cached_property
    def _dropouts(self) -> list[MergeDropout]:
        return [MergeDropout(member, self.keys.tokenizer_dropout) for member in self._members]


def encode_entries(
    corpus: Corpus, entries: Iterator[Entry], encoder: Encoder | None, pool: Executor | None = None, workers: int = 0
) -> Iterator[Encoded]:
    """The tokenizers release the interpreter's lock, so the `workers` threads of `pool` run side by side."""
    if not (corpus.is_text and encoder):
        yield from (Encoded(*entry) for entry in entries)  # type: ignore[arg-type]
        return

    def encode(chunk: list[Entry]) -> list[Encoded]:
        return [Encoded([ids], *entry[1:]) for ids, entry in zip(encoder.encode(corpus, chunk), chunk, strict=True)]

    for chunk in map_ahead(encode, _chunks(entries), pool, 2 * workers):
        yield from chunk


def _chunks(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    chunk, size = list[Entry](), 0
    try:
        for entry in entries:
            # A chunk ends with its pass, or a tiny corpus would be read many times ahead.
            if chunk and (
                size >= _CHUNK_CHARS or len(chunk) == _CHUNK_ENTRIES or entry.after.passes > chunk[0].after.passes
            ):
                yield chunk
                chunk, size = [], 0
            chunk.append(entry)
            size += len(entry.content)
    except Refusal:  # The entries before a bad one are good, however far ahead this reads.
        yield chunk
        raise
    yield chunk
