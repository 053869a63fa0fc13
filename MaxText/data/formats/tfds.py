"""A data set that tensorflow-datasets (TFDS) prepared.

TFDS reads the folder's metadata, and says which records of which shards a split or a slice has. It is imported on
first use, and is given nothing but that folder: it needs no TensorFlow for this, and asks no server.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from MaxText import console, storage
from MaxText.data.formats import parquet, tfrecord
from MaxText.data.formats.files import File, Listing
from MaxText.data.formats.records import Columns, Cursor, Part, Record
from MaxText.errors import Refusal

_METADATA = "dataset_info.json"
_FEATURES = "features.json"
_FORMATS = {"array_record": "arrayrecord", "tfrecord": "tfrecord", "parquet": "tfds_parquet"}  # The first is preferred.
_SHARD_NAME = re.compile(r"[^-]+-(?P<split>.+)\.(?P<suffix>tfrecord|array_record|parquet)-\d+-of-(?P<count>\d+)")


def find(root: str, name: str, split: str, name_key: str, split_key: str) -> list[File]:
    """Returns the shards of a split, or of a slice such as train[:90%].

    `name` is as c4/en:3.0.1. Without a version, or with * in it, the newest that matches is read. The keys are those
    that hold `name` and `split`, for messages.
    """
    if not root:
        raise Refusal(f"dataset_type=tfds needs dataset_path, the folder that holds {name}.")
    folder, present = _newest_version(root, name, name_key)
    named = [shard for path in present if (shard := _SHARD_NAME.fullmatch(os.path.basename(path)))]
    suffix = next((suffix for suffix in _FORMATS if any(shard["suffix"] == suffix for shard in named)), None)
    if not suffix:
        raise Refusal(f"{folder} has no TFRecord, ArrayRecord or Parquet shard. Prepare it in one of those formats.")

    if f"{folder}/{_METADATA}" in present:
        shards = _shards_by_metadata(folder, suffix, split, split_key)
        expected = len(shards)
    else:
        shards, expected = _shards_by_name(folder, [x for x in named if x["suffix"] == suffix], split, split_key)
    files = [
        dataclasses.replace(File.at(path, present[path]), format=_FORMATS[suffix], records=records)
        for path, records in shards
        if path in present
    ]
    if len(files) != expected:
        raise Refusal(f"{folder} has {len(files)} of the {expected} shards of {split}. Copy the rest.")
    if not files:
        raise Refusal(f"{split_key}={split} selects no record of {folder}. Widen it.")
    return files


def split_of(file: File) -> str | None:
    """Returns the split of a file that is named as TFDS names its shards."""
    name = _SHARD_NAME.fullmatch(file.name)
    return name["split"] if name else None


def is_shard(file: File, listing: Listing) -> bool:
    """Returns whether TFDS wrote a file that a glob or folder matched."""
    return bool(split_of(file) and listing.find(os.path.join(os.path.dirname(file.path), _FEATURES)))


def without_copies(files: Sequence[File], pattern: str) -> list[File]:
    """Returns only the newest version of each data set, in one file format. The others hold the same records."""

    def copy_of(file: File) -> tuple[str, tuple[list[int], int]] | None:
        """Returns a shard's data set, and what makes its copy preferable."""
        name = _SHARD_NAME.fullmatch(file.name)
        if not name:
            return None
        folder = os.path.dirname(file.path)
        parent, version = os.path.split(folder)
        preference = -list(_FORMATS).index(name["suffix"])
        if re.fullmatch(r"\d+\.\d+\.\d+", version):
            return parent, ([int(number) for number in version.split(".")], preference)
        return None

    copies = [copy_of(file) for file in files]
    best = dict(sorted(filter(None, copies)))
    is_read = [not copy or copy[1] == best[copy[0]] for copy in copies]
    if others := [file for file, read in zip(files, is_read, strict=True) if not read]:
        folders = ", ".join(sorted({os.path.dirname(file.path) for file in others}))
        console.say_once(f"data: {pattern} has a TFDS data set more than once. The copies in {folders} are left out.")
    return [file for file, read in zip(files, is_read, strict=True) if read]


def read_parquet(part: Part, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    """Yields the records of a Parquet shard, whose one column holds serialized tf.train.Example."""
    for record in parquet.read(part, Columns(("data",), "dataset_name"), cursor):
        place = f"{part.file.path}, record {record.after.number}"
        yield record._replace(cells=tfrecord.example_cells(record.cells[0], columns, place))


def _newest_version(root: str, name: str, key: str) -> tuple[str, Mapping[str, storage.FileInfo]]:
    """Returns the folder of the newest version that `name` matches, and its files."""
    title, _, version = name.partition(":")
    pattern = f"{os.path.expanduser(root).rstrip('/')}/{title}/{version or '*'}"
    try:
        present = storage.find(f"{pattern}/*")
    except Refusal:
        raise
    except Exception as error:  # Storage clients share no base class.
        raise Refusal(f"{key}: {pattern} cannot be read: {storage.reason(error)}. Check dataset_path.") from None
    folders = {os.path.dirname(path) for path in present if "-of-" in os.path.basename(path)}
    if not folders:
        raise Refusal(f"{key}: no prepared data set matches {pattern}. Check it, and dataset_path.")
    folder = max(folders, key=lambda path: [int(number) for number in re.findall(r"\d+", path)])
    return folder, {path: info for path, info in present.items() if os.path.dirname(path) == folder}


def _shards_by_metadata(folder: str, suffix: str, split: str, key: str) -> list[tuple[str, range | None]]:
    """Returns each shard's path, and its records where the split takes only some."""
    from tensorflow_datasets.core import ShardedFileTemplate, SplitDict, dataset_info

    try:
        info = dataset_info.read_proto_from_builder_dir(folder)
        template = ShardedFileTemplate(data_dir=folder, dataset_name=info.name, filetype_suffix=suffix)
        splits = SplitDict.from_proto(info.splits, template)
    except Exception as error:  # From JSON, protobuf or storage.
        raise Refusal(f"{folder}/{_METADATA} cannot be read: {storage.reason(error)}. Copy it again.") from None
    if split in splits:
        return [(f"{folder}/{name}", None) for name in splits[split].filenames]
    try:
        instructions = splits[split].file_instructions
    except (ValueError, KeyError, AssertionError) as error:
        raise Refusal(
            f"{folder} has no split {split}. Its splits: {', '.join(splits)}. TFDS says: {storage.reason(error)}\n"
            f"Set {key} to one of them, or to a slice such as 'train[:90%]'."
        ) from None
    shards = []
    for shard in instructions:
        records = range(shard.skip, shard.skip + shard.take)
        if records:
            is_whole = len(records) == shard.examples_in_shard
            shards.append((f"{folder}/{os.path.basename(shard.filename)}", None if is_whole else records))
    return shards


def _shards_by_name(
    folder: str, names: list[re.Match[str]], split: str, key: str
) -> tuple[list[tuple[str, range | None]], int]:
    """Returns the shards of a split that were copied without the metadata, and how many their names announce."""
    own = [name for name in names if name["split"] == split]
    if not own:
        splits = ", ".join(sorted({name["split"] for name in names}))
        raise Refusal(
            f"{folder} has no split {split}. Its splits: {splits}. Set {key} to one; a slice needs {_METADATA} there."
        )
    return [(f"{folder}/{name.string}", None) for name in own], int(own[0]["count"])
