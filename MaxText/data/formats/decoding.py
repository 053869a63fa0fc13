"""Opens a file whatever its compression, and a text file whatever its encoding and line ends."""

import codecs
import contextlib
import functools
import io
import re
from collections.abc import Iterator
from typing import Any

from MaxText import console, storage
from MaxText.data.formats.files import File
from MaxText.data.formats.records import MAX_RECORD_BYTES, too_large
from MaxText.errors import Refusal

COMPRESSED_NAME = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)

_HEAD_BYTES = 2**12
_BLOCK_BYTES = 2**18
_RATIO_SAMPLE_BYTES = 2**21
_MAX_RATIO = 256
_ZSTD_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")  # pzstd begins with one, which xopen does not know.
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")  # One of several bytes.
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
def open_text(path: str, encoding: str = "") -> Iterator["TextFile"]:
    """Opens a text file. Without an `encoding`, it may be UTF-8, UTF-16, UTF-32 or Windows-1252."""
    with open_decompressed(path) as (stream, is_compressed):
        yield TextFile(path, stream, is_compressed, encoding)


def place(path: str, offset: int, encoding: str = "") -> str:
    """Names the line of the byte before `offset`. Readers start anywhere, so lines are counted only for a message."""
    line = 1
    left = offset - 1
    with open_text(path, encoding) as text:
        while left > 0 and (block := text.stream.read(min(left, 2**22))[:left]):
            line += block.count(b"\n")
            left -= len(block)
    return f"{path}, line {line}"


