"""Settles how the ids and documents lie in flat token files, and says what had to be assumed.

A header or a side file comes first, then `token_file_dtype` and `token_file_separator`, and then the first ids.

The documents' bounds are found once, and kept in a file of little-endian int64: the place of each document's first id,
then the end of the last. Its name has the format's version, and a digest of all that decides its content.
"""

import csv
import dataclasses
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from MaxText import console, storage
from MaxText.data.formats import decoding
from MaxText.data.formats.files import File, named, write_once
from MaxText.data.formats.records import damaged, naming_faults
from MaxText.data.formats.tokens import Layout, SideFiles, read_header
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import DataKeys

_DTYPES = {dtype.itemsize: dtype for dtype in map(np.dtype, ["u1", "<u2", "<u4", "<i8"])}
PLAUSIBLE_IDS = 2**19  # No vocabulary in use is larger. Two narrow ids that are read as one nearly always are.
_SAMPLE_BYTES = 2**16
_SAMPLE_IDS = 2**18
_SAMPLED_FILES = 16
# Each is the largest id that ordinary text gets from its tokenizer, and is known by that.
_END_OF_TEXT = {
    50256: "GPT-2",
    50279: "OLMo",
    100257: "cl100k and OLMo 2",
    128000: "Llama 3",
    128001: "Llama 3",
    151643: "Qwen",
    199999: "o200k",
}
_BOUNDS_FORMAT = 1
_BOUND = np.dtype("<i8")
_IDS_PER_READ = 2**21
_ENDS_PER_READ = 2**16
_HASHED_BYTES = 2**12


def settle(
    files: Sequence[File], keys: DataKeys, vocab_size: int, key: str, bounds_folder: str, marks: Sequence[int]
) -> list[File]:
    """Returns the files, ready to be read. `key` names them, and `marks` are the run's EOS and BOS, if it has those."""
    stated = [_stated_layout(file, bounds_folder) for file in files]
    untyped = [file for file, layout in zip(files, stated, strict=True) if not layout]
    dtype = _dtype(untyped, keys, vocab_size, key)
    files = [
        dataclasses.replace(file, detail=layout or _plain_layout(file, dtype))
        for file, layout in zip(files, stated, strict=True)
    ]
    separator, leads = _separator([file for file in files if not file.detail.side_files.index], keys, key, marks)
    return [_finished(file, separator, leads, bounds_folder) for file in files]


def _stated_layout(file: File, bounds_folder: str) -> Layout | None:
    """Returns the layout, if a header or a side file tells the ids' type."""
    sides: SideFiles = file.detail
    bounds = _bounds_from_index(sides.index, bounds_folder) if sides.index else None
    indexed = _last_bound(bounds) if bounds else None
    if header := read_header(file):
        if header.dtype == bool:
            raise Refusal(f"{file.path} holds flags, not token ids. Leave it out.")
        layout = Layout(header.dtype, header.offset, header.count, sides, header.row_length)
        layout = dataclasses.replace(layout, separator_leads=header.separator_leads)
    elif sides.index and indexed is not None:
        layout = _layout_of_count(file, indexed, sides.index)
    elif sides.metadata and (width := re.match(rb".*\|([24])\r?\n", sides.metadata.head(2**12))):
        layout = _plain_layout(file, _DTYPES[int(width[1])])
    elif sides.loss_mask:
        layout = _layout_of_count(file, _mask_count(sides.loss_mask), sides.loss_mask)
    else:
        return None
    if sides.index and indexed != layout.count:
        raise _mismatch(file, sides.index)
    if sides.loss_mask and _mask_count(sides.loss_mask) != layout.count:
        raise _mismatch(file, sides.loss_mask)
    return dataclasses.replace(layout, bounds=bounds)


