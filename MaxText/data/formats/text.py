"""Plain text, where a file is one document."""

from collections.abc import Iterator

from MaxText.data.formats import decoding
from MaxText.data.formats.records import MAX_RECORD_BYTES, Columns, Cursor, Part, Record, too_large
from MaxText.errors import Refusal


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    file = part.file
    if len(columns.names) > 1:
        raise Refusal(f"{file.path} is plain text, which has no columns {', '.join(columns.names)}. Use JSONL.")
    if part.start or cursor.number:  # The document belongs to the part with the first byte, and comes once.
        return
    if file.size > MAX_RECORD_BYTES:
        raise too_large(file.path)
    with decoding.open_text(file.path, file.encoding) as text:
        content = text.whole().replace("\r\n", "\n")
    yield Record(columns.only(content), Cursor(0, 1), 1.0)
