"""A corpus tokenized once, into files that are mapped into memory. docs/data.md describes them."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from MaxText import console
from MaxText.data.corpus.corpus import Corpus, Position
from MaxText.data.corpus.documents import Document, joined_loss_mask
from MaxText.data.corpus.files import is_hashed_whole
from MaxText.data.corpus.tokenize import Encoder, tokenize_entries
from MaxText.data.order.packing import TokenShard
from MaxText.errors import Refusal

_PLAIN_FORMAT = 1
_MASKED_FORMAT = 2  # Has a loss mask as well.
_BOUND = np.dtype("<i8")
_COMMIT_TOKENS = 2**22  # An interrupted build loses no more than this.
_PART_TOKENS = 2**20

Ledger = dict[str, Any]  # The content of ledger.json, which says how much of the other files is valid.


class TokenCache:
    """The cache of one corpus. Its folder is named by a digest of all that decides its content."""

    def __init__(self, root: Path, corpus: Corpus, encoder: Encoder | None) -> None:
        self._corpus = corpus
        self._encoder = encoder if corpus.is_text else None
        vocab_size = self._encoder.tokenizer.vocab_size if self._encoder else corpus.vocab_size
        self._dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
        self._inputs = describe_corpus(corpus) | (self._encoder.describe(corpus) if self._encoder else {})
        # A cache of format 1 may have been made without regard to the mask columns, so those get another name.
        self._format = _MASKED_FORMAT if corpus.has_mask_columns else _PLAIN_FORMAT
        digest = xxhash.xxh3_128_hexdigest(json.dumps(self._inputs, sort_keys=True).encode())
        self.folder = root / f"v{self._format}-{digest}"
        self._ledger_file = self.folder / "ledger.json"
        self._tokens_file = self.folder / "tokens.bin"
        self._bounds_file = self.folder / "bounds.bin"
        self._mask_file = self.folder / "loss_mask.bin"

    def is_complete(self) -> bool:
        return self._ledger()["complete"]

    def open(self, workers: int, rebuild: bool = False) -> TokenShard:
        """Returns the corpus's tokens, after building what is missing."""
        try:
            if self.is_complete() and not rebuild:  # This takes no lock, so a read-only cache serves.
                return self._map()
            with self._locked():
                if rebuild:
                    for path in (self._ledger_file, self._tokens_file, self._bounds_file, self._mask_file):
                        path.unlink(missing_ok=True)  # Another run's maps of the old files stay valid.
                if not self.is_complete():
                    self._build(workers)
                return self._map()
        except OSError as error:
            raise Refusal(
                f"The token cache {self.folder} cannot be written: {error.strerror}.\n"
                "Set token_cache_dir to a folder with room, or token_cache=false."
            ) from None

    def _map(self) -> TokenShard:
        ledger = self._ledger()
        if not ledger["tokens"]:
            raise self._corpus.empty()
        is_masked = ledger["format"] == _MASKED_FORMAT
        return TokenShard(
            tokens=_mapped(self._tokens_file, self._dtype, ledger["tokens"]),
            bounds=_mapped(self._bounds_file, _BOUND, ledger["documents"] + 1),
            loss_mask=_mapped(self._mask_file, np.dtype(bool), ledger["tokens"]) if is_masked else None,
            name=str(self._tokens_file),
        )

    def _ledger(self) -> Ledger:
        """Returns the saved ledger if the files hold all that it counts, and else that of an empty cache."""
        with contextlib.suppress(OSError, ValueError):
            ledger = json.loads(self._ledger_file.read_text())
            if all(path.stat().st_size >= size for path, size in self._valid_bytes(ledger).items()):
                return ledger
            console.warn_once(f"The token cache {self.folder} was cut short, and is not used as it is.")
        return {
            "format": self._format,
            "dtype": self._dtype.str,
            "inputs": self._inputs,
            "tokens": 0,
            "documents": 0,
            "position": Position(),
            "complete": False,
        }

    def _valid_bytes(self, ledger: Ledger) -> dict[Path, int]:
        sizes = {
            self._tokens_file: ledger["tokens"] * self._dtype.itemsize,
            self._bounds_file: (ledger["documents"] + 1) * _BOUND.itemsize,
        }
        if ledger["format"] == _MASKED_FORMAT:
            sizes[self._mask_file] = ledger["tokens"]
        return sizes

    def _build(self, workers: int) -> None:
        corpus = self._corpus
        ledger = self._ledger()
        going_on = f", going on after {ledger['tokens']:,} tokens" if ledger["tokens"] else ""
        console.say(f"data: tokenizing {corpus.key} into {self.folder}{going_on}")
        # This drops what an interrupted build left uncommitted. In an empty cache, it makes the first bound: a 0.
        for path, size in self._valid_bytes(ledger).items():
            with open(path, "ab") as file:
                file.truncate(size)

        entries = corpus.entries(Position(*ledger["position"]), epochs=1, seed=None)
        pending: list[Document] = []
        pending_tokens = 0
        with _progress_bar(corpus.size) as bar:
            for entry in tokenize_entries(corpus, entries, self._encoder, workers):
                pending += entry.documents
                pending_tokens += sum(len(document.tokens) for document in entry.documents)
                bar.update(int(entry.progress * corpus.size) - bar.n)
                if pending_tokens >= _COMMIT_TOKENS:
                    ledger = self._commit(pending, ledger | {"position": entry.after})
                    pending = []
                    pending_tokens = 0
        self._commit(pending, ledger | {"complete": True})

    def _commit(self, documents: Sequence[Document], ledger: Ledger) -> Ledger:
        """Appends the documents to the files, and only then saves a ledger that counts them. Returns that ledger."""
        if ledger["format"] == _PLAIN_FORMAT and any(document.loss_mask is not None for document in documents):
            ledger = ledger | {"format": _MASKED_FORMAT}
            self._start_mask(ledger["tokens"])
        ids = [document.tokens for document in documents]
        sizes = [len(each) for each in ids]
        _append(self._tokens_file, (part.astype(self._dtype) for each in ids for part in _in_parts(each)))
        _append(self._bounds_file, [ledger["tokens"] + np.cumsum(sizes, dtype=_BOUND)])
        if ledger["format"] == _MASKED_FORMAT:
            _append(self._mask_file, [joined_loss_mask(documents)])

        ledger = ledger | {"tokens": ledger["tokens"] + sum(sizes), "documents": ledger["documents"] + len(documents)}
        draft = self.folder / "ledger.tmp"
        draft.write_text(json.dumps(ledger))
        draft.replace(self._ledger_file)
        return ledger

    def _start_mask(self, tokens: int) -> None:
        """Writes the mask of the tokens that came before the first masked document: they all have a loss."""
        with open(self._mask_file, "wb") as file:
            for start in range(0, tokens, _COMMIT_TOKENS):
                file.write(np.ones(min(_COMMIT_TOKENS, tokens - start), bool).tobytes())

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Of the hosts and runs that share the folder, one builds and the others wait."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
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
    return described


def _mapped(path: Path, dtype: np.dtype, count: int) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r", shape=(count,)))


def _in_parts(ids: Any) -> Iterator[np.ndarray]:
    """Yields a document's ids, which need not be in memory."""
    for start in range(0, len(ids), _PART_TOKENS):
        yield ids[start : start + _PART_TOKENS]


def _append(path: Path, arrays: Iterable[np.ndarray]) -> None:
    with open(path, "ab", buffering=2**20) as file:
        file.writelines(values.tobytes() for values in arrays)
        file.flush()
        os.fsync(file.fileno())


def _progress_bar(total_bytes: int) -> tqdm:
    """Off a terminal, the bar is a line now and then in the log."""
    seconds_between_updates = 0.5 if os.isatty(2) else 30
    return tqdm(total=total_bytes, unit="B", unit_scale=True, delay=2, leave=False, mininterval=seconds_between_updates)
