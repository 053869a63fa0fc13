"""Reads records of any format, and turns their cells into text or ids."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from MaxText.data.corpus.files import File
from MaxText.data.formats import catalogs, decoding, delimited, examples, parquet, text, token_files
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Mark, Part, Record, too_large
from MaxText.errors import Refusal

_READERS = {
    "text": text.read_text,
    "jsonl": text.read_json,
    "csv": delimited.read_csv,
    "parquet": parquet.read_parquet,
    "tfrecord": examples.read_tfrecord,
    "arrayrecord": examples.read_arrayrecord,
    "megatron": token_files.read_tokens,
    "litdata": token_files.read_tokens,
    "hf": catalogs.read_hf,
}


def read_part(part: Part, columns: Columns, mark: Mark) -> Iterator[Record]:
    faults = OSError, EOFError, UnicodeError, zlib.error  # Named now: an open reader may outlive the modules.
    try:
        yield from _READERS[part.file.format](part, columns, mark)
    except faults as error:
        raise Refusal(f"{part.file.path} cannot be read: {error}. Copy it again, or leave it out.") from None


def read_columns(files: Sequence[File], names: Sequence[str], key: str) -> Iterator[tuple[str, list[Any]]]:
    """Every record in file order: where it is, and its cells in the named columns. `key` is what names them."""
    for file in files:
        records = read_part(Part(file, 0, file.size), Columns(tuple(names), key), Mark()) if file.size else ()
        for number, record in enumerate(records, 1):
            yield f"{file.path}, record {number}", record.cells


def has_random_access(file: File) -> bool:
    """Whether many small parts cost no more to read than one large one."""
    return file.format == "megatron" or (file.format == "jsonl" and text.has_plain_name(file))


def is_read_from_start(file: File) -> bool:
    """Whether each stream that shares the file must read all of it."""
    return file.format in ("csv", "tfrecord", "hf") or (file.format == "jsonl" and not text.has_plain_name(file))


def place(file: File, after: Mark) -> str:
    if file.format in ("jsonl", "csv") and after.offset:
        return decoding.place(file.path, after.offset)
    return file.path if file.format == "text" else f"{file.path}, record {after.number}"


def as_text(cell: Any) -> str:
    """A list of texts is joined by line breaks. A refusal's message is to follow the record's place."""
    if isinstance(cell, list):
        cell = "\n".join(as_text(item) for item in cell if item is not None)
    elif isinstance(cell, bytes):
        try:
            cell = cell.decode()
        except UnicodeDecodeError:
            raise Refusal(" is not UTF-8 text. Mend or remove it.") from None
    elif cell is None or cell != cell:  # Data frames write an empty cell as NaN.
        return ""
    if not isinstance(cell, str):
        raise Refusal(f" holds {cell!r:.40}, not text. For token ids, set tokenize_train_data (or _eval_) to false.")
    if len(cell) > MAX_RECORD_BYTES:
        raise too_large("")
    return cell


def as_ids(cell: Any) -> np.ndarray:
    """Of a list of integers, or of one written out as in a CSV cell."""
    try:
        if isinstance(cell, str):
            ids = np.asarray([int(word) for word in cell.strip("[] \n").replace(",", " ").split()])
        else:
            ids = np.asarray([] if cell is None else cell)
        if ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size):
            return ids.astype(np.int64)
    except ValueError:
        pass
    raise Refusal(f" holds {cell!r:.40}, not token ids. For text, set tokenize_train_data (or _eval_) to true.")
