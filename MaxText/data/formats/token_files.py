"""Files that already hold token ids with an index: Megatron's .bin and .idx, and LitData's chunks."""

import dataclasses
import json
import os
import re
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np

from MaxText.data.corpus.files import File, StoredArray, content_digest, describe_file, is_file, read_range
from MaxText.data.formats import decoding
from MaxText.data.formats.records import Columns, Mark, Part, Record
from MaxText.data.order.packing import Shard
from MaxText.errors import Refusal

FORMATS = ("megatron", "litdata")
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LITDATA_TYPES = {
    "no_header_tensor": {
        11: "u1",
        12: "i1",
        13: "<i2",
        14: "<i2",
        15: "<i4",
        16: "<i4",
        17: "<i8",
        18: "<i8",
        20: "<u2",
    },
    "no_header_numpy": dict(enumerate(["i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4", "<u8"])),
}


def open_shard(file: File) -> Shard:
    return _open_megatron(file) if file.format == "megatron" else _open_litdata(file)


def read_tokens(part: Part, columns: Columns, mark: Mark) -> Iterator[Record]:
    """Each document with the place of its first token, for a mixture that is streamed."""
    shard = open_shard(part.file)
    total = len(shard.bounds) - 1
    for number in part.rows(total, mark):
        start, stop = shard.bounds[number : number + 2].tolist()
        yield Record([shard.tokens[start:stop], None], Mark(start, number + 1), (number + 1) / total)


class _MegatronBounds:
    """A document is a run of sequences. The index is read as it is needed, since it can hold billions."""

    def __init__(self, index: File, sequences: int, documents: int, item_size: int, tokens: int) -> None:
        self._offsets = StoredArray(index, "<i8", _MEGATRON_HEADER.size + 4 * sequences, sequences)
        self._firsts = StoredArray(index, "<i8", _MEGATRON_HEADER.size + 12 * sequences, documents)
        self._item_size, self._tokens = item_size, tokens

    def __len__(self) -> int:
        return len(self._firsts)

    def __getitem__(self, wanted: slice) -> np.ndarray:
        firsts = self._firsts[wanted]
        starts = self._offsets[int(firsts[0]) : int(firsts[-1]) + 1] // self._item_size
        return np.append(starts, self._tokens)[firsts - firsts[0]]


def _open_megatron(file: File) -> Shard:
    index, size = file.detail, _MEGATRON_HEADER.size
    magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(read_range(index.path, 0, size).ljust(size))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise Refusal(f"{index.path} is not a Megatron index of version 1 over integer tokens. Check the file.")
    if not bounds or index.size < size + 12 * sequences + 8 * bounds:
        raise Refusal(f"{index.path} is cut short. Copy it again.")
    dtype, expected = np.dtype(_MEGATRON_TYPES[code]), 0
    if sequences:
        length = StoredArray(index, "<i4", size, sequences)[-1:][0]
        expected = (
            int(StoredArray(index, "<i8", size + 4 * sequences, sequences)[-1:][0]) + int(length) * dtype.itemsize
        )
    if file.size != expected:
        raise Refusal(f"{file.path} has {file.size} bytes, but its index describes {expected}. Copy both again.")
    count = file.size // dtype.itemsize
    starts = _MegatronBounds(index, sequences, bounds, dtype.itemsize, count)
    return Shard(StoredArray(file, dtype, 0, count), starts, file.path)


def is_litdata(file: File) -> bool:
    name = os.path.basename(file.path)
    if name == "index.json":
        return b'"chunk' in read_range(file.path, 0, min(file.size, 4096))
    return bool(re.fullmatch(r"chunk-\d+-\d+(\.zstd)?\.bin", name))


def litdata_chunks(files: Sequence[File]) -> list[File]:
    """In the order of each folder's index: all its chunks if the index is among `files`, else those that are."""
    chunks, named = [], {file.path: file for file in files}
    for folder in dict.fromkeys(os.path.dirname(file.path) for file in files if is_litdata(file)):
        path = os.path.join(folder, "index.json")
        try:
            index = json.loads(read_range(path))
            config, entries = index["config"], index["chunks"]
            kind, _, code = config["data_format"][0].partition(":")
        except (OSError, ValueError, KeyError, TypeError):
            raise Refusal(f"{path} is missing, or is not LitData's index. Copy the whole folder.") from None
        dtype = _LITDATA_TYPES.get(kind, {}).get(int(code) if code.isdigit() else -1)
        if config.get("item_loader") != "TokensLoader" or config.get("encryption") or not dtype:
            raise Refusal(
                f"{path} has item_loader={config.get('item_loader')} and data_format={config['data_format']}. "
                "Only integer tokens are read, unencrypted: write them with item_loader=TokensLoader()."
            )
        for entry in entries:
            chunk = os.path.join(folder, entry["filename"])
            if chunk not in named and path not in named:
                continue
            if chunk not in named and not is_file(chunk):
                raise Refusal(f"{chunk} is in {path}, but is missing. Copy the whole folder.")
            file = named.get(chunk) or describe_file(chunk)
            chunks.append(dataclasses.replace(file, format="litdata", detail=(dtype, entry["chunk_size"])))
    return chunks


def unpack_chunk(file: File, folder: str) -> File:
    """A compressed chunk has no random access, so it is unpacked into `folder`, once."""
    if not file.path.endswith(".zstd.bin"):
        return file
    path = os.path.join(folder, f"{content_digest([file])}.bin")
    if not os.path.exists(path):
        os.makedirs(folder, exist_ok=True)
        with decoding.unpacked(file.path) as stream, tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            shutil.copyfileobj(stream, draft)
        os.replace(draft.name, path)
    return dataclasses.replace(file, path=path, size=os.path.getsize(path))


def _open_litdata(file: File) -> Shard:
    dtype, items = np.dtype(file.detail[0]), file.detail[1]
    start = 4 * (items + 2)
    header = np.frombuffer(read_range(file.path, 0, start).ljust(start), "<u4").astype(np.int64)
    if (header[0], header[1], header[-1]) != (items, start, file.size) or (np.diff(header[1:]) < 0).any():
        raise Refusal(f"{file.path} is cut short, or does not match index.json. Copy the folder again.")
    bounds = (header[1:] - start) // dtype.itemsize
    return Shard(StoredArray(file, dtype, start, int(bounds[-1])), bounds, file.path)
