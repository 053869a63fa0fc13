"""From a corpus's entries to documents of ids."""

import contextlib
import dataclasses
import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import xxhash

from MaxText import activity, console, tokenizer
from MaxText.data import grain_ops
from MaxText.data.corpus.corpus import Corpus, Entry, Position
from MaxText.data.corpus.documents import Document
from MaxText.data.corpus.fill_in_middle import FillInMiddle
from MaxText.data.formats.files import File
from MaxText.data.formats.text import LongText
from MaxText.data.permutation import hash_seed
from MaxText.data.scratch import ScratchIds
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.tokenizer import Tokenizer
from MaxText.tokenizer.dropout import MergeDropout
from MaxText.tokenizer.long_text import encode_blocks, encode_in_parts
from MaxText.tokenizer.prepared import PreparedTokenizer
from MaxText.tokenizer.superset import SupersetTokenizer

# A chunk is what the tokenizer gets in one call. It ends at either limit.
_CHUNK_CHARS = 2**15
_CHUNK_ENTRIES = 256
_PARALLEL_BYTES = 2**20  # Less is tokenized in the time that it takes to import Grain.
_CHUNKS_PER_WORKER = 8  # That are read at a time, where threads share the tokenizing.
_MARK_CHARS = 64  # Enough for the name of BOS or EOS.
_FIM_DRAWS = 1  # Keeps these draws apart from those of a holdout, which hash the same text.
_NO_IDS = np.empty(0, np.int32)


