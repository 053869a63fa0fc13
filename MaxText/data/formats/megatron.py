"""Megatron's token files: a .bin of ids, and an .idx beside it.

After its header, the index has three arrays: each sequence's length (int32), each sequence's offset in bytes (int64),
and each document's first sequence, followed by the number of sequences (int64).
"""

import dataclasses
import struct

import numpy as np

from MaxText import storage
from MaxText.data.formats.files import File, Listing, StoredArray
from MaxText.data.formats.records import TokenShard, damaged
from MaxText.errors import Refusal

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def is_index(file: File) -> bool:
    return file.head(len(_MAGIC)) == _MAGIC


def find(prefix: str, listing: Listing) -> File:
    """Returns the .bin file of a prefix, with its index as its side file."""
    tokens = listing.find(f"{prefix}.bin")
    index = listing.find(f"{prefix}.idx")
    if not tokens:
        raise Refusal(f"{prefix}.bin is missing. Megatron's tokens need a .bin and an .idx file side by side.")
    if not index:
        raise Refusal(
            f"{prefix}.idx is missing. Megatron's tokens need a .bin and an .idx file side by side. "
            "Copy it, or set grain_file_type=tokens to read the ids without an index."
        )
    return dataclasses.replace(tokens, format="megatron", side_files=(index,))


def open_tokens(file: File) -> TokenShard:
    (index,) = file.side_files
    header = storage.read_range(index.path, 0, _HEADER.size).ljust(_HEADER.size)
    magic, version, dtype_code, sequences, bounds = _HEADER.unpack(header)
    if magic != _MAGIC or version != 1 or dtype_code not in _DTYPES:
        raise Refusal(f"{index.path} is not a Megatron index of version 1 over integer tokens. Check the file.")
    if not bounds or index.size < _HEADER.size + 12 * sequences + 8 * bounds:
        raise Refusal(f"{index.path} is cut short. Copy it again.")

    dtype = np.dtype(_DTYPES[dtype_code])
    lengths = StoredArray(index, "<i4", _HEADER.size, sequences)
    offsets = StoredArray(index, "<i8", _HEADER.size + 4 * sequences, sequences)
    first_sequences = StoredArray(index, "<i8", _HEADER.size + 12 * sequences, bounds)
    expected_size = int(offsets[-1:][0]) + int(lengths[-1:][0]) * dtype.itemsize if sequences else 0
    if file.size != expected_size:
        raise Refusal(f"{file.path} has {file.size} bytes, but its index describes {expected_size}. Copy both again.")

    tokens = StoredArray(file, dtype, 0, file.size // dtype.itemsize)
    document_bounds = _Bounds(index.path, first_sequences, offsets, dtype.itemsize, len(tokens))
    if document_bounds[:1][0] != 0 or document_bounds[-1:][0] != len(tokens):
        raise damaged(index.path)
    return TokenShard(tokens, document_bounds, name=file.path)


@dataclasses.dataclass(frozen=True)
class _Bounds:
    """The place of each document's first token. It is read as it is needed, since an index can hold billions."""

    path: str
    first_sequences: StoredArray
    offsets: StoredArray
    token_bytes: int
    tokens: int

    def __len__(self) -> int:
        return len(self.first_sequences)

    def __getitem__(self, wanted: slice) -> np.ndarray:
        sequences = self.first_sequences[wanted]
        if not _rise_to(sequences, len(self.offsets)):
            raise damaged(self.path)
        starts = self.offsets[int(sequences[0]) : int(sequences[-1]) + 1] // self.token_bytes
        # The last bound names a sequence past the end, which would start after the last token.
        bounds = np.append(starts, self.tokens)[sequences - sequences[0]]
        if not _rise_to(bounds, self.tokens):
            raise damaged(self.path)
        return bounds


def _rise_to(values: np.ndarray, largest: int) -> bool:
    """Returns whether the values never fall, and lie between 0 and `largest`."""
    return bool(values[0] >= 0 and values[-1] <= largest and (values[1:] >= values[:-1]).all())
