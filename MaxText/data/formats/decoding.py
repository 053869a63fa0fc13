"""Undoes compression and the encodings that editors and spreadsheets save in."""

import codecs
import contextlib
import gzip
import io
import re
from collections.abc import Callable, Iterator
from typing import Any

from MaxText import console
from MaxText.data.corpus.files import open_bytes
from MaxText.data.formats.records import MAX_RECORD_BYTES, too_large
from MaxText.errors import Refusal

_HEAD = 2**12
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_MULTIBYTE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")


@contextlib.contextmanager
def unpacked(path: str) -> Iterator[Any]:
    """The file's bytes. Its first ones tell gzip and zstd, whatever its name."""
    with open_bytes(path) as raw:
        magic = raw.read(4)
        raw.seek(0)
        if magic.startswith(b"\x1f\x8b\x08"):
            yield io.BufferedReader(_Pulled(gzip.GzipFile(fileobj=raw).read1), 2**16)
        elif magic == b"\x28\xb5\x2f\xfd" or re.fullmatch(rb"[\x50-\x5f]\x2a\x4d\x18", magic):
            yield io.BufferedReader(_Pulled(_zstd(raw)), 2**16)
        else:
            yield raw


def advance(stream: Any, offset: int) -> None:
    """Moves a stream from its start to `offset`."""
    if stream.seekable():
        stream.seek(offset)
        return
    while offset and (skipped := len(stream.read(min(offset, 2**20)))):
        offset -= skipped


class Text:
    """A text file as bytes whose lines end in LF or CRLF. They are UTF-8, or else Windows-1252."""

    def __init__(self, path: str, stream: Any) -> None:
        self.path, self.offset = path, 0
        if stream.seekable():
            head = stream.read(_HEAD)
            stream.seek(0)
        else:
            head = stream.peek(_HEAD)[:_HEAD]
        wide = _wide_encoding(head)
        if not wide and head.count(0) > max(len(head) // 100, 2):
            raise Refusal(f"{path} is not text. Leave it out, or set grain_file_type to its format.")
        if wide or (b"\r" in head[:-1] and b"\n" not in head):
            encoding = wide or "latin-1"
            decoded = io.TextIOWrapper(stream, encoding)
            stream = io.BufferedReader(_Pulled(lambda size: decoded.read(size).encode("utf-8" if wide else encoding)))
            head = stream.peek(_HEAD)[:_HEAD]
        self.stream, self.head = stream, head.removeprefix(codecs.BOM_UTF8)

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        """Keeps `self.offset` at the end of the last line given."""
        advance(self.stream, offset)
        self.offset, read = offset, self.stream.readline
        if not isinstance(self.stream, io.BufferedReader):  # A bucket's file takes no limit on a line.
            read = io.BufferedReader(_Pulled(self.stream.read), 2**16).readline
        while line := read(MAX_RECORD_BYTES + 1):
            self.offset += len(line)
            if len(line) > MAX_RECORD_BYTES:
                raise too_large(place(self.path, self.offset))
            yield line

    def whole(self) -> str:
        blocks, size = [], 0
        while block := self.stream.read(2**20):
            blocks.append(block)
            if (size := size + len(block)) > MAX_RECORD_BYTES:
                raise too_large(self.path)
        self.offset = size
        return self.decode(b"".join(blocks))

    def decode(self, content: bytes) -> str:
        """Of the bytes that end at `self.offset`."""
        try:
            return content.decode().removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            fault = self.offset - len(content) + error.start + 1
        # Any true UTF-8 means damage, and mostly high bytes mean some other code page.
        western = len(content.translate(None, bytes(range(128)))) <= max(len(content) // 3, 8)
        if western and not _MULTIBYTE.search(content) and not _MULTIBYTE.search(self.head):
            with contextlib.suppress(UnicodeDecodeError):
                text = content.decode("cp1252")
                console.warn_once(f"{self.path} is not UTF-8, and is read as Windows-1252.")
                return text
        raise Refusal(f"{place(self.path, fault)} is neither UTF-8 nor Windows-1252. Save the file as UTF-8.")


@contextlib.contextmanager
def open_text(path: str) -> Iterator[Text]:
    with unpacked(path) as stream:
        yield Text(path, stream)


def place(path: str, offset: int) -> str:
    """Names the line of the byte before `offset`. Lines are counted only for a message, as readers start anywhere."""
    line, left = 1, offset - 1
    with open_text(path) as text:
        while left > 0 and (block := text.stream.read(min(left, 2**22))):
            line, left = line + block.count(b"\n"), left - len(block)
    return f"{path}, line {line}"


def _wide_encoding(head: bytes) -> str | None:
    if marked := next((encoding for mark, encoding in _WIDE_MARKS.items() if head.startswith(mark)), None):
        return marked
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 64:
        encoding = "utf-16-be" if even > odd else "utf-16-le"
        return None if re.search("[\0-\x08\x0e-\x1a]", head.decode(encoding, "ignore")) else encoding
    return None


def _zstd(raw: Any) -> Callable[[int], bytes]:
    """Frame by frame, since the library's stream reader takes a file that was cut short for a complete one."""
    import zstandard

    def blocks() -> Iterator[bytes]:
        library, frame = zstandard.ZstdDecompressor(max_window_size=2**31), None
        while content := raw.read(2**13):
            while content:
                frame = frame or library.decompressobj()
                try:
                    yield frame.decompress(content)
                except zstandard.ZstdError as error:
                    raise OSError(str(error)) from None
                content, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if frame:
            raise EOFError("it ends in the middle of a zstd frame")

    filled = filter(None, blocks())
    return lambda _: next(filled, b"")


class _Pulled(io.RawIOBase):
    """A stream over a function that gives some more bytes, of about the asked size, and none at the end."""

    def __init__(self, pull: Callable[[int], bytes]) -> None:
        self._pull, self._left = pull, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(self._pull(len(buffer)))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size
