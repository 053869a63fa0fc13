"""MosaicML Streaming's MDS shards, and their index.json.

A shard is the number of its samples, each sample's offset in bytes and the end of the last (all uint32), a JSON
description of the columns, and the samples. A sample is the size of each column that has no fixed one (uint32), and
then the columns. A compressed shard is all of that, compressed as a whole.
"""

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import os
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from MaxText import console, storage
from MaxText.data.formats import decoding
from MaxText.data.formats.files import File, Listing
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Cursor, Part, Record, damaged, fold, too_large
from MaxText.data.formats.token_layout import PLAUSIBLE_IDS
from MaxText.errors import Refusal

_INDEX = "index.json"
_SHARD_NAME = re.compile(r".*\.mds(\.(br|bz2|gz|snappy|zstd))?")
# How an array of no fixed type names its own.
_ARRAY_DTYPES = {8: "u1", 9: "i1", 16: "<u2", 17: "<i2", 18: "<f2", 32: "<u4", 33: "<i4", 34: "<f4"}
_ARRAY_DTYPES |= {64: "<u8", 65: "<i8", 66: "<f8"}
_SAMPLED_RECORDS = 64
_SCALAR = re.compile(r"u?int\d*|float\d+|str_(int|float|decimal)")


class Shard(NamedTuple):
    """What the index tells about a shard. It is the file's `detail`."""

    samples: int
    raw_size: int
    compression: str  # Empty if the file has none.
    id_dtype: str = "auto"  # Of ids in a column of bytes.


class _Column(NamedTuple):
    """One column of a shard."""

    name: str
    encoding: str
    size: int | None  # In bytes, if it is fixed.


def is_mds(file: File) -> bool:
    if file.name == _INDEX:
        return bool(re.search(rb'"shards"\s*:', file.head(2**12)))
    return bool(_SHARD_NAME.fullmatch(file.name))


def shards(listing: Listing) -> list[File]:
    """Returns the shards in the order of their index: all if the index is listed, else those that are."""
    found: dict[str, File] = {}
    listed = [file for file in listing.files if is_mds(file)]
    # An index may merge those of the folders below it, so those come last, and only for shards that are new.
    for file in sorted(listed, key=lambda file: (file.name != _INDEX, file.path.count("/"))):
        if _raw_path(file.path) not in found:
            index = os.path.join(os.path.dirname(file.path), _INDEX)
            for shard in _indexed_shards(index, listing):
                found.setdefault(_raw_path(shard.path), shard)
        if file.name != _INDEX and _raw_path(file.path) not in found:
            console.warn_once(f"{file.path} is not read, since the {_INDEX} beside it does not list it.")
    return list(found.values())


def is_compressed(file: File) -> bool:
    return bool(file.detail.compression)


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    file = part.file
    count = file.detail.samples
    numbers = part.numbers(count, cursor)
    if not numbers:
        return
    with _opened(file) as stream:
        offsets, stored = _read_head(stream, file, numbers)
        names = columns.match([column.name for column in stored], file.path)
        stream.seek(offsets[0])
        for number, (start, stop) in zip(numbers, itertools.pairwise(offsets), strict=True):
            place = f"{file.path}, record {number + 1}"
            if stop - start > MAX_RECORD_BYTES:
                raise too_large(place)
            fields = _fields(stream.read(stop - start), stored, place)
            values = [_cell(*fields[name], columns, file, place) if name else None for name in names]
            yield Record(columns.cells(names, values), Cursor(0, number + 1), part.progress(count, number + 1))
        if numbers.stop == count and stream.read(1):  # Reading past the end also checks a compressor's checksum.
            raise damaged(file.path)


def _raw_path(path: str) -> str:
    return re.sub(r"(?<=\.mds)\.\w+$", "", path)


