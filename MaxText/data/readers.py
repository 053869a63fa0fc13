"""Finds files and reads their documents."""

import glob
import json
import os
import sysconfig
from collections.abc import Iterator, Sequence

from MaxText.errors import Refusal


def find_files(patterns: str, key: str) -> list[str]:
    """Expands globs and folders, separated by commas, in a fixed order."""
    files: list[str] = []
    for pattern in patterns.split(","):
        pattern = os.path.expanduser(pattern.strip().replace("{stdlib}", sysconfig.get_path("stdlib")))
        if os.path.isdir(pattern):
            pattern = os.path.join(glob.escape(pattern), "**")
        if not (found := sorted(path for path in glob.glob(pattern, recursive=True) if os.path.isfile(path))):
            raise Refusal(f"{key}: no file matches {pattern} (from {os.getcwd()}). Check the path.")
        files += found
    return files


def read_documents(files: Sequence[str], file_type: str, column: str) -> Iterator[str]:
    """A text file is one document, and so is a line of JSON."""
    for path in files:
        try:
            with open(path, encoding="utf-8-sig") as file:
                if file_type == "jsonl" or (file_type == "auto" and path.lower().endswith((".jsonl", ".json"))):
                    yield from (
                        _field(line, column, f"{path}, line {n}") for n, line in enumerate(file, 1) if line.strip()
                    )
                else:
                    yield file.read()
        except UnicodeDecodeError:
            raise Refusal(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _field(line: str, column: str, place: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise Refusal(f"{place} is not JSON: {error.msg}.") from None
    if not isinstance(record, dict) or not isinstance(record.get(column), str):
        fields = ", ".join(record) if isinstance(record, dict) else "none"
        raise Refusal(f"{place} has no text in the field {column}. Its fields: {fields}. Set train_data_columns.")
    return record[column]
