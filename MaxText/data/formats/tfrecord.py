"""TFRecord files, and the tf.train.Example that they and ArrayRecord files hold, read without TensorFlow.

The framing is read here, because Grain's reader checks no CRC and so would not notice damage.
A record is its length (8 bytes), the CRC of the length (4), its content, and the CRC of the content (4).
"""

import functools
import itertools
import struct
from collections.abc import Iterator
from typing import Any

from MaxText.data.formats import decoding
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Cursor, Part, Record, damaged, too_large
from MaxText.errors import Refusal

_HEADER = struct.Struct("<QI")
_CRC_BYTES = 4
# The schema of tf.train.Example for protobuf, where a map is a list of key and value. TFDS has a compiled one,
# but importing that adds 0.15 s to the start.
_SCHEMA = """
name: "maxloom_example.proto" package: "maxloom" syntax: "proto3"
message_type { name: "Texts" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Ids" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Cell" field { name: "texts" number: 1 type_name: "Texts" }
  field { name: "floats" number: 2 type_name: "Floats" } field { name: "ids" number: 3 type_name: "Ids" } }
message_type { name: "Entry" field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "cell" number: 2 type_name: "Cell" } }
message_type { name: "Entries" field { name: "entry" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "entries" number: 1 type_name: "Entries" } }
"""


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    from google_crc32c import value as crc32c

    file = part.file
    offset = cursor.offset
    numbers = itertools.count(cursor.number) if file.records is None else range(cursor.number, file.records.stop)
    total = decoding.unpacked_size(file)
    with decoding.open_decompressed(file.path) as (stream, _):
        stream.seek(offset)
        for number in numbers:
            header = stream.read(_HEADER.size)
            if not header and file.records is None:
                return
            place = f"{file.path}, record {number + 1}"
            size, size_crc = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            if _masked(crc32c(header[:8])) != size_crc:
                raise damaged(place)
            if size > MAX_RECORD_BYTES:
                raise too_large(place)
            content = stream.read(size)
            if _masked(crc32c(content)) != int.from_bytes(stream.read(_CRC_BYTES), "little"):
                raise damaged(place)
            offset += _HEADER.size + size + _CRC_BYTES
            if part.takes(number):
                if total and file.records:
                    progress = part.progress_at(number + 1 - file.records.start, len(file.records))
                else:
                    progress = part.progress_at(offset, total)
                yield Record(example_cells(content, columns, place), Cursor(offset, number + 1), progress)


def _masked(crc: int) -> int:
    """Returns a CRC as the format stores it: rotated, plus a constant."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32


def example_cells(serialized: bytes, columns: Columns, place: str) -> list[Any]:
    """Returns an example's cells. Each is a list of bytes, of floats or of integers."""
    from google.protobuf.message import DecodeError

    try:
        example = _example_class().FromString(serialized)
    except DecodeError:
        raise Refusal(f"{place} is not a tf.train.Example. Write the records as such, or use JSONL.") from None
    if columns.takes_all:
        return [{entry.key: _values(entry.cell) for entry in example.entries.entry}]
    found = columns.cells_of({entry.key: entry.cell for entry in example.entries.entry}, lambda: place)
    return [None if cell is None else _values(cell) for cell in found]


def _values(cell: Any) -> list[Any]:
    return [*cell.texts.value, *cell.floats.value, *cell.ids.value]


@functools.cache
def _example_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("maxloom.Example"))
