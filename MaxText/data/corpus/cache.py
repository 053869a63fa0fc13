"""A corpus tokenized once, into files that are mapped into memory.

A cache's folder is named by a digest of all that decides its content. `tokens.bin` has the ids, `bounds.bin` the
int64 place of each document's first token and the end of the last, and `ledger.json` says how much of them is valid.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from MaxText import console
from MaxText.data.corpus.corpus import Corpus, Position
from MaxText.data.corpus.files import hashed_whole
from MaxText.data.corpus.tokenize import Encoder, encode_entries
from MaxText.data.order.packing import Shard
from MaxText.errors import Refusal

_FORMAT = 1
_COMMIT_TOKENS = 2**22  # An interrupted build loses no more than this.


class TokenCache:
    def __init__(self, root: Path, corpus: Corpus, encoder: Encoder | None) -> None:
        self._corpus, self._encoder = corpus, encoder if corpus.is_text else None
        vocab_size = self._encoder.tokenizer.vocab_size if self._encoder else corpus.vocab_size
        self._dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
        self._inputs = describe_corpus(corpus) | (self._encoder.describe(corpus) if self._encoder else {})
        self.folder = (
            root / f"v{_FORMAT}-{xxhash.xxh3_128_hexdigest(json.dumps(self._inputs, sort_keys=True).encode())}"
        )
        self._tokens, self._bounds = self.folder / "tokens.bin", self.folder / "bounds.bin"

    def is_complete(self) -> bool:
        return self._ledger()["complete"]

    def open(self, workers: int, rebuild: bool = False) -> Shard:
        """Builds what is missing first."""
        try:
            if self.is_complete() and not rebuild:  # Takes no lock, so a read-only cache serves.
                return self._map()
            with self._locked():
                for path in (self.folder / "ledger.json", self._tokens, self._bounds) if rebuild else ():
                    path.unlink(missing_ok=True)  # Another run's maps of the old files stay valid.
                if not self.is_complete():
                    self._build(workers)
                return self._map()
        except OSError as error:
            raise Refusal(
                f"The token cache {self.folder} cannot be written: {error.strerror}.\n"
                "Set token_cache_dir to a folder with room, or token_cache=false."
            ) from None

    def _map(self) -> Shard:
        ledger = self._ledger()
        if not ledger["tokens"]:
            raise self._corpus.empty()
        tokens = np.memmap(self._tokens, self._dtype, "r", shape=(ledger["tokens"],))
        bounds = np.memmap(self._bounds, "<i8", "r", shape=(ledger["documents"] + 1,))
        return Shard(np.asarray(tokens), np.asarray(bounds), str(self._tokens))

    def _ledger(self) -> dict[str, Any]:
        """That of an empty cache, unless the files hold all that the saved one counts."""
        with contextlib.suppress(OSError, ValueError):
            ledger = json.loads((self.folder / "ledger.json").read_text())
            sizes = ledger["tokens"] * self._dtype.itemsize, (ledger["documents"] + 1) * 8
            if self._tokens.stat().st_size >= sizes[0] and self._bounds.stat().st_size >= sizes[1]:
                return ledger
            console.warn_once(f"The token cache {self.folder} was cut short, and is not used as it is.")
        start = {"tokens": 0, "documents": 0, "position": Position(), "complete": False}
        return {"format": _FORMAT, "dtype": self._dtype.str, "inputs": self._inputs} | start

    def _build(self, workers: int) -> None:
        corpus, ledger = self._corpus, self._ledger()
        going_on = f", going on after {ledger['tokens']:,} tokens" if ledger["tokens"] else ""
        console.say(f"data: tokenizing {corpus.key} into {self.folder}{going_on}")
        with contextlib.ExitStack() as stack:
            tokens, bounds = (stack.enter_context(open(path, "ab")) for path in (self._tokens, self._bounds))
            tokens.truncate(ledger["tokens"] * self._dtype.itemsize)
            bounds.truncate((ledger["documents"] + 1) * 8 if ledger["documents"] else 0)
            bounds.write(b"" if ledger["documents"] else bytes(8))
            pool = stack.enter_context(ThreadPoolExecutor(workers, "tokenizer")) if workers > 1 else None
            # Off a terminal, the bar is a line now and then in the log.
            bar = stack.enter_context(
                tqdm(
                    total=corpus.size,
                    unit="B",
                    unit_scale=True,
                    delay=2,
                    leave=False,
                    mininterval=0.5 if os.isatty(2) else 30,
                )
            )

            def commit(documents: list[np.ndarray], **changes: Any) -> None:
                ends = ledger["tokens"] + np.cumsum([0, *map(len, documents)], dtype="<i8")
                tokens.write(np.concatenate([*documents, []], dtype=self._dtype, casting="unsafe").tobytes())
                bounds.write(ends[1:].tobytes())
                for file in (tokens, bounds):
                    file.flush()
                    os.fsync(file.fileno())
                ledger.update(changes, tokens=int(ends[-1]), documents=ledger["documents"] + len(documents))
                (draft := self.folder / "ledger.tmp").write_text(json.dumps(ledger))
                draft.replace(self.folder / "ledger.json")

            waiting, count, entries = [], 0, corpus.entries(Position(*ledger["position"]), 1, None)
            for record in encode_entries(corpus, entries, self._encoder, pool, workers):
                waiting += record.documents
                count += sum(map(len, record.documents))
                bar.update(int(record.progress * corpus.size) - bar.n)
                if count >= _COMMIT_TOKENS:
                    commit(waiting, position=record.after)
                    waiting, count = [], 0
            commit(waiting, complete=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Of the hosts and runs that share the folder, one builds and the others wait."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def describe_corpus(corpus: Corpus) -> dict[str, object]:
    """All that decides the corpus's entries. Where its digest rests on samples, the files' versions count too."""
    versions = [] if hashed_whole(corpus.files) else [file.version for file in corpus.files]
    holdout = corpus.holdout
    return {
        "content": corpus.digest,
        "versions": xxhash.xxh3_64_hexdigest(repr(versions).encode()),
        "formats": xxhash.xxh3_64_hexdigest(repr([file.format for file in corpus.files]).encode()),
        "column": corpus.columns.names[0],
        "ids_below": corpus.vocab_size,
        "holdout": holdout and [holdout.fraction, holdout.seed, holdout.held],
    }
