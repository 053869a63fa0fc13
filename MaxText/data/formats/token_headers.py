"""The headers that a flat token file may have: llm.c's and NumPy's."""

import dataclasses
import io
import math
import struct
import warnings

import numpy as np

from MaxText.data.corpus.files import File
from MaxText.data.formats.records import damaged
from MaxText.errors import Refusal

_LLMC_BYTES = 1024
_LLMC_FIELDS = struct.Struct("<iiI")  # The magic number, the version, and the number of ids.
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # For GPT-2's ids, and for Llama 3's.
_LLMC_MAGIC = tuple(magic.to_bytes(4, "little") for magic, _ in _LLMC_DTYPES)
_NUMPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 2**14


@dataclasses.dataclass(frozen=True)
class Header:
    """What a header tells."""

    dtype: np.dtype
    offset: int  # Of the first value, in bytes.
    count: int
    row_length: int = 0  # Of a matrix.
    separator_leads: bool = False


def has_header(head: bytes) -> bool:
    return head.startswith((_NUMPY_MAGIC, *_LLMC_MAGIC))


def read(file: File) -> Header | None:
    """Returns the file's header, if it has one, after checking it against the file's size."""
    head = file.head(_MAX_HEADER_BYTES)
    if not has_header(head):
        return None
    header = _numpy(file, head) if head.startswith(_NUMPY_MAGIC) else _llmc(file, head)
    expected = header.offset + header.count * header.dtype.itemsize
    if file.size != expected:
        raise Refusal(f"{file.path} has {file.size:,} bytes, but its header describes {expected:,}. Copy it again.")
    return header


def _llmc(file: File, head: bytes) -> Header:
    magic, version, count = _LLMC_FIELDS.unpack_from(head.ljust(_LLMC_BYTES, b"\0"))
    if (magic, version) not in _LLMC_DTYPES:
        raise Refusal(
            f"{file.path} has llm.c's header, but version {version} is not known for {magic}. "
            "Write it again with llm.c's own scripts."
        )
    return Header(np.dtype(_LLMC_DTYPES[magic, version]), _LLMC_BYTES, count, separator_leads=True)


def _numpy(file: File, head: bytes) -> Header:
    stream = io.BytesIO(head)
    try:
        major, _ = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):  # About the Python literal that a damaged header holds.
            shape, is_by_columns, dtype = read_header(stream)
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
