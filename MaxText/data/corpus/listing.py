"""From globs and folders to files, each with its format."""

import dataclasses
import glob
import os
import re
import sysconfig

from MaxText import console, storage
from MaxText.data.corpus.files import File, bucket, describe_file
from MaxText.data.formats import token_files
from MaxText.errors import Refusal

_FORMATS = {
    "jsonl": r"\.(jsonl?|ndjson|jsonlines)$",
    "csv": r"\.(csv|tsv|tab)$",
    "parquet": r"\.(parquet|pq)$",
    "arrayrecord": r"[._]array_?record[^.]*$",
    "tfrecord": r"[._]tfrec[^.]*$",
    "megatron": r"\.(bin|idx)$",
}
_PAPERWORK = re.compile(
    r"_.*|(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_infos?|features|state)\.json|.*\.(crc|md5|sha256)",
    re.IGNORECASE,
)


def find_files(patterns: str, key: str, file_type: str = "auto") -> list[File]:
    """Expands globs and folders, separated by commas, in a fixed order. A file that is named twice counts once."""
    files: dict[str, File] = {}
    for pattern in [patterns] if os.path.exists(patterns) else filter(None, map(str.strip, patterns.split(","))):
        pattern = os.path.expanduser(pattern.replace("{stdlib}", sysconfig.get_path("stdlib")))
        try:
            found = _typed(_expand(pattern) or _expand(pattern + ".bin"), file_type)
        except Refusal:
            raise
        except Exception as error:  # Storage clients share no base class.
            raise Refusal(
                f"{key}: {pattern} cannot be read: {storage.reason(error)}. Check the path and its permissions."
            ) from None
        if not found:
            where = "" if "://" in pattern or os.path.isabs(pattern) else f" (from {os.getcwd()})"
            raise Refusal(f"{key}: no file matches {pattern}{where}. Check the path.")
        files |= {file.path if file.remote else os.path.abspath(file.path): file for file in found}
    if not files:
        raise Refusal(f"{key} names no file. Give a glob or a folder.")
    return list(files.values())


def _expand(pattern: str) -> list[File]:
    if "://" in pattern:
        return _expand_in_bucket(pattern)
    if os.path.isdir(pattern):
        pattern = os.path.join(glob.escape(pattern), "**")
    paths = [pattern] if os.path.isfile(pattern) else sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    return [describe_file(path) for path in paths]


def _expand_in_bucket(pattern: str) -> list[File]:
    system = bucket(pattern)
    listed = system.glob(pattern, detail=True) if glob.has_magic(pattern) else system.find(pattern, detail=True)
    return [
        describe_file(f"gs://{name}", info)
        for name, info in sorted(listed.items())
        if info["type"] == "file" and not name.endswith("/") and not os.path.basename(name).startswith(".")
    ]


def _typed(files: list[File], file_type: str) -> list[File]:
    if file_type == "litdata" or (file_type == "auto" and any(map(token_files.is_litdata, files))):
        return token_files.litdata_chunks(files)
    typed = [
        dataclasses.replace(file, format=_format(file.path) if file_type == "auto" else file_type) for file in files
    ]
    kept = [file for file in typed if not _PAPERWORK.fullmatch(os.path.basename(file.path))]
    if len(kept) < len(typed) and any(file.format != "text" for file in kept):
        names = sorted({os.path.basename(file.path) for file in set(typed) - set(kept)})
        console.say(f"data: not read, since they only describe the data: {', '.join(names[:8])}")
        typed = kept
    stems = {os.path.splitext(file.path)[0] for file in typed if file.format == "megatron"}
    return [file for file in typed if file.format != "megatron"] + [_megatron(stem) for stem in sorted(stems)]


def _megatron(stem: str) -> File:
    tokens, index = _expand(f"{stem}.bin"), _expand(f"{stem}.idx")
    if not (tokens and index):
        missing = f"{stem}.{'idx' if tokens else 'bin'}"
        raise Refusal(f"{missing} is missing. Megatron's tokens need a .bin and an .idx file side by side.")
    return dataclasses.replace(tokens[0], format="megatron", detail=index[0])


def _format(path: str) -> str:
    name = re.sub(r"\.(gz|gzip|zst|zstd)$", "", os.path.basename(path).lower())
    return next((kind for kind, pattern in _FORMATS.items() if re.search(pattern, name)), "text")
