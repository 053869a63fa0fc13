"""Text to ids and back, behind one protocol."""

import contextlib
import json
from collections.abc import Iterator, Mapping

import xxhash
from etils import epath

from MaxText import console, storage
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.tokenizer import hf_classes, hugging_face, locate, sentence_piece, superset, tik_token
from MaxText.tokenizer.hugging_face import HuggingFaceTokenizer
from MaxText.tokenizer.protocol import Tokenizer
from MaxText.tokenizer.superset import SupersetTokenizer
from MaxText.tokenizer.tik_token import TiktokenTokenizer
from MaxText.tokenizer.utf8 import ByteTokenizer

__all__ = ["Tokenizer", "declines_bos", "digest", "is_named", "load", "load_saved", "save", "starts_text_with_bos"]

UNMAPPED = "unmapped:"  # Before a superset's member whose ids pass through as they are.
_FORMAT = 1
_MANIFEST = "manifest.json"


def is_named(keys: TokenizerKeys) -> bool:
    """Returns whether the keys choose a tokenizer."""
    return bool(keys.tokenizer_path) or keys.tokenizer_type != "auto"


def load(keys: TokenizerKeys, token: str = "", alone: bool = False) -> Tokenizer:
    """Returns the tokenizer that the keys name. `token` opens gated repositories of the hub.

    With `alone`, the files beside a tokenizer add no token to it. That is how lingua and version 0.1.0 read one.
    """
    is_super = keys.tokenizer_type == "super"
    if keys.tokenizer_type != "auto" and is_super != bool(keys.superset_tokenizers):
        raise Refusal("tokenizer_type=super and superset_tokenizers go together. Set both, or neither.")
    if keys.tokenizer_type == "bytes":
        # The demo's tokenizer is a default, which bytes may replace.
        if keys.tokenizer_path and not keys.tokenizer_path.endswith("assets/tokenizer.demo"):
            raise Refusal(f"tokenizer_type=bytes needs no file, but tokenizer_path={keys.tokenizer_path}. Keep one.")
        return ByteTokenizer()
    if keys.superset_tokenizers:
        return _superset(keys, token, alone)
    if not keys.tokenizer_path:
        raise Refusal("Text needs a tokenizer. Set tokenizer_path, or tokenizer_type=bytes.")
    return _open(keys.tokenizer_path, keys.tokenizer_type, token, alone)


def starts_text_with_bos(location: str, token: str = "") -> bool | None:
    """Returns whether `transformers` puts BOS before a text. None for what is no Hugging Face tokenizer."""
    if location == "bytes" or _is_saved(location):
        return None
    with _refusing_bad_files(location):
        folder = locate.with_side_files(locate.find(location, "auto", token), token)
        if folder is None:
            return None
        before, after = folder.tokens_around_text()
    if before > 1:
        raise Refusal(
            f"The tokenizer of {location} starts each text with {before} special tokens, and only a BOS can be added.\n"
            "Set add_bos, and write the others into your text."
        )
    if after:
        console.say(f"note: the tokenizer of {location} ends each text with a special token, but no prompt gets one.")
    if not before and folder.may_want_bos:
        console.say(f"note: as in transformers 5, the tokenizer of {location} adds no BOS. add_bos=true would.")
    return bool(before)


def declines_bos(location: str, token: str = "") -> bool:
    """Returns whether a Hugging Face tokenizer adds no BOS, and its settings say so outright."""
    try:
        if location == "bytes" or _is_saved(location):
            return False
        with _refusing_bad_files(location):
            folder = locate.with_side_files(locate.find(location, "auto", token), token)
            return folder is not None and folder.declines_bos
    except Refusal:  # Some commands need no tokenizer. The others refuse it when they load it.
        return False


def save(tokenizer: Tokenizer, folder: epath.Path) -> None:
    """Writes a tokenizer's files, and then their manifest."""
    files = tokenizer.files()
    checksums = {name: xxhash.xxh3_64_hexdigest(content) for name, content in files.items()}
    manifest = {"format": _FORMAT, "kind": tokenizer.kind, "files": list(files), "xxh3_64": checksums}
    for name, content in (files | {_MANIFEST: json.dumps(manifest).encode()}).items():
        storage.write(folder / name, content)


def load_saved(folder: epath.Path) -> Tokenizer | None:
    """Returns the tokenizer that `save` wrote into a folder, if it did."""
    if not (folder / _MANIFEST).exists():
        return None
    advice = "Restore it from the tokenizer folder of a checkpoint, or from a backup."
    try:
        manifest = json.loads(storage.read(folder / _MANIFEST))
        if manifest["format"] > _FORMAT:
            raise Refusal(f"{folder} has format {manifest['format']}, which a newer maxloom wrote. Upgrade maxloom.")
        kind = manifest["kind"]
        checksums = {name: manifest["xxh3_64"][name] if "xxh3_64" in manifest else None for name in manifest["files"]}
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise Refusal(f"{folder / _MANIFEST} is damaged. {advice}") from None
    files = locate.read(str(folder), list(checksums))
    for name, checksum in checksums.items():
        if not _is_intact(name, files.get(name), checksum):
            raise Refusal(f"{folder / name} is missing, or has changed since it was saved. {advice}")
    return _build(kind, files, str(folder))


