"""One pass over a corpus that finds its copies, its repetitive records and those that hold evaluation text."""

import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from MaxText.data.audit.copies import NO_COPY, Signatures, first_with_same
from MaxText.data.audit.overlap import SHINGLE_WORDS, EvalText, Overlap
from MaxText.data.audit.words import Hashes, ngrams, words_of
from MaxText.data.corpus.corpus import Corpus, Entry, Position
from MaxText.data.formats import table
from MaxText.data.scratch import ScratchFile
from MaxText.errors import Refusal
from MaxText.tokenizer import Tokenizer

MOST_RECORDS = 10**8  # Of one source. Each takes about 100 bytes of memory, and 700 of scratch space.
_RECORDS_TO_ESTIMATE = 2**16
_CHUNK_CHARS = 2**18
_CHUNK_RECORDS = 2**12
_EXCERPT_BYTES = 160
_REPEATED_SHARE = 0.5  # Of a repetitive record's runs of words, which repeat an earlier one.
_LEAST_RUNS_TO_REPEAT = 20


class Findings(NamedTuple):
    """Each array has an entry for each record."""

    exact: np.ndarray  # The first record with the same content, or `NO_COPY`.
    near: np.ndarray  # An earlier record that it is a near copy of, or `NO_COPY`. An exact copy is none.
    is_repetitive: np.ndarray
    holds_evaluation: np.ndarray

    def left_out(self, deduplicate: str, decontaminate: bool) -> dict[str, np.ndarray]:
        """Returns which records each key leaves out."""
        chosen = {}
        if deduplicate != "none":
            chosen["deduplicate"] = (self.exact != NO_COPY) | ((self.near != NO_COPY) & (deduplicate == "near"))
        if decontaminate:
            chosen["decontaminate"] = self.holds_evaluation
        return chosen


def text_of(entry: Entry, tokenizer: Tokenizer | None) -> str:
    """Returns a record as text. Without a tokenizer, each id is a word."""
    if not isinstance(entry.content, list):
        return str(entry.content)
    ids = [document.tokens.tolist() for document in entry.content]
    if tokenizer:
        return "\n".join(tokenizer.decode(own) for own in ids)
    return "\n".join(" ".join(map(str, own)) for own in ids)


def eval_texts(corpus: Corpus, tokenizer: Tokenizer | None) -> Iterator[EvalText]:
    for entry in corpus.entries(Position(), epochs=1, seed=None):
        yield EvalText(text_of(entry, tokenizer), entry.file.path, entry.after.number)


