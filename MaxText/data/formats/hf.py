"""A data set that Hugging Face's `datasets` library streams."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import xxhash

from MaxText.data.formats.files import File, content_digest, is_hashed_whole
from MaxText.data.formats.records import Columns, Cursor, Part, Record, read_items
from MaxText.errors import Refusal

_NOMINAL_SIZE = 2**30  # `datasets` does not tell the size of a shard.


def find(
    path: str, folder: str, files: str, split: str, token: str, name: str = "", revision: str = ""
) -> tuple[list[File], str]:
    """Returns a file for each shard of the stream, and a digest of what the stream reads."""
    try:
        import datasets
    except ImportError:
        raise Refusal("dataset_type=hf needs the datasets library. Run: pip install 'maxloom[hf]'") from None
    if not path:
        raise Refusal("dataset_type=hf needs hf_path: the name of a data set, or a loader such as parquet or json.")
    patterns = [pattern.strip() for pattern in files.split(",")] if files else None
    try:
        builder = datasets.load_dataset_builder(
            path,
            name=name or None,
            data_dir=folder or None,
            data_files=patterns,
            revision=revision or None,
            token=token or None,
        )
        stream = builder.as_streaming_dataset(split)
        origins = [str(origin) for origin in (builder.config.data_files or {}).get(split, ())]
    except Exception as error:  # The library raises many kinds, and so do those below it.
        raise Refusal(f"hf_path={path} cannot be opened: {_cause(error, token)}\nCheck the hf_ keys.") from None

    if origins and all(map(os.path.isfile, origins)):
        local = [File.at(origin) for origin in origins]
        digest = content_digest(local)
        version = "" if is_hashed_whole(local) else repr(local)
    else:  # The addresses of files on the hub name their revision.
        digest = xxhash.xxh3_128_hexdigest(repr(origins or [path, folder, split]).encode())
        version = ""
    shards = []
    for index in range(stream.num_shards):
        place = origins[index] if len(origins) == stream.num_shards else f"shard {index} of {[*origins, path][0]}"
        shards.append(File(place, _NOMINAL_SIZE, "hf", version, functools.partial(_rows, stream, index, token)))
    return shards, digest


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    """Yields a shard's rows. A position is a count of them, so it does not depend on the library's own state."""
    return read_items(part.file.detail, part, columns, cursor)


def _rows(stream: Any, index: int, token: str, name: str) -> Iterator[dict[str, Any]]:
    try:
        yield from stream.shard(stream.num_shards, index)
    except Exception as error:
        raise Refusal(f"{name} cannot be read: {_cause(error, token)}\nMend the file, or try again.") from None


def _cause(error: Exception, token: str) -> str:
    """Returns an error as one line, without the access token."""
    text = f"{type(error).__name__}: {error}"
    if token:
        text = text.replace(token, "...")
    return " ".join(text.split())[:400]
