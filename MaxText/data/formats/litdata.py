"""LitData's chunks of tokens, as its `TokensLoader` writes them, and their index.json.

A chunk is the number of its items, each item's offset in bytes and the end of the last (all uint32), then the tokens.
"""

import dataclasses
import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from MaxText import storage
from MaxText.data.corpus.files import File, StoredArray, content_digest
from MaxText.data.formats import decoding
from MaxText.data.order.packing import TokenShard
from MaxText.errors import Refusal

_INDEX = "index.json"
_TORCH_DTYPES = {11: "u1", 12: "i1", 13: "<i2", 14: "<i2", 15: "<i4", 16: "<i4", 17: "<i8", 18: "<i8", 20: "<u2"}
_NUMPY_DTYPES = {0: "i1", 1: "<i2", 2: "<i4", 3: "<i8", 4: "u1", 5: "<u2", 6: "<u4", 7: "<u8"}
_DTYPES = {  # By the index's data_format.
    **{f"no_header_tensor:{code}": dtype for code, dtype in _TORCH_DTYPES.items()},
    **{f"no_header_numpy:{code}": dtype for code, dtype in _NUMPY_DTYPES.items()},
}


def is_litdata(file: File) -> bool:
    name = os.path.basename(file.path)
    if name == _INDEX:
        return b'"chunk' in storage.read_range(file.path, 0, min(file.size, 4096))
    return bool(re.fullmatch(r"chunk-\d+-\d+(\.zstd)?\.bin", name))


def chunks(files: Sequence[File]) -> list[File]:
    """Returns the chunks in the order of their index: all if the index is among `files`, else those that are."""
    named = {file.path: file for file in files}
    found = []
    for folder in dict.fromkeys(os.path.dirname(file.path) for file in files if is_litdata(file)):
        index = os.path.join(folder, _INDEX)
        dtype, entries = _read_index(index)
        for entry in entries:
            path = os.path.join(folder, entry["filename"])
            if path not in named and index not in named:
                continue
            if path not in named and not storage.is_file(path):
                raise Refusal(f"{path} is in {index}, but is missing. Copy the whole folder.")
            file = named.get(path) or File.at(path)
            found.append(dataclasses.replace(file, format="litdata", detail=(dtype, entry["chunk_size"])))
    return found


def decompressed(file: File, folder: str) -> File:
    """Returns a chunk that has random access. A compressed one is written into `folder` for that, once."""
    if not file.path.endswith(".zstd.bin"):
        return file
    path = os.path.join(folder, f"{content_digest([file])}.bin")
    if not os.path.exists(path):
        os.makedirs(folder, exist_ok=True)
        with (
            decoding.open_decompressed(file.path) as (stream, _),
            tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft,
        ):
            shutil.copyfileobj(stream, draft)
        os.replace(draft.name, path)
    return dataclasses.replace(file, path=path, size=os.path.getsize(path))


def open_tokens(file: File) -> TokenShard:
    dtype_name, items = file.detail
    dtype = np.dtype(dtype_name)
    header_size = 4 * (items + 2)
    header = np.frombuffer(storage.read_range(file.path, 0, header_size).ljust(header_size), "<u4").astype(np.int64)
    offsets = header[1:]
    spans_the_file = offsets[0] == header_size and offsets[-1] == file.size
    if header[0] != items or not spans_the_file or (np.diff(offsets) < 0).any():
        raise Refusal(f"{file.path} is cut short, or does not match {_INDEX}. Copy the folder again.")
    bounds = (offsets - header_size) // dtype.itemsize
    return TokenShard(StoredArray(file, dtype, header_size, int(bounds[-1])), bounds, name=file.path)


def _read_index(path: str) -> tuple[str, list[dict[str, Any]]]:
    """Returns the type of the tokens, and an entry for each chunk."""
    try:
        index = json.loads(storage.read_range(path))
        config = index["config"]
        entries = index["chunks"]
        dtype = _DTYPES.get(config["data_format"][0])
    except (OSError, ValueError, KeyError, TypeError):
        raise Refusal(f"{path} is missing, or is not LitData's index. Copy the whole folder.") from None
    if config.get("item_loader") != "TokensLoader" or config.get("encryption") or not dtype:
        raise Refusal(
            f"{path} has item_loader={config.get('item_loader')} and data_format={config['data_format']}. "
            "Only integer tokens are read, unencrypted: write them with item_loader=TokensLoader()."
        )
    return dtype, entries
