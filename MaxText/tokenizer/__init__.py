"""Text to ids and back, behind one protocol."""

import json
from collections.abc import Mapping

import xxhash
from etils import epath

from MaxText import storage
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.tokenizer import locate, sentence_piece, superset
from MaxText.tokenizer.hugging_face import HuggingFaceTokenizer
from MaxText.tokenizer.protocol import Tokenizer
from MaxText.tokenizer.superset import SupersetTokenizer
from MaxText.tokenizer.tik_token import TiktokenTokenizer
from MaxText.tokenizer.utf8 import ByteTokenizer

__all__ = ["Tokenizer", "digest", "is_named", "load", "load_saved", "save"]

UNMAPPED = "unmapped:"  # Before a superset's member whose ids pass through as they are.
_FORMAT = 1
_MANIFEST = "manifest.json"


def is_named(keys: TokenizerKeys) -> bool:
    """Returns whether the keys choose a tokenizer."""
    return bool(keys.tokenizer_path) or keys.tokenizer_type != "auto"


def load(keys: TokenizerKeys, token: str = "") -> Tokenizer:
    """Returns the tokenizer that the keys name. `token` opens gated repositories of the hub."""
    is_super = keys.tokenizer_type == "super"
    if keys.tokenizer_type != "auto" and is_super != bool(keys.superset_tokenizers):
        raise Refusal("tokenizer_type=super and superset_tokenizers go together. Set both, or neither.")
    if keys.tokenizer_type == "bytes":
        # The demo's tokenizer is a default, which bytes may replace.
        if keys.tokenizer_path and not keys.tokenizer_path.endswith("assets/tokenizer.demo"):
            raise Refusal(f"tokenizer_type=bytes needs no file, but tokenizer_path={keys.tokenizer_path}. Keep one.")
        return ByteTokenizer()
    if keys.superset_tokenizers:
        return _superset(keys, token)
    if not keys.tokenizer_path:
        raise Refusal("Text needs a tokenizer. Set tokenizer_path, or tokenizer_type=bytes.")
    return _open(keys.tokenizer_path, keys.tokenizer_type, token)


def save(tokenizer: Tokenizer, folder: epath.Path) -> None:
    """Writes a tokenizer's files, and then their manifest."""
    files = tokenizer.files()
    manifest = json.dumps({"format": _FORMAT, "kind": tokenizer.kind, "files": list(files)}).encode()
    for name, content in (files | {_MANIFEST: manifest}).items():
        storage.write(folder / name, content)


def load_saved(folder: epath.Path) -> Tokenizer | None:
    """Returns the tokenizer that `save` wrote into a folder, if it did."""
    if not (folder / _MANIFEST).exists():
        return None
    manifest = json.loads((folder / _MANIFEST).read_text())
    if manifest["format"] > _FORMAT:
        raise Refusal(f"{folder} has format {manifest['format']}, which a newer maxloom wrote. Upgrade maxloom.")
    return _build(manifest["kind"], locate.read(str(folder), manifest["files"]), str(folder))


def digest(tokenizer: Tokenizer) -> str:
    """Returns a hash of a tokenizer's content, wherever it lies."""
    files = sorted((name, content) for name, content in tokenizer.files().items() if name != superset.MEMBERS)
    hashes = [(name, xxhash.xxh3_128_hexdigest(content)) for name, content in files]
    return xxhash.xxh3_128_hexdigest(json.dumps([tokenizer.kind, hashes]).encode())


def _open(location: str, kind: str, token: str) -> Tokenizer:
    if location == "bytes":
        return ByteTokenizer()
    if not storage.is_remote(location):
        folder = epath.Path(location).expanduser()
        if _is_saved(folder) and (kept := load_saved(folder)):
            return kept
    found_kind, files = locate.find(location, kind, token)
    return _build(found_kind, files, location)


def _is_saved(folder: epath.Path) -> bool:
    """Returns whether a folder has our manifest. Another program's file may have the same name."""
    manifest = folder / _MANIFEST
    return manifest.exists() and {"format", "kind"} <= set(json.loads(manifest.read_text()))


def _build(kind: str, files: Mapping[str, bytes], location: str) -> Tokenizer:
    try:
        if kind == "super":
            return _saved_superset(files, location)
        if kind == "sentencepiece":
            return sentence_piece.SentencePieceTokenizer(files[sentence_piece.FILE])
        if kind == "huggingface":
            return HuggingFaceTokenizer(files)
        return TiktokenTokenizer(files) if kind == "tiktoken" else ByteTokenizer()
    except (Refusal, ImportError):
        raise
    except Exception as error:  # tokenizers raises the bare class.
        cause = "" if kind == "sentencepiece" else f" ({error!s:.100})"
        raise Refusal(
            f"{location} is no SentencePiece model, tokenizer.json or tiktoken file{cause}. Check tokenizer_path."
        ) from None


def _saved_superset(files: Mapping[str, bytes], location: str) -> Tokenizer:
    members = {}
    mappings = []
    for index, entry in enumerate(json.loads(files[superset.MEMBERS])):
        prefix = f"member-{index}."
        own = {name.removeprefix(prefix): content for name, content in files.items() if name.startswith(prefix)}
        members[entry["name"]] = _build(entry["kind"], own, location)
        mappings.append(json.loads(own["super_mapping.json"]))
    return SupersetTokenizer(members, json.loads(files[superset.VOCABULARY]), mappings)


def _superset(keys: TokenizerKeys, token: str) -> Tokenizer:
    """Returns the union of the members, or the existing one at `tokenizer_path`."""
    home = keys.tokenizer_path
    if not home:
        if any(entry.startswith(UNMAPPED) for entry in keys.superset_tokenizers):
            raise Refusal(f"A member marked {UNMAPPED} needs an existing union. Set tokenizer_path to its folder.")
        return SupersetTokenizer.union({name: _open(name, "auto", token) for name in keys.superset_tokenizers})

    vocabulary = locate.read_one(home, superset.VOCABULARY, token)
    if vocabulary is None:
        raise Refusal(f"{home} has no {superset.VOCABULARY}. Set tokenizer_path to its folder, or empty to build one.")
    members = {}
    mappings = []
    for entry in keys.superset_tokenizers:
        name = entry.removeprefix(UNMAPPED)
        copy = f"{home}/{name}"
        location = copy if not storage.is_remote(copy) and epath.Path(copy).exists() else name
        members[name] = _open(location, "auto", token)
        if entry.startswith(UNMAPPED):
            mappings.append({str(i): i for i in range(members[name].vocab_size)})
        else:
            mappings.append(_mapping(name, home, location, token))
    return SupersetTokenizer(members, json.loads(vocabulary), mappings)


def _mapping(name: str, home: str, location: str, token: str) -> dict[str, int]:
    """Returns a member's ids in the union. The file may lie with the union, at `home`, or with the member."""
    file = superset.mapping_file(name)
    union_name = home.rstrip("/").rpartition("supertokenizer-")[2]
    for folder, path in [(home, file), (location, file), (location, f"{union_name}/{file}")]:
        if (content := locate.read_one(folder, path, token)) is not None:
            return json.loads(content)
    raise Refusal(f"The superset's member {name} has no mapping. Put {file} in {home}.")
