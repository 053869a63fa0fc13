"""The table of formats: how each is recognised and read. A plug-in adds to it with `register_format`."""

import dataclasses
import enum
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence

from MaxText.data.formats import (
    arrayrecord,
    arrow,
    csv,
    dataset,
    decoding,
    hf,
    jsonl,
    litdata,
    mds,
    megatron,
    parquet,
    text,
    tfds,
    tfrecord,
    tokens,
    webdataset,
)
from MaxText.data.formats.files import File
from MaxText.data.formats.records import (
    MAX_RECORD_BYTES,
    Columns,
    Cursor,
    Part,
    ReadFile,
    Record,
    TokenShard,
    naming_faults,
    read_items,
)
from MaxText.errors import Refusal

_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")


class Access(enum.Enum):
    """What it costs to read a part of a file."""

    RANDOM = enum.auto()  # Many small parts cost no more than one large one.
    RANGES = enum.auto()  # A part can be read without the rest, but each costs some work to find.
    SEQUENTIAL = enum.auto()  # Whoever reads a part has to read all of the file.


@dataclasses.dataclass(frozen=True)
class Format:
    """One entry of the table."""

    read: Callable[[Part, Columns, Cursor], Iterator[Record]]
    access: Access
    file_names: str = ""  # A pattern for the lower-case names of its files, less any suffix of compression.
    is_text: bool = False  # Its files are text, with an encoding and lines.
    open_tokens: Callable[[File], TokenShard] | None = None  # For files of tokens with an index.
    version: int | None = None  # Only a plug-in's reader has one.


def _token_format(open_tokens: Callable[[File], TokenShard], access: Access, file_names: str = "") -> Format:
    return Format(functools.partial(_read_tokens, open_tokens), access, file_names, open_tokens=open_tokens)


def _read_tokens(
    open_tokens: Callable[[File], TokenShard], part: Part, columns: Columns, cursor: Cursor
) -> Iterator[Record]:
    """Yields the documents of a token file, for a mixture that is streamed. The offset is that of the first token."""
    shard = open_tokens(part.file)
    count = len(shard.bounds) - 1
    for number in part.numbers(count, cursor):
        start, stop = shard.bounds[number : number + 2].tolist()
        if stop - start > MAX_RECORD_BYTES // 4:
            raise Refusal(
                f"{part.file.path} has a document of {stop - start:,} ids, which is too long for a mixture that is "
                "streamed. Set token_cache=true, or token_file_separator."
            )
        cells = columns.only(shard.tokens[start:stop])
        if shard.loss_mask is not None:
            cells[1 + columns.optional.index("loss_mask")] = shard.loss_mask[start:stop]
        yield Record(cells, Cursor(start, number + 1), (number + 1) / count)


# The values of `grain_file_type`.
_FILE_FORMATS = {
    "text": Format(text.read, Access.RANGES, is_text=True),
    "jsonl": Format(jsonl.read, Access.RANDOM, r"\.(jsonl?|ndjson|jsonlines)$", is_text=True),
    "csv": Format(csv.read, Access.SEQUENTIAL, r"\.(csv|tsv|tab)$", is_text=True),
    "parquet": Format(parquet.read, Access.RANGES, r"\.(parquet|pq)$"),
    "arrow": Format(arrow.read, Access.RANGES, r"\.(arrows?|feather)$"),
    "arrayrecord": Format(arrayrecord.read, Access.RANGES, r"[._]array_?record[^.]*$"),
    "tfrecord": Format(tfrecord.read, Access.SEQUENTIAL, r"[._]tfrec[^.]*$"),
    "mds": Format(mds.read, Access.RANDOM),
    "webdataset": Format(webdataset.read, Access.SEQUENTIAL, r"\.(tar|tgz)$"),
    "tokens": _token_format(tokens.open_tokens, Access.RANDOM, r"\.(bin|npy|ds)$"),
    "megatron": _token_format(megatron.open_tokens, Access.RANDOM, r"\.idx$"),
    "litdata": _token_format(litdata.open_tokens, Access.RANGES),
}
# What other keys, `api.train` or a file's content name.
_OTHER_FORMATS = {
    "hf": Format(hf.read, Access.SEQUENTIAL),
    "json_stream": Format(jsonl.read, Access.SEQUENTIAL, is_text=True),  # JSON that is known to allow no jumps.
    "tfds_parquet": Format(tfds.read_parquet, Access.RANGES),
    "dataset": Format(dataset.read, Access.RANDOM),
}
_BUILT_IN = {"auto", *_FILE_FORMATS, *_OTHER_FORMATS}