class TextFile:
    """A text file as a stream of bytes whose lines end in LF or CRLF, and the way to decode them.

    The bytes are the file's own where that is so already. UTF-16 and UTF-32 become UTF-8, and a lone CR becomes LF.
    Saved positions are offsets in these bytes.
    """

    def __init__(self, path: str, stream: Any, is_compressed: bool, named_encoding: str) -> None:
        self.path = path
        self.offset = 0  # The end of what has been read.
        self._named_encoding = named_encoding
        self._is_windows_1252 = False

        head = stream.read(_HEAD_BYTES)
        stream.seek(0)
        encoding = named_encoding or _unicode_encoding(path, head)
        stored_head = len(head)
        self.is_wide = b"\n".decode(encoding, "ignore") != "\n"  # Then its lines cannot be found in its bytes.
        if self.is_wide:
            self.stream: Any = _Recoded(stream, encoding, "utf-8")
            self.encoding = "utf-8"
            head = head.decode(encoding, "ignore").encode()
        else:
            has_cr_line_ends = b"\r" in head[:-1] and b"\n" not in head
            self.stream = _Recoded(stream, "latin-1", "latin-1") if has_cr_line_ends else stream
            self.encoding = encoding
        self.head = head.removeprefix(codecs.BOM_UTF8)
        self.has_random_access = self.stream is stream and not is_compressed
        self._bytes_per_stored_byte = len(head) / max(stored_head, 1)
        self._begins_as_windows_1252 = not named_encoding and not head.isascii() and _is_no_utf8(head)

    def size(self, file: File) -> int:
        """Returns about the offset at which the text ends, or 0 if that is unknown."""
        return round(unpacked_size(file) * self._bytes_per_stored_byte)

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        """Yields the lines from `offset` on, and keeps `self.offset` at the end of the last one given."""
        self.stream.seek(offset)
        self.offset = offset
        while line := self.stream.readline(MAX_RECORD_BYTES + 1):
            self.offset += len(line)
            if len(line) > MAX_RECORD_BYTES:
                raise too_large(self.place(self.offset))
            yield line

    def blocks(self) -> Iterator[str]:
        """Yields all of the text, a block at a time, and keeps `self.offset` at the end of the last one given."""
        decoder = codecs.getincrementaldecoder(self.encoding)()
        is_first = True
        while True:
            block = self.stream.read(_BLOCK_BYTES)
            self.offset += len(block)
            content = decoder.getstate()[0] + block  # With the start of a character that the block before had cut.
            try:
                text = self._as_windows_1252(content) or decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                text = self._after_fault(content, error.start)
                decoder.reset()
            yield text.removeprefix("\ufeff") if is_first else text
            is_first = is_first and not text
            if not block:
                return

    def whole(self) -> str:
        """Returns all of the text."""
        text = self.whole_if_within(MAX_RECORD_BYTES)
        if text is None:
            raise too_large(self.path)
        return text

    def whole_if_within(self, limit: int) -> str | None:
        """Returns all of the text, or None if it has more than `limit` bytes."""
        blocks = []
        while block := self.stream.read(_BLOCK_BYTES):
            blocks.append(block)
            self.offset += len(block)
            if self.offset > limit:
                return None
        return self.decode(b"".join(blocks))

    def decode(self, content: bytes) -> str:
        """Returns the text of the bytes that end at `self.offset`."""
        try:
            return self._as_windows_1252(content) or content.decode(self.encoding).removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            return self._after_fault(content, error.start)

    def place(self, offset: int) -> str:
        """Names the line of the byte before `offset`."""
        return place(self.path, offset, self._named_encoding)

    def _as_windows_1252(self, content: bytes) -> str:
        """Where the file begins as Windows-1252, returns the text of bytes that would be UTF-8 only by chance."""
        if self._begins_as_windows_1252 and _LETTER_AND_MARK.search(content) and not _has_utf8(content):
            return self._after_fault(content, fault=0)
        return ""

    def _after_fault(self, content: bytes, fault: int) -> str:
        # A large file can be plain ASCII for gigabytes, so Windows-1252 shows only where UTF-8 first fails.
        if not self._named_encoding and self._passes_for_windows_1252(content, fault):
            with contextlib.suppress(UnicodeDecodeError):
                text = content.decode("cp1252")
                console.warn_once(
                    f"{self.path} is not UTF-8, and is read as Windows-1252. text_encoding names another."
                )
                return text
        where = self.place(self.offset - len(content) + fault + 1)
        if self._named_encoding:
            raise Refusal(f"{where} is not in text_encoding={self._named_encoding}. Mend the line, or that key.")
        raise Refusal(f"{where} is neither UTF-8 nor Windows-1252. Set text_encoding, or save the file as UTF-8.")

    def _passes_for_windows_1252(self, content: bytes, fault: int) -> bool:
        if _has_utf8(content) or _has_utf8(self.head):  # It is UTF-8, and damaged.
            return False
        if not self._is_windows_1252:
            around_fault = content[max(fault - 256, 0) : fault + 256]
            self._is_windows_1252 = _detect(around_fault, ["cp1252"]) is not None
        return self._is_windows_1252


def _has_utf8(content: bytes) -> bool:
    """Returns whether some character of several bytes is more than chance."""
    return bool(_UTF8_CHARACTER.search(_LETTER_AND_MARK.sub(b" ", content)))


def _is_no_utf8(head: bytes) -> bool:
    """Returns whether a file's first bytes are wrong in UTF-8, and have nothing that only UTF-8 explains."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)  # It allows for a character that is cut at the end.
    except UnicodeDecodeError:
        return not _has_utf8(head)
    return False


def _unicode_encoding(path: str, head: bytes) -> str:
    """Returns which form of Unicode a file is in, from its first bytes."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = head.count(0)
    if zeros > len(head) / 4 and (detected := _detect(head, ["utf_16_le", "utf_16_be"])):
        return detected
    if zeros > max(len(head) // 100, 2):
        raise Refusal(
            f"{path} is not text, and its name tells no other format. "
            "Leave it out, or set grain_file_type (tokens, for raw ids) or text_encoding."
        )
    return "utf-8"


def _detect(sample: bytes, encodings: list[str]) -> str | None:
    """Returns the one of `encodings` in which the sample reads as language, if there is one."""
    import charset_normalizer

    # The library's own threshold, 0.2, would reject a short line with several accents.
    best = charset_normalizer.from_bytes(sample, cp_isolation=encodings, threshold=1.0).best()
    return best.encoding if best else None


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
