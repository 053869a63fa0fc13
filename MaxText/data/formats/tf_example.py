"""tf.train.Example, the record of TFRecord and ArrayRecord files, parsed without TensorFlow."""

import functools
from typing import Any

from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal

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


def cells(serialized: bytes, columns: Columns, place: str) -> list[Any]:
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
