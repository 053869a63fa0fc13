"""Opens a file whatever its compression, and a text file whatever its encoding and line ends."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

from MaxText import console, storage
from MaxText.data.formats.records import MAX_RECORD_BYTES, too_large
from MaxText.errors import Refusal

COMPRESSED_NAME = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)

_HEAD_BYTES = 2**12
_ZSTD_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")  # pzstd begins with one, which xopen does not know.
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")  # One of several bytes.


@contextlib.contextmanager
def open_decompressed(path: str) -> Iterator[tuple[Any, bool]]:
    """Gives a stream of the file's bytes, and whether they were compressed. The content tells that, not the name."""
    from xopen import xopen

    with storage.open_bytes(path) as raw:
        named_format: Any = "zst" if _ZSTD_SKIPPABLE_FRAME.match(raw.peek(4)) else None
        with xopen(raw, "rb", threads=0, format=named_format) as stream:
            yield stream, stream is not raw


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
        if b"\n".decode(encoding, "ignore") != "\n":  # Its lines cannot be found in its bytes.
            self.stream: Any = _Recoded(stream, encoding, "utf-8")
            self.encoding = "utf-8"
            head = head.decode(encoding, "ignore").encode()
        else:
            has_cr_line_ends = b"\r" in head[:-1] and b"\n" not in head
            self.stream = _Recoded(stream, "latin-1", "latin-1") if has_cr_line_ends else stream
            self.encoding = encoding
        self.head = head.removeprefix(codecs.BOM_UTF8)
        self.has_random_access = self.stream is stream and not is_compressed

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        """Yields the lines from `offset` on, and keeps `self.offset` at the end of the last one given."""
        self.stream.seek(offset)
        self.offset = offset
        while line := self.stream.readline(MAX_RECORD_BYTES + 1):
            self.offset += len(line)
            if len(line) > MAX_RECORD_BYTES:
                raise too_large(self.place(self.offset))
            yield line

    def whole(self) -> str:
        """Returns all of the text."""
        text = self.whole_if_small()
        if text is None:
            raise too_large(self.path)
        return text

    def whole_if_small(self) -> str | None:
        """Returns all of the text, or None if it is over the limit for one record."""
        blocks = []
        while block := self.stream.read(2**20):
            blocks.append(block)
            self.offset += len(block)
            if self.offset > MAX_RECORD_BYTES:
                return None
        return self.decode(b"".join(blocks))

    def decode(self, content: bytes) -> str:
        """Returns the text of the bytes that end at `self.offset`."""
        try:
            return content.decode(self.encoding).removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            fault = error.start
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

    def place(self, offset: int) -> str:
        """Names the line of the byte before `offset`."""
        return place(self.path, offset, self._named_encoding)

    def _passes_for_windows_1252(self, content: bytes, fault: int) -> bool:
        if _UTF8_CHARACTER.search(content) or _UTF8_CHARACTER.search(self.head):  # It is UTF-8, and damaged.
            return False
        if not self._is_windows_1252:
            around_fault = content[max(fault - 256, 0) : fault + 256]
            self._is_windows_1252 = _detect(around_fault, ["cp1252"]) is not None
        return self._is_windows_1252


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
        raise Refusal(f"{path} is not text. Leave it out, or set grain_file_type or text_encoding.")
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