def register_format(name: str, read: ReadFile, *, suffixes: Sequence[str] = (), version: int = 1) -> None:
    """Adds a file format, which `grain_file_type=NAME` then selects.

    Args:
        name: It must not be that of a built-in format. Registering it again replaces the reader.
        read: Takes a file's path, which may be in a bucket, and yields its documents: each a text, a sequence of
            token ids, or a mapping of columns. It must yield the same ones in the same order every time, because a
            saved position is a count of them. Several threads may call it at once.
        suffixes: Endings of file names, such as ".xml", that select the format when `grain_file_type` is auto.
        version: Raise it when `read` yields other documents from the same file. Token caches are then built anew,
            and a run that began with the earlier version is told that its data has changed.
    """
    if name in _BUILT_IN or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise Refusal(f"A format cannot be named {name!r}. Choose one word, other than {', '.join(sorted(_BUILT_IN))}.")
    if not callable(read):
        raise Refusal(f"The reader of the format {name} is {read!r:.40}. Give a function that takes a file's path.")
    if isinstance(suffixes, str) or not all(suffixes):
        raise Refusal(f"The format {name} has suffixes={suffixes!r}. Give a list of endings, such as ['.xml'].")
    file_names = "|".join(f"{re.escape(suffix.lower())}$" for suffix in suffixes)
    _FILE_FORMATS[name] = Format(functools.partial(read_items, read), Access.SEQUENTIAL, file_names, version=version)


def check_file_type(file_type: str) -> None:
    if file_type != "auto" and file_type not in _FILE_FORMATS:
        raise Refusal(
            f"grain_file_type={file_type} is not a known format. Use one of auto, {', '.join(_FILE_FORMATS)}, "
            "or list the module that registers it in plugins."
        )


def format_of(path: str) -> str:
    """Returns the format that a file's name suggests. A plug-in's suffixes come first, and any other name is text."""
    name = os.path.basename(path).lower()
    bare = _SHARD_NUMBER.sub("", decoding.COMPRESSED_NAME.sub("", name))
    bare = decoding.COMPRESSED_NAME.sub("", bare)
    return _format_named(name, of_plugin=True) or _format_named(bare, of_plugin=False) or "text"


def is_named_as_json(path: str) -> bool:
    """Returns whether a file's name ends as that of JSON does, but for a suffix of compression."""
    return bool(re.search(_FILE_FORMATS["jsonl"].file_names, decoding.COMPRESSED_NAME.sub("", path.lower())))


def is_of_plugin(path: str) -> bool:
    """Returns whether a plug-in has registered the suffix of a file's name."""
    return bool(_format_named(os.path.basename(path).lower(), of_plugin=True))


def _format_named(name: str, of_plugin: bool) -> str | None:
    for format_name, entry in _FILE_FORMATS.items():
        if (entry.version is not None) == of_plugin and entry.file_names and re.search(entry.file_names, name):
            return format_name
    return None


def read(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    """Yields the records of a part of a file, from the cursor on. Any fault is refused with the file's name."""
    with naming_faults(part.file.path):
        yield from _entry(part.file).read(part, columns, cursor)


def access(file: File) -> Access:
    if file.format == "jsonl" and decoding.COMPRESSED_NAME.search(file.path):
        return Access.SEQUENTIAL
    if file.format == "mds" and mds.is_compressed(file):
        return Access.SEQUENTIAL
    return _entry(file).access


def is_one_document(file: File) -> bool:
    return file.format == "text" or tokens.is_undivided(file)


def is_text_file(file: File) -> bool:
    return _entry(file).is_text


def is_token_file(file: File) -> bool:
    return _entry(file).open_tokens is not None


def open_tokens(file: File) -> TokenShard:
    """Returns the tokens and the index of a token file."""
    opener = _entry(file).open_tokens
    assert opener, file
    return opener(file)


def reader_version(file: File) -> tuple[str, int] | str | None:
    """Returns what decides the file's records besides its bytes: a plug-in's name and version, or its `reading`."""
    version = _entry(file).version
    return (file.reading or None) if version is None else (file.format, version)


def is_read_by_offset(file: File) -> bool:
    """Returns whether a reader may begin in the middle of the file, without knowing how many records lie before."""
    return is_text_file(file) and access(file) is Access.RANDOM


def record_key(file: File, after: Cursor) -> int:
    """Returns a number that tells the record before the cursor from the file's others, wherever its reader began."""
    if is_token_file(file) or (after.offset and is_read_by_offset(file)):
        return after.offset
    return after.number


def place(file: File, after: Cursor) -> str:
    """Returns where the record before the cursor is, for a message."""
    if file.format == "text":
        return file.path
    if file.format == "dataset":
        return dataset.place(after.number - 1)
    if is_text_file(file) and after.offset:
        return decoding.place(file, after.offset)
    return f"{file.path}, record {after.number}"


def _entry(file: File) -> Format:
    return _FILE_FORMATS.get(file.format) or _OTHER_FORMATS[file.format]