class TokenizedEntry(NamedTuple):
    """An `Entry` whose content has become ids."""

    documents: list[Document]
    after: Position
    progress: float
    file: File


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

    @functools.cached_property
    def digest(self) -> str:
        return tokenizer.digest(self.tokenizer)

    def varies(self, corpus: Corpus) -> bool:
        """Returns whether a document gets other tokens in each epoch, which no cache can hold."""
        has_fixed_member = bool(corpus.member) and self.keys.suitable_tokenizer_probability == 1
        is_routed_at_random = self.superset is not None and not has_fixed_member
        return corpus.is_text and (self.keys.tokenizer_dropout > 0 or is_routed_at_random)

    def describe(self, corpus: Corpus) -> dict[str, object]:
        """Returns all that decides the ids of the corpus's texts."""
        described = self.keys.model_dump(mode="json", include={"add_bos", "add_eos", "lowercase", "special_markers"})
        if self.superset:
            described["routing"] = [self._own_member(corpus), self.keys.suitable_tokenizer_probability, self.seed]
        if corpus.fim_rate:
            described["fill_in_middle"] = [corpus.fim_rate, self.seed]
        return described | {"tokenizer": self.digest}

    def encode(self, corpus: Corpus, entries: Sequence[Entry]) -> list[np.ndarray | ScratchIds]:
        """Returns the ids of each entry's text, as int32 [size]."""
        if not corpus.fim_rate:
            return self._encode_in_order(corpus, entries)
        # A text's own hash decides, so it is cut alike in a cache, in any stream and after any resume.
        texts = [str(entry.content) for entry in entries]
        draws = [
            random.Random(xxhash.xxh3_64_intdigest(text.encode(), hash_seed(self.seed, _FIM_DRAWS))) for text in texts
        ]
        are_cut = [own.random() < corpus.fim_rate for own in draws]
        uncut = iter(
            self._encode_in_order(corpus, [entry for entry, is_cut in zip(entries, are_cut, strict=True) if not is_cut])
        )
        return [
            self._with_middle_last(text, own, entry) if is_cut else next(uncut)
            for text, own, entry, is_cut in zip(texts, draws, entries, are_cut, strict=True)
        ]

    @functools.cached_property
    def fill_in_middle(self) -> FillInMiddle:
        if self.superset:
            raise Refusal(
                "fim_rate needs one tokenizer's sentinels, but tokenizer_type=super has several. Leave it out."
            )
        return FillInMiddle(self.tokenizer)

    def _with_middle_last(self, text: str, draws: random.Random, entry: Entry) -> np.ndarray:
        dropout_seed = hash_seed(self.seed, *entry.after)
        ids = self.fill_in_middle.encode(text, draws, lambda part: self._ids(part, 0, dropout_seed))
        return np.concatenate((self._bos, ids, self._eos))

    def _encode_in_order(self, corpus: Corpus, entries: Sequence[Entry]) -> list[np.ndarray | ScratchIds]:
        if not self.superset and not self.keys.tokenizer_dropout:
            return self._encode_plainly([entry.content for entry in entries])
        texts = [str(entry.content) for entry in entries]
        own_member = self._own_member(corpus)
        encoded: list[np.ndarray | ScratchIds] = []
        for text, entry in zip(texts, entries, strict=True):
            # The draws depend on the text and its place alone, so a resumed run repeats them.
            draws = random.Random(xxhash.xxh3_64_intdigest(text.encode(), hash_seed(self.seed, *entry.after)))
            if own_member is not None and draws.random() < self.keys.suitable_tokenizer_probability:
                member = own_member
            else:
                member = int(draws.random() * len(self._members))
            encoded.append(self._with_bos_and_eos(self._ids(text, member, draws.getrandbits(64)), text))
        return encoded

    def encode_one(self, text: str, member: int, seed: int) -> np.ndarray:
        """Returns a text's ids as lingua makes them: with BOS and EOS, even if the text has its own."""
        return np.concatenate((self._bos, self._ids(text, member, seed), self._eos))

    def _ids(self, text: str, member: int, seed: int) -> np.ndarray:
        """Returns a text's ids from one member of a superset, or else from member 0. `seed` decides the dropout."""

        def encode(texts: Sequence[str]) -> list[np.ndarray]:
            encoded = encode_in_parts(self._members[member].encode, texts)
            if self.keys.tokenizer_dropout:
                encoded = [self._dropouts[member](ids, seed + index) for index, ids in enumerate(encoded)]
            return [self.superset.mapped(member, ids) for ids in encoded] if self.superset else encoded

        return self.tokenizer.encode_with(encode, [text])[0]

    def _encode_plainly(self, contents: Sequence[Any]) -> list[np.ndarray | ScratchIds]:
        encode = functools.partial(encode_in_parts, self.tokenizer.inner.encode)
        encoded = iter(self.tokenizer.encode_with(encode, [text for text in contents if isinstance(text, str)]))
        return [
            self._with_bos_and_eos(next(encoded), text) if isinstance(text, str) else ScratchIds(self._long_ids(text))
            for text in contents
        ]

    def _long_ids(self, text: LongText) -> Iterator[np.ndarray]:
        parts = encode_blocks(self.tokenizer.encode, text.blocks())
        ids = next(parts)
        yield self._bos_before(ids, str(text[:_MARK_CHARS]))
        yield ids
        for ids in parts:
            activity.advance()
            yield ids
        yield self._eos_after(ids, str(text[-_MARK_CHARS:]))

    def _with_bos_and_eos(self, ids: np.ndarray, text: str) -> np.ndarray:
        return np.concatenate((self._bos_before(ids, text), ids, self._eos_after(ids, text)))

    def _bos_before(self, ids: np.ndarray, text: str) -> np.ndarray:
        """Returns BOS, unless it is not wanted or the text has brought it."""
        if self.keys.add_bos and len(ids):
            if ids[0] == self.tokenizer.bos_id:
                console.warn_once("Texts that begin with BOS already get no second one.")
                return _NO_IDS
            if text.startswith(self._bos_names):
                _warn_of_literal("begin", "BOS", self._bos_names[0])
        return self._bos

    def _eos_after(self, ids: np.ndarray, text: str) -> np.ndarray:
        """Returns EOS, unless it is not wanted or the text has brought it."""
        if self.keys.add_eos and len(ids):
            if ids[-1] == self.tokenizer.eos_id:
                console.warn_once("Texts that end with EOS already get no second one.")
                return _NO_IDS
            if text.endswith(self._eos_names):
                _warn_of_literal("end", "EOS", self._eos_names[0])
        return self._eos

    @functools.cached_property
    def _bos_names(self) -> tuple[str, ...]:
        return tuple(name for name, token in self.tokenizer.specials().items() if token == self.tokenizer.bos_id)

    @functools.cached_property
    def _eos_names(self) -> tuple[str, ...]:
        return tuple(name for name, token in self.tokenizer.specials().items() if token == self.tokenizer.eos_id)

    def _own_member(self, corpus: Corpus) -> int | None:
        return self.superset.names.index(corpus.member) if self.superset and corpus.member else None

    @functools.cached_property
    def _bos(self) -> np.ndarray:
        return np.array([self.tokenizer.bos_id] if self.keys.add_bos else [], np.int32)

    @functools.cached_property
    def _eos(self) -> np.ndarray:
        return np.array([self.tokenizer.eos_id] if self.keys.add_eos else [], np.int32)

    @functools.cached_property
    def _members(self) -> list[Tokenizer]:
        return self.superset.members if self.superset else [self.tokenizer.inner]

    @functools.cached_property
    def _dropouts(self) -> list[MergeDropout]:
        return [MergeDropout(member, self.keys.tokenizer_dropout) for member in self._members]


