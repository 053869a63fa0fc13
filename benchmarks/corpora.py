"""The corpus of `loader.py`, in each format."""

import glob
import gzip
import itertools
import json
import sysconfig
from pathlib import Path

import numpy as np

from MaxText.tokenizer import Tokenizer
from tests.data import writers

DOCUMENT_CHARS = 2000
DISTINCT_DOCUMENTS = 500  # So many are tokenized, and then repeated.
SHARD_DOCUMENTS = 2000  # Of an MDS shard.


def texts(size: int) -> list[str]:
    files = sorted(glob.glob(f"{sysconfig.get_path('stdlib')}/*.py"))
    text = "".join(Path(file).read_text(encoding="utf-8") for file in files)
    starts = itertools.cycle(range(0, len(text), DOCUMENT_CHARS))
    return [text[start : start + DOCUMENT_CHARS] for start in itertools.islice(starts, size // DOCUMENT_CHARS)]


def ids(size: int, tokenizer: Tokenizer) -> list[np.ndarray]:
    """Returns documents that end in EOS, and have about `size` bytes as uint16."""
    encoded = [np.append(own, tokenizer.eos_id) for own in tokenizer.encode(texts(DISTINCT_DOCUMENTS * DOCUMENT_CHARS))]
    count = size * len(encoded) // (2 * sum(map(len, encoded)))
    return list(itertools.islice(itertools.cycle(encoded), count))


def write_jsonl(path: Path, documents: list[str]) -> None:
    content = "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def write_parquet(folder: Path, documents: list[str]) -> None:
    import pyarrow.parquet

    table = pyarrow.table({"text": documents})
    pyarrow.parquet.write_table(table, folder / "a.parquet", row_group_size=len(documents), use_dictionary=False)


def write_mds(folder: Path, documents: list[str], compression: str | None = None) -> None:
    cells = [text.encode() for text in documents]
    shards = [cells[start : start + SHARD_DOCUMENTS] for start in range(0, len(cells), SHARD_DOCUMENTS)]
    writers.mds(folder, shards, compression=compression)


def write_webdataset(folder: Path, documents: list[str]) -> None:
    writers.tar(folder / "a.tar", [(f"{number}.txt", text.encode()) for number, text in enumerate(documents)])


# Each takes a folder and the documents.
OF_IDS = {
    "nanogpt": lambda folder, documents: (folder / "a.bin").write_bytes(writers.flat(documents)),
    "llmc": lambda folder, documents: writers.llmc(folder / "a.bin", np.concatenate(documents)),
    "npy": lambda folder, documents: np.save(folder / "a.npy", np.concatenate(documents).astype("<u2")),
    "dolma": lambda folder, documents: writers.dolma(folder / "a.npy", documents, "<u2"),
    "datatrove": lambda folder, documents: writers.datatrove(folder / "a.ds", documents),
}
WITH_SEPARATOR = ("nanogpt", "llmc", "npy")
OF_TEXT = {
    "text": lambda folder, documents: (folder / "a.txt").write_text("".join(documents), encoding="utf-8"),
    "gzip": lambda folder, documents: write_jsonl(folder / "a.jsonl.gz", documents),
    "array": lambda folder, documents: (folder / "a.json").write_text(json.dumps([{"text": x} for x in documents])),
    "parquet": write_parquet,
    "arrow": lambda folder, documents: writers.arrow(folder / "a.arrow", {"text": documents}, batch_rows=1000),
    "mds": write_mds,
    "mds-zstd": lambda folder, documents: write_mds(folder, documents, "zstd"),
    "webdataset": write_webdataset,
}
