"""Finds a tokenizer's files: on disk, in a bucket or on the Hugging Face hub."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from MaxText import hub, storage
from MaxText.errors import Refusal
from MaxText.tokenizer import hf_folder, hugging_face, sentence_piece, tik_token

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)?")
_FILE_ENDINGS = (".json", ".model", ".tiktoken", ".spm")
_MAIN_FILES = {"huggingface": hugging_face.FILE, "sentencepiece": sentence_piece.FILE, "tiktoken": tik_token.FILE}
_USUAL_NAMES = (hugging_face.FILE, sentence_piece.FILE, hf_folder.VOCABULARY)  # As `transformers` prefers them.


class Found(NamedTuple):
    """A tokenizer's own file, and the folder whose other files may add to it."""

    kind: str
    files: dict[str, bytes]
    folder: str = ""  # Empty if the file has a name that `transformers` would not read.


def find(location: str, kind: str, token: str = "") -> Found:
    """Returns the tokenizer at `location`. `kind` may be auto."""
    path = None if location.startswith("hf://") else storage.as_named(location).expanduser()
    if path is not None and path.exists() and not path.is_dir():
        folder = str(path.parent)
        name = path.name
        content = storage.read(path)
    elif kind in ("auto", "tiktoken") and location.endswith("_base") and (named := tik_token.named_files(location)):
        return Found("tiktoken", named)
    else:
        folder = location
        name, content = _main_file(location, kind, token)
    found = _kind_of(content)
    if kind not in ("auto", found):
        raise Refusal(
            f"{location} is not a tokenizer of tokenizer_type={kind}. Check the path, or leave the type auto."
        )
    if name == hf_folder.VOCABULARY:
        return Found(found, {name: content} | read(folder, [hf_folder.MERGES], token), folder)
    files = {_MAIN_FILES[found]: content}
    if found == "huggingface":
        files |= read(folder, (*hugging_face.SETTINGS, hugging_face.MODEL_CONFIG), token)
    return Found(found, files, folder if name in _USUAL_NAMES else "")


def has_tokenizer(folder: str, token: str = "") -> bool:
    """Returns whether a model's folder or hub repository holds a tokenizer."""
    return any(read_one(folder, name, token) is not None for name in _USUAL_NAMES)


def with_side_files(found: Found, token: str = "") -> hf_folder.Folder | None:
    """Returns the tokenizer with the files that `transformers` reads beside it. None if there are none."""
    if not found.folder:
        return None
    names = [hugging_face.FILE, *hf_folder.SIDE_FILES]
    if not _hub_name(found.folder):
        templates = storage.children(epath.Path(found.folder).expanduser() / hf_folder.MORE_TEMPLATES)
        names += sorted(f"{hf_folder.MORE_TEMPLATES}/{path.name}" for path in templates if path.suffix == ".jinja")
    beside = read(found.folder, [name for name in names if name not in found.files], token)
    if found.kind == "tiktoken":  # A model's config alone says nothing of its special tokens.
        beside.pop(hugging_face.MODEL_CONFIG, None)
    if not beside and found.kind != "huggingface":
        return None
    return hf_folder.Folder(found.files | beside)


def read(location: str, names: Sequence[str], token: str = "") -> dict[str, bytes]:
    """Returns those of the named files that a folder or a hub repository has."""
    contents = {name: read_one(location, name, token) for name in names}
    return {name: content for name, content in contents.items() if content is not None}


def read_one(location: str, name: str, token: str = "") -> bytes | None:
    """Returns a file of a folder or of a hub repository, or None if it has no such file."""
    if repository := _hub_name(location):
        copy = hub.download(repository, name, token)
        return copy.read_bytes() if copy else None
    path = storage.as_named(location).expanduser() / name
    return storage.read(path) if path.exists() else None


def _main_file(location: str, kind: str, token: str) -> tuple[str, bytes]:
    # Llama 3's ranks are in a tokenizer.model too, so that name is tried for every kind.
    for name in (_MAIN_FILES.get(kind, hugging_face.FILE), sentence_piece.FILE, hf_folder.VOCABULARY):
        if (content := read_one(location, name, token)) is not None:
            return name, content
    raise _missing(location)


def _hub_name(location: str) -> str | None:
    """Returns the repository that `location` names, unless it looks like a path or is one."""
    if location.startswith("hf://"):
        return location.removeprefix("hf://").strip("/")
    names_a_file = location.endswith(_FILE_ENDINGS) or "tokenizer." in location or location.startswith("assets/")
    if names_a_file or not _HUB_NAME.fullmatch(location) or epath.Path(location).exists():
        return None
    return location


def _kind_of(content: bytes) -> str:
    if content.lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"{"):
        return "huggingface"
    return "tiktoken" if re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", content) else "sentencepiece"


def _missing(location: str) -> Refusal:
    advice = "Check the path, or make one with `maxloom train_tokenizer`."
    if _hub_name(location):
        advice = "The hub gave none of that name either. Check the name and the network; a private one needs a token."
    elif "llama" in location.rpartition("/")[2]:
        advice = "The Llama tokenizers are not ours to ship: get one from llama.com, and set tokenizer_path to it."
    return Refusal(f"There is no tokenizer at {location}.\n{advice}")
