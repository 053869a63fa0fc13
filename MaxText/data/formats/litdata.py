"""LitData's chunks of tokens, as its `TokensLoader` writes them, and their index.json.

A chunk is the number of its items, each item's offset in bytes and the end of the last (all uint32), then the tokens.
"""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterator

import numpy as np

from MaxText import storage
from MaxText.data.formats import decoding
from MaxText.data.formats.files import File, Listing, StoredArray, content_digest, write_once
from MaxText.data.formats.records import TokenShard, naming_faults
from MaxText.errors import Refusal

_INDEX = "index.json"
_TORCH_DTYPES = {11: "u1", 12: "i1", 13: "<i2", 14: "<i2", 15: "<i4", 16: "<i4", 17: "<i8", 18: "<i8", 20: "<u2"}
_NUMPY_DTYPES = {0: "i1", 1: "<i2", 2: "<i4", 3: "<i8", 4: "u1", 5: "<u2", 6: "<u4", 7: "<u8"}
_DTYPES = {  # By the index's data_format.
    **{f"no_header_tensor:{code}": dtype for code, dtype in _TORCH_DTYPES.items()},
    **{f"no_header_numpy:{code}": dtype for code, dtype in _NUMPY_DTYPES.items()},
}


def is_litdata(file: File) -> bool:
    if file.name == _INDEX:
        return bool(re.search(rb'"chunk(s|_bytes|_size)"\s*:', file.head(2**12)))
    return bool(re.fullmatch(r"chunk-\d+-\d+(\.zstd)?\.bin", file.name))


def chunks(listing: Listing) -> list[File]:
    """Returns the chunks in the order of their index: all if the index is listed, else those that are."""
    found = []
    for folder in dict.fromkeys(os.path.dirname(file.path) for file in listing.files if is_litdata(file)):
        index = os.path.join(folder, _INDEX)
        dtype, items_by_name = _read_index(index)
        for name, items in items_by_name.items():
            path = os.path.join(folder, name)
            if path not in listing and index not in listing:
                continue
            if not (file := listing.find(path)):
                raise Refusal(f"{path} is in {index}, but is missing. Copy the whole folder.")
            found.append(dataclasses.replace(file, format="litdata", detail=(dtype, items)))
    return found


def decompressed(file: File, folder: str) -> File:
    """Returns a chunk that has random access. A compressed one is written into `folder` for that, once."""
    if not file.path.endswith(".zstd.bin"):
        return file

    def blocks() -> Iterator[bytes]:
        with naming_faults(file.path), decoding.open_decompressed(file.path) as (stream, _):
            yield from iter(functools.partial(stream.read, 2**20), b"")

    unpacked = write_once(os.path.join(folder, f"{content_digest([file])}.bin"), blocks())
    # It has no version: its name tells its content, and another host may write it again.
    return dataclasses.replace(file, path=unpacked.path, size=unpacked.size, version="")


def open_tokens(file: File) -> TokenShard:
    dtype_name, items = file.detail
    dtype = np.dtype(dtype_name)
    header_size = 4 * (items + 2)
    mismatch = Refusal(f"{file.path} is cut short, or does not match {_INDEX}. Copy the folder again.")
    if items < 0 or header_size > file.size:
        raise mismatch
    header = np.frombuffer(file.head(header_size), "<u4").astype(np.int64)
    offsets = header[1:]
    spans_the_file = offsets[0] == header_size and offsets[-1] == file.size
    if header[0] != items or not spans_the_file or (np.diff(offsets) < 0).any():
        raise mismatch
    bounds = (offsets - header_size) // dtype.itemsize
    return TokenShard(StoredArray(file, dtype, header_size, int(bounds[-1])), bounds, name=file.path)


def _read_index(path: str) -> tuple[str, dict[str, int]]:
    """Returns the type of the tokens, and each chunk's number of items by its name."""
    try:
        index = json.loads(storage.read_range(path))
        config = index["config"]
        items_by_name = {str(entry["filename"]): int(entry["chunk_size"]) for entry in index["chunks"]}
        dtype = _DTYPES.get(config["data_format"][0])
    except (OSError, ValueError, LookupError, TypeError):
        raise Refusal(f"{path} is missing, or is not LitData's index. Copy the whole folder.") from None
    if config.get("item_loader") != "TokensLoader" or config.get("encryption") or not dtype:
        raise Refusal(
            f"{path} has item_loader={config.get('item_loader')} and data_format={config['data_format']}. "
            "Only integer tokens are read, unencrypted: write them with item_loader=TokensLoader()."
        )
    return dtype, items_by_name
