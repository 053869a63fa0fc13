"""Opens a file whatever its compression, and a text file whatever its encoding and line ends."""

import codecs
import contextlib
import functools
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from MaxText import console, storage
from MaxText.data.formats.files import File
from MaxText.data.formats.records import MAX_RECORD_BYTES, too_large
from MaxText.errors import Refusal

COMPRESSED_NAME = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)

_HEAD_BYTES = 2**12
_SAMPLE_BYTES = 2**16
_BLOCK_BYTES = 2**18
_RATIO_SAMPLE_BYTES = 2**21
_MAX_RATIO = 256
_ZSTD_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")  # pzstd begins with one, which xopen does not know.
_QUOTED_CELL = re.compile(rb'"[^"]*"?')
_UTF16 = {"utf_16_le": "UTF-16", "utf_16_be": "UTF-16, big-endian"}
_WINDOWS_1252 = {"cp1252": "Windows-1252"}
# In Windows-1252, an accented letter before a quote, a dash or the like, as in CAFÉ”. It is valid UTF-8 by chance.
_LETTER_AND_MARK = re.compile(rb"[\xc4-\xef][\x85\x91-\x94\x96\x97\x99\xa0\xab\xae\xbb]+(?![\x80-\xbf])")


@contextlib.contextmanager
def open_decompressed(path: str) -> Iterator[tuple[Any, bool]]:
    """Gives a stream of the file's bytes, and whether they were compressed. The content tells that, not the name."""
    with storage.open_bytes(path) as raw, _decompressing(raw) as stream:
        yield stream, stream is not raw


def unpacked_size(file: File) -> int:
    """Returns the size of a file's content, to tell progress by. If it is compressed and large, its start tells that.

    It is 0, for unknown, where the content is read in one go. Such a file counts as read when it ends.
    """
    size = _unpacked_size(file.path, file.size, file.version)
    return size if size > _HEAD_BYTES else 0


@functools.lru_cache(2**12)
def _unpacked_size(path: str, size: int, version: str) -> int:
    with open_decompressed(path) as (_, is_compressed):
        if not is_compressed:
            return size
    sample = storage.read_range(path, 0, min(size, _RATIO_SAMPLE_BYTES))
    unpacked = 0
    # The sample ends in the middle of the stream, which each decompressor takes for an error of its own kind.
    with contextlib.suppress(Exception), _decompressing(io.BufferedReader(io.BytesIO(sample))) as stream:
        while unpacked < _MAX_RATIO * _RATIO_SAMPLE_BYTES and (block := stream.read1(2**12)):
            unpacked += len(block)
    return unpacked * size // len(sample)


def _decompressing(raw: io.BufferedReader) -> Any:
    from xopen import xopen

    named_format: Any = "zst" if _ZSTD_SKIPPABLE_FRAME.match(raw.peek(4)) else None
    return xopen(raw, "rb", threads=0, format=named_format)


@contextlib.contextmanager
def open_text(file: File) -> Iterator["TextFile"]:
    """Opens a text file. Unless its `encoding` is set, it may be UTF-8, UTF-16, UTF-32 or Windows-1252."""
    with open_decompressed(file.path) as (stream, is_compressed):
        yield TextFile(file, stream, is_compressed)


def place(file: File, offset: int) -> str:
    """Names the line of the byte before `offset`. Readers start anywhere, so lines are counted only for a message."""
    return f"{file.path}, line {line_numbers(file, [offset])[0]}"


def line_numbers(file: File, offsets: Sequence[int]) -> list[int]:
    """Returns the line of the byte before each of some ascending offsets, counted from 1."""
    numbers = []
    line = 1
    done = 0
    with open_text(file) as text:
        for offset in offsets:
            while done < offset - 1 and (block := text.stream.read(min(offset - 1 - done, 2**22))):
                line += block.count(b"\n")
                done += len(block)
            numbers.append(line)
    return numbers


