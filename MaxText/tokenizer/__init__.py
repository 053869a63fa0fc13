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
    return bool(keys.tokenizer_path) or keys.tokenizer_type != "auto"


def load(keys: TokenizerKeys, token: str = "") -> Tokenizer:
    """`token` opens gated repositories of the hub."""
    if (keys.tokenizer_type == "super") != bool(keys.superset_tokenizers) and keys.tokenizer_type != "auto":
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
    files = tokenizer.files()
    manifest = json.dumps({"format": _FORMAT, "kind": tokenizer.kind, "files": list(files)}).encode()
    for name, content in (files | {_MANIFEST: manifest}).items():
        storage.write(folder / name, content)


def load_saved(folder: epath.Path) -> Tokenizer | None:
    if not (folder / _MANIFEST).exists():
        return None
    manifest = json.loads((folder / _MANIFEST).read_text())
    if manifest["format"] > _FORMAT:
        raise Refusal(f"{folder} has format {manifest['format']}, which a newer maxloom wrote. Upgrade maxloom.")
    return _build(manifest["kind"], locate.read(str(folder), manifest["files"]), str(folder))


def digest(tokenizer: Tokenizer) -> str:
    """Of the content alone, wherever it lies."""
    files = sorted((name, content) for name, content in tokenizer.files().items() if name != superset.MEMBERS)
    hashes = [(name, xxhash.xxh3_128_hexdigest(content)) for name, content in files]
    return xxhash.xxh3_128_hexdigest(json.dumps([tokenizer.kind, hashes]).encode())


def _open(location: str, kind: str, token: str) -> Tokenizer:
    if location == "bytes":
        return ByteTokenizer()
    if (
        "://" not in location
        and _is_saved(folder := epath.Path(location).expanduser())
        and (kept := load_saved(folder))
    ):
        return kept
    return _build(*locate.find(location, kind, token), location)


def _is_saved(folder: epath.Path) -> bool:
    return (folder / _MANIFEST).exists() and {"format", "kind"} <= set(json.loads((folder / _MANIFEST).read_text()))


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
    members, mappings = {}, []
    for index, entry in enumerate(json.loads(files[superset.MEMBERS])):
        prefix = f"member-{index}."
        own = {name.removeprefix(prefix): content for name, content in files.items() if name.startswith(prefix)}
        members[entry["name"]] = _build(entry["kind"], own, location)
        mappings.append(json.loads(own["super_mapping.json"]))
    return SupersetTokenizer(members, json.loads(files[superset.VOCABULARY]), mappings)


def _superset(keys: TokenizerKeys, token: str) -> Tokenizer:
    names = [entry.removeprefix(UNMAPPED) for entry in keys.superset_tokenizers]
    if not (home := keys.tokenizer_path):
        if names != list(keys.superset_tokenizers):
            raise Refusal(f"A member marked {UNMAPPED} needs an existing union. Set tokenizer_path to its folder.")
        return SupersetTokenizer.union({name: _open(name, "auto", token) for name in names})
    if not (vocabulary := locate.read(home, [superset.VOCABULARY], token)):
        raise Refusal(f"{home} has no {superset.VOCABULARY}. Set tokenizer_path to its folder, or empty to build one.")
    members, mappings = {}, []
    for name, entry in zip(names, keys.superset_tokenizers, strict=True):
        copy = f"{home}/{name}"
        location = copy if "://" not in copy and epath.Path(copy).exists() else name
        members[name] = member = _open(location, "auto", token)
        if entry != name:
            mappings.append({str(i): i for i in range(member.vocab_size)})
            continue
        file, code_name = superset.mapping_file(name), home.rstrip("/").rpartition("supertokenizer-")[2]
        places = [(home, file), (location, file), (location, f"{code_name}/{file}")]
        if not (found := next(filter(None, (locate.read(place, [path], token) for place, path in places)), None)):
            raise Refusal(f"The superset's member {name} has no mapping. Put {file} in {home}.")
        mappings.append(json.loads(*found.values()))
    return SupersetTokenizer(members, json.loads(vocabulary[superset.VOCABULARY]), mappings)
