"""TFRecord and ArrayRecord files of tf.train.Example, without TensorFlow."""

import contextlib
import functools
import itertools
import shutil
import struct
import tempfile
from collections.abc import Iterator
from typing import Any

from MaxText.data.corpus.files import open_bytes
from MaxText.data.formats import decoding
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Mark, Part, Record, too_large
from MaxText.data.formats.text import cells_of
from MaxText.errors import Refusal

_FRAME = struct.Struct("<QI")
# The wire format of tf.train.Example. A map is a list of key and value.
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


def read_tfrecord(part: Part, columns: Columns, mark: Mark) -> Iterator[Record]:
    from google_crc32c import value as crc32c

    def intact(content: bytes, stored: int) -> bool:
        crc = crc32c(content)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 == stored

    path, offset = part.file.path, mark.offset
    with decoding.unpacked(path) as stream:
        decoding.advance(stream, offset)
        for number in itertools.count(mark.number):
            if not (frame := stream.read(_FRAME.size)):
                return
            place = f"{path}, record {number + 1}"
            size, checksum = _FRAME.unpack(frame.ljust(_FRAME.size, b"\0"))
            if not intact(frame[:8], checksum):
                raise _damaged(place)
            if size > MAX_RECORD_BYTES:
                raise too_large(place)
            content, checksum = stream.read(size), int.from_bytes(stream.read(4), "little")
            offset += _FRAME.size + size + 4
            if not intact(content, checksum):
                raise _damaged(place)
            if part.takes(number):
                yield Record(_cells(content, columns, place), Mark(offset, number + 1))


def read_arrayrecord(part: Part, columns: Columns, mark: Mark) -> Iterator[Record]:
    from array_record.python.array_record_module import ArrayRecordReader

    path = local = part.file.path
    with contextlib.ExitStack() as stack:
        if part.file.remote:  # The library opens only paths of its own.
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            shutil.copyfileobj(stack.enter_context(open_bytes(path)), copy, 2**24)
            copy.flush()
            local = copy.name
        try:
            reader = ArrayRecordReader(local, "readahead_buffer_size:0,max_parallelism:0")
            if not reader.ok():
                raise _damaged(path)
            stack.callback(reader.close)
            total = reader.num_records()
            wanted = part.rows(total, mark)
            for first in wanted[::256]:
                for number, content in enumerate(reader.read(first, min(first + 256, wanted.stop)), first + 1):
                    yield Record(_cells(content, columns, f"{path}, record {number}"), Mark(0, number), number / total)
        except RuntimeError:
            raise _damaged(path) from None


def _cells(content: bytes, columns: Columns, place: str) -> list[Any]:
    from google.protobuf.message import DecodeError

    try:
        cells = {entry.key: entry.cell for entry in _example_class().FromString(content).entries.entry}
    except DecodeError:
        raise Refusal(f"{place} is not a tf.train.Example. Write the records as such, or use JSONL.") from None
    found = cells_of(cells, columns, lambda: place)
    return [None if cell is None else [*cell.texts.value, *cell.floats.value, *cell.ids.value] for cell in found]


def _damaged(place: str) -> Refusal:
    return Refusal(f"{place} is damaged, cut short or of another format. Copy the file again, or leave it out.")


@functools.cache
def _example_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("maxloom.Example"))