def _warn_of_literal(verb: str, role: str, name: str) -> None:
    console.warn_once(
        f"Some texts {verb} with {name}, which this tokenizer reads as plain text, and get {role} as well. "
        f"List '{name}={name}' in special_markers to make it that token."
    )


def tokenize_entries(
    corpus: Corpus, entries: Iterator[Entry], encoder: Encoder | None, workers: int
) -> Iterator[TokenizedEntry]:
    """Yields the entries as ids, in order. Several `workers` pay, as tokenizers release the interpreter's lock."""
    if not corpus.is_text or not encoder:
        for entry in entries:
            yield TokenizedEntry(cast(list[Document], entry.content), entry.after, entry.progress, entry.file)
        return

    def tokenize(chunk: list[Entry]) -> list[TokenizedEntry]:
        encoded = zip(encoder.encode(corpus, chunk), chunk, strict=True)
        return [TokenizedEntry([Document(ids)], entry.after, entry.progress, entry.file) for ids, entry in encoded]

    if workers <= 1 or corpus.size < _PARALLEL_BYTES:
        for chunk in _groups(entries, chunks=1, min_entries=1):
            yield from tokenize(chunk)
        return
    groups = _groups(entries, chunks=_CHUNKS_PER_WORKER * workers, min_entries=workers)
    with contextlib.closing(grain_ops.prefetch(groups, depth=1)) as read_ahead:
        for group in read_ahead:
            for tokenized in grain_ops.parallel_map(tokenize, list(_groups(iter(group), 1, 1)), workers):
                yield from tokenized


def _groups(entries: Iterator[Entry], chunks: int, min_entries: int) -> Iterator[list[Entry]]:
    """Yields the entries in lists of about `chunks` chunks, but of `min_entries` at least, however long those are."""
    group: list[Entry] = []
    chars = 0
    try:
        for entry in entries:
            is_full = chars >= chunks * _CHUNK_CHARS or len(group) >= chunks * _CHUNK_ENTRIES
            # A group ends with its epoch, or a tiny corpus would be read many times ahead.
            if group and ((is_full and len(group) >= min_entries) or entry.after.epoch > group[0].after.epoch):
                yield group
                group = []
                chars = 0
            group.append(entry)
            chars += len(entry.content)
    except Refusal:  # The entries before a bad one are good, however far ahead this reads.
        if group:
            yield group
        raise
    if group:
        yield group
