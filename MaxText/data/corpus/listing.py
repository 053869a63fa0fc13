"""From globs and folders to files. The format of each is told by its name, the files beside it, or its content."""

import contextlib
import dataclasses
import itertools
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence

from MaxText import console, storage
from MaxText.data import grain_ops
from MaxText.data.corpus import splits, strays
from MaxText.data.corpus.splits import WantedSplit
from MaxText.data.formats import (
    arrow,
    decoding,
    jsonl,
    litdata,
    mds,
    megatron,
    parquet,
    table,
    tfds,
    tokens,
)
from MaxText.data.formats.files import File, Listing, named
from MaxText.data.formats.records import MAX_RECORD_BYTES, fold
from MaxText.errors import Refusal

_VAGUE_FORMATS = ("text", "csv", "tokens")  # A name that suggests one of these gives way to the content.
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"')
_TAR_MAGIC = slice(257, 262)
_REMOTE_THREADS = 32
_TEXT_LIKE_JSON = "text that begins like JSON"


@dataclasses.dataclass(frozen=True)
class Hints:
    """What the keys say about the files."""

    file_type: str = "auto"
    encoding: str = ""
    column: str = "text"
    rules: int = 2  # The run's `data_rules`.


_NO_HINTS = Hints()
_EVERY_SPLIT = WantedSplit()


def find_files(patterns: str, key: str, hints: Hints = _NO_HINTS, split: WantedSplit = _EVERY_SPLIT) -> list[File]:
    """Expands globs and folders, separated by commas, in a fixed order. A file that is named twice counts once.

    `key` is the key that holds the patterns, for messages. Each pattern is judged by itself, so a file that is listed
    by its name is always read.
    """
    table.check_file_type(hints.file_type)
    listed = [patterns] if os.path.exists(patterns) else [pattern.strip() for pattern in patterns.split(",")]
    files: dict[str, File] = {}
    for pattern in filter(None, listed):
        for file in _matches(pattern, key, hints, split):
            files[file.path if file.remote else os.path.abspath(file.path)] = file
    if not files:
        raise Refusal(f"{key} names no file. Give a glob or a folder.")
    return list(files.values())


def _matches(pattern: str, key: str, hints: Hints, split: WantedSplit) -> list[File]:
    pattern = os.path.expanduser(pattern.replace("{stdlib}", sysconfig.get_path("stdlib")))
    try:
        found = storage.find(pattern) or storage.find(f"{pattern}.bin")  # Megatron's files are named by their prefix.
        listing = Listing([File.at(path, info) for path, info in found.items() if not _is_hidden(path, pattern)])
        files = _data_files(listing, hints) if listing.files else []
    except Refusal:
        raise
    except Exception as error:  # Storage clients share no base class.
        reason = storage.reason(error)
        raise Refusal(f"{key}: {pattern} cannot be read: {reason}. Check the path and its permissions.") from None
    if not files:
        is_relative = not storage.is_remote(pattern) and not os.path.isabs(pattern)
        where = f" (from {os.getcwd()})" if is_relative else ""
        raise Refusal(f"{key}: no file matches {pattern}{where}. Check the path.")
    files = splits.choose(files, listing, split, pattern)
    return tfds.without_copies(files, pattern) if hints.rules > 1 else files


def _is_hidden(path: str, pattern: str) -> bool:
    """A bucket's listing goes into hidden folders, such as .git and TFDS's .config. A disk's does not."""
    fixed_start = re.split(r"[*?[]", pattern)[0].rstrip("/")
    return storage.is_remote(path) and "/." in path[len(fixed_start) :] and "/." not in pattern[len(fixed_start) :]


def _data_files(listing: Listing, hints: Hints) -> list[File]:
    """Returns the files that hold data, each with its format. The others are named in a message."""
    kind = hints.file_type
    if kind == "text":
        return listing.files
    if kind == "litdata" or (kind == "auto" and any(map(litdata.is_litdata, listing.files))):
        strays.report([file for file in listing.files if not litdata.is_litdata(file)])
        return litdata.chunks(listing)
    shards = mds.shards(listing) if kind in ("auto", "mds") else []
    if kind == "mds":
        if not shards:
            raise Refusal(f"grain_file_type=mds, but there is no index.json or .mds file among {named(listing.files)}.")
        strays.report([file for file in listing.files if not mds.is_mds(file)])
        return shards

    files = [file for file in listing.files if not (shards and mds.is_mds(file))]
    left_out = arrow.unlisted(listing) + strays.backups(files, has_other_data=bool(shards))
    files = _without(files, left_out + _side_files(files, listing))
    if kind == "auto":
        files = _by_content([_by_name(file, listing) for file in files], hints)
    else:
        files = [dataclasses.replace(file, format=kind) for file in files]
    files = shards + files
    found = strays.among(files, by_name_alone=kind != "auto")
    strays.report(left_out + found)
    files = _without(files, found)
    strays.warn_of_texts(files)
    return _with_side_files(files, listing, kind)


def _without(files: Sequence[File], others: Sequence[File]) -> list[File]:
    paths = {file.path for file in others}
    return [file for file in files if file.path not in paths]


