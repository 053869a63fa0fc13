"""The files that lie in a folder of data, and are no part of it."""

import re
from collections.abc import Sequence

from MaxText import console
from MaxText.data.formats import table
from MaxText.data.formats.files import File, named

_BACKUP = re.compile(r".*(~|\.(bak|backup|old|orig|swp|tmp|temp|part|partial|incomplete|crdownload|gstmp))", re.I)
# Among plain texts, one of these is as good a text as any.
_PAPERWORK = re.compile(r"_.*|(readme|licen[cs]e)(\.(md|txt|rst))?|.*\.(crc|md5|sha256)", re.I)
_METADATA = re.compile(
    r"(dataset_(infos?|dict)|features|state|meta(data)?|manifest|config|index|info|sizes|(.*_)?stats"
    r"|tokenizer(_config)?|special_tokens_map)\.json|.*\.labels\.txt|(md5|sha\d+)sums?(\.txt)?|checksums\.tsv",
    re.I,
)
_TOOLS = re.compile(
    r".*\.(sh|bash|zsh|bat|ps1|slurm|sbatch|py|pyc|ipynb|log|out|err|ya?ml|toml|ini|cfg|lock|done|idx|index"
    r"|pkl|model|png|jpe?g|pdf)|makefile|dockerfile|thumbs\.db",
    re.I,
)
_PROSE = re.compile(r".*\.(txt|text)(\.\w+)?", re.I)


def backups(files: Sequence[File], has_other_data: bool) -> list[File]:
    """Returns the old copies and unfinished downloads, unless there is nothing else."""
    found = [file for file in files if _BACKUP.fullmatch(file.name) and not table.is_of_plugin(file.path)]
    return found if has_other_data or len(found) < len(files) else []


def among(files: Sequence[File], by_name_alone: bool) -> list[File]:
    """Returns the files that describe the data or were used to make it, unless there is nothing else.

    With `by_name_alone`, a key has given all files one format, which then tells nothing about them.
    """
    strays: list[File] = []
    data: list[File] = []
    for file in files:
        is_tool = _TOOLS.fullmatch(file.name) and (file.format == "text" or (by_name_alone and _is_foreign(file)))
        is_stray = is_tool or _METADATA.fullmatch(file.name) or _PAPERWORK.fullmatch(file.name)
        (strays if is_stray else data).append(file)
    if any(file.format == "tokens" for file in data):  # nanoGPT keeps the text beside its ids.
        return strays + [file for file in data if file.format == "text"]
    if any(file.format != "text" for file in data):
        return strays
    texts = [file for file in files if file.format == "text"]
    if not texts:
        return []
    # Scripts are the data in a folder of code, but not where at least half of the files are .txt.
    is_prose = 2 * sum(bool(_PROSE.fullmatch(file.name)) for file in data) >= len(data) + _count_scripts(strays)
    return [file for file in strays if file.format != "text" or (data and is_prose and _TOOLS.fullmatch(file.name))]


def report(files: Sequence[File]) -> None:
    if files:
        console.say_once(
            f"data: not read, as they do not look like data: {named(files)}. To read one, list it by its name."
        )


def warn_of_texts(files: Sequence[File]) -> None:
    """A text among files of records may be a note about them, or more data."""
    texts = [file for file in files if file.format == "text" and file.size]
    if texts and any(file.format != "text" for file in files):
        console.warn_once(
            f"Read as plain text, among files of other formats: {named(texts)}. "
            "If they are no data, narrow grain_train_files (or _eval_) to a glob that leaves them out."
        )


def _is_foreign(file: File) -> bool:
    """Returns whether the format that a key gave the file is not known to use such names."""
    return file.format != "megatron" or not file.name.endswith(".idx")


def _count_scripts(strays: Sequence[File]) -> int:
    return sum(bool(_TOOLS.fullmatch(file.name)) for file in strays)
