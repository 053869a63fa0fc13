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
    """The kind and the files of the tokenizer at `location`. `kind` may be auto."""
    local = None if location.startswith("hf://") else epath.Path(location).expanduser()
    if local is not None and local.exists() and not local.is_dir():
        folder, content = str(local.parent), local.read_bytes()
    else:
        if kind in ("auto", "tiktoken") and location.endswith("_base") and (named := tik_token.named_files(location)):
            return "tiktoken", named
        names = [_MAIN_FILES.get(kind, hugging_face.FILE), sentence_piece.FILE]
        if not (first := next(filter(None, (read(location, [name], token) for name in names)), None)):
            raise _missing(location)
        folder, (content,) = location, first.values()
    found = _kind_of(content)
    if kind not in ("auto", found):
        raise Refusal(
            f"{location} is not a tokenizer of tokenizer_type={kind}. Check the path, or leave the type auto."
        )
    return found, {_MAIN_FILES[found]: content} | (read(folder, _BESIDE, token) if found == "huggingface" else {})


def read(location: str, names: Sequence[str], token: str = "") -> dict[str, bytes]:
    """Those of the named files that a folder or a hub repository has."""
    if repository := _hub_name(location):
        downloads = {name: hub.download(repository, name, token) for name in names}
        return {name: path.read_bytes() for name, path in downloads.items() if path}
    paths = {name: epath.Path(location).expanduser() / name for name in names}
    return {name: path.read_bytes() for name, path in paths.items() if path.exists()}


def _hub_name(location: str) -> str | None:
    if location.startswith("hf://"):
        return location.removeprefix("hf://").strip("/")
    if not _HUB_NAME.fullmatch(location) or location.endswith(_FILE_ENDINGS) or "tokenizer." in location:
        return None
    path = epath.Path(location)
    return None if path.exists() or location.startswith("assets/") else location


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
