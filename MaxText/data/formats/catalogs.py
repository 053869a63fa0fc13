"""Data sets that are named rather than listed: those that TFDS prepared, and those of the `datasets` library."""

import functools
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import xxhash

from MaxText.data.corpus.files import File, content_digest, describe_file, hashed_whole
from MaxText.data.corpus.listing import find_files
from MaxText.data.formats.records import Columns, Mark, Part, Record
from MaxText.data.formats.text import cells_of
from MaxText.errors import Refusal

_SHARD = re.compile(r"(?P<folder>.*)/[^/-]+-(?P<split>[^/]+)\.(?P<format>tfrecord|array_record)-\d+-of-(?P<count>\d+)")
_NOMINAL_SIZE = 2**30  # `datasets` does not tell the size of a shard.


def tfds_files(root: str, name: str, split: str, key: str) -> list[File]:
    """`name` is as c4/en:3.0.1. Without a version, or with * in it, the newest that matches is read."""
    if not root:
        raise Refusal(f"dataset_type=tfds needs dataset_path, the folder that holds {name}.")
    title, _, version = name.partition(":")
    pattern = f"{root.rstrip('/')}/{title}/{version or '*'}/*-of-*"
    shards = [(file, found) for file in find_files(pattern, key) if (found := _SHARD.fullmatch(file.path))]
    if not shards:
        raise Refusal(f"{key}: {pattern} matches no TFRecord or ArrayRecord shard. Prepare it in one of those formats.")
    folder = max((found["folder"] for _, found in shards), key=lambda path: [*map(int, re.findall(r"\d+", path))])
    shards = [(file, found) for file, found in shards if found["folder"] == folder]
    if not (wanted := [(file, found) for file, found in shards if found["split"] == split]):
        splits = ", ".join(sorted({found["split"] for _, found in shards}))
        raise Refusal(f"{folder} has no split {split}. Its splits: {splits}. Set eval_split to one, without a slice.")
    files = [file for file, found in wanted if found["format"] == wanted[0][1]["format"]]
    if len(files) != int(wanted[0][1]["count"]):
        raise Refusal(
            f"{folder} has {len(files)} of the {int(wanted[0][1]['count'])} shards of {split}. Copy the rest."
        )
    return files


def hf_files(path: str, folder: str, files: str, split: str, token: str) -> tuple[list[File], str]:
    """A file for each shard of the stream, and a digest of what it reads."""
    try:
        import datasets
    except ImportError:
        raise Refusal("dataset_type=hf needs the datasets library. Run: pip install 'maxloom[hf]'") from None
    if not path:
        raise Refusal("dataset_type=hf needs hf_path: the name of a data set, or a loader such as parquet or json.")
    patterns = [pattern.strip() for pattern in files.split(",")] if files else None
    try:
        builder = datasets.load_dataset_builder(path, data_dir=folder or None, data_files=patterns, token=token or None)
        stream = builder.as_streaming_dataset(split)
        origins = [str(origin) for origin in (builder.config.data_files or {}).get(split, ())]
    except Exception as error:  # The library raises many kinds, and so do those below it.
        raise Refusal(f"hf_path={path} cannot be opened: {_without(token, error)}\nCheck the hf_ keys.") from None
    if origins and all(map(os.path.isfile, origins)):
        local = [describe_file(origin) for origin in origins]
        digest, version = content_digest(local), "" if hashed_whole(local) else repr(local)
    else:  # The addresses of files on the hub name their revision.
        digest, version = xxhash.xxh3_128_hexdigest(repr(origins or [path, folder, split]).encode()), ""
    count = stream.num_shards
    names = origins if len(origins) == count else [f"shard {index} of {path}" for index in range(count)]
    openers = (functools.partial(_hf_rows, stream, index, token) for index in range(count))
    return [File(name, _NOMINAL_SIZE, "hf", version, rows) for name, rows in zip(names, openers, strict=True)], digest


def read_hf(part: Part, columns: Columns, mark: Mark) -> Iterator[Record]:
    """A position is a count of records, so it does not depend on the library's own notion of state."""
    path = part.file.path
    for number, row in enumerate(itertools.islice(part.file.detail(path), mark.number, None), mark.number + 1):
        if part.takes(number - 1):
            yield Record(
                cells_of(row, columns, functools.partial("{}, record {}".format, path, number)), Mark(0, number)
            )


def _hf_rows(stream: Any, index: int, token: str, name: str) -> Iterator[dict[str, Any]]:
    try:
        yield from stream.shard(stream.num_shards, index)
    except Exception as error:
        raise Refusal(f"{name} cannot be read: {_without(token, error)}\nMend the file, or try again.") from None


def _without(token: str, error: Exception) -> str:
    text = f"{type(error).__name__}: {error}"
    return " ".join((text.replace(token, "...") if token else text).split())[:400]
