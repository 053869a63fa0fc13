"""WebDataset: a tar file in which neighbouring members of one name, up to its first dot, are a record.

A member's extension is a column, and so is each field of a .json member. The column `text` is the .txt member, if
there is one.
"""

import gzip
import io
import json
import posixpath
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from MaxText import console
from MaxText.data.formats import decoding
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Cursor, Part, Record, damaged, fold, too_large
from MaxText.errors import Refusal

_Members = dict[str, bytes | None]  # By extension. The content is None if no column needs it.


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    file = part.file
    wanted = {"json", "txt", *map(fold, columns.names), *columns.optional}
    total = decoding.unpacked_size(file)
    number = cursor.number

    def is_needed(extension: str) -> bool:
        return part.takes(number) and (columns.takes_all or _column(extension) in wanted)

    with decoding.open_decompressed(file.path) as (stream, _):
        stream.seek(cursor.offset)
        for key, members, end in _samples(stream, file.path, is_needed):
            if part.takes(number):
                cells = _cells(members, columns, f"{file.path}, record {key}")
                yield Record(cells, Cursor(end, number + 1), part.progress_at(end, total))
            number += 1


def _samples(stream: Any, path: str, is_needed: Callable[[str], bool]) -> Iterator[tuple[str, _Members, int]]:
    """Yields each record's key, its members, and the offset after it."""
    key = ""
    members: _Members = {}
    end = 0
    for info, content, after in _files(stream, path):
        folder, name = posixpath.split(info.name)
        stem, _, extension = name.partition(".")
        if not stem or not extension or info.name.startswith("__"):  # As the library does, for metadata.
            console.warn_once(f"{path}: members that are hidden, or have no extension, are not read.")
            continue
        if members and posixpath.join(folder, stem) != key:
            yield key, members, end
            members = {}
        key = posixpath.join(folder, stem)
        extension = extension.lower()
        if extension in members:
            raise Refusal(f"{path} has {info.name} twice in a row. Give each record a key of its own.")
        if is_needed(extension) and info.size > MAX_RECORD_BYTES:
            raise too_large(f"{path}, member {info.name}")
        members[extension] = content.read() if is_needed(extension) else None
        end = after
    if members:
        yield key, members, end


def _files(stream: Any, path: str) -> Iterator[tuple[tarfile.TarInfo, Any, int]]:
    """Yields each regular member from the stream's position on, a reader of it, and the offset after it."""
    is_closed = False

    class CheckedInfo(tarfile.TarInfo):
        """`tarfile` takes a damaged or missing header for the end of the archive, without a word."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal is_closed
            try:
                info = super().fromtarfile(archive)
            except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
                is_closed = True  # By a block of zeros. Another archive may follow, where files were joined.
                raise
            except tarfile.HeaderError as error:
                if is_closed and isinstance(error, tarfile.EmptyHeaderError):  # type: ignore[attr-defined]
                    raise
                raise damaged(path) from None
            is_closed = False
            return info

    try:
        with tarfile.TarFile(fileobj=stream, tarinfo=CheckedInfo, ignore_zeros=True) as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                if info.isfile():
                    yield info, archive.extractfile(info), archive.offset
                elif not info.isdir():
                    raise Refusal(f"{path} has {info.name} as a link or a device. Pack the file itself (tar -h).")
    except tarfile.TarError:
        raise damaged(path) from None


def _column(extension: str) -> str:
    """Returns the column of a member. A key with dots in it, as in v1.2.txt, leaves the rest of them here."""
    column = extension.removesuffix(".gz")
    return "txt" if column == "text" or column.endswith(".txt") else column


def _cells(members: _Members, columns: Columns, place: str) -> list[Any]:
    row: dict[str, Any] = {}
    for extension, content in members.items():
        column = _column(extension)
        if column in row:
            raise Refusal(f"{place} has several members of the kind {column}. Keep dots out of the records' keys.")
        row[column] = None if content is None else _value(extension, content, place)
    if isinstance(row.get("json"), dict):
        row = row.pop("json") | row
    if "txt" in row:
        row["text"] = row.pop("txt") if columns.takes_all else row["txt"]
    if row.keys() & {"jsonl", "csv", "parquet"}:
        columns = columns._replace(other_fix=", or unpack the archive if its members are files of many records")
    return columns.cells_of(row, lambda: place)


def _value(extension: str, content: bytes, place: str) -> Any:
    kind = extension.removesuffix(".gz").rpartition(".")[2]
    try:
        if extension.endswith(".gz"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_RECORD_BYTES + 1)
            if len(content) > MAX_RECORD_BYTES:
                raise too_large(place)
        if kind == "json":
            return json.loads(content, strict=False)
        if kind == "npy":
            return np.load(io.BytesIO(content), allow_pickle=False)
        return content.decode("utf-8-sig")
    except Refusal:
        raise
    except (ValueError, OSError, EOFError):
        expected = {"json": "JSON", "npy": "a NumPy array"}.get(kind, "UTF-8 text")
        raise Refusal(f"{place} has a .{extension} member that is not {expected}. Mend or remove it.") from None
