"""Flat files of token ids.

    Writer                      The ids' type is in                     Documents' bounds are in
    nanoGPT: .bin               nothing                                 a separator
    llm.c, modded-nanogpt       a header of 256 int32                   a separator, which begins each
    NumPy: .npy                 its header                              a separator, or the rows of a matrix
    Dolma, OLMo: raw .npy       its size, given the side file           NAME.csv.gz, else a separator
    datatrove: .ds              its size, given the side file           NAME.ds.index

`find` names the side files. `token_layout` then settles the ids' type and finds the documents.
"""

import dataclasses
import io
import math
import os
import re
import struct
import warnings

import numpy as np

from MaxText.data.formats import decoding
from MaxText.data.formats.files import File, Listing, StoredArray
from MaxText.data.formats.records import TokenShard, damaged
from MaxText.errors import Refusal

# Files that only say something about a token file. datatrove also writes one .metadata for a whole folder.
SIDE_FILE_NAME = re.compile(r".*\.ds\.(index|metadata|loss)|(.*_)?labels?_mask.*\.npy")
# OLMo keeps a byte of loss mask for each id in a file of its own. From the ids' name to that file's.
_OLMO_MASKS = {"token_ids": "labels_mask", "input_ids": "label_mask"}
_LLMC_BYTES = 1024
_LLMC_FIELDS = struct.Struct("<iiI")  # The magic number, the version, and the number of ids.
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # For GPT-2's ids, and for Llama 3's.
_LLMC_MAGIC = tuple(magic.to_bytes(4, "little") for magic, _ in _LLMC_DTYPES)
_NUMPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 2**14


@dataclasses.dataclass(frozen=True)
class SideFiles:
    """What lies beside a token file."""

    index: File | None = None  # datatrove's .index, or Dolma's .csv.gz.
    metadata: File | None = None
    loss_mask: File | None = None


@dataclasses.dataclass(frozen=True)
class Header:
    """What a header tells."""

    dtype: np.dtype
    offset: int  # Of the first value, in bytes.
    count: int
    row_length: int = 0  # Of a matrix.
    separator_leads: bool = False


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the ids and the documents lie in a file. It is the `detail` of a file that is ready to be read."""

    dtype: np.dtype
    offset: int  # Of the first id, in bytes.
    count: int
    side_files: SideFiles
    row_length: int = 0  # Of a matrix, each of whose rows begins a document.
    separator: int | None = None
    separator_leads: bool = False  # It begins a document. Otherwise it ends one.
    bounds: File | None = None  # int64 [documents + 1], once they have been found.

    @property
    def is_undivided(self) -> bool:
        """Whether nothing marks any document, so that the file is a single one."""
        return not self.side_files.index and not self.row_length and self.separator is None

    def ids(self, file: File) -> StoredArray:
        return StoredArray(file, self.dtype, self.offset, self.count)


def find(file: File, listing: Listing) -> File:
    """Returns a token file with its side files. Until its layout is settled, they are its `detail` too."""
    if decoding.COMPRESSED_NAME.search(file.name):
        raise Refusal(f"{file.path} is compressed, but token files are read by their offsets. Decompress it.")
    stem, suffix = os.path.splitext(file.path)
    sides = SideFiles()
    if suffix.lower() == ".ds":
        sides = SideFiles(*(listing.find(f"{file.path}.{kind}") for kind in ("index", "metadata", "loss")))
    elif suffix.lower() == ".npy":
        sides = SideFiles(index=listing.find(f"{stem}.csv.gz"), loss_mask=_olmo_mask(file, listing))
    present = tuple(filter(None, [sides.index, sides.metadata, sides.loss_mask]))
    return dataclasses.replace(file, format="tokens", detail=sides, side_files=present)


def open_tokens(file: File) -> TokenShard:
    layout: Layout = file.detail
    mask = layout.side_files.loss_mask
    return TokenShard(
        tokens=layout.ids(file),
        bounds=_stored_bounds(layout.bounds) if layout.bounds else np.array([0, layout.count]),
        loss_mask=StoredArray(mask, bool, mask.size - layout.count, layout.count) if mask else None,
        name=file.path,
    )


def is_undivided(file: File) -> bool:
    """Returns whether this is a flat token file that is one document, however large."""
    return isinstance(file.detail, Layout) and file.detail.is_undivided


def _stored_bounds(bounds: File) -> StoredArray:
    return StoredArray(bounds, "<i8", 0, bounds.size // 8)


def _olmo_mask(file: File, listing: Listing) -> File | None:
    for ids_word, mask_word in _OLMO_MASKS.items():
        if ids_word in file.name:
            return listing.find(os.path.join(os.path.dirname(file.path), file.name.replace(ids_word, mask_word)))
    return None


def has_header(head: bytes) -> bool:
    return head.startswith((_NUMPY_MAGIC, *_LLMC_MAGIC))


def read_header(file: File) -> Header | None:
    """Returns the file's header, if it has one, after checking it against the file's size."""
    head = file.head(_MAX_HEADER_BYTES)
    if not has_header(head):
        return None
    header = _numpy_header(file, head) if head.startswith(_NUMPY_MAGIC) else _llmc_header(file, head)
    expected = header.offset + header.count * header.dtype.itemsize
    if file.size != expected:
        raise Refusal(f"{file.path} has {file.size:,} bytes, but its header describes {expected:,}. Copy it again.")
    return header


def _llmc_header(file: File, head: bytes) -> Header:
    magic, version, count = _LLMC_FIELDS.unpack_from(head.ljust(_LLMC_BYTES, b"\0"))
    if (magic, version) not in _LLMC_DTYPES:
        raise Refusal(
            f"{file.path} has llm.c's header, but version {version} is not known for {magic}. "
            "Write it again with llm.c's own scripts."
        )
    return Header(np.dtype(_LLMC_DTYPES[magic, version]), _LLMC_BYTES, count, separator_leads=True)


def _numpy_header(file: File, head: bytes) -> Header:
    stream = io.BytesIO(head)
    try:
        major, _ = np.lib.format.read_magic(stream)
        parse = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):  # About the Python literal that a damaged header holds.
            shape, is_by_columns, dtype = parse(stream)
    except Exception:  # NumPy lets the errors of Python's parser through.
        raise damaged(file.path) from None
    if dtype.kind not in "iub" or len(shape) not in (1, 2) or min(shape) < 0:
        raise Refusal(
            f"{file.path} holds {dtype} of the shape {shape}, but token ids are integers in one or two dimensions. "
            "Save it so, or leave it out."
        )
    if is_by_columns and len(shape) == 2:
        raise Refusal(f"{file.path} is stored by columns. Save np.ascontiguousarray of it instead.")
    return Header(dtype, stream.tell(), math.prod(shape), shape[1] if len(shape) == 2 else 0)