class TextFile:
    """A text file as a stream of bytes whose lines end in LF or CRLF, and the way to decode them.

    The bytes are the file's own where that is so already. UTF-16 and UTF-32 become UTF-8, and a lone CR becomes LF.
    Saved positions are offsets in these bytes.
    """

    def __init__(self, file: File, stream: Any, is_compressed: bool) -> None:
        self.file = file
        self.stream = stream
        self.offset = 0  # The end of what has been read.

        head = stream.read(_HEAD_BYTES)
        stream.seek(0)
        stored_head = len(head)
        self._encoding = file.encoding or _wide_encoding(file, head)  # If empty, it is looked up when it matters.
        self.is_wide = b"\n".decode(self._encoding or "utf-8", "ignore") != "\n"  # Its lines do not end in that byte.
        if self.is_wide:
            self.stream = _Recoded(stream, self._encoding, "utf-8")
            head = head.decode(self._encoding, "ignore").encode()
            self._encoding = "utf-8"
        elif _has_cr_line_ends(file, head):
            self.stream = _Recoded(stream, "latin-1", "latin-1")
        self.head = head.removeprefix(codecs.BOM_UTF8)
        self.has_random_access = self.stream is stream and not is_compressed
        self._bytes_per_stored_byte = len(head) / max(stored_head, 1)

    def size(self) -> int:
        """Returns about the offset at which the text ends, or 0 if that is unknown."""
        return round(unpacked_size(self.file) * self._bytes_per_stored_byte)

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        """Yields the lines from `offset` on, and keeps `self.offset` at the end of the last one given."""
        self.stream.seek(offset)
        self.offset = offset
        while line := self.stream.readline(MAX_RECORD_BYTES + 1):
            self.offset += len(line)
            if len(line) > MAX_RECORD_BYTES:
                raise too_large(place(self.file, self.offset))
            yield line

    def blocks(self) -> Iterator[str]:
        """Yields all of the text, a block at a time, and keeps `self.offset` at the end of the last one given."""
        decoder = None
        is_first = True
        while True:
            block = self.stream.read(_BLOCK_BYTES)
            self.offset += len(block)
            encoding = self._encoding_of(block)
            if decoder is None and self._encoding:
                decoder = codecs.getincrementaldecoder(encoding)()
            try:
                text = decoder.decode(block, final=not block) if decoder else block.decode(encoding)
            except UnicodeDecodeError as error:
                raise self._refusal(self.offset - len(error.object) + error.start + 1) from None
            yield text.removeprefix("\ufeff") if is_first else text
            is_first = is_first and not text
            if not block:
                return

    def whole(self, limit: int) -> str | None:
        """Returns all of the text, or None if it has more than `limit` bytes."""
        blocks = []
        while block := self.stream.read(_BLOCK_BYTES):
            blocks.append(block)
            self.offset += len(block)
            if self.offset > limit:
                return None
        content = b"".join(blocks)
        if not self._encoding:
            with contextlib.suppress(UnicodeDecodeError):  # All of the file is here, so it need not be opened again.
                return content.decode().removeprefix("\ufeff")
        return self.decode(content)

    def decode(self, content: bytes) -> str:
        """Returns the text of the bytes that end at `self.offset`."""
        try:
            return content.decode(self._encoding_of(content)).removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            raise self._refusal(self.offset - len(error.object) + error.start + 1) from None

    def _encoding_of(self, content: bytes) -> str:
        if not self._encoding:
            if content.isascii():  # Gigabytes of JSON may be, and are not searched for what else they hold.
                return "ascii"
            self._encoding = _narrow_encoding(self.file)
        if self._encoding == "cp1252" and not self.file.encoding and _has_utf8(content):
            raise Refusal(
                f"{place(self.file, self.offset)} is UTF-8, but the file begins as Windows-1252. "
                "Save all of it as UTF-8, or set text_encoding."
            )
        return self._encoding

    def _refusal(self, offset: int) -> Refusal:
        where = place(self.file, offset)
        if self.file.encoding:
            return Refusal(f"{where} is not in text_encoding={self.file.encoding}. Mend the line, or that key.")
        return Refusal(f"{where} is neither UTF-8 nor Windows-1252. Set text_encoding, or save the file as UTF-8.")


def _has_cr_line_ends(file: File, head: bytes) -> bool:
    if file.format == "csv" and b"\n" in head:  # Excel for Mac ends rows with CR, but lines within a cell with LF.
        head = _QUOTED_CELL.sub(b'""', head)
    return b"\r" in head[:-1] and b"\n" not in head


def _wide_encoding(file: File, head: bytes) -> str:
    """Returns UTF-16 or UTF-32 if the file's first bytes show that, and else nothing."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = head.count(0)
    if zeros <= max(len(head) // 100, 2):
        return ""
    if zeros > len(head) / 4 and (encoding := _guess(file, head, _UTF16)):
        return encoding
    raise Refusal(
        f"{file.path} is not text, and its name tells no other format. "
        "Leave it out, or set grain_file_type (tokens, for raw ids) or text_encoding."
    )


@functools.lru_cache(2**12)
def _narrow_encoding(file: File) -> str:
    """Returns the one encoding of a whole file, which its first block that is not ASCII tells."""
    with open_decompressed(file.path) as (stream, _):
        block = stream.read(_SAMPLE_BYTES)
        while block and block.isascii():
            block = stream.read(_SAMPLE_BYTES)
        after = stream.read(_HEAD_BYTES)
    block += after
    try:
        codecs.utf_8_decode(block, "strict", len(after) < _HEAD_BYTES)  # Only the file's end must end a character.
    except UnicodeDecodeError as error:
        if not _has_utf8(block):  # Otherwise it is UTF-8, and damaged.
            around_fault = block[max(error.start - 256, 0) : error.start + 256]
            return _guess(file, around_fault, _WINDOWS_1252) or "utf-8"
    return "utf-8"


def _guess(file: File, sample: bytes, encodings: dict[str, str]) -> str:
    """Returns the one of `encodings` in which the sample reads as language, if there is one, and says so."""
    import charset_normalizer

    # Given a free choice, the library takes French, Spanish and Portuguese in Windows-1252 for Windows-1250.
    # Its own threshold, 0.2, would reject a short line with several accents.
    best = charset_normalizer.from_bytes(sample, cp_isolation=list(encodings), threshold=1.0).best()
    if not best:
        return ""
    name = encodings[best.encoding]
    console.warn_once(f"{file.path} is not UTF-8, and is read as {name}. text_encoding names another.")
    return best.encoding


def _has_utf8(content: bytes) -> bool:
    """Returns whether some character of several bytes is more than chance."""
    return not _LETTER_AND_MARK.sub(b" ", content).decode("utf-8", "ignore").isascii()


class _Recoded:
    """A stream of text in one encoding, read as bytes of another with LF for every line end. Sizes count characters."""

    def __init__(self, stream: Any, source: str, target: str) -> None:
        self._text = io.TextIOWrapper(stream, source)
        self._target = target

    def read(self, size: int) -> bytes:
        return self._text.read(size).encode(self._target)

    def readline(self, size: int) -> bytes:
        return self._text.readline(size).encode(self._target)

    def seek(self, offset: int) -> None:
        """Moves from the start to the end of a line."""
        while offset > 0 and (line := self.readline(MAX_RECORD_BYTES)):
            offset -= len(line)