def _indexed_shards(index: str, listing: Listing) -> Iterator[File]:
    for copies in _read_index(index):
        if index not in listing and not any(copy.path in listing for copy in copies):
            continue
        copy = next((copy for copy in copies if listing.find(copy.path)), copies[0])
        file = listing.find(copy.path)
        if not file:
            raise Refusal(f"{copy.path} is in {index}, but is missing. Copy the whole folder.")
        if file.size != copy.size:
            raise Refusal(f"{file.path} has {file.size:,} bytes, but {index} says {copy.size:,}. Copy it again.")
        if not 0 <= copy.detail.samples < copy.detail.raw_size < 2**32:
            raise damaged(index)
        yield dataclasses.replace(file, format="mds", detail=copy.detail)


def _read_index(index: str) -> list[list[File]]:
    """Returns each shard's copies, as the index describes them."""
    try:
        entries = json.loads(storage.read_range(index))["shards"]
        others = {str(entry["format"]) for entry in entries} - {"mds"}
        copies = [_copies(entry, os.path.dirname(index)) for entry in entries]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise Refusal(f"{index} is missing, or is not the index of MDS shards. Copy the whole folder.") from None
    if others:
        kind = min(others)[:20]
        raise Refusal(f"{index} lists shards of the format {kind}, not mds. Name them with a glob: 'shard.*.{kind}'.")
    return copies


def _copies(entry: dict[str, Any], folder: str) -> list[File]:
    """The library unpacks a shard beside the compressed one, and may then delete that. So either may be there."""
    stored = {"": entry["raw_data"]}
    if entry["zip_data"]:
        stored = {entry["compression"].partition(":")[0]: entry["zip_data"]} | stored
    return [
        File(
            os.path.join(folder, data["basename"]),
            int(data["bytes"]),
            detail=Shard(int(entry["samples"]), int(entry["raw_data"]["bytes"]), compression),
        )
        for compression, data in stored.items()
    ]


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    shard: Shard = file.detail
    if shard.compression in ("br", "snappy"):  # Neither has a magic number that xopen could know it by.
        import pyarrow

        codec = "brotli" if shard.compression == "br" else "snappy"
        yield io.BytesIO(pyarrow.decompress(storage.read_range(file.path), shard.raw_size, codec, asbytes=True))
    elif shard.compression:
        with decoding.open_decompressed(file.path) as (stream, _):
            yield stream
    else:  # Its first bytes are a number, which may look like a compressor's magic.
        with storage.open_bytes(file.path) as stream:
            yield stream


def _read_head(stream: Any, file: File, numbers: range) -> tuple[list[int], list[_Column]]:
    """Returns the offsets around the wanted samples, and the columns. It only moves forward, as a decompressor must."""
    shard: Shard = file.detail
    table_end = 4 * (shard.samples + 2)
    try:
        count, first = struct.unpack("<II", stream.read(8))
        if count != shard.samples or not table_end < first <= min(shard.raw_size, table_end + MAX_RECORD_BYTES):
            raise damaged(file.path)
        stream.seek(4 * (max(numbers.start, 1) + 1))
        offsets = [first] if numbers.start == 0 else []
        offsets += np.frombuffer(stream.read(4 * (len(numbers) + 1 - len(offsets))), "<u4").tolist()
        stream.seek(table_end)
        config = json.loads(stream.read(first - table_end))
        described = zip(config["column_names"], config["column_encodings"], config["column_sizes"], strict=True)
        columns = [_Column(str(name), str(kind), None if size is None else int(size)) for name, kind, size in described]
    except (struct.error, ValueError, KeyError, TypeError):
        raise damaged(file.path) from None
    if offsets != sorted(offsets) or offsets[0] < first or offsets[-1] > shard.raw_size:
        raise damaged(file.path)
    return offsets, columns