def _side_files(files: Sequence[File], listing: Listing) -> list[File]:
    """Returns the files that are read with a token file, and not by themselves."""
    sides = [
        file
        for file in files
        if tokens.SIDE_FILE_NAME.fullmatch(file.name)
        or (file.name.endswith(".csv.gz") and file.path.removesuffix(".csv.gz") + ".npy" in listing)
    ]
    return sides if len(sides) < len(files) else []


def _by_name(file: File, listing: Listing) -> File:
    kind = table.format_of(file.path)
    stem, suffix = os.path.splitext(file.path)
    if kind == "tokens" and suffix == ".bin" and (stem.endswith("_document") or listing.find(f"{stem}.idx")):
        kind = "megatron"
    elif kind == "megatron" and not listing.find(f"{stem}.bin") and not megatron.is_index(file):
        kind = "text"  # Other tools index their files under that name too.
    return dataclasses.replace(file, format=kind)


def _by_content(files: list[File], hints: Hints) -> list[File]:
    if any(file.remote for file in files):
        kinds = list(grain_ops.parallel_map(lambda file: _sniff(file, hints), files, _REMOTE_THREADS))
    else:
        kinds = [_sniff(file, hints) for file in files]
    doubtful = [file for file, kind in zip(files, kinds, strict=True) if kind == _TEXT_LIKE_JSON]
    if doubtful:
        console.warn_once(
            f"Read as plain text, though they begin like JSON: {named(doubtful)}. grain_file_type settles that."
        )
    return [_as_format(file, kind) for file, kind in zip(files, kinds, strict=True)]


def _as_format(file: File, kind: str) -> File:
    if kind == _TEXT_LIKE_JSON:
        return file
    # Version 0.1.0 read JSON under other names as text, and its saved positions must not pass for these.
    is_renamed = kind in ("jsonl", "json_stream") and not table.is_named_as_json(file.path)
    return dataclasses.replace(file, format=kind, reading="json" if is_renamed else "")


def _sniff(file: File, hints: Hints) -> str:
    """Returns the format that a file's first bytes show, or else the one that it has."""
    with contextlib.suppress(Exception):  # Its reader will meet the same fault, and name it.
        if file.format == "jsonl":
            return _json_access(file, hints)
        if file.size and file.format in _VAGUE_FORMATS:
            with decoding.open_decompressed(file.path) as (stream, _):
                head = stream.read(512)
            kind = _binary_format(head)
            if not kind and b"{" in head:
                kind = _json_format(file, hints)
            return kind or file.format
    return file.format


def _json_access(file: File, hints: Hints) -> str:
    """A file with the plain name of JSON goes to one stream if it allows no jumps. A large array is shared by all."""
    is_plain_name = table.is_named_as_json(file.path)
    if is_plain_name and (file.size <= MAX_RECORD_BYTES or decoding.COMPRESSED_NAME.search(file.path)):
        return "jsonl"
    with decoding.open_text(dataclasses.replace(file, encoding=hints.encoding)) as text:
        return "jsonl" if jsonl.has_lines(text) and (is_plain_name or text.has_random_access) else "json_stream"


def _binary_format(head: bytes) -> str | None:
    if tokens.has_header(head):
        return "tokens"
    if head.startswith(parquet.MAGIC + b"\x15"):  # With the first byte of a page's header, which no text has.
        return "parquet"
    if head.startswith(arrow.MAGIC + b"\0\0"):
        return "arrow"
    if head[_TAR_MAGIC] == b"ustar" and b"\0" in head:
        return "webdataset"
    return None


def _json_format(file: File, hints: Hints) -> str | None:
    """A file is JSON records if its first object has the column, or if it begins with two objects."""
    with decoding.open_text(dataclasses.replace(file, encoding=hints.encoding)) as text:
        if not _JSON_START.match(text.head):
            return None
        rows = list(_until_a_fault(row for row, _ in itertools.islice(jsonl.values(text), 2)))
        has_column = bool(rows) and fold(hints.column) in map(fold, rows[0])
        has_two_objects = (jsonl.has_lines(text) or hints.rules > 1) and len(rows) == 2 and isinstance(rows[1], dict)
        # JSON Lines are never UTF-16, but that is what Notepad may save a .txt file as.
        is_unicode_text = text.is_wide and file.name.lower().endswith(".txt")
        if is_unicode_text or not (has_column or has_two_objects):
            return _TEXT_LIKE_JSON if file.format == "text" else None
        return "jsonl" if jsonl.has_lines(text) and text.has_random_access else "json_stream"


def _until_a_fault(rows: Iterator[dict]) -> Iterator[dict]:
    with contextlib.suppress(Refusal):
        yield from rows


def _with_side_files(files: list[File], listing: Listing, file_type: str) -> list[File]:
    prefixes = sorted({os.path.splitext(file.path)[0] for file in files if file.format == "megatron"})
    complete = []
    for file in files:
        if file.format == "tokens":
            if prefixes and file_type == "auto" and file.name.endswith(".bin"):  # It has lost its index.
                megatron.find(file.path.removesuffix(".bin"), listing)
            complete.append(tokens.find(file, listing))
        elif file.format == "parquet" and tfds.is_shard(file, listing):
            complete.append(dataclasses.replace(file, format="tfds_parquet"))
        elif file.format != "megatron":
            complete.append(file)
    return complete + [megatron.find(prefix, listing) for prefix in prefixes]
