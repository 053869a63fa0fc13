"""From globs and folders to files, each with its format."""

import dataclasses
import os
import re
import sysconfig

from MaxText import console, storage
from MaxText.data.corpus.files import File
from MaxText.data.formats import litdata, megatron, table
from MaxText.errors import Refusal

# Files that describe the data in a folder, and are no part of it.
_METADATA = re.compile(
    r"_.*|(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_infos?|features|state)\.json|.*\.(crc|md5|sha256)",
    re.IGNORECASE,
)


def find_files(patterns: str, key: str, file_type: str = "auto") -> list[File]:
    """Expands globs and folders, separated by commas, in a fixed order. A file that is named twice counts once.

    `key` is the key that holds the patterns, for messages.
    """
    table.check_file_type(file_type)
    listed = [patterns] if os.path.exists(patterns) else [pattern.strip() for pattern in patterns.split(",")]
    files: dict[str, File] = {}
    for pattern in filter(None, listed):
        for file in _matches(pattern, key, file_type):
            files[file.path if file.remote else os.path.abspath(file.path)] = file
    if not files:
        raise Refusal(f"{key} names no file. Give a glob or a folder.")
    return list(files.values())


def _matches(pattern: str, key: str, file_type: str) -> list[File]:
    pattern = os.path.expanduser(pattern.replace("{stdlib}", sysconfig.get_path("stdlib")))
    try:
        found = storage.find(pattern) or storage.find(f"{pattern}.bin")  # Megatron's files are named by their prefix.
        files = _with_formats([File.at(path, info) for path, info in found.items()], file_type)
    except Refusal:
        raise
    except Exception as error:  # Storage clients share no base class.
        reason = storage.reason(error)
        raise Refusal(f"{key}: {pattern} cannot be read: {reason}. Check the path and its permissions.") from None
    if not files:
        is_relative = not storage.is_remote(pattern) and not os.path.isabs(pattern)
        where = f" (from {os.getcwd()})" if is_relative else ""
        raise Refusal(f"{key}: no file matches {pattern}{where}. Check the path.")
    return files


def _with_formats(files: list[File], file_type: str) -> list[File]:
    if file_type == "litdata" or (file_type == "auto" and any(map(litdata.is_litdata, files))):
        return litdata.chunks(files)
    files = [
        dataclasses.replace(file, format=table.format_of(file.path) if file_type == "auto" else file_type)
        for file in files
    ]
    files = _without_metadata(files)
    prefixes = sorted({os.path.splitext(file.path)[0] for file in files if file.format == "megatron"})
    return [file for file in files if file.format != "megatron"] + [megatron.find(prefix) for prefix in prefixes]


def _without_metadata(files: list[File]) -> list[File]:
    data = [file for file in files if not _METADATA.fullmatch(os.path.basename(file.path))]
    # Among plain texts, a README is as good a text as any.
    if len(data) == len(files) or all(file.format == "text" for file in data):
        return files
    names = sorted({os.path.basename(file.path) for file in set(files) - set(data)})
    console.say(f"data: not read, since they only describe the data: {', '.join(names[:8])}")
    return data
