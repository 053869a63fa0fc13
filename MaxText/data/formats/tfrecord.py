"""TFRecord files. The framing is read here, because Grain's reader checks no CRC and so would not notice damage.

A record is its length (8 bytes), the CRC of the length (4), its content, and the CRC of the content (4).
"""

import itertools
import struct
from collections.abc import Iterator

from MaxText.data.formats import decoding, tf_example
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Cursor, Part, Record, damaged, too_large

_HEADER = struct.Struct("<QI")
_CRC_BYTES = 4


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
                yield Record(tf_example.cells(content, columns, place), Cursor(offset, number + 1), progress)


def _masked(crc: int) -> int:
    """Returns a CRC as the format stores it: rotated, plus a constant."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32
