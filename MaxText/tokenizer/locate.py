"""Finds a tokenizer's files: on disk, in a bucket or on the Hugging Face hub."""

import re
from collections.abc import Sequence

from etils import epath

from MaxText import hub
from MaxText.errors import Refusal
from MaxText.tokenizer import hugging_face, sentence_piece, tik_token

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)?")
_FILE_ENDINGS = (".json", ".model", ".tiktoken", ".spm")
_MAIN_FILES = {"huggingface": hugging_face.FILE, "sentencepiece": sentence_piece.FILE, "tiktoken": tik_token.FILE}
_BESIDE = (*hugging_face.SETTINGS, hugging_face.MODEL_CONFIG)


def find(location: str, kind: str, token: str = "") -> tuple[str, dict[str, bytes]]:
    """Returns the kind and the files of the tokenizer at `location`. `kind` may be auto."""
    path = None if location.startswith("hf://") else epath.Path(location).expanduser()
    if path is not None and path.exists() and not path.is_dir():
        folder = str(path.parent)
        content = path.read_bytes()
    elif kind in ("auto", "tiktoken") and location.endswith("_base") and (named := tik_token.named_files(location)):
        return "tiktoken", named
    else:
        folder = location
        content = _main_file(location, kind, token)
    found = _kind_of(content)
    if kind not in ("auto", found):
        raise Refusal(
            f"{location} is not a tokenizer of tokenizer_type={kind}. Check the path, or leave the type auto."
        )
    files = {_MAIN_FILES[found]: content}
    if found == "huggingface":
        files |= read(folder, _BESIDE, token)
    return found, files


def read(location: str, names: Sequence[str], token: str = "") -> dict[str, bytes]:
    """Returns those of the named files that a folder or a hub repository has."""
    contents = {name: read_one(location, name, token) for name in names}
    return {name: content for name, content in contents.items() if content is not None}


def read_one(location: str, name: str, token: str = "") -> bytes | None:
    """Returns a file of a folder or of a hub repository, or None if it has no such file."""
    if repository := _hub_name(location):
        copy = hub.download(repository, name, token)
        return copy.read_bytes() if copy else None
    path = epath.Path(location).expanduser() / name
    return path.read_bytes() if path.exists() else None


def _main_file(location: str, kind: str, token: str) -> bytes:
    # Llama 3's ranks are in a tokenizer.model too, so that name is tried for every kind.
    for name in (_MAIN_FILES.get(kind, hugging_face.FILE), sentence_piece.FILE):
        if (content := read_one(location, name, token)) is not None:
            return content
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