def _layout_of_count(file: File, count: int, side_file: File) -> Layout:
    """Returns the layout of a file without a header, whose side file tells the number of its ids."""
    if not count and not any(file.head(_SAMPLE_BYTES)):  # Dolma leaves a file that it never used full of zeros.
        return Layout(_DTYPES[2], 0, 0, file.detail)
    if not count or file.size % count or file.size // count not in _DTYPES:
        raise _mismatch(file, side_file)
    return _plain_layout(file, _DTYPES[file.size // count])


def _plain_layout(file: File, dtype: np.dtype) -> Layout:
    if file.size % dtype.itemsize:
        raise Refusal(
            f"{file.path} has {file.size:,} bytes, which is no whole number of {dtype.name} ids. "
            "Copy it again if it was cut short, or set token_file_dtype."
        )
    return Layout(dtype, 0, file.size // dtype.itemsize, file.detail)


def _mask_count(mask: File) -> int:
    header = read_header(mask)
    if header and header.dtype.itemsize != 1:
        raise Refusal(f"{mask.path} holds {header.dtype}, but a loss mask has a byte for each id. Save it as bool.")
    return header.count if header else mask.size


def _mismatch(file: File, side_file: File) -> Refusal:
    return Refusal(f"{side_file.path} does not describe the {file.size:,} bytes of {file.name}. Copy both again.")


def _dtype(files: Sequence[File], keys: DataKeys, vocab_size: int, key: str) -> np.dtype:
    """Returns the type of the ids in the files that do not tell it."""
    given = keys.token_file_dtype
    looks = {_apparent_dtype(file, vocab_size): file for file in files if file.size}
    if given != "auto":
        dtype = np.dtype(given).newbyteorder("<")
        if not files:
            console.say(f"note: token_file_dtype has no effect on {key}, whose files tell their own type.")
        for apparent, file in looks.items():
            # Narrow ids that are read as wide ones lie beyond the vocabulary, unless every second one is 0.
            is_wider = apparent.itemsize > dtype.itemsize > 1 and 0 < _sample(file, apparent).max() < vocab_size
            if is_wider and keys.data_rules > 1:
                raise Refusal(
                    f"{file.path} holds {apparent.name} ids, so token_file_dtype={given} would put zeros between them. "
                    f"Set token_file_dtype={apparent.name}."
                )
        return dtype
    if not looks:
        return _DTYPES[2]
    if len(looks) > 1:
        differing = " and ".join(f"{file.path} like {dtype.name}" for dtype, file in looks.items())
        raise Refusal(f"The ids of {key} look unlike: {differing}. Set token_file_dtype, or list the files apart.")
    ((dtype, file),) = looks.items()
    if (largest := int(_sample(file, dtype).max(initial=0))) >= vocab_size:
        raise Refusal(
            f"{file.path} has no header. Read as {dtype.name}, it has the token id {largest}, but "
            f"vocab_size={vocab_size}. Raise vocab_size, or set token_file_dtype if the ids are of another type."
        )
    console.say(f"data: {key}: assumed {dtype.name} ids, as no header tells their type. token_file_dtype sets it.")
    return dtype


def _apparent_dtype(file: File, vocab_size: int) -> np.dtype:
    """Returns the widest type in which the first ids are plausible. Any narrower one would fit too, with zeros."""
    for dtype in (_DTYPES[8], _DTYPES[4]):
        if file.size % dtype.itemsize == 0:
            ids = _sample(file, dtype)
            if ids.min() >= 0 and ids.max() < max(vocab_size, PLAUSIBLE_IDS):
                return dtype
    return _DTYPES[2]


def _sample(file: File, dtype: np.dtype) -> np.ndarray:
    head = file.head(_SAMPLE_BYTES)
    return np.frombuffer(head, dtype, len(head) // dtype.itemsize)


def _separator(files: Sequence[File], keys: DataKeys, key: str, marks: Sequence[int]) -> tuple[int | None, bool]:
    """Returns the id between the documents of files without an index, and whether it begins each."""
    given = keys.token_file_separator
    if given == "auto":  # The rows of a matrix are its documents.
        files = [file for file in files if not file.detail.row_length]
    elif not files:
        console.say(f"note: token_file_separator has no effect on {key}, whose side files tell the documents.")
    files = [file for file in files if file.detail.count]
    if not files or given == -1:
        return None, False

    if given == "auto":
        samples = [file.detail.ids(file)[:_SAMPLE_IDS] for file in files[:_SAMPLED_FILES]]
        ends = [file.detail.ids(file)[-_SAMPLE_IDS:] for file in files[:_SAMPLED_FILES] if marks]
        own = [mark for mark in marks if any(mark in ids for ids in [*samples, *ends])]
        separator = own[0] if own else max(int(ids.max()) for ids in samples)
        if not own and separator not in _END_OF_TEXT:
            console.say(
                f"data: {key}: assumed that each file is one document, as nothing marks any in {named(files)}. "
                "token_file_separator names the id between them."
            )
            return None, False
        whose = "the run's tokenizer" if own else _END_OF_TEXT[separator]
        reason = f", the end of text of {whose}. token_file_separator sets another, or -1 for none"
    else:
        separator = given
        reason = ""
    first = files[0]
    is_bos = given == "auto" and separator in marks[1:] and separator != marks[0]
    leads = is_bos or first.detail.separator_leads or int(first.detail.ids(first)[:1][0]) == separator
    console.say(f"data: {key}: assumed that each document {'begins' if leads else 'ends'} with id {separator}{reason}.")
    return separator, leads


def _finished(file: File, separator: int | None, leads: bool, bounds_folder: str) -> File:
    layout: Layout = file.detail
    if not layout.side_files.index:
        layout = dataclasses.replace(layout, separator=separator, separator_leads=leads)
        if not layout.is_undivided:
            layout = dataclasses.replace(layout, bounds=_bounds_from_ids(file, layout, bounds_folder))
    reading = repr((layout.dtype.str, layout.separator, layout.separator_leads))
    return dataclasses.replace(file, detail=layout, reading=reading)


def _bounds_from_index(index: File, folder: str) -> File:
    """Returns the bounds that datatrove's .index or Dolma's .csv.gz lists."""
    ends = _datatrove_ends(index) if index.name.endswith(".index") else _dolma_ends(index)
    return _stored_bounds(index, "index", ends, folder)


def _bounds_from_ids(file: File, layout: Layout, folder: str) -> File:
    """Returns the bounds that a separator and the rows of a matrix make."""
    rules = repr((layout.dtype.str, layout.separator, layout.separator_leads))
    return _stored_bounds(file, rules, _marked_ends(file, layout), folder)


def _last_bound(bounds: File) -> int:
    """Returns the number of ids that the bounds cover."""
    return int.from_bytes(storage.read_range(bounds.path, bounds.size - _BOUND.itemsize), "little")


def _stored_bounds(source: File, rules: str, ends: Iterator[np.ndarray], folder: str) -> File:
    def blocks() -> Iterator[bytes]:
        before = np.zeros(1, _BOUND)
        yield before.tobytes()
        with naming_faults(source.path):
            for block in ends:
                bounds = np.concatenate([before, block], dtype=_BOUND)
                if (bounds[1:] < bounds[:-1]).any():
                    raise damaged(source.path)
                yield bounds[1:].tobytes()
                before = bounds[-1:]

    place = source.path if source.remote else os.path.abspath(source.path)
    inputs = repr((place, source.size, source.version, rules)).encode() + source.head(_HASHED_BYTES)
    return write_once(os.path.join(folder, f"v{_BOUNDS_FORMAT}-{xxhash.xxh3_128_hexdigest(inputs)}.bin"), blocks())


def _datatrove_ends(index: File) -> Iterator[np.ndarray]:
    """The index has each document's end, in ids, as uint64."""
    if index.size % _BOUND.itemsize:
        raise damaged(index.path)
    with storage.open_bytes(index.path) as stream:
        while block := stream.read(_ENDS_PER_READ * _BOUND.itemsize):
            yield np.frombuffer(block, _BOUND)


def _dolma_ends(index: File) -> Iterator[np.ndarray]:
    """Each row has a document's start and end, in ids, and then where its text came from."""
    end = 0
    with decoding.open_decompressed(index.path) as (stream, _):
        rows = filter(None, csv.reader(io.TextIOWrapper(stream, "latin-1", newline="")))
        while block := list(itertools.islice(rows, _ENDS_PER_READ // 8)):
            ends = []
            for row in block:
                if len(row) < 2 or row[0] != str(end) or not row[1].isdecimal():
                    raise Refusal(
                        f"{index.path} is not Dolma's list of documents: the one at id {end} is {','.join(row)!r:.60}. "
                        "Copy it again, or move it away and set token_file_separator."
                    )
                end = int(row[1])
                ends.append(end)
            yield np.array(ends, _BOUND)


def _marked_ends(file: File, layout: Layout) -> Iterator[np.ndarray]:
    """A file may begin or end in the middle of a document. That part is a document too, so no id is left out."""
    with storage.open_bytes(file.path) as stream:
        stream.seek(layout.offset)
        for start in range(0, layout.count, _IDS_PER_READ):
            stop = min(start + _IDS_PER_READ, layout.count)
            ends = np.empty(0, _BOUND)
            if layout.separator is not None:
                ids = np.frombuffer(stream.read((stop - start) * layout.dtype.itemsize), layout.dtype)
                ends = start + np.flatnonzero(ids == layout.separator) + (0 if layout.separator_leads else 1)
            if layout.row_length:
                ends = np.union1d(ends, np.arange(start + -start % layout.row_length, stop, layout.row_length))
            yield ends[(ends > 0) & (ends < layout.count)]
    yield np.array([layout.count])