def _is_intact(name: str, content: bytes | None, checksum: str | None) -> bool:
    """Earlier releases wrote no checksums. Of their files, only a marker may be empty."""
    if content is None:
        return False
    if checksum is None:
        return bool(content) or name.endswith(hugging_face.SPECIALS_ARE_TEXT)
    return xxhash.xxh3_64_hexdigest(content) == checksum


def digest(tokenizer: Tokenizer) -> str:
    """Returns a hash of a tokenizer's content, wherever it lies."""
    files = tokenizer.files()
    names = sorted(name for name in files if name != superset.MEMBERS and hugging_face.FOR_EXPORT not in name)
    hashes = [(name, xxhash.xxh3_128_hexdigest(files[name])) for name in names]
    return xxhash.xxh3_128_hexdigest(json.dumps([tokenizer.kind, hashes]).encode())


def _open(location: str, kind: str, token: str, alone: bool) -> Tokenizer:
    if location == "bytes":
        return ByteTokenizer()
    if _is_saved(location) and (kept := load_saved(epath.Path(location).expanduser())):
        return kept
    found = locate.find(location, kind, token)
    folder = None if alone else locate.with_side_files(found, token)
    if folder is None:
        if found.kind == "tiktoken" and not alone and (name := tik_token.openai_name(found.files)):
            raise Refusal(
                f"{location} has the ranks of {name}, but neither its rule for splitting text nor its special tokens. "
                f"Set tokenizer_path={name}."
            )
        return _build(found.kind, found.files, location)
    with _refusing_bad_files(location):
        whole = folder.tokenizer()
    is_known_class = folder.class_name in hf_classes.SENTENCEPIECE
    if found.kind == "huggingface" or (kind == "auto" and location == found.folder and is_known_class):
        return whole

    # A tokenizer.model that is named by its file or its type runs in its own library, if that loses no token.
    own = _build(found.kind, found.files, location)
    if (own.vocab_size, own.bos_id, own.eos_id) == (whole.vocab_size, whole.bos_id, whole.eos_id):
        return own
    if not is_known_class and not folder.has_json:
        raise Refusal(
            f"{found.folder} adds tokens to its {sentence_piece.FILE} by tokenizer_class={folder.class_name}, which is "
            "not supported.\nAdd a tokenizer.json, or copy the file elsewhere to use it without them."
        )
    console.say(f"note: the files beside {location} add to that tokenizer. Copy it elsewhere to use it alone.")
    return whole


def _is_saved(location: str) -> bool:
    """Returns whether a local folder has our manifest. Another program's file may have the same name."""
    if storage.is_remote(location):
        return False
    manifest = epath.Path(location).expanduser() / _MANIFEST
    return manifest.exists() and {"format", "kind"} <= set(json.loads(manifest.read_text()))


def _build(kind: str, files: Mapping[str, bytes], location: str) -> Tokenizer:
    with _refusing_bad_files(location, shows_cause=kind != "sentencepiece"):
        if kind == "super":
            return _saved_superset(files, location)
        if kind == "sentencepiece":
            return sentence_piece.SentencePieceTokenizer(files[sentence_piece.FILE])
        if kind == "huggingface":
            return HuggingFaceTokenizer(files)
        return TiktokenTokenizer(files) if kind == "tiktoken" else ByteTokenizer()


@contextlib.contextmanager
def _refusing_bad_files(location: str, shows_cause: bool = True) -> Iterator[None]:
    try:
        yield
    except (Refusal, ImportError):
        raise
    except Exception as error:  # tokenizers raises the bare class.
        cause = f" ({error!s:.100})" if shows_cause else ""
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


def _superset(keys: TokenizerKeys, token: str, alone: bool) -> Tokenizer:
    """Returns the union of the members, or the existing one at `tokenizer_path`."""
    home = keys.tokenizer_path
    if not home:
        if any(entry.startswith(UNMAPPED) for entry in keys.superset_tokenizers):
            raise Refusal(f"A member marked {UNMAPPED} needs an existing union. Set tokenizer_path to its folder.")
        return SupersetTokenizer.union({name: _open(name, "auto", token, alone) for name in keys.superset_tokenizers})

    vocabulary = locate.read_one(home, superset.VOCABULARY, token)
    if vocabulary is None:
        raise Refusal(f"{home} has no {superset.VOCABULARY}. Set tokenizer_path to its folder, or empty to build one.")
    members = {}
    mappings = []
    for entry in keys.superset_tokenizers:
        name = entry.removeprefix(UNMAPPED)
        copy = f"{home}/{name}"
        location = copy if not storage.is_remote(copy) and epath.Path(copy).exists() else name
        members[name] = _open(location, "auto", token, alone)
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


def have_same_ids(first: Tokenizer | None, second: Tokenizer | None) -> bool:
    """Returns whether two tokenizers are alike, or one is unknown. After an export, equal ones may have other files."""
    if first is None or second is None or digest(first) == digest(second):
        return True
    if first.kind == second.kind and first.pieces() != second.pieces():
        return False
    first_ids, second_ids = (
        each.encode(["The loom's 12 shuttles cost 3.50 €.\n  def weave(warp): return 織"])[0].tolist()
        for each in (first, second)
    )
    return first.vocab_size == second.vocab_size and first_ids == second_ids
