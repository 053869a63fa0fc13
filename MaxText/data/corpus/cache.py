"""A corpus tokenized once, into files that are mapped into memory. docs/reference/files.md describes them."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import xxhash
from tqdm import tqdm

from MaxText import console
from MaxText.data.corpus.changes import Watch
from MaxText.data.corpus.checked_file import CheckedFile, Damage, sums_of, write_at
from MaxText.data.corpus.corpus import Corpus, Position
from MaxText.data.corpus.documents import Document, joined_loss_mask
from MaxText.data.corpus.tokenize import Encoder, tokenize_entries
from MaxText.data.formats.files import File, is_hashed_whole
from MaxText.data.formats.records import Cursor, TokenShard
from MaxText.errors import Refusal, RunFailure

_PLAIN_FORMAT = 1
_MASKED_FORMAT = 2  # Has a loss mask as well.
_BOUND = np.dtype("<i8")
_COMMIT_TOKENS = 2**22  # An interrupted build loses no more than this.
_PART_TOKENS = 2**20
_VERIFIED_AT_ONCE = 2**27  # Tokens. That takes a fraction of a second.
_BUILDS = 4
_SAMPLED_DOCUMENTS = 2**16

Ledger = dict[str, Any]  # The content of ledger.json, which says how much of the other files is valid.


class TokenCache:
    """The cache of one corpus. Its folder is named by a digest of all that decides its content."""

    def __init__(self, root: Path, corpus: Corpus, encoder: Encoder | None, suffix: str = "") -> None:
        self._corpus = corpus
        self._encoder = encoder if corpus.is_text else None
        self._vocab_size = self._encoder.tokenizer.vocab_size if self._encoder else corpus.vocab_size
        self._dtype = np.dtype("<u2" if self._vocab_size <= 2**16 else "<u4")
        self._inputs = describe_corpus(corpus) | (self._encoder.describe(corpus) if self._encoder else {})
        # A cache of format 1 may have been made without regard to the mask columns, so those get another name.
        self._format = _MASKED_FORMAT if corpus.has_mask_columns else _PLAIN_FORMAT
        digest = xxhash.xxh3_128_hexdigest(json.dumps(self._inputs, sort_keys=True).encode())
        self.folder = root / f"v{self._format}-{digest}{suffix}"
        self._ledger_file = self.folder / "ledger.json"
        self._tokens_file = self.folder / "tokens.bin"
        self._bounds_file = self.folder / "bounds.bin"
        self._mask_file = self.folder / "loss_mask.bin"
        self._records_file = self.folder / "records.bin"

    def is_complete(self) -> bool:
        return self._ledger()["complete"]

    def has_doubled_marks(self) -> bool:
        """Returns whether this is a cache of version 0.1.0 that added BOS or EOS to texts which had their own."""
        ledger = self._ledger()
        if not self._encoder or "sums" in ledger or not ledger["complete"] or not ledger["tokens"]:
            return False
        try:
            shard = self._map(ledger)
        except Damage:  # It is built again.
            return False
        stride = -(-ledger["documents"] // _SAMPLED_DOCUMENTS)
        starts, stops = shard.bounds[:-1:stride], shard.bounds[1::stride]
        is_long = stops - starts > 2
        keys, tokenizer = self._encoder.keys, self._encoder.tokenizer
        has_two_bos = keys.add_bos and (shard.tokens[starts[is_long] + 1] == tokenizer.bos_id).any()
        has_two_eos = keys.add_eos and (shard.tokens[stops[is_long] - 2] == tokenizer.eos_id).any()
        return bool(has_two_bos or has_two_eos)

    def open(self, workers: int, rebuild: bool = False) -> TokenShard:
        """Returns the corpus's tokens, after building what is missing or damaged."""
        try:
            if not rebuild and (shard := self._sound_shard()):  # This takes no lock, so a read-only cache serves.
                return shard
            with self._locked():
                if rebuild:
                    self._clear()
                # Where locks do not reach other machines, one of those may clear the files in the middle of a build.
                for _ in range(_BUILDS):
                    if shard := self._sound_shard(clears_damage=True):
                        return shard
                    self._build(workers)
        except OSError as error:
            raise Refusal(
                f"The token cache {self.folder} cannot be written: {error.strerror}.\n"
                "Set token_cache_dir to a folder with room, or token_cache=false."
            ) from None
        raise RunFailure(f"The token cache {self.folder} is damaged as soon as it is written. Check the disk.")

    def records(self) -> Callable[[int], tuple[File, Cursor]]:
        """Returns a function from a token's place in the complete cache to its file, and the place after its record."""
        ledger = self._ledger()
        bounds = self._map(ledger).bounds

        @functools.cache
        def counted() -> np.ndarray:
            console.say(f"data: the token cache does not say where its documents lie, so {self._corpus.key} is read")
            records = []
            for entry in self._corpus.entries(Position(), epochs=1, seed=None):
                documents = 1 if self._corpus.is_text else len(entry.content)
                records += [*self._record_of(entry.file, entry.after)] * documents
            return np.array(records)

        stored = None
        with contextlib.suppress(KeyError, Damage):  # Training does without this file, and so does not repair it.
            stored = CheckedFile(self._records_file, _BOUND, 2 * ledger["documents"], ledger["sums"]["records.bin"])

        def find(token: int) -> tuple[File, Cursor]:
            start = 2 * (int(np.searchsorted(bounds, token, "right")) - 1)
            values = None
            if stored:
                with contextlib.suppress(Damage):
                    stored.verify(start, start + 2)
                    values = stored.values
            file, number = (counted() if values is None else values)[start : start + 2].tolist()
            return self._corpus.files[file], Cursor(0, number)

        return find

    def _record_of(self, file: File, after: Position) -> tuple[int, int]:
        return self._file_numbers[file.path], after.number

    @functools.cached_property
    def _file_numbers(self) -> dict[str, int]:
        return {file.path: number for number, file in enumerate(self._corpus.files)}

    def _sound_shard(self, clears_damage: bool = False) -> TokenShard | None:
        """Returns the tokens of a complete cache. An unfinished one is verified too, before it is built on."""
        ledger = self._ledger()
        if not ledger["complete"] and not (clears_damage and ledger["tokens"]):
            return None
        if not ledger["tokens"]:
            raise self._corpus.empty()
        try:
            shard = self._map(ledger)
        except Damage as damage:
            console.warn_once(f"The token cache {self.folder} is damaged, and is built again: {damage}.")
            if clears_damage:
                self._clear()
            return None
        if not ledger["complete"] and "sums" not in ledger:  # Checksums cannot begin in the middle.
            self._clear()
        return shard if ledger["complete"] else None

    def _map(self, ledger: Ledger) -> TokenShard:
        def checked(path: Path, dtype: np.dtype, count: int) -> CheckedFile:
            return CheckedFile(path, dtype, count, ledger["sums"][path.name] if "sums" in ledger else None)

        count = ledger["tokens"]
        tokens = checked(self._tokens_file, self._dtype, count)
        bounds = checked(self._bounds_file, _BOUND, ledger["documents"] + 1)
        masks = [checked(self._mask_file, np.dtype(bool), count)] if ledger["format"] == _MASKED_FORMAT else []
        by_token = (tokens, *masks)
        has_sums = "sums" in ledger
        # A large cache is verified as it is read. The index of its sequences needs all bounds now.
        verified_now = count if not ledger["complete"] else min(count, _VERIFIED_AT_ONCE)
        bounds.verify(0, len(bounds.values))
        for file in by_token:
            file.verify(0, verified_now)
        if not has_sums:
            _check_plausible(tokens.values[:verified_now], bounds.values, count, self._vocab_size)

        def watch() -> None:
            try:
                for file in by_token:
                    file.watch()
                if bounds.watch():
                    bounds.verify(0, len(bounds.values))
            except Damage as damage:
                raise self._given_up(damage) from None

        def verify(start: int, stop: int) -> None:
            try:
                for file in by_token:
                    file.verify(start, stop)
                if not has_sums and stop > verified_now and tokens.values[start:stop].max() >= self._vocab_size:
                    raise Damage("it has an id beyond the vocabulary")
            except Damage as damage:
                raise self._given_up(damage) from None

        mask = masks[0].values if masks else None
        return TokenShard(tokens.values, bounds.values, mask, str(self._tokens_file), watch=Watch(watch), verify=verify)

    def _given_up(self, damage: Damage) -> RunFailure:
        """Has the next start build the cache again, and returns the error that ends this one."""
        with contextlib.suppress(OSError):
            self._ledger_file.unlink()
        return RunFailure(f"The token cache {self.folder} is damaged: {damage}. Start again, and it is built anew.")

    def _clear(self) -> None:
        self._ledger_file.unlink(missing_ok=True)
        for path in (self._tokens_file, self._bounds_file, self._mask_file, self._records_file):
            path.unlink(missing_ok=True)  # Another run's maps of the old files stay valid.
            sums_of(path).unlink(missing_ok=True)

    def _ledger(self) -> Ledger:
        """Returns the saved ledger, or else that of an empty cache."""
        empty = {
            "format": self._format,
            "dtype": self._dtype.str,
            "inputs": self._inputs,
            "tokens": 0,
            "documents": 0,
            "position": Position(),
            "complete": False,
        }
        try:
            ledger = dict(json.loads(self._ledger_file.read_bytes()))
            stated = ledger.pop("xxh3_64", None)
            if stated == _checksum(ledger) or (stated is None and ledger.keys() == empty.keys()):
                return ledger
        except OSError:
            return empty | {"sums": {}}
        except (ValueError, TypeError):
            pass
        console.warn_once(f"The token cache {self.folder} is damaged, and is built again: its ledger is not intact.")
        return empty | {"sums": {}}

    def _build(self, workers: int) -> None:
        corpus = self._corpus
        ledger = self._ledger()
        going_on = f", going on after {ledger['tokens']:,} tokens" if ledger["tokens"] else ""
        console.say(f"data: tokenizing {corpus.key} into {self.folder}{going_on}")
        entries = corpus.entries(Position(*ledger["position"]), epochs=1, seed=None)
        pending: list[Document] = []
        records: list[tuple[int, int]] = []
        pending_tokens = 0
        with progress_bar(corpus.size) as bar:
            for entry in tokenize_entries(corpus, entries, self._encoder, workers):
                pending += entry.documents
                records += [self._record_of(entry.file, entry.after)] * len(entry.documents)
                pending_tokens += sum(len(document.tokens) for document in entry.documents)
                bar.update(int(entry.progress * corpus.size) - bar.n)
                if pending_tokens >= _COMMIT_TOKENS:
                    ledger = self._commit(pending, records, ledger | {"position": entry.after})
                    pending = []
                    records = []
                    pending_tokens = 0
        self._commit(pending, records, ledger | {"complete": True})

    def _commit(self, documents: Sequence[Document], records: Sequence[tuple[int, int]], ledger: Ledger) -> Ledger:
        """Adds the documents to the files, and only then saves a ledger that counts them. Returns that ledger."""
        tokens = ledger["tokens"]
        if ledger["format"] == _PLAIN_FORMAT and any(document.loss_mask is not None for document in documents):
            ledger = ledger | {"format": _MASKED_FORMAT}
            # The tokens before the first masked document all have a loss.
            write_at(self._mask_file, 0, (part.tobytes() for part in _in_parts(np.broadcast_to(True, tokens))))
        ids = [document.tokens for document in documents]
        sizes = [len(each) for each in ids]
        bounds = tokens + np.cumsum([0, *sizes], dtype=_BOUND)
        parts = {
            self._tokens_file: (tokens * self._dtype.itemsize, _joined_parts(ids, self._dtype)),
            self._bounds_file: (ledger["documents"] * _BOUND.itemsize, iter([bounds.tobytes()])),
        }
        if ledger["format"] == _MASKED_FORMAT:
            parts[self._mask_file] = (tokens, iter([joined_loss_mask(documents).tobytes()]))
        if not ledger["documents"] or self._records_file.name in ledger["sums"]:  # It cannot begin in the middle.
            offset = 2 * ledger["documents"] * _BOUND.itemsize
            parts[self._records_file] = (offset, iter([np.array(records, _BOUND).tobytes()]))
        sums = {path.name: write_at(path, offset, content) for path, (offset, content) in parts.items()}

        ledger = ledger | {"tokens": int(bounds[-1]), "documents": ledger["documents"] + len(documents), "sums": sums}
        draft = self.folder / f"ledger.{os.urandom(8).hex()}.tmp"
        draft.write_text(json.dumps(ledger | {"xxh3_64": _checksum(ledger)}))
        draft.replace(self._ledger_file)
        return ledger

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Of the hosts and runs that share the folder, one builds and the others wait. Without locks, all build."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(self.folder / "lock", fallback_to_soft=False))
            yield


