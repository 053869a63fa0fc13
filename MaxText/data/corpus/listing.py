"""From globs and folders to files, each with its format."""

import os
import re
import sysconfig

from MaxText import storage
from MaxText.data.corpus import recognition, splits
from MaxText.data.corpus.files import File, Listing
from MaxText.data.corpus.recognition import Hints
from MaxText.data.corpus.splits import WantedSplit
from MaxText.data.formats import table, tfds
from MaxText.errors import Refusal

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
        files = recognition.data_files(listing, hints) if listing.files else []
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