class Scan:
    """Looks at the records that `entries` yields. What it has found is known once those are all read."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer | None, finds_near: bool, overlap: Overlap | None) -> None:
        self.corpus = corpus
        self.first_holders: dict[int, int] = {}  # The first record with each evaluation text that was found.
        # Each of these has an entry for each record.
        self.text_bytes = array.array("I")
        self.hashes = array.array("Q")
        self.files = array.array("I")
        self.keys = array.array("q")  # From `table.record_key`.
        self._numbers = array.array("q")
        self._has_words = bytearray()
        self._is_repetitive = bytearray()
        self._holders = array.array("q")
        self._excerpts = ScratchFile()
        self._tokenizer = tokenizer
        self._signatures = Signatures() if finds_near else None
        self._overlap = overlap

    def entries(self) -> Iterator[Entry]:
        """Yields the corpus's entries in their order."""
        texts: list[str] = []
        chars = 0
        file_numbers = {file.path: number for number, file in enumerate(self.corpus.files)}
        for entry in self.corpus.entries(Position(), epochs=1, seed=None):
            text = text_of(entry, self._tokenizer)
            encoded = text.encode()
            self.text_bytes.append(len(encoded))
            self.hashes.append(xxhash.xxh3_64_intdigest(encoded if self.corpus.is_text else _id_bytes(entry)))
            self.files.append(file_numbers[entry.file.path])
            self.keys.append(table.record_key(entry.file, entry.after.cursor))
            self._numbers.append(entry.after.number)
            texts.append(text)
            chars += len(text)
            if chars >= _CHUNK_CHARS or len(texts) == _CHUNK_RECORDS:
                self._check_size(entry.progress)
                self._look_at(texts)
                texts = []
                chars = 0
            yield entry
        if texts:
            self._look_at(texts)

    def findings(self) -> Findings:
        exact = first_with_same(np.array(self.hashes))
        near = np.full(len(exact), NO_COPY)
        if self._signatures:
            near = self._signatures.near_copies((exact == NO_COPY) & np.frombuffer(self._has_words, bool))
        holds_evaluation = np.zeros(len(exact), bool)
        holds_evaluation[np.array(self._holders)] = True
        return Findings(exact, near, np.frombuffer(self._is_repetitive, bool), holds_evaluation)

    def example(self, record: int) -> dict[str, object]:
        """Returns a record's file, its number in that, and the beginning of its text."""
        excerpt = self._excerpts.read(record * _EXCERPT_BYTES, (record + 1) * _EXCERPT_BYTES)
        text = excerpt.rstrip(b"\0").decode(errors="ignore")  # The cut may fall inside a character.
        return {"file": self.corpus.files[self.files[record]].path, "record": self._numbers[record], "text": text}

    def _look_at(self, texts: list[str]) -> None:
        first = len(self._has_words)
        excerpts = [text[:_EXCERPT_BYTES].encode() for text in texts]
        self._excerpts.append(np.array(excerpts, f"S{_EXCERPT_BYTES}").tobytes())
        if not self._signatures and not self._overlap:
            self._has_words += bytes(len(texts))
            self._is_repetitive += bytes(len(texts))
            return

        words = words_of(texts)
        shingles = ngrams(words, SHINGLE_WORDS)
        self._has_words += (words.counts > 0).tobytes()
        self._is_repetitive += _are_repetitive(shingles).tobytes()
        if self._signatures:
            self._signatures.add(shingles)
        if self._overlap:
            records, numbers = self._overlap.found_in(words, shingles)
            self._holders.extend((first + np.unique(records)).tolist())
            for record, number in zip(records.tolist(), numbers.tolist(), strict=True):
                self.first_holders.setdefault(number, first + record)

    def _check_size(self, share_read: float) -> None:
        """The first records tell how many there are, so a corpus that is far too large is refused early."""
        records = len(self.hashes)
        is_far_over = records >= _RECORDS_TO_ESTIMATE and 0 < 2 * MOST_RECORDS * share_read < records
        if records > MOST_RECORDS or is_far_over:
            raise Refusal(
                f"{self.corpus.key} has over {MOST_RECORDS:,} records, which is too many to compare on one machine. "
                "Name a part of its files, or deduplicate it with datatrove."
            )


def _id_bytes(entry: Entry) -> bytes:
    """Equal ids with another loss mask, or in other documents, teach something else."""
    assert isinstance(entry.content, list)
    parts = []
    for tokens, loss_mask in entry.content:
        parts.append(np.asarray(tokens, "<i4").tobytes())
        parts.append(b"" if loss_mask is None else loss_mask.tobytes())
    return b"\xff\xff\xff\xff".join(parts)


def _are_repetitive(shingles: Hashes) -> np.ndarray:
    """With its text's index in the high bits of each hash, one sort finds the repeats within all texts."""
    shift = np.uint64(64 - _CHUNK_RECORDS.bit_length())
    keys = np.sort((shingles.owners.astype(np.uint64) << shift) | (shingles.values >> (np.uint64(64) - shift)))
    counts = shingles.counts
    repeats = np.bincount((keys[1:][keys[1:] == keys[:-1]] >> shift).astype(np.int64), minlength=len(counts))
    return (counts >= _LEAST_RUNS_TO_REPEAT) & (repeats >= _REPEATED_SHARE * counts)