def describe_corpus(corpus: Corpus) -> dict[str, object]:
    """Returns all that decides the corpus's entries. Where its digest rests on samples, the files' versions count too.

    Caches are named by this, so a new item may appear only where it is set: the others must keep their names.
    """
    files = corpus.files
    is_sampled = not is_hashed_whole(files) or files[0].format == "dataset"
    versions = [file.version for file in files] if is_sampled else []
    holdout = corpus.holdout
    described: dict[str, object] = {
        "content": corpus.digest,
        "versions": xxhash.xxh3_64_hexdigest(repr(versions).encode()),
        "formats": xxhash.xxh3_64_hexdigest(repr([file.format for file in files]).encode()),
        "column": corpus.columns.names[0],
        "ids_below": corpus.vocab_size,
        "holdout": [holdout.fraction, holdout.seed, holdout.held] if holdout else None,
    }
    if files[0].encoding:
        described["encoding"] = files[0].encoding
    if corpus.left_out:
        described["left_out"] = corpus.left_out.digest
    if corpus.reader:
        described["reader"] = corpus.reader.describe()
    return described


def _checksum(ledger: Ledger) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(ledger, sort_keys=True).encode())


def _check_plausible(first_tokens: np.ndarray, bounds: np.ndarray, count: int, vocab_size: int) -> None:
    """A cache of version 0.1.0 has no checksums, so only what cannot be right is found."""
    if bounds[0] != 0 or bounds[-1] != count or (bounds[1:] < bounds[:-1]).any():
        raise Damage("its documents' bounds are out of order")
    if first_tokens.max() >= vocab_size:
        raise Damage("it has an id beyond the vocabulary")


def _in_parts(ids: Any) -> Iterator[np.ndarray]:
    """Yields a document's ids, which need not be in memory."""
    for start in range(0, len(ids), _PART_TOKENS):
        yield ids[start : start + _PART_TOKENS]


def _joined_parts(documents: Iterable[Any], dtype: np.dtype) -> Iterator[bytes]:
    """Yields the documents' ids in pieces of a good size for writing."""
    pending = bytearray()
    for ids in documents:
        for part in _in_parts(ids):
            pending += part.astype(dtype).tobytes()
            if len(pending) >= _PART_TOKENS:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending)


def progress_bar(total_bytes: int) -> tqdm:
    """Off a terminal, the bar is a line now and then in the log."""
    seconds_between_updates = 0.5 if os.isatty(2) else 30
    return tqdm(total=total_bytes, unit="B", unit_scale=True, delay=2, leave=False, mininterval=seconds_between_updates)