def _fields(sample: bytes, columns: list[_Column], place: str) -> dict[str, tuple[_Column, bytes]]:
    """Returns each column of a sample with its bytes, by name."""
    start = 4 * sum(column.size is None for column in columns)
    if len(sample) < start:
        raise damaged(place)
    sizes = iter(struct.unpack_from(f"<{start // 4}I", sample))
    fields = {}
    for column in columns:
        stop = start + (next(sizes) if column.size is None else column.size)
        fields[column.name] = (column, sample[start:stop])
        start = stop
    if start != len(sample):
        raise damaged(place)
    return fields


def _cell(column: _Column, content: bytes, wanted: Columns, file: File, place: str) -> Any:
    kind, *options = column.encoding.split(":")
    try:
        if kind == "str":
            return content.decode()
        if kind == "json":
            return json.loads(content)
        if kind == "ndarray":
            return _array(content, options)
        if wanted.takes_all:
            return _any_other(kind, content)
    except (ValueError, KeyError, IndexError, TypeError):
        raise damaged(place) from None
    if kind == "bytes":
        return _bytes_cell(column, content, wanted, file, place)
    if _SCALAR.fullmatch(kind) and column.name in wanted.optional:  # Such as a class, under the name `labels`.
        return None
    raise Refusal(
        f"{file.path} has the column {column.name} as {column.encoding!s:.40}, but only str, bytes, json and ndarray "
        f"are read. Set {wanted.key} to another, or write it as one of those."
    )


def _any_other(kind: str, content: bytes) -> Any:
    """Returns a number as such, and any other kind of column as its bytes."""
    if _SCALAR.fullmatch(kind) and not kind.startswith("str_"):
        return np.frombuffer(content, "int64" if kind == "int" else kind)[0].item()
    return content


def _array(content: bytes, options: list[str]) -> np.ndarray:
    """The encoding's options fix the type and then the shape. What they leave open comes before the values."""
    start = 0 if options else 1
    dtype = options[0] if options else _ARRAY_DTYPES[content[0]]
    if len(options) > 1:
        shape = [int(size) for size in options[1].split(",")]
    else:
        dimensions, size_code = divmod(content[start], 4)
        sizes = np.frombuffer(content, f"<u{2**size_code}", dimensions, start + 1)
        shape = sizes.tolist()
        start += 1 + sizes.nbytes
    return np.frombuffer(content, dtype, offset=start).reshape(shape)


def _bytes_cell(column: _Column, content: bytes, wanted: Columns, file: File, place: str) -> bytes | np.ndarray:
    """Bytes are text, or the ids of an array that was written with `tobytes`, as LLM Foundry did."""
    if not wanted.hold_ids:
        if b"\0\0" in content:
            raise Refusal(f"{place} holds binary data. For token ids, set tokenize_train_data (or _eval_) to false.")
        return content
    name = file.detail.id_dtype
    if name == "auto":
        name = _apparent_dtype(file, wanted.names[0])
    if len(content) % np.dtype(name).itemsize:
        raise Refusal(
            f"{place} has {len(content)} bytes, which is no whole number of {name} ids. Set token_file_dtype."
        )
    return np.frombuffer(content, name)


@functools.lru_cache(256)
def _apparent_dtype(file: File, column: str) -> str:
    """Returns the widest type in which a shard's first ids are plausible. A narrower one would fit too."""
    numbers = range(min(file.detail.samples, _SAMPLED_RECORDS))
    with _opened(file) as stream:
        offsets, stored = _read_head(stream, file, numbers)
        stream.seek(offsets[0])
        samples = [_fields(stream.read(stop - start), stored, file.path) for start, stop in itertools.pairwise(offsets)]
    contents = [content for sample in samples for name, (_, content) in sample.items() if fold(name) == fold(column)]
    for name in ("int64", "uint32"):
        size = np.dtype(name).itemsize
        if not any(len(content) % size for content in contents):
            ids = np.frombuffer(b"".join(contents), name)
            if ids.min(initial=0) >= 0 and ids.max(initial=0) < PLAUSIBLE_IDS:
                return name
    return "uint16"
